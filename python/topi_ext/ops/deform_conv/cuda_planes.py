"""Backward-data with no columns and no sort, for small images: a block keeps eight channels of one in shared memory.

It goes through its samples twice. First the plane holds the input, for the gradients of the offsets and the mask.
Then it holds the sums of the input's gradient. Both times the tensor cores make the columns' gradients in registers.
If a channel's sums turn out too small for the scale that they share, the block balances its terms and sums them anew.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from tvm import te, tirx
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels import split, warp
from ...kernels.builder import Array, Expr
from ...kernels.memory import store
from ...kernels.plane import CHANNELS, HALF, Box
from ...kernels.plane_sums import PlaneSums, Term
from ...kernels.reduce import sum_parts
from ...kernels.registers import cleared, held
from ...kernels.resources import launch_features, resident_blocks, set_default
from ...kernels.sampling import total
from ...kernels.tensor_core import WARP
from ...runtime.workload import TensorSpec
from .offsets import Offsets
from .packing import Packing, stage
from .scheduled import DeformTemplate
from .slab_balance import SlabBalance
from .slab_columns import SlabColumns
from .slabs import MANY_PLANES, Samples, Slabs
from .term_balance import TermBalance
from .workload import DeformWorkload

_SAMPLE_REGISTERS = 60


class Planes(DeformTemplate):
    name = "deform_planes.cuda"
    defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        cfg.define_knob("warps", [16, 12, 8])
        set_default(self, cfg, workload, target, [{"warps": warps} for warps in (16, 12, 8)])

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(cfg, workload, target)
        slabs, packing = kernel.slabs, kernel.slabs.packing
        # Each group's gradient has a size of its own, so blocks would often have to sum twice.
        is_one_group = slabs.filters == workload.out_channels
        require(is_one_group or not workload.gives_data, "would sum several weight groups at one scale")
        require(not (packing.splits and split.needs_carry(slabs.filters)), "has too many filters a group")
        require(packing.pixels * workload.taps < 1 << 22, "has too many samples for sums of 32 bits")
        partial_bytes = sum(spec.nbytes for spec in kernel.partials)
        require(partial_bytes <= packing.allowance, "has too many slabs in an offset group")
        launch = launch_features(target, math.prod(slabs.grid), *kernel.needs)
        slabs.require_blocks(MANY_PLANES // 2)  # The other kernels are slow enough on narrow groups to lose to half.
        return {**launch, "partial_bytes": partial_bytes}

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel = _Kernel(cfg, workload, target)
        return stage(workload, inputs, kernel.partials, kernel.emit)


class _Kernel:
    def __init__(self, cfg: ConfigEntity, w: DeformWorkload, target: Target) -> None:
        self.w, self.warps, self.slabs = w, cfg["warps"].val, (slabs := Slabs(Packing(w, target)))
        self.columns, self.sums = SlabColumns(slabs), PlaneSums(slabs.plane, precise=slabs.packing.splits)
        self.shared = [(slabs.plane.slots * CHANNELS, "uint32"), self.columns.shared]
        self.shared += [SlabBalance.shared, TermBalance.shared, *self.sums.shared] * w.gives_data
        self.needs = self.warps * WARP, k.shared_bytes(*self.shared), self.columns.registers + _SAMPLE_REGISTERS
        self.resident = resident_blocks(target, *self.needs)
        moved = w.outputs[w.gives_data :] if slabs.per_group > 1 else ()
        self.partials = [TensorSpec(f"{one.name}_parts", (slabs.per_group, one.size), "float32") for one in moved]

    def emit(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
        w, slabs, sums, threads = self.w, self.slabs, self.sums, self.warps * WARP
        (grad, data, kernel, *offset_and_mask), moved = inputs, outputs[w.gives_data :]
        self._offsets, partials = Offsets(w, *offset_and_mask), list(scratch.values())
        with k.launch(math.prod(slabs.grid), threads, self.resident) as (block, thread):
            words, table, *for_data = k.shared(*self.shared)
            self._warp, self._lane = map(held, k.unravel(thread, [self.warps, WARP]))
            slabs.begin(block)
            balance = SlabBalance(slabs, for_data[0]) if w.gives_data else None
            if balance:
                balance.measure(kernel, self._warp, self._lane)
                by_terms = TermBalance(for_data[1], thread, slabs.packing.splits)
                by_terms.open()
                sums.open(words, for_data[2:], thread, threads)
            self.columns.begin(table, grad, kernel, thread, threads, balance.weight if balance else lambda one, _: one)
            if w.gives_offsets:
                slabs.fill(words, data, thread, threads, balance.input_units if balance else None)
            k.barrier()
            self._first_pass(words, partials or moved)
            if balance:
                k.barrier()
                by_terms.note_peak(sums.begin())
                k.barrier()
                for _, terms in self._rounds():
                    for term in terms:
                        sums.add(term)
                k.barrier()
                hidden = self._hidden(thread)
                by_terms.note_sums(hidden, self._write(outputs[0], hidden, balance))
                k.barrier()
                with k.when(by_terms.is_needed(balance.has_weights)):
                    sums.open(words, for_data[2:], thread, threads)
                    self._sum_anew(by_terms)
                    self._write(outputs[0], self._hidden(thread), balance, by_terms.unit)
        with k.side_by_side():
            for partial, gradient in zip(partials, moved):
                sum_parts(partial, slabs.per_group, gradient, lambda index: (True, index))

    def _hidden(self, thread: Expr) -> Expr:
        """The same number. Unless it is hidden, the compiler keeps the addresses made from it earlier, and spills."""
        return warp.shuffle(thread, self._lane)

    def _write(
        self, data_grad: Array, thread: Expr, balance: SlabBalance, unit: Callable[[Expr], Expr] | None = None
    ) -> list[Expr]:
        """Gives the thread's largest sum in each of its channels."""
        slabs, largest = self.slabs, cleared("largest", HALF, "float32")
        for _, pixel, slot, channel in slabs.plane.halves(thread, self.warps * WARP, border=0):
            units, values = balance.sum_units(channel), []
            for v, value in enumerate(map(held, self.sums.read(slot, channel))):
                largest[v] = tirx.call_pure_extern("float32", "fmaxf", largest[v], tirx.abs(value))  # Drops a NaN.
                values.append((held(value * unit(channel + v)) if unit else value) * units[v])
            slabs.in_place(data_grad).write(slabs.image, pixel, slabs.column + channel, values, store)
        return [largest[v] for v in range(HALF)]

    def _sum_anew(self, balance: TermBalance) -> None:
        """Measures, announces and adds. The three passes share one copy of the code, as they are rare."""
        for step in k.serial(3):
            for _, terms in self._rounds():
                for term in terms:
                    with k.when(k.equal(step, 0)):
                        balance.measure(term)
                    with k.when(k.equal(step, 1)):
                        self.sums.announce(balance.balanced(term))
                    with k.when(k.equal(step, 2)):
                        self.sums.add(balance.balanced(term))
            k.barrier()
            with k.when(k.equal(step, 0)):
                balance.choose()
            with k.when(k.equal(step, 1)):
                self.sums.begin()
            k.barrier()

    def _first_pass(self, words: Array, outs: Sequence[Array]) -> None:
        slabs = self.slabs
        for samples, terms in self._rounds():
            found = [k.local("found", count * samples.length, out.dtype) for out, count in zip(outs, (2, 1))]
            for i, term in enumerate(terms):
                if self.w.gives_data:
                    self.sums.announce(term)
                for values, gradients in zip(found, _offset_gradient(words, term) if outs else ()):
                    for component, gradient in enumerate(gradients):
                        values[slabs.place(samples, len(gradients), i, component)] = gradient
            for out, values in zip(outs, found):
                start = out.offset([slabs.slab], [out.size // slabs.per_group])
                for at, run, exists, index in slabs.runs(self._offsets, samples, out, values.size // samples.length):
                    with k.when(exists):
                        store(out, start + index, values, at, run)

    def _rounds(self) -> Iterator[tuple[Samples, Iterator[Term]]]:
        for turn in k.serial(held(k.share_of(self.slabs.strips, self._warp, self.warps))):
            for number, samples in self.columns.rounds(turn * self.warps + self._warp):
                yield samples, self._terms(number, samples)

    def _terms(self, number: Expr, samples: Samples) -> Iterator[Term]:
        """The offsets are on their way while the tensor cores work."""
        slabs, stored = self.slabs, self.slabs.stored(self._offsets, samples)
        for i, grads in enumerate(self.columns.gradients(number, samples)):
            position, scale = slabs.decode(self._offsets, samples, stored, i)
            box = Box(slabs.plane, position, self._lane)
            yield Term(box, grads, scale, held(k.all_of(slabs.has(samples.pixel + i), box.is_near)))


def _offset_gradient(words: Array, term: Term) -> list[list[Expr]]:
    """The offset's along each axis, and the mask's."""
    sums = [held(total(grad * one[c] for c, grad in enumerate(term.values))) for one in term.box.read(words)]
    *slopes, of_mask = term.box.slopes_and_value(sums)
    return [[slope * term.scale for slope in slopes], [of_mask]]
