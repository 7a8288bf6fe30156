"""Knobs, configs, and the space of an implementation's configs."""

import functools
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from ..runtime.workload import freeze, leaves


class InstantiationError(ValueError):
    """A template cannot be built with this config, or for this workload at all. The message says why."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise InstantiationError(otherwise)


class Entity(NamedTuple):
    """One knob's value."""

    val: Any

    @property
    def size(self) -> list[int]:
        """A split's factors, outermost first. The first is -1: whatever is left."""
        return list(self.val)

    def apply(self, s: s_tir.Schedule, *block_and_loop: Any) -> list[LoopRV]:
        """Splits a loop by these factors. Takes (s, loop), or (s, block, loop) as autotvm did."""
        return list(s.split(block_and_loop[-1], [None, *self.val[1:]]))


class OpenChoices(Sequence[Any]):
    """A knob that takes any value. Finding the ones worth trying is slow, so only a search does it."""

    def __init__(self, default: Any, find_others: Callable[[], Iterable[Any]]) -> None:
        self.default, self._find_others = default, find_others

    @functools.cached_property
    def _all(self) -> list[Any]:
        return [self.default, *self._find_others()]

    def __getitem__(self, index: Any) -> Any:
        return self.default if index == 0 else self._all[index]

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, value: object) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._all)


