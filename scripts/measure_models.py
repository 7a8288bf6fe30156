"""Measures whole training steps on the GPU, stock and under `topi_ext.torch.enable()`, as one JSON line a model.

Steps run under autocast. Give each stage a process of its own, since the profiler makes every later launch dearer.
  time     The median wall-clock time of a step, with the two sides in turns, and peak memory.
  profile  GPU time by kind of operator, on both sides.
  errors   The distance of all gradients from those in float32, relative to their norm.
  repeat   Whether two steps give the same bits under torch.use_deterministic_algorithms, and their time.
"""

import argparse
import collections
import contextlib
import json
import re
import statistics
import sys
import time
from typing import Any

import torch
from training_models import MODELS

import topi_ext.torch as ours

LOSS_SCALE = 1024  # Keeps float16 gradients from underflowing.
SIDES = {"stock": contextlib.nullcontext, "ours": ours.enable}
KINDS = {  # A kernel counts for the outermost operator whose name matches.
    "conv": r"conv",
    "resize": r"upsample",
    "roi": r"roi_align",
    "sample": r"grid_sampler|deform",
    "norm": r"batch_norm|group_norm|instance_norm|layer_norm",
    "pool": r"pool",
    "pad": r"(reflection|replication|constant)_pad",
    "matmul": r"aten::(addmm|b?mm|baddbmm|linear|matmul)$|attention",
    "activation": r"relu|threshold|silu|gelu|hardswish|hardtanh|hardsigmoid|sigmoid",
    "copy": r"aten::(copy_|clone|contiguous|_to_copy|cat|stack)$",
}
Row = dict[str, Any]


class Training:
    def __init__(self, name: str, args: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.net, self.loss = MODELS[name](not args.channels_first)
        self.dtype, self.is_compiled = getattr(torch, args.dtype), args.compile
        if args.compile:
            self.net.compile()

    def step(self, autocast: bool = True) -> None:
        self.net.zero_grad()
        with torch.autocast("cuda", self.dtype, enabled=autocast):
            loss = self.loss()
        (loss * LOSS_SCALE).backward()
        torch.cuda.synchronize()

    def milliseconds(self, steps: int) -> list[float]:
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            self.step()
            times.append((time.perf_counter() - start) * 1e3)
        return times

    def settle(self) -> None:
        """Afterwards every layer has its final kernel."""
        for _ in range(2):
            self.milliseconds(3)
            ours.wait()

    def gradients(self, autocast: bool = True) -> torch.Tensor:
        torch.manual_seed(1)
        self.step(autocast)
        return torch.cat([one.grad.flatten().float() for one in self.net.parameters() if one.grad is not None])


def timed(training: Training) -> Row:
    times, peak = collections.defaultdict(list), {}
    for turn, side in enumerate([*SIDES] * (1 if training.is_compiled else 2)):  # A turn would compile again.
        torch.compiler.reset()
        with SIDES[side]():
            training.settle() if turn == 1 else training.milliseconds(2)
            torch.cuda.reset_peak_memory_stats()
            times[side] += training.milliseconds(9 if training.is_compiled else 4)
            peak[side] = torch.cuda.max_memory_allocated() >> 20
    ms = {side: round(statistics.median(values), 1) for side, values in times.items()}
    return {"ms": ms, "speed_up": round(ms["stock"] / ms["ours"], 2), "peak_mib": peak}


def kind_of(event: Any) -> str:
    kind = "other"
    while event:
        found = (name for name, pattern in KINDS.items() if "::" in event.name and re.search(pattern, event.name))
        kind, event = next(found, kind), event.cpu_parent
    return kind


def profile(training: Training) -> Row:
    row = {}
    for side, context in SIDES.items():
        with context():
            training.settle() if side == "ours" else training.step()
            with torch.profiler.profile() as trace:
                training.step()
        spent: Any = collections.Counter()
        for event in trace.events():
            if event.device_type == torch.autograd.DeviceType.CPU and event.self_device_time_total:
                spent[kind_of(event)] += event.self_device_time_total / 1e3
        row[side] = {"busy": round(spent.total(), 1), **{kind: round(ms, 1) for kind, ms in spent.most_common()}}
    return row


def errors(training: Training) -> Row:
    exact, found = training.gradients(autocast=False), {"stock": training.gradients()}
    with ours.enable():
        training.settle()
        found["ours"] = training.gradients()
    return {"error": {side: float((one - exact).norm() / exact.norm()) for side, one in found.items()}}


def repeat(training: Training) -> Row:
    row = {}
    for side, context in SIDES.items():
        try:
            with context():
                same = torch.equal(training.gradients(), training.gradients())
                row[side] = {"same_bits": same, "ms": round(min(training.milliseconds(3)), 1)}
        except RuntimeError as refusal:
            row[side] = {"same_bits": False, "refused": str(refusal)[:60]}
    return row


STAGES = {"time": timed, "profile": profile, "errors": errors, "repeat": repeat}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help=f"a regular expression on: {' '.join(MODELS)}")
    parser.add_argument("--stage", choices=STAGES, default="time")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--channels-first", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--out", type=argparse.FileType("a"), default=sys.stdout, help="a file to append to")
    args = parser.parse_args()
    if not (names := [name for name in MODELS if re.search(args.only, name)]):
        parser.error(f"--only {args.only!r} matches no name")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    torch.backends.cudnn.benchmark = args.stage in ("time", "profile")
    torch.use_deterministic_algorithms(args.stage == "repeat")
    for name in names:
        row = {"model": name, "stage": args.stage, "compile": args.compile, "channels_first": args.channels_first}
        print(json.dumps(row | STAGES[args.stage](Training(name, args))), file=args.out, flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
