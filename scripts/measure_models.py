"""Measures training steps on the GPU, stock and under `topi_ext.torch.enable()`.

step_ms          The median wall-clock time of a step, with autocast and cudnn.benchmark on.
peak_mib         The most memory that a step takes beyond the weights and the input.
gradient_error   The distance of all gradients from those in float32 without cuDNN, relative to their norm.
first_step_s     A step that has to choose every kernel and load it from a warm cache, beside a steady stock step.
same_bits        1 if two deterministic runs give the same gradients. Stock has no such mode for these models.
forward_us       The host's time for a call on tiny tensors, in the rows named host-*.
backward_us      The same for its gradients, with the autograd engine's own time.
"""

import argparse
import contextlib
import csv
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from training_models import CASES

import topi_ext.torch as ops
from topi_ext import autotvm

DEVICE = "cuda"
LOSS_SCALE = 1024  # Keeps float16 gradients from underflowing.
WARM_UP_STEPS, TIMED_STEPS = 3, 7
REPEATABLE = ("deeplabv3-mobilenet", "resnet50-dcnv2")
Measure = tuple[str, float | None, float]  # Its name, stock's value and ours.


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def on_device(tensor: torch.Tensor, args: argparse.Namespace) -> torch.Tensor:
    return tensor.to(DEVICE, memory_format=memory_format(tensor.ndim, args))


def memory_format(rank: int, args: argparse.Namespace) -> torch.memory_format:
    formats = {} if args.channels_first else {4: torch.channels_last, 5: torch.channels_last_3d}
    return formats.get(rank, torch.contiguous_format)