class ConfigEntity:
    """Values for the knobs of one implementation. A knob with no value takes its first candidate."""

    def __init__(self, values: Mapping[str, Any] | None = None, implementation: str = "", version: int = 1) -> None:
        self.values = {name: freeze(value) for name, value in (values or {}).items()}
        self.implementation, self.version = implementation, version
        self.is_fallback = values is None
        self.knobs: dict[str, Sequence[Any]] = {}
        self.flop = 0
        self.schedule: s_tir.Schedule | None = None  # The one being built, whose loops `define_split` takes.

    def define_knob(self, name: str, candidate: Iterable[Any]) -> None:
        """Declares a knob. Candidates are numbers, strings or lists of them; the first is the default."""
        if not isinstance(candidate, OpenChoices):
            candidate = list(dict.fromkeys(map(freeze, candidate)))
            require(bool(candidate), f"knob {name!r} has no candidates")
            if not all(isinstance(leaf, int | float | str | None) for leaf in leaves(tuple(candidate))):
                raise TypeError(f"candidates of knob {name!r} must be numbers, strings or lists of them")
        self.knobs[name] = candidate
        self.values.setdefault(name, candidate[0])

    def define_split(
        self,
        name: str,
        axis: int | tirx.IterVar | LoopRV,
        policy: str = "factors",
        *,
        num_outputs: int = 2,
        max_factor: int | None = None,
        filter: Callable[[Entity], bool] | None = None,
        candidate: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Declares the ways to split `axis` in `num_outputs` loops.

        The policy is "factors", "power2", "verbose" (both) or "candidate".
        """
        if policy == "candidate":
            splits = [tuple(factors) for factors in candidate or ()]
        elif policy in ("factors", "power2", "verbose"):
            length = self.axis(axis)
            splits = [(-1, *inner) for inner in _splits(length, num_outputs - 1, policy, max_factor or length)]
        else:
            raise ValueError(f"policy must be 'factors', 'power2', 'verbose' or 'candidate', got {policy!r}")
        self.define_knob(name, [split for split in splits if filter is None or filter(Entity(split))])

    def axis(self, axis: int | tirx.IterVar | LoopRV) -> int:
        """The length of an axis or a loop."""
        if isinstance(axis, LoopRV):
            if self.schedule is None:
                raise ValueError("axis must be a loop of a schedule from autotvm.create_schedule")
            return int(self.schedule.get(axis).extent)
        return int(axis.dom.extent) if isinstance(axis, tirx.IterVar) else int(axis)

    reduce_axis = axis

    def add_flop(self, flop: int) -> None:
        """Adds to the count of floating-point operations, which `task.flop` gives."""
        self.flop += int(flop)

    def __getitem__(self, name: str) -> Entity:
        if name not in self.values:
            raise KeyError(f"knob {name!r} is not defined; the knobs are {list(self.values)}")
        return Entity(self.values[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self.values[name] = freeze(value.val if isinstance(value, Entity) else value)

    @property
    def key(self) -> str:
        return json.dumps([self.implementation, self.version, self.values], sort_keys=True)

    def _identity(self) -> tuple[Any, ...]:
        return self.implementation, self.version, frozenset(self.values.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConfigEntity) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "schedule": None}

    def __repr__(self) -> str:
        knobs = (f"{name}={value}" for name, value in self.values.items())
        return " ".join([self.implementation or "the default config", *knobs])


def _splits(length: int, count: int, policy: str, largest: int) -> Iterator[tuple[int, ...]]:
    if count == 0:
        yield ()
        return
    for factor in range(1, min(length, largest) + 1):
        divides, is_power = length % factor == 0, factor & (factor - 1) == 0
        if (divides and policy != "power2") or (is_power and policy != "factors"):
            for rest in _splits(-(-length // factor), count - 1, policy, largest):
                yield (factor, *rest)


class ConfigSpace:
    """Every combination of one implementation's knobs. Some may be illegal."""

    def __init__(self, declared: ConfigEntity) -> None:
        self.knobs = declared.knobs
        self._declared = declared

    def __len__(self) -> int:
        return math.prod(map(len, self.knobs.values()))

    def _config(self, values: Mapping[str, Any]) -> ConfigEntity:
        return ConfigEntity(values, self._declared.implementation, self._declared.version)

    def get(self, index: int) -> ConfigEntity:
        """The config with this number, from 0 to `len(self) - 1`."""
        values = {}
        for name, candidates in self.knobs.items():
            index, position = divmod(index, len(candidates))
            values[name] = candidates[position]
        return self._config(values)

    @property
    def default(self) -> ConfigEntity:
        """The config that the template has when no log gives one. Its `is_fallback` is true."""
        config = self._config(self._declared.values)
        config.is_fallback = True
        return config

    def __contains__(self, config: ConfigEntity) -> bool:
        values = config.values
        declared = values.keys() == self.knobs.keys() and all(values[name] in self.knobs[name] for name in values)
        return declared or config == self.default

    def snap(self, config: ConfigEntity) -> ConfigEntity:
        """The config here that is most like one from another workload."""
        return self._config({name: _nearest(knob, config.values.get(name)) for name, knob in self.knobs.items()})

    def mutate(self, config: ConfigEntity, rng: random.Random) -> ConfigEntity:
        """A config that differs from this one in a few knobs."""
        free = [name for name, candidates in self.knobs.items() if len(candidates) > 1]
        changed = rng.sample(free, min(len(free), rng.choice((1, 1, 2, 2, 3))))
        return self._config({**config.values, **{name: rng.choice(self.knobs[name]) for name in changed}})

    def __repr__(self) -> str:
        lines = [f"  {name}: {candidates}" for name, candidates in self.knobs.items()]
        return "\n".join([f"{self._declared.implementation} (len={len(self)})", *lines])


def _nearest(candidates: Sequence[Any], wanted: Any) -> Any:
    return candidates[0] if isinstance(candidates, OpenChoices) else min(candidates, key=lambda one: _gap(one, wanted))


def _gap(candidate: Any, wanted: Any) -> float:
    offered, asked = list(leaves(candidate)), list(leaves(wanted))
    pairs = list(zip(offered, asked))
    if all(isinstance(value, int | float) for pair in pairs for value in pair):
        unpaired = abs(len(offered) - len(asked))
        return unpaired + sum(abs(math.log((abs(a) + 1) / (abs(b) + 1))) for a, b in pairs)
    return float(candidate != wanted)


class UnionSpace:
    """The spaces of several implementations, end to end."""

    def __init__(self, spaces: Mapping[str, ConfigSpace]) -> None:
        self.spaces = spaces

    def __len__(self) -> int:
        return sum(map(len, self.spaces.values()))

    def get(self, index: int) -> ConfigEntity:
        rest = index
        for space in self.spaces.values():
            if 0 <= rest < len(space):
                return space.get(rest)
            rest -= len(space)
        raise IndexError(f"index must be in 0 to {len(self) - 1}, got {index}")

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.spaces.values()))
