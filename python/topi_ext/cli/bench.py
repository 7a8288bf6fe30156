"""The bench command: our time, PyTorch's and the device's floor, on the same tensors through autograd."""

import argparse
import contextlib
import csv
import functools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tvm.target import Target

from .. import torch as ours
from ..ops.catalog import LAYERS
from ..runtime.target import device_model, device_names, is_cuda, local_device, local_target
from ..runtime.workload import TF32_TOLERANCE
from .calls import Call, call_of
from .output import REST_BY_ONLY, Table, if_interrupted, progress
from .workload_file import LayerPass

Prepare = Callable[[], Callable[[], Any]]  # Does the untimed part, and returns the timed one.
Tensors = dict[str, torch.Tensor]
_CSV_FIELDS = ["family", "name", "pass", "dtype", "layout", "floor_us", "peer_us", "ours_us", "error", "implementation"]
_COLUMNS = [("floor us", 9), ("peer us", 9), ("ours us", 9), ("speed-up", 8), ("error", 8), ("implementation", -1)]


class _Clock:
    """Times on one device, and knows its measured ceilings."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self._flush = torch.ones(32 << 20 if self.on_gpu else 1, device=device)
        source = torch.randn(256 << 20 if self.on_gpu else 16 << 20, device=device)
        copy = functools.partial(torch.neg, source, out=torch.empty_like(source))
        self.bytes_per_us = 2 * source.nbytes / self.median_us(lambda: copy)
        self._flops_per_us: dict[tuple[str, bool], float] = {}

    def median_us(self, prepare: Prepare) -> float:
        for _ in range(2):
            prepare()()
        times: list[float] = []
        while len(times) < 3 or (len(times) < 21 and sum(times) < 60e3):
            times.append(self._once(prepare()))
        return statistics.median(times)

    def _once(self, function: Callable[[], Any]) -> float:
        if not self.on_gpu:
            began = time.perf_counter()
            function()
            return (time.perf_counter() - began) * 1e6
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(4_000_000)  # The host queues the launches meanwhile, so their cost is left out.
        self._flush.sum()  # Reading empties the L2 and leaves no dirty lines.
        start.record()
        function()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    def floor_us(self, row: LayerPass) -> float:
        key = (row.variant.dtype, row.layer.get("allow_tf32", True))
        if key not in self._flops_per_us:
            side = 8192 if self.on_gpu else 512
            square = torch.randn(side, side, device=self.device, dtype=getattr(torch, row.variant.dtype))
            self._flops_per_us[key] = 2 * side**3 / self.median_us(lambda: lambda: square @ square.t())
        tensors = {(spec.name, spec.shape): spec.nbytes for w in row.workloads for spec in (*w.inputs, *w.outputs)}
        flops = sum(workload.flops for workload in row.workloads)
        return max(sum(tensors.values()) / self.bytes_per_us, flops / self._flops_per_us[key])


@contextlib.contextmanager
def _backends(tf32: bool, benchmark: bool, deterministic: bool = False) -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    saved = cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark, cudnn.deterministic
    cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark, cudnn.deterministic = tf32, tf32, benchmark, deterministic
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark, cudnn.deterministic = saved


def _one_pass(function: Callable[..., torch.Tensor], tensors: Tensors, wanted: list[str], grad: torch.Tensor) -> Any:
    """A function that runs the pass alone, and returns the gradients that are `wanted`, or else the result."""
    leaves = {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in tensors.items()}
    if not wanted:
        return lambda: [function(**leaves)]
    out = function(**leaves)
    return lambda: torch.autograd.grad(out, [leaves[name] for name in wanted], grad)


def _peer_in(call: Call, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """Vectors in float32 stay so, as a model's scales and statistics do."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if (tensor.ndim, tensor.dtype) == (1, torch.float32) else tensor.to(dtype)

    return lambda **tensors: call.peer(**{name: cast(tensor) for name, tensor in tensors.items()})


