"""The few configs worth timing on a workload, for a front end that measures on its own tensors."""

import itertools
from collections.abc import Iterable, Iterator

from .dispatch import DispatchContext, within, workspace_limit
from .floor import floor_seconds
from .guesses import Choice, Guesses
from .shipped import shipped_model
from .space import ConfigEntity
from .task import Task

__all__ = ["candidates", "default_beside", "floor_seconds", "library_candidates", "recorded_choice"]

# The look-up's search dwells on the model's favourite implementation. The second and third get these further rounds.
_RUNNER_UP_ROUNDS = (2, 1)
# Each pick lowers the scores of its implementation's other configs: all of them by the first, and by the second for
# a twin, halved for every knob in which the two differ. The model errs alike on like configs.
_SAME_IMPLEMENTATION, _TWIN = 0.02, 0.12


def candidates(task: Task, most: int) -> list[Choice]:
    """At most `most` of our own kernels within the workspace limit, best first. It touches no GPU and no library.

    The first is the look-up's choice. The others are there to make the fastest of the list as fast as possible.
    """
    task, context, limit = task.without_externs(), DispatchContext.current, workspace_limit()
    guesses = context.guesses(task)
    looked_up = context.choices(task, guesses)
    first = next(looked_up)
    found = {first.config: first}
    untried: Iterator[Choice] = itertools.chain(_unranked(task), _diverse(guesses, found), looked_up)
    catch_all = list(task.templates)[-1]  # It has the lowest priority.
    if task.defaults()[0].implementation != catch_all:
        untried = (choice for choice in untried if choice.config.implementation != catch_all)
    others = itertools.chain(context.recorded_on_like_gpus(task), untried)
    while len(found) < most and (choice := next(others, None)):
        if fitting := within(task, choice, limit):
            found.setdefault(fitting.config, fitting)
    return list(found.values())[:most]


def default_beside(task: Task, choice: Choice) -> Choice | None:
    """The default of a choice's implementation. It follows rules, so it may win where the model has seen little."""
    default = task.config_space.spaces[choice.config.implementation].default
    if not task.is_legal(default):
        return None
    return within(task, Choice(default, "the default of the likeliest implementation"), workspace_limit())


def library_candidates(task: Task, most: int) -> list[Choice]:
    """The first engines of other libraries that `Task.load` needs no build for, within the workspace limit."""
    limit, found = workspace_limit(), []
    for name, template in task.templates.items():
        if template.is_extern and template.loads_at_once(task.workload.plain):
            # Under a limit, the lean engines come late.
            for values in template.engines(task.workload.plain, most if limit is None else 4 * most):
                config = ConfigEntity(values, name, template.version)
                if limit is None or task.workspace(config) <= limit:
                    found.append(Choice(config, "one of the library's first suggestions"))
    return found[:most]


def recorded_choice(task: Task) -> Choice | None:
    """The winner in this GPU's records of this very workload, unless the workspace limit bars it. It times nothing.

    None too if it leaves the engine to a library's guess: one that this version lacks, or the heuristic's. A
    deterministic workload is never timed, so there the guess stands.
    """
    choice = next(DispatchContext.current.recorded(task), None)
    if choice is None or within(task, choice, workspace_limit()) != choice:
        return None
    template = task.templates[choice.config.implementation]
    names_a_kernel = getattr(task.workload, "deterministic", False) or template.names_its_engine(
        choice.config, task.workload.plain
    )
    return choice if names_a_kernel else None


def _unranked(task: Task) -> Iterator[Choice]:
    """The model says nothing of an implementation that it was not trained on, so only a trial can."""
    if shipped := shipped_model(task.target):
        unknown = (config for config in task.defaults() if not shipped[0].knows(config))
        yield from (Choice(config, "the default of an implementation that the model lacks") for config in unknown)


def _diverse(guesses: Guesses, taken: Iterable[ConfigEntity]) -> Iterator[Choice]:
    """The model's best, each time with a handicap for likeness to those that are `taken` by then."""
    if not (beam := guesses.search):
        return
    ranked = sorted(beam.scores, key=beam.scores.__getitem__, reverse=True)
    implementations = list(dict.fromkeys(config.implementation for config in ranked))
    for implementation, rounds in zip(implementations[1:], _RUNNER_UP_ROUNDS):
        for _ in range(rounds):
            beam.explore(1, implementation)
    scores, counted = dict(beam.scores), set()
    while True:
        for pick in [config for config in taken if config not in counted]:
            counted.add(pick)
            scores = {config: score * _novelty(config, pick) for config, score in scores.items() if config != pick}
        if not scores:
            return
        best = max(scores, key=scores.__getitem__)
        del scores[best]
        yield Choice(best, "among the best by the shipped model")


def _novelty(config: ConfigEntity, pick: ConfigEntity) -> float:
    if config.implementation != pick.implementation:
        return 1.0
    differences = sum(value != pick.values.get(name) for name, value in config.values.items())
    return (1 - _SAME_IMPLEMENTATION) * (1 - _TWIN / 2**differences)
