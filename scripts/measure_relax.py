"""Measures whole networks in Relax beside eager PyTorch and `torch.compile`, as one JSON line a model.

A step gives the loss and all gradients under autocast, with no optimiser. With --inference it is the forward pass of
a 16-bit model. The side "graph" is Relax replayed as a CUDA graph. `ms` is the median wall-clock time. `error` has
the distance of each kind of result from that in float32, relative to its norm; dropout is off for it.
"""

import argparse
import copy
import functools
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm
from torch import Tensor, nn
from training_models import IMAGES, ZOO, UNet3d, laid_out, nnunet_block, resnet50_dcn
from tvm import relax

import topi_ext.relax
from topi_ext.runtime.target import device_model, local_target

Step = Callable[[], Sequence[Tensor]]
MODELS: dict[str, tuple[Callable[[], nn.Module], Sequence[int]]] = {
    "resnet50": (ZOO.resnet50, IMAGES),
    "mobilenetv3": (ZOO.mobilenet_v3_large, IMAGES),
    "deeplabv3-mobilenet": (
        lambda: ZOO.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None),
        (32, 3, 512, 512),
    ),
    "nnunet": (lambda: UNet3d(nnunet_block, (32, 64, 128, 256)), (2, 1, 128, 128, 128)),
    "resnet50-dcnv2": (resnet50_dcn, (4, 3, 800, 1344)),
}


class Measured(nn.Module):
    """In training it gives the mean square of the network's output."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        for layer in network.modules():
            if isinstance(layer, nn.Dropout):  # Each side would draw its own.
                layer.p = 0.0
            if isinstance(layer, ZOO.resnet.Bottleneck):  # At 1, rounding to 16 bits changes the gradients wholly.
                nn.init.constant_(layer.bn3.weight, 0.02)

    def forward(self, images: Tensor) -> Tensor:
        out = self.network(images)
        out = out["out"] if isinstance(out, dict) else out
        return out.float().square().mean() if self.training else out


def in_pytorch(model: nn.Module, images: Tensor, dtype: torch.dtype, is_compiled: bool = False) -> Step:
    """Channels last, which is PyTorch's faster layout."""
    model, images = (laid_out(one, images.ndim, True) for one in (copy.deepcopy(model), images))
    if not model.training:
        model, images = model.to(dtype), images.to(dtype)
    forward = torch.compile(model) if is_compiled else model
    parameters, buffers = list(model.parameters()), list(model.buffers())

    def step() -> Sequence[Tensor]:
        if not model.training:
            with torch.no_grad():
                return [forward(images)]
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            loss = forward(images)
        return loss, *torch.autograd.grad(loss, parameters, materialize_grads=True), *buffers

    return step


def compile_in_relax(model: nn.Module, images: Tensor, dtype: torch.dtype) -> tvm.runtime.Module:
    if model.training:
        mod = topi_ext.relax.training_step(torch.export.export(model, (images,)), dtype=dtype)
    else:
        program = torch.export.export(copy.deepcopy(model).to(dtype), (images.to(dtype),))
        mod = topi_ext.relax.from_exported_program(program)
    return tvm.compile(mod, tvm.target.Target.from_device(tvm.cuda())).jit()


def in_relax(built: tvm.runtime.Module, model: nn.Module, images: Tensor, dtype: torch.dtype, as_graph: bool) -> Step:
    tensors = [images, *model.parameters(), *model.buffers()] if model.training else [images.to(dtype)]
    arguments = [tvm.runtime.from_dlpack(one.detach()) for one in tensors]
    if as_graph:
        return topi_ext.relax.CudaGraph(built, *arguments)
    return functools.partial(relax.VirtualMachine(built, tvm.cuda())["main"], *arguments)


def by_kind(model: nn.Module, results: Sequence[Any]) -> dict[str, Tensor]:
    tensors = [(one.detach() if isinstance(one, Tensor) else torch.from_dlpack(one)).flatten() for one in results]
    end = 1 + len(list(model.parameters()))
    running = [one for one in tensors[end:] if one.is_floating_point()]
    kinds = {"output": tensors[:1], "gradients": tensors[1:end], "statistics": running}
    return {kind: torch.cat(some).float() for kind, some in kinds.items() if some}


def measure(name: str, args: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    (build, shape), dtype = MODELS[name], getattr(torch, args.dtype)
    model, images = Measured(build()).train(not args.inference), torch.randn(args.batch or shape[0], *shape[1:])
    model, images = (laid_out(one, images.ndim, False) for one in (model, images))
    start = time.perf_counter()
    built = compile_in_relax(model, images, dtype)
    compile_s, first = {"relax": round(time.perf_counter() - start, 1)}, {}
    steps = {"eager": in_pytorch(model, images, dtype)}
    first["eager"] = by_kind(model, steps["eager"]())  # It also lets cuDNN time its engines, which is not compiling.
    if args.compile:
        start, steps["torch.compile"] = time.perf_counter(), in_pytorch(model, images, dtype, True)
        first["torch.compile"] = by_kind(model, steps["torch.compile"]())
        compile_s["torch.compile"] = round(time.perf_counter() - start, 1)
    for side in ("relax", "graph"):
        steps[side] = in_relax(built, model, images, dtype, side == "graph")
        first[side] = by_kind(model, steps[side]())
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact = by_kind(model, in_pytorch(model, images, torch.float32)())
    error = {side: {kind: distance(got[kind], want) for kind, want in exact.items()} for side, got in first.items()}
    return {"ms": median_milliseconds(steps, args.repeat), "compile_s": compile_s, "error": error}


def distance(got: Tensor, want: Tensor) -> float:
    return float(f"{(got - want).norm() / want.norm():.3g}")


def median_milliseconds(steps: dict[str, Step], repeat: int) -> dict[str, float]:
    """The sides take turns."""
    rounds = [[milliseconds(step) for step in steps.values()] for _ in range(repeat)]
    return {side: round(statistics.median(times), 2) for side, times in zip(steps, zip(*rounds))}


def milliseconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help=f"a regular expression on: {' '.join(MODELS)}")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--repeat", type=int, default=11)
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--channels-last", action=argparse.BooleanOptionalAction, help="in Relax (default: its choice)")
    parser.add_argument("--no-externs", action="store_true", help="leave cuDNN out of Relax")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--out", type=argparse.FileType("a"), default=sys.stdout, help="a file to append to")
    args = parser.parse_args()
    if not (names := [name for name in MODELS if re.search(args.only, name)]):
        parser.error(f"--only {args.only!r} matches no name")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    torch.backends.cudnn.benchmark = True
    settings = {name: getattr(args, name) for name in ("dtype", "batch", "inference", "channels_last", "no_externs")}
    with topi_ext.relax.options(channels_last=args.channels_last, externs=not args.no_externs):
        for name in names:
            row = {"model": name, "device": device_model(local_target("cuda")), **settings, **measure(name, args)}
            print(json.dumps(row), file=args.out, flush=True)


if __name__ == "__main__":
    main()
