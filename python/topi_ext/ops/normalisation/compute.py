"""Normalisation as tensor expressions. Sums are float64, so that they stay accurate in any order."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tvm import te, tirx

from ..activations import ACTIVATIONS
from ..arguments import lay_out, take_apart
from ..operator import RESULT
from ..stages import converted, stage_name

if TYPE_CHECKING:
    from .workload import NormWorkload

Place = tuple[Any, Any, Sequence[Any]]  # An image, a channel and a pixel.
Term = Callable[[Place], Any]
_SUMS = "float64"


class _Terms:
    """The values at one place of the input, in the workload's wide dtype."""

    def __init__(self, w: "NormWorkload", tensors: Mapping[str, te.Tensor]) -> None:
        self.w, self.tensors = w, dict(tensors)

    def number(self, value: float) -> Any:
        return tirx.const(value, self.w.wide)

    def read(self, name: str, place: Place) -> Any:
        w, (image, channel, pixel) = self.w, place
        if name in ("data", RESULT, "residual"):
            index = lay_out(w.layout if name == "data" else w.result_layout, *place)
        elif name in ("weight", "bias") or w.spans_batch:
            index = (channel,)
        else:
            index = (image, *pixel) if w.kind == "layer" else (image, channel // w.slice_channels)
        return self.tensors[name](*index).astype(w.wide)

    def centred(self, place: Place) -> Any:
        return self.read("data", place) - self.read("mean", place)

    def standardised(self, place: Place) -> Any:
        return self.centred(place) * self.read("rstd", place)

    def weighted(self, value: Any, place: Place) -> Any:
        return value * self.read("weight", place) if self.w.weight else value

    def before_activation(self, place: Place) -> Any:
        added = (self.read(name, place) for name in ("bias", "residual") if getattr(self.w, name))
        return sum(added, self.weighted(self.standardised(place), place))

    def image(self, operand: str, name: str, term: Term) -> te.Tensor:
        spec, layout = self.w.spec(operand), self.w.layout if operand == "data" else self.w.result_layout
        return te.compute(spec.shape, lambda *index: term(take_apart(layout, index)).astype(spec.dtype), name)

    def _axes(self, *lengths: int) -> list[Any]:
        return [te.reduce_axis((0, length), f"r{at}") for at, length in enumerate(lengths)]

    def channel_sums(self, role: str, term: Term) -> te.Tensor:
        image, *pixel = axes = self._axes(self.w.batch, *self.w.size)
        return te.compute(
            (self.w.channels,), lambda c: te.sum(term((image, c, pixel)).astype(_SUMS), axes), stage_name(self.w, role)
        )

    def slice_sums(self, role: str, term: Term) -> te.Tensor:
        w = self.w
        if w.spans_batch:
            return self.channel_sums(role, term)
        member, *pixel = axes = self._axes(w.slice_channels, *(() if w.kind == "layer" else w.size))

        def total(image: Any, *rest: Any) -> Any:
            place = (image, member, rest) if w.kind == "layer" else (image, rest[0] * w.slice_channels + member, pixel)
            return te.sum(term(place).astype(_SUMS), axes)

        return te.compute(w.statistics_shape, lambda *index: total(*index), stage_name(w, role))

    def add_slice_means(self, role: str, term: Term) -> te.Tensor:
        """`read` then finds them under the name `role`."""
        sums, length = self.slice_sums(f"{role}_sums", term), tirx.const(self.w.slice_length, _SUMS)
        self.tensors[role] = te.compute(
            sums.shape, lambda *index: (sums(*index) / length).astype(self.w.wide), stage_name(self.w, role)
        )
        return self.tensors[role]


def forward(w: "NormWorkload", tensors: Mapping[str, te.Tensor]) -> list[te.Tensor]:
    terms = _Terms(w, tensors)
    if w.training:
        mean = terms.add_slice_means("mean", lambda place: terms.read("data", place))
        variance = terms.add_slice_means("variance", lambda place: terms.centred(place) * terms.centred(place))
    else:
        terms.tensors["mean"] = mean = converted(tensors["running_mean"], w.wide, stage_name(w, "mean"))
        variance = tensors["running_var"]
    terms.tensors["rstd"] = rstd = te.compute(
        variance.shape,
        lambda *index: terms.number(1) / te.sqrt(variance(*index).astype(w.wide) + terms.number(w.eps)),
        stage_name(w, "rstd"),
    )
    others = [mean, rstd]
    if w.momentum is not None:
        unbiased = w.slice_length / (w.slice_length - 1)
        others += [_updated(terms, "mean", mean, 1.0), _updated(terms, "var", variance, unbiased)]
    activate = ACTIVATIONS[w.activation].value if w.activation else lambda value: value
    return [terms.image(RESULT, w.op, lambda place: activate(terms.before_activation(place))), *others]


def _updated(terms: _Terms, name: str, found: te.Tensor, factor: float) -> te.Tensor:
    """Instance norm moves a running statistic towards the mean of its images'."""
    w, old, momentum = terms.w, terms.tensors[f"running_{name}"], float(terms.w.momentum or 0)
    if not w.spans_batch:
        each, image = found, te.reduce_axis((0, w.batch), "image")
        found = te.compute(old.shape, lambda c: te.sum(each[image, c], image), stage_name(w, f"{name}_of_batch"))
        factor /= w.batch

    def element(c: Any) -> Any:
        kept = old[c].astype(w.wide) * terms.number(1 - momentum)
        return (kept + found[c] * terms.number(momentum * factor)).astype(old.dtype)

    return te.compute(old.shape, element, stage_name(w, f"new_{name}"))


def backward(w: "NormWorkload", tensors: Mapping[str, te.Tensor]) -> list[te.Tensor]:
    terms = _Terms(w, tensors)

    def grad(place: Place) -> Any:
        """Of the activation's argument."""
        given = terms.read(RESULT, place)
        return ACTIVATIONS[w.activation].gradient(terms.before_activation(place), given) if w.activation else given

    def weighted(place: Place) -> Any:
        return terms.weighted(grad(place), place)

    if w.training:
        terms.add_slice_means("level", weighted)
        terms.add_slice_means("tilt", lambda place: weighted(place) * terms.standardised(place))

    def of_data(place: Place) -> Any:
        value = weighted(place)
        if w.training:
            value = value - terms.read("level", place) - terms.standardised(place) * terms.read("tilt", place)
        return value * terms.read("rstd", place)

    grads = [terms.image("data", w.op, of_data)]
    for name, term in (("weight", lambda place: grad(place) * terms.standardised(place)), ("bias", grad)):
        if getattr(w, name):
            sums, dtype = terms.channel_sums(f"{name}_sums", term), w.spec(name).dtype
            grads.append(_narrowed(sums, w.wide, dtype, stage_name(w, name)))
    return [*grads, *([terms.image("residual", stage_name(w, "residual"), grad)] if w.residual else [])]


def _narrowed(sums: te.Tensor, wide: str, dtype: str, name: str) -> te.Tensor:
    return te.compute(sums.shape, lambda c: sums[c].astype(wide).astype(dtype), name)


def without_images(w: "NormWorkload", tensors: Mapping[str, te.Tensor]) -> list[te.Tensor]:
    """Running statistics stay as they are, and all else is zero or empty."""
    old = {"new_mean": "running_mean", "new_var": "running_var"}
    return [
        converted(tensors[old[spec.name]], spec.dtype, spec.name) if spec.name in old else spec.zeros()
        for spec in w.outputs
    ]
