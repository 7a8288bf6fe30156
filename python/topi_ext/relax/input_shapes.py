"""Gives numbers to the symbolic lengths of a model's inputs."""

from collections.abc import Mapping, Sequence

from ..ops import arguments

# By input: its lengths, where a symbolic one is its name.
Declared = Mapping[str, Sequence[int | str]]
Shapes = Mapping[str, Sequence[int]]
SOLE_INPUT = ""  # In place of a name, for the one input that has symbolic lengths.


def spelled(shape: Sequence[int | str]) -> str:
    return "x".join(str(length) if isinstance(length, int) else "?" for length in shape) or "a scalar"


def symbolic_inputs(declared: Declared, first_axis: int = 0) -> list[str]:
    return [name for name, shape in declared.items() if any(isinstance(one, str) for one in shape[first_axis:])]


def static_shapes(declared: Declared, given: Shapes) -> dict[str, tuple[int, ...]]:
    """The shape of every input. One that is not `given` takes its lengths from the others that share their names."""
    lengths: dict[str, int] = {}
    for name, shape in given.items():
        name, shape = _input_named(declared, name), arguments.integers("a shape", shape, 1)
        own = declared[name]
        if len(own) != len(shape) or any(isinstance(old, int) and old != new for old, new in zip(own, shape)):
            raise ValueError(f"input {name!r} is {spelled(own)}, and so cannot be {spelled(shape)}")
        for symbol, length in zip(own, shape):
            if isinstance(symbol, str) and lengths.setdefault(symbol, length) != length:
                raise ValueError(f"input {name!r} makes the length {symbol} both {lengths[symbol]} and {length}")
    for name, own in declared.items():
        if any(isinstance(symbol, str) and symbol not in lengths for symbol in own):
            raise ValueError(f"input {name!r} is {spelled(own)}, and needs a shape too")
    return {name: tuple(lengths[n] if isinstance(n, str) else n for n in own) for name, own in declared.items()}


def _input_named(declared: Declared, name: str) -> str:
    matches = [known for known in declared if known.casefold() == name.casefold()]
    if name == SOLE_INPUT:
        matches = symbolic_inputs(declared) or list(declared)
    if name in declared or len(matches) == 1:
        return name if name in declared else matches[0]
    fault = "a shape must name its input" if name == SOLE_INPUT else f"no input is named {name!r}"
    raise ValueError(f"{fault}; the inputs are {', '.join(f'{one} ({spelled(declared[one])})' for one in declared)}")
