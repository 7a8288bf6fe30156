"""Layer norm on the GPU. The channels of a pixel stay in the registers of a few threads, so they are read once."""

from collections.abc import Iterator

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.butterfly import across_lanes
from ...kernels.reduce import GridSum
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks, set_default
from ...kernels.warp import LANES
from ...runtime.workload import INT32_ELEMENTS, itemsize
from ..operator import FORWARD, RESULT
from . import channel_results
from .channel_results import ChannelResults, kernel_stage
from .patches import Corner, Images, Patch, Team, batch_corner, power_of_two_below, reciprocal_root
from .workload import NormWorkload

_SPARE_REGISTERS = 28  # For indices, addresses and the values on their way.


class PerPixel(Template):
    name = "normalisation_per_pixel.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: NormWorkload, target: Target) -> None:
        w, patch = workload, Patch.of(workload)
        require(0 < w.batch * w.pixels <= INT32_ELEMENTS // 2, "takes neither an empty batch nor 2^29 pixels")
        vectors = w.channels // patch.channels
        cfg.define_knob("lanes", [1 << bits for bits in range(11) if 1 << bits < 2 * vectors])
        cfg.define_knob("threads", [256, 128, 512, 1024])
        cfg.define_knob("loads", [1, 2, 4])  # Patches along the pixels that a thread has in flight.
        cfg.define_knob("waves", [1, 2, 4, 16])  # Of blocks. Each takes its share of the pixels in turns.
        set_default(self, cfg, w, target, self._wishes(w, patch, vectors))

    def _wishes(self, w: NormWorkload, patch: Patch, vectors: int) -> Iterator[dict[str, int]]:
        """A thread takes up to three patches of a pixel, or as many as let a warp read whole cache lines."""
        share = 3 if patch.any_last and not patch.any_first else max(1, 24 // patch.registers(w))
        lanes = min(1024, 2 * power_of_two_below(k.ceil_div(vectors, share) - 1)) if vectors > share else 1
        in_flight = k.ceil_div(vectors, lanes) * patch.registers(w)
        # Each thread reads every warp's sums, so few warps should share a pixel.
        threads = max(128, lanes * (2 if patch.any_first else 1))
        room = 32 if lanes > LANES and w.direction == FORWARD and not patch.any_first else 24
        yield {"lanes": lanes, "threads": threads, "loads": max(1, room // in_flight)}
        yield {"loads": 1}
        for more in (2, 4):
            yield {"lanes": lanes * more, "threads": threads}
        for fewer in (512, 256, 128):
            yield {"lanes": fewer, "threads": fewer}

    def features(self, cfg: ConfigEntity, workload: NormWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(cfg, workload, target)
        return launch_features(target, kernel.blocks, kernel.team.threads, kernel.shared_bytes, kernel.registers)

    def compute(self, cfg: ConfigEntity, workload: NormWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        w, kernel = workload, _Kernel(cfg, workload, target)
        tensors, per_channel = {spec.name: one for spec, one in zip(w.inputs, inputs)}, channel_results.specs_of(w)
        outputs = [*(spec for spec in w.outputs if spec not in per_channel), *[kernel.total.partial] * kernel.sums]
        made = kernel_stage(w, "pixels", tensors, outputs, kernel.emit)
        if kernel.sums:
            made |= kernel_stage(w, "per_channel", {"partial": made["partial"]}, per_channel, kernel.finish)
        return [made[spec.name] for spec in w.outputs]


class _Kernel:
    """A thread has `share` patches of each pixel that it takes. They lie `lanes` patches apart."""

    def __init__(self, cfg: ConfigEntity, w: NormWorkload, target: Target) -> None:
        self.w, self.patch, self.loads = w, Patch.of(w), cfg["loads"].val
        patch, lanes, self.is_forward = self.patch, cfg["lanes"].val, w.direction == FORWARD
        require(lanes <= cfg["threads"].val, "has more lanes than threads")
        self.team = team = Team(lanes, cfg["threads"].val // lanes, not patch.any_first)
        self.share = k.ceil_div(w.channels // patch.channels, lanes)
        self.own_channels = self.share * patch.channels
        self.positions = w.pixels // patch.pixels * w.batch
        self.lanes_in_warp = min(lanes, LANES if team.lanes_first else max(1, LANES // team.replicas))
        self.own_pixels = self.loads * patch.pixels
        self.sums = bool(channel_results.specs_of(w))
        self.total = GridSum(1, team.replicas, lanes, 2 * self.own_channels, w.wide)
        # Each of two exchanges has its own part, so that one barrier does for it.
        self.exchange = (2 * self.own_pixels * team.threads // self.lanes_in_warp, w.wide)
        self.staging = self.total.staging if self.sums else (1, w.wide)
        self.shared_bytes = k.shared_bytes(self.exchange, self.staging)
        constants = sum(spec.name in ("weight", "bias") for spec in w.inputs) + 2 * self.sums
        wide = (constants * self.own_channels + (2 if self.is_forward else 4) * self.own_pixels) * itemsize(w.wide) // 4
        self.registers = _SPARE_REGISTERS + wide + (self.loads * self.share + 1) * patch.registers(w)
        self.resident = resident_blocks(target, team.threads, self.shared_bytes, min(255, self.registers + 8))
        rounds = k.ceil_div(self.positions, team.replicas * self.loads)
        self.turns = k.ceil_div(rounds, MULTIPROCESSORS * self.resident * cfg["waves"].val)
        self.blocks = self.total.splits = k.ceil_div(rounds, self.turns)

    def _channel(self, lane: Expr, part: Expr, within: Expr = 0) -> Expr:
        return (part * self.team.lanes + lane) * self.patch.channels + within

    def _has(self, channel: Expr) -> Expr:
        return k.any_of(self.w.channels == self.own_channels * self.team.lanes, channel < self.w.channels)

    def _parameter(self, name: str, missing: float) -> Array:
        """Of this thread's channels."""
        own = k.local(name, self.own_channels, self.w.wide)
        for i in k.unrolled(self.own_channels):
            channel = k.minimum(self._channel(self.lane, *k.unravel(i, [0, self.patch.channels])), self.w.channels - 1)
            own[i] = self.arrays[name][channel] if name in self.arrays else missing
        return own

    def _position(self, turn: Expr, load: Expr) -> Expr:
        return k.held(((turn * self.blocks + self.block) * self.loads + load) * self.team.replicas + self.replica)

    def _corner(self, turn: Expr, load: Expr, part: Expr) -> Corner:
        position = self._position(turn, load)
        channel = self._channel(self.lane, part)
        exists = k.held(k.all_of(position < self.positions, self._has(channel)))
        return batch_corner(self.w, self.patch, position, channel, exists)

    def _patches(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """The load, the part of the channels and the slot of each that a thread holds."""
        for load in k.unrolled(self.loads):
            for part in k.unrolled(self.share):
                yield load, part, load * self.share + part

    def _elements(self) -> Iterator[tuple[tuple[Expr, ...], Expr, Expr]]:
        """Where each is among the images' registers, and among the thread's own channels and pixels."""
        for load, part, slot in self._patches():
            with k.when(self._has(self._channel(self.lane, part))):
                for channel, pixel in self.images.elements():
                    yield (slot, channel, pixel), part * self.patch.channels + channel, load * self.patch.pixels + pixel

    def _statistics(self, turn: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Each of the thread's own pixels that exists, and its index among the statistics."""
        for load in k.unrolled(self.loads):
            position = self._position(turn, load)
            with k.when(position < self.positions):
                for pixel in k.unrolled(self.patch.pixels):
                    yield load * self.patch.pixels + pixel, position * self.patch.pixels + pixel

    def _per_pixel(self, name: str) -> Array:
        values = k.local(name, self.own_pixels, self.w.wide)
        values.clear()
        return values

    def _average(self, values: Array, exchange: int) -> None:
        """From each thread's sums to the means over all channels."""
        team, count = self.team, values.size
        warps, step = team.lanes // self.lanes_in_warp, 1 if team.lanes_first else team.replicas
        for i in k.unrolled(count):
            values[i] = across_lanes(values[i], self.lanes_in_warp, step=step)
        if warps > 1:
            warp, within = k.unravel(self.lane, [0, self.lanes_in_warp])
            first = exchange * self.stage.size // 2 + self.replica * count
            with k.when(k.equal(within, 0)):
                for i in k.unrolled(count):
                    self.stage[first + warp * team.replicas * count + i] = values[i]
            k.barrier()
            values.clear()
            for other in k.unrolled(warps):
                for i in k.unrolled(count):
                    values[i] += self.stage[first + other * team.replicas * count + i]
        for i in k.unrolled(count):
            values[i] *= k.cast(1 / self.w.channels, self.w.wide)

    def emit(self, arrays: dict[str, Array]) -> None:
        with k.launch(self.blocks, self.team.threads, self.resident) as (self.block, thread):
            self.arrays, (self.lane, self.replica) = arrays, self.team.place(thread)
            if self.team.lanes > self.lanes_in_warp or (self.sums and self.team.replicas > 1):  # TVM fails on a spare.
                self.stage, self.staged = k.shared(self.exchange, self.staging)
            self.images = Images(self.w, self.patch, arrays, self.loads * self.share)
            self._load(0)
            self.weight, self.bias = self._parameter("weight", 1), self._parameter("bias", 0)
            sums = k.local("sums", self.total.values, self.w.wide)
            sums.clear()
            for turn in k.serial(self.turns):
                self._forward(turn) if self.is_forward else self._backward(turn, sums)
                if self.turns != 1:
                    self._load(turn + 1)
            if self.sums:
                place, staged = self.replica * self.team.lanes + self.lane, getattr(self, "staged", None)
                self.total.write(sums, arrays["partial"], self.block, place, staged)

    def _load(self, turn: Expr) -> None:
        for load, part, slot in self._patches():
            self.images.load(slot, self._corner(turn, load, part))

    def _results(self, turn: Expr) -> Iterator[tuple[tuple[Expr, ...], Expr, Expr, dict[str, Expr]]]:
        """As `_elements`, with the table of `Images.results`."""
        for load, part, slot in self._patches():
            for channel, pixel, out in self.images.results(self._corner(turn, load, part)):
                yield (
                    (slot, channel, pixel),
                    part * self.patch.channels + channel,
                    load * self.patch.pixels + pixel,
                    out,
                )

    def _forward(self, turn: Expr) -> None:
        images, mean, rstd = self.images, self._per_pixel("mean"), self._per_pixel("rstd")
        for at, _, pixel in self._elements():
            mean[pixel] += images.value("data", *at)
        self._average(mean, 0)
        for at, _, pixel in self._elements():
            centred = k.held(images.value("data", *at) - mean[pixel])
            rstd[pixel] += centred * centred
        self._average(rstd, 1)
        for pixel in k.unrolled(rstd.size):
            rstd[pixel] = reciprocal_root(rstd[pixel] + k.cast(self.w.eps, self.w.wide))
        with k.when(k.equal(self.lane, 0)):
            for pixel, index in self._statistics(turn):
                self.arrays["mean"][index], self.arrays["rstd"][index] = mean[pixel], rstd[pixel]
        for at, channel, pixel, out in self._results(turn):
            standardised = (images.value("data", *at) - mean[pixel]) * rstd[pixel]
            out[RESULT] = images.result(standardised * self.weight[channel] + self.bias[channel], *at)

    def _backward(self, turn: Expr, sums: Array) -> None:
        images, (mean, rstd, level, tilt) = self.images, map(self._per_pixel, ("mean", "rstd", "level", "tilt"))
        for pixel, index in self._statistics(turn):
            mean[pixel], rstd[pixel] = self.arrays["mean"][index], self.arrays["rstd"][index]

        def terms(at: tuple[Expr, ...], channel: Expr, pixel: Expr) -> tuple[Expr, Expr]:
            standardised = k.held((images.value("data", *at) - mean[pixel]) * rstd[pixel])
            return standardised, images.gradient(standardised * self.weight[channel] + self.bias[channel], *at)

        for at, channel, pixel in self._elements():
            standardised, grad = terms(at, channel, pixel)
            level[pixel] += grad * self.weight[channel]
            tilt[pixel] += grad * self.weight[channel] * standardised
            if self.sums:
                sums[2 * channel] += grad
                sums[2 * channel + 1] += grad * standardised
        self._average(level, 0)
        self._average(tilt, 1)
        for at, channel, pixel, out in self._results(turn):
            standardised, out["residual_grad"] = terms(at, channel, pixel)
            inner = out["residual_grad"] * self.weight[channel] - level[pixel] - standardised * tilt[pixel]
            out["data_grad"] = inner * rstd[pixel]

    def finish(self, arrays: dict[str, Array]) -> None:
        def place(_: Expr, value: Expr, lane: Expr) -> tuple[Expr, Expr]:
            part, within, which = k.unravel(value, [self.share, self.patch.channels, 2])
            channel = self._channel(lane, part, within)
            return self._has(channel), 2 * channel + which

        self.total.finish(arrays["partial"], ChannelResults(self.w, arrays), place)
