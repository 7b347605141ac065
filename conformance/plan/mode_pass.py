"""The cases that run in a mode: the mode's own choices, and some of the usual variations."""

from conformance.checks.context import Context
from conformance.declaration.draw import Kind
from conformance.generator import axes
from conformance.generator.recipe import Choices
from conformance.plan.budget import TryCase
from conformance.plan.extents import Extents, SearchSpace
from conformance.plan.fixed_pass import FixedPass, each_value

_SHARE = 6  # a mode gets one case for so many of the fixed pass
_FEWEST = 6
_MOST_OPTIONS, _MOST_BATCHED = 48, 14
_PATIENCE = 6  # refusals, from the first case on, after which a mode is given up


def chosen_modes(context: Context) -> list[str]:
    """Return the modes that a recipe chooses. `fake` is none of them, as every case checks it."""
    return [mode for mode in context.modes if mode != "fake"]


def try_in_mode(
    try_case: TryCase, mode: str, space: SearchSpace, fixed: FixedPass, fixed_cases: int
) -> None:
    if mode == "compile":
        variations = _for_compile(space.extents)
    else:
        own = _for_vmap(space) if mode == "vmap" else []
        variations = _usual(fixed, space.extents, own, fixed_cases)
    refusals, is_accepted = 0, False
    for choices in variations:
        if evaluation := try_case({**choices, axes.MODE: mode}):
            is_accepted = is_accepted or not evaluation.refusal
            refusals += 1
        if refusals == _PATIENCE and not is_accepted:
            return


def _for_compile(extents: Extents) -> list[Choices]:
    """Return other extents, which need no further compilation, and one layout, which does."""
    longer = [extents.resized(name, length) for length in (7, 33) for name in extents.free[:3]]
    return [*longer, {axes.layout_axis(axes.EVERY_INPUT): "transposed"}]


def _for_vmap(space: SearchSpace) -> list[Choices]:
    """Return the choices of what is mapped, along which axis, and over which inputs."""
    call = space.runner.specify(space.plain)
    subsets = list(axes.subsets(axes.batchable(call)))[:_MOST_BATCHED] if call else []
    batched: list[Choices] = [{axes.BATCHED: subset} for subset in subsets]
    places: list[Choices] = [{axes.BATCH_AXIS: place} for place in axes.BATCH_POSITIONS]
    gradient: list[Choices] = []
    if space.runner.trial.operator.discovered.takes_func_transforms:
        gradient.append({axes.MAPPED: axes.THE_GRADIENT})
    pairs = [{**first, **second} for second in (*gradient, *places[-1:]) for first in batched]
    return [*gradient, *places, *batched, *pairs]


def _usual(
    fixed: FixedPass, extents: Extents, own: list[Choices], fixed_cases: int
) -> list[Choices]:
    """Return the mode's `own` choices, options and subsets, and the start of the fixed pass."""
    share = max(fixed_cases // _SHARE, _FEWEST)
    singles = each_value(fixed.of_kind(Kind.SUBSET, Kind.OPTION))
    longer = [extents.resized(name, 33) for name in extents.free[: share // 3]]
    variations = [*own[:fixed_cases], *singles[: min(2 * share, _MOST_OPTIONS)]]
    for number, choices in enumerate([*fixed.variations[:share], *longer]):
        # Every second variation also takes one of the mode's own choices.
        variations.append({**choices, **own[number % len(own)]} if own and number % 2 else choices)
    return variations
