"""Times a training step of a ResNet and a MobileNet block in Relax, stock and with topi_ext, in one run.

Then it times each of the blocks' kernels inside a Relax module and alone. Both sides compile the same NCHW graph,
since TVM's own gradient takes no other layout. Batch normalisation is frozen: a scale and a shift for each channel.
A step gives the block's output and the gradients of its input and kernels. An error is that of the worst of these,
in the 2-norm, against stock Relax in float32. The exit status is 1 if a goal is missed.
"""

import argparse
import contextlib
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

import topi_ext.relax
from topi_ext import autotvm
from topi_ext.autotvm.dispatch import DispatchContext
from topi_ext.autotvm.trial import GpuSite, Site, Timing
from topi_ext.runtime.target import device_model, is_cuda, resolve_target

LEAST_SPEED_UP, MOST_OVERHEAD = 3.0, 1.1
# The input's channels, then each convolution's output channels, kernel size and groups.
BLOCKS = {
    "ResNet-50 bottleneck": (256, [(64, 1, 1), (64, 3, 1), (256, 1, 1)]),
    "MobileNetV2 inverted residual": (24, [(144, 1, 1), (144, 3, 144), (24, 1, 1)]),
}


def training_step(name: str, batch: int, size: int, dtype: str) -> tuple[tvm.IRModule, list[np.ndarray]]:
    """A module, differentiated with whichever gradients are registered now, and its inputs."""
    rng, params, arrays = np.random.default_rng(0), [], []

    def parameter(shape: tuple[int, ...], scale: float = 1.0, mean: float = 0.0) -> relax.Var:
        arrays.append((rng.standard_normal(shape, "float32") * scale + mean).astype(dtype))
        params.append(relax.Var(f"arg{len(params)}", relax.TensorType(shape, dtype)))
        return params[-1]

    (channels, layers), is_resnet = BLOCKS[name], name.startswith("ResNet")
    seed = parameter((batch, channels, size, size), 0.01)
    x = out = parameter((batch, channels, size, size))
    trained = [x]
    for position, (filters, taps, groups) in enumerate(layers, 1):
        shape = (filters, channels // groups, taps, taps)
        trained.append(parameter(shape, math.prod(shape[1:]) ** -0.5))
        out = relax.op.nn.conv2d(out, trained[-1], padding=taps // 2, groups=groups)
        out, channels = out * parameter((filters, 1, 1), 0.1, 1.0) + parameter((filters, 1, 1), 0.1), filters
        if position < len(layers):
            out = relax.op.nn.relu(out) if is_resnet else relax.op.minimum(relax.op.nn.relu(out), relax.const(6, dtype))
    bb = relax.BlockBuilder()
    with bb.function("main", params):
        with bb.dataflow():
            out = bb.emit_output(relax.op.nn.relu(out + x) if is_resnet else out + x)
            loss = bb.emit_output(relax.op.sum(out * seed))
        bb.emit_func_output([loss, out])
    adjoint = relax.transform.Gradient("main", trained)(bb.get())["main_adjoint"]
    # The loss only brings the seed in. Its sum is no part of the block.
    (_, out), gradients = adjoint.body.body.fields[0].fields, adjoint.body.body.fields[1].fields
    results = relax.Tuple([out, *gradients])
    result_type = relax.TupleType([one.ty for one in results.fields])
    step = relax.Function(adjoint.params, relax.SeqExpr(adjoint.body.blocks, results), result_type)
    mod = tvm.IRModule({"main": step.with_attr("global_symbol", "main")})
    return relax.transform.DeadCodeElimination()(relax.transform.Normalize()(mod)), arrays


def one_call(w: Any) -> tvm.IRModule:
    """A module of one convolution workload."""
    params = [relax.Var(spec.name, relax.TensorType(spec.shape, spec.dtype)) for spec in w.inputs]
    extra = {"backward_data": [w.outputs[0].shape], "backward_weight": [w.kernel]}.get(w.direction, [])
    bb = relax.BlockBuilder()
    with bb.function("main", params):
        call = getattr(topi_ext.relax.op, w.op)(*params, *extra, w.stride, w.padding, w.dilation, w.groups)
        bb.emit_func_output(bb.emit(call))
    return bb.get()


class Timer:
    def __init__(self, target: tvm.target.Target, repeat: int) -> None:
        self.site, self.timing = (GpuSite if is_cuda(target) else Site)(target, 0), Timing(1, repeat, 0)

    def microseconds(self, module: Any, tensors: list[Any]) -> float:
        module["main"](*tensors)
        return statistics.median(self.site.time(module, tensors, self.timing)) * 1e6

    def load(self, mod: tvm.IRModule) -> Any:
        return relax.VirtualMachine(tvm.compile(mod, self.site.target), self.site.device).module

    def results(self, module: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [tensor.numpy().astype("float64") for tensor in module["main"](*map(self.site.upload, arrays))]

    def step(self, mod: tvm.IRModule, arrays: list[np.ndarray], exact: list[np.ndarray]) -> tuple[float, float]:
        """Its time and its error."""
        module = self.load(mod)
        errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(self.results(module, arrays), exact)]
        return self.microseconds(module, list(map(self.site.upload, arrays))), np.max(errors)

    def kernel(self, task: autotvm.task.Task) -> tuple[float, float, str]:
        """Its time inside a module and alone, and its implementation."""
        w, config = task.workload, DispatchContext.current.choose(task).config
        inputs, library = list(map(self.site.upload, w.sample_inputs(np.random.default_rng(0)))), task.library(config)
        written = [self.site.empty(spec) for spec in (*w.outputs, *library.scratch)]
        alone = self.microseconds(self.site.module(library.path), [*inputs, *written])
        return self.microseconds(self.load(one_call(w)), inputs), alone, config.implementation


def compare(args: argparse.Namespace) -> bool:
    target = resolve_target(args.target)
    timer, layer, met = Timer(target, args.repeat), (args.batch, args.size, args.dtype), True
    print(f"{device_model(target)}, {args.dtype}, batch {args.batch}, {args.size} x {args.size}; median microseconds")
    stock, exact = {}, {}
    for name in BLOCKS:
        (mod, arrays), (wide, _) = training_step(name, *layer), training_step(name, *layer[:2], "float32")
        exact[name] = timer.results(timer.load(wide), [array.astype("float32") for array in arrays])
        stock[name] = timer.step(mod, arrays, exact[name])
    topi_ext.relax.register()
    for name, (stock_us, stock_error) in stock.items():
        mod, arrays = training_step(name, *layer)
        ours_us, error = timer.step(mod, arrays, exact[name])
        met &= stock_us / ours_us >= LEAST_SPEED_UP
        print(f"{name}: stock {stock_us:.0f}, topi_ext {ours_us:.0f}, speed-up {stock_us / ours_us:.2f}x", end="; ")
        print(f"error: stock {stock_error:.1e}, topi_ext {error:.1e}")
        for task in autotvm.task.extract_from_program(mod, target=target):
            (inside, alone, implementation), w = timer.kernel(task), task.workload
            met &= inside / alone <= MOST_OVERHEAD
            label = f"{w.op} {w.groups} x {w.in_channels}->{w.out_channels} k{w.kernel[0]}"
            print(f"  {label:44} inside {inside:9.1f} alone {alone:9.1f} ratio {inside / alone:.3f} {implementation}")
    print(f"Speed-ups of {LEAST_SPEED_UP:g}x and ratios within {MOST_OVERHEAD:g}: {'met' if met else 'MISSED'}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="cuda or llvm (default: the GPU, if any)")
    parser.add_argument("--dtype", choices=["float16", "float32"], default="float16", help="stock sums in this too")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--size", type=int, default=56)
    parser.add_argument("--repeat", type=int, default=11)
    parser.add_argument("--log", type=Path, help="a tuning log to consult first")
    parser.add_argument("--no-externs", action="store_true", help="leave cuDNN out")
    args = parser.parse_args()
    with (
        autotvm.apply_history_best(args.log) if args.log else contextlib.nullcontext(),
        topi_ext.relax.options(externs=not args.no_externs),
    ):
        return int(not compare(args))


if __name__ == "__main__":
    sys.exit(main())