def _error(call: Call, wanted: list[str], grad: torch.Tensor) -> float:
    """The worse of the 2-norm and the maximum norm, against the peer in at least float32."""
    got, wide = _one_pass(call.ours, call.tensors, wanted, grad)(), torch.promote_types(grad.dtype, torch.float32)
    with _backends(tf32=False, benchmark=False):
        want = _one_pass(call.peer, {name: one.to(wide) for name, one in call.tensors.items()}, wanted, grad.to(wide))()
    errors = torch.stack([(a - b).norm(p) / b.norm(p) for a, b in zip(got, want) for p in (2, math.inf)])
    return errors.max().nan_to_num(math.inf, math.inf).item()


def _measure(row: LayerPass, clock: _Clock, compiles: bool) -> tuple[float, float, float, float]:
    torch.manual_seed(0)
    call = call_of(row.layer, row.variant, clock.device)
    wanted = [name for name in LAYERS[row.layer["op"]].passes[row.variant.pass_name] if name in call.tensors]
    grad = torch.randn_like(call.ours(**call.tensors))
    for _ in range(2):  # After this, the layer has its final kernel.
        for _ in range(3):
            _one_pass(call.ours, call.tensors, wanted, grad)()
        ours.wait()
    routes = [_peer_in(call, grad.dtype)]
    if LAYERS[row.layer["op"]].autocast_widens and grad.element_size() == 2:
        widened = lambda **tensors: _peer_in(call, torch.float32)(**tensors).to(grad.dtype)  # noqa: E731
        routes = [*routes, widened] if clock.on_gpu else [widened]
    if compiles:
        torch.compiler.reset()
        routes.append(torch.compile(routes[0], dynamic=False))
    times = [
        clock.median_us(functools.partial(_one_pass, route, call.tensors, wanted, grad))
        for route in (call.ours, *routes)
    ]
    return clock.floor_us(row), min(times[1:]), times[0], _error(call, wanted, grad)


def _summarise(gains: dict[str, list[float]]) -> None:
    for group, values in gains.items():
        mean = statistics.geometric_mean(values)
        print(f"{group}: {mean:.2f}x (geometric mean of {len(values)}; worst {min(values):.2f}x)")


@if_interrupted(REST_BY_ONLY)
def run(rows: Sequence[LayerPass], target: Target, args: argparse.Namespace) -> int:
    local_device(target)
    if device_model(here := local_target(target.kind.name)) not in device_names(target):
        raise ValueError(f"bench runs the kernels for {device_model(here)}, but --target is {device_model(target)}")
    target = here
    gains: dict[str, list[float]] = defaultdict(list)
    failures = 0
    with contextlib.ExitStack() as stack:
        stack.callback(_summarise, gains)  # After Ctrl-C too.
        file = args.out and stack.enter_context(args.out.open("w", buffering=1, newline=""))
        write = csv.writer(file, lineterminator="\n").writerow if file else list
        write(_CSV_FIELDS)
        clock = _Clock(torch.device("cuda" if is_cuda(target) else "cpu"))
        print(f"{device_model(target)}, {clock.bytes_per_us / 1e6:.2f} TB/s; torch {torch.__version__}")
        table = Table([row.label for row in rows], *_COLUMNS)
        advance = stack.enter_context(progress("timing", len(rows)))
        for row in rows:
            with _backends(row.layer.get("allow_tf32", True), True, row.layer.get("deterministic", False)):
                floor, peer, mine, error = _measure(row, clock, args.compile)
            ran = {line.op: line.implementation for line in ours.report(clear=True)}
            chosen = "+".join(ran[workload.op] for workload in row.workloads)
            right = error <= max(TF32_TOLERANCE, *(workload.tolerance for workload in row.workloads))
            times = [f"{time_us:.1f}" for time_us in (floor, peer, mine)]
            table.add(row.label, *times, f"{peer / mine:.2f}x", f"{error:.1e}", chosen + " WRONG" * (not right))
            write([row.layer["family"], row.layer["name"], *row.variant[:3], *times, f"{error:.1e}", chosen])
            gains[f"{row.layer['family']} {row.variant.pass_name}".strip()].append(peer / mine)
            failures += not right
            advance(1)
    return int(failures > 0)