class Model:
    def __init__(self, name: str, args: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.name, self.dtype, shape = name, getattr(torch, args.dtype), CASES[name].input_shape
        self.net = CASES[name].build().to(DEVICE, memory_format=memory_format(len(shape), args))
        self.input = on_device(torch.rand(shape, device=DEVICE), args)
        for module in self.net.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0  # Its draws depend on the dtype and on the compiler.
            if isinstance(module, torchvision.models.resnet.Bottleneck):
                torch.nn.init.constant_(module.bn3.weight, 0.1)  # At 1, rounding grows until it swamps the gradients.
        self.call = torch.compile(self.net) if args.compile and name != "mask-rcnn" else self.net

    def step(self, reference: bool = False) -> None:
        self.net.zero_grad()
        with torch.autocast(DEVICE, self.dtype, enabled=not reference):
            out = (self.net if reference else self.call)(self.input)
            out = out["out"] if isinstance(out, dict) else out
            loss = out.float().square().mean() if out.ndim else out
        (loss * LOSS_SCALE).backward()

    def gradients(self, reference: bool = False) -> torch.Tensor:
        torch.manual_seed(1)
        self.step(reference)
        return torch.cat([one.grad.flatten() for one in self.net.parameters() if one.grad is not None])

    def warm_up(self) -> None:
        for _ in range(WARM_UP_STEPS):
            self.step()

    def steady(self, exact: torch.Tensor) -> tuple[float, float, float]:
        self.warm_up()
        step_ms = 1e3 * statistics.median(seconds(self.step) for _ in range(TIMED_STEPS))
        error = ((self.gradients() - exact).double().norm() / exact.double().norm()).item()
        self.net.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.gradients()  # The same seed, and so the same shapes: cuDNN's trials on new ones would count.
        return step_ms, (torch.cuda.max_memory_allocated() - before) / 2**20, error

    def measure(self) -> Iterator[Measure]:
        with torch.backends.cudnn.flags(enabled=False):
            exact = self.gradients(reference=True)
        with ops.enable():
            ops.report(clear=True)
            ours = self.steady(exact)
            print(ops.report().summary())
            with autotvm.apply_history_best([]):  # It knows no choice yet, and has nothing loaded.
                first_step = seconds(self.gradients)
        torch.compiler.reset()
        stock = self.steady(exact)
        torch.compiler.reset()
        yield from zip(("step_ms", "peak_mib", "gradient_error"), stock, ours)
        yield "first_step_s", stock[0] / 1e3, first_step
        if self.name in REPEATABLE and self.call is self.net:
            yield "same_bits", None, torch.equal(self.deterministic_run(), self.deterministic_run())

    def deterministic_run(self) -> torch.Tensor:
        torch.use_deterministic_algorithms(True)
        with ops.enable(), autotvm.apply_history_best([]), torch.backends.cudnn.flags(enabled=True):
            gradients = self.gradients()
        torch.use_deterministic_algorithms(False)
        return gradients


class HostCall:
    """One operator on tensors so small that the GPU never holds the host up."""

    def __init__(self, function: Callable[..., torch.Tensor], shapes: list[tuple], args: argparse.Namespace) -> None:
        dtype = torch.float32 if args.dtype == "bfloat16" else torch.float16  # Torchvision's kernels lack bfloat16.
        self.inputs = [on_device(torch.rand(shape, dtype=dtype), args).requires_grad_() for shape in shapes]
        self.forward = partial(function, *self.inputs)

    def warm_up(self) -> None:
        self.microseconds(WARM_UP_STEPS)

    def microseconds(self, calls: int) -> list[float]:
        out = self.forward()
        backward = partial(torch.autograd.grad, out, self.inputs[:2], torch.ones_like(out), True, allow_unused=True)
        return [1e6 * seconds(lambda f=f: [f() for _ in range(calls)]) / calls for f in (self.forward, backward)]

    def measure(self) -> Iterator[Measure]:
        rounds: list[list[list[float]]] = [[], []]
        for _ in range(TIMED_STEPS):
            for times, context in zip(rounds, (contextlib.nullcontext, ops.enable)):
                with context():
                    times.append(self.microseconds(100))
        yield from zip(("forward_us", "backward_us"), *(map(min, zip(*times)) for times in rounds))


IMAGE = (1, 32, 8, 8)
HOST_CALLS = {
    "host-dense-conv": (F.conv2d, [IMAGE, (32, 32, 1, 1)]),
    "host-depthwise-conv": (partial(F.conv2d, padding=1, groups=32), [IMAGE, (32, 1, 3, 3)]),
    "host-interpolate": (partial(F.interpolate, scale_factor=2, mode="bilinear"), [IMAGE]),
    "host-deform-conv": (partial(torchvision.ops.deform_conv2d, padding=1), [IMAGE, (1, 18, 8, 8), (32, 32, 3, 3)]),
    "host-roi-align": (partial(torchvision.ops.roi_align, output_size=7, sampling_ratio=2), [IMAGE, (4, 5)]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help=f"a regular expression on: {' '.join([*CASES, *HOST_CALLS])}")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--channels-first", action="store_true")
    parser.add_argument("--compile", action="store_true", help="leaves mask-rcnn eager")
    parser.add_argument("--out", type=Path, default=Path(os.devnull), help="a CSV file to append to")
    args = parser.parse_args()
    names = [name for name in (*CASES, *HOST_CALLS) if re.search(args.only, name)]
    if not names:
        parser.error(f"--only {args.only!r} matches no name")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic mode asks for it.
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)

    start, subjects = time.perf_counter(), {}
    with ops.enable():  # All the models' kernels build side by side, and none while anything is timed.
        for name in names:
            subjects[name] = Model(name, args) if name in CASES else HostCall(*HOST_CALLS[name], args)
        for _ in range(2):  # The second round times what the first has built.
            for subject in subjects.values():
                subject.warm_up()
            ops.wait()
    print(f"Warmed up and built in {time.perf_counter() - start:.0f} s", flush=True)

    setting = [args.dtype, "channels_first" if args.channels_first else "channels_last", args.compile]
    with args.out.open("a", newline="", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        if not file.tell():
            table.writerow(["name", "dtype", "layout", "compiled", "measure", "stock", "ours"])
        for name in names:
            print(f"\n{name}")
            for measure, stock, ours in subjects.pop(name).measure():
                shown = ["" if value is None else f"{value:.5g}" for value in (stock, ours)]
                table.writerow([name, *setting, measure, *shown])
                gain = f"  speed-up {stock / ours:.2f}" if measure == "step_ms" else ""
                print(f"  {measure:16} stock {shown[0]:>10}  ours {shown[1]:>10}{gain}", flush=True)


if __name__ == "__main__":
    main()
