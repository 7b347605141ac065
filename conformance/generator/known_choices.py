"""Checking that a stored recipe's choices exist. A misspelt one would pass for the plain case."""

from collections.abc import Callable, Iterator

from conformance.declaration.draw import EXAMPLE, Kind, Label
from conformance.declaration.specs import EXTREMES
from conformance.errors import UsageError
from conformance.generator import axes, floats
from conformance.generator.call import CallSpec
from conformance.generator.layouts import FAR, LAYOUTS
from conformance.generator.recipe import Recipe
from conformance.generator.sampling import patterns_of
from conformance.modes import MODES

Specify = Callable[[Recipe], CallSpec | None]


def require_known(recipe: Recipe, specify: Specify, op: str) -> None:
    """Raise `UsageError` if the recipe has a choice that the operator named `op` never offers.

    A choice that only a neighbouring call offers is accepted, and has no effect.
    """
    unknown = dict(recipe.choices.items() - (EXAMPLE | axes.IN_FLOAT32).items())
    for call in _calls_around(recipe, specify):
        unknown = {name: label for name, label in unknown.items() if not _offers(call, name, label)}
        if not unknown:
            return
    if unknown:
        name, label = min(unknown.items())
        raise UsageError(f"the case {recipe.id} sets {name!r} to {label!r}, which {op} has not")


def _calls_around(recipe: Recipe, specify: Specify) -> Iterator[CallSpec]:
    """Yield the recipe's own call, the plain one, and those one choice away from either."""
    plain = specify(Recipe(recipe.seed))
    extents = list(plain.draw.extents) if plain else []
    extents += [name for name, label in recipe.choices.items() if isinstance(label, int)]
    for start in (recipe.without(*EXAMPLE, *extents), Recipe(recipe.seed)):
        call = specify(start)
        if call is None:
            continue
        yield call
        for axis in call.draw.axes.values():
            if axis.kind != Kind.EXTENT:
                labels = (axis.plain, *axis.others)
                neighbours = (start.choosing({axis.name: label}) for label in labels)
                yield from filter(None, map(specify, neighbours))


def _offers(call: CallSpec, name: str, label: Label) -> bool:
    """Return whether this call has a choice of this name that takes this label."""
    if axis := call.draw.axes.get(name):
        if axis.kind == Kind.EXTENT:
            return isinstance(label, int) and label >= 0
        return label in (axis.plain, *axis.others)
    layouts = (*LAYOUTS, FAR)
    any_values = (*floats.PATTERNS, *EXTREMES, floats.EXAMPLE_RANGE, floats.EXAMPLE_ROWS)
    offered: dict[str, tuple[str, ...]] = {
        axes.MODE: MODES,
        axes.BATCHED: tuple(axes.subsets(axes.batchable(call))),
        axes.BATCH_AXIS: tuple(axes.BATCH_POSITIONS),
        axes.MAPPED: (axes.THE_GRADIENT,),
        axes.SUBSET: tuple(axes.subsets(call.differentiable)),
        axes.layout_axis(axes.EVERY_INPUT): layouts,
        axes.layout_axis(axes.EVERY_COTANGENT): layouts,
        axes.values_axis(axes.EVERY_INPUT): (
            *floats.PATTERNS,
            *floats.SIGNED_PATTERNS,
            axes.EQUAL,
            floats.MOVED,
        ),
        axes.values_axis(axes.EVERY_COTANGENT): (*floats.COTANGENT_PATTERNS, *EXTREMES),
    }
    for slot in call.slots.values():
        offered[axes.layout_axis(slot.name)] = layouts
        offered[axes.values_axis(slot.name)] = (*patterns_of(slot.spec), *any_values)
    if name.startswith(axes.values_axis("")) and name in offered and floats.bound_of(str(label)):
        return True
    # The outputs have no names before the kernel has run.
    if name.startswith(axes.layout_axis(axes.cotangent_of("output"))):
        return label in layouts
    if name == axes.USED:
        return str(label).startswith(("only output", "all but output"))
    return label in offered.get(name, ())
