"""The choices that every operator has, whatever its domain, and the names of all choices.

An `Axis` here is one choice of a recipe, such as the layout of an input, and no axis of a tensor.
Case ids hold these names, so none may change.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations

from conformance.declaration.draw import EXAMPLE, Axis, Draw, Kind, Label
from conformance.declaration.specs import EXTREMES, Floats, Indices, Initial, Positive
from conformance.errors import UsageError
from conformance.generator import floats
from conformance.generator.call import CallSpec, Slot
from conformance.generator.layouts import CONTIGUOUS, EXACT, FAR, LAYOUTS, SELF_OVERLAPPING
from conformance.generator.recipe import Recipe
from conformance.generator.sampling import patterns_of
from conformance.modes import MODES

EVERY_INPUT = "every input"
EVERY_COTANGENT = "the cotangent"
SUBSET = "gradients for"
USED = "outputs used"
ALIASING = "aliasing"
ADDED_AXIS = "added axis"  # and its number: a batch axis that the example has not
MODE = "run under"  # one of `modes.MODES`
# Under vmap: which inputs have a batch axis, where that lies, and whether the gradient is mapped.
BATCHED, BATCH_AXIS, MAPPED = "batched under vmap", "batch axis under vmap", "mapped under vmap"
BATCH_POSITIONS = {"second": 1, "last": 64}
THE_GRADIENT = "the gradient"
MODE_AXES = (MODE, BATCHED, BATCH_AXIS, MAPPED)
CONFIG = "autotuning"  # which config Triton's autotuners take, as `config_choice` names it
ALL = "all"
IN_FLOAT32: dict[str, Label] = {"tested in": "float32"}  # beside the example's half precision
EQUAL = "equal to one another"
# These are the assumptions that an inferred domain offers, and that the search makes.
POINTWISE = "pointwise"
CONSTANT, VARIABLE = "constant", "variable"
BATCH_AXES = "only batch axes broadcast"
FIXED = "fixed"
GIVEN = "given"
NO_REPEATS = "none"
MOST_VARIED_OUTPUTS = 6  # the subsets of used outputs are taken among this many
_MOST_LAID_OUT_OUTPUTS = 3  # this many cotangents have a layout of their own
_MOST_FOR_ALL_SUBSETS = 4
Specify = Callable[[Recipe], CallSpec | None]


def role_axis(tensor: str) -> str:
    """Return the name of the choice between `CONSTANT` and `VARIABLE` for a tensor."""
    return f"role of {tensor}"


def form_axis(tensor: str) -> str:
    """Return the name of the choice of the form that an optional tensor takes."""
    return f"form of {tensor}"


def meaning_axis(argument: str) -> str:
    """Return the name of the choice that `is_read_as` offers."""
    return f"meaning of {argument}"


def is_read_as(draw: Draw, argument: str, meaning: str) -> bool:
    """Return whether an argument has this meaning, which a search always gives it.

    It is a choice so that a stored case id, which may lack it, keeps its call.
    """
    labels = {"unread": False, meaning: True}
    return draw.option(meaning_axis(argument), labels, kind=Kind.ASSUMPTION)


def repeats_axis(tensor: str) -> str:
    """Return the name of the choice of whether a tensor's indices may repeat."""
    return f"repeats in {tensor}"


def link_axis(axis: str) -> str:
    """Return the name of the choice of what a tensor's axis stays as long as."""
    return f"link of {axis}"


def layout_axis(tensor: str) -> str:
    return f"layout of {tensor}"


def values_axis(tensor: str) -> str:
    return f"values of {tensor}"


def cotangent_of(output: str) -> str:
    return f"the cotangent of {output}"


def config_choice(position: int) -> dict[str, Label]:
    """Return the choice of the config at this position. The plain case has the first, at 0."""
    return {CONFIG: f"config {position + 1}"}


def config_of(recipe: Recipe) -> int:
    return int(str(recipe.choices.get(CONFIG, "config 1")).removeprefix("config ")) - 1


def axis_kind(domain_axes: Mapping[str, Axis], name: str) -> str:
    """Return the `Kind` of a choice, be it one of the domain's or one of this module's."""
    if name in domain_axes:
        return domain_axes[name].kind
    if name.startswith(layout_axis("")):
        is_cotangent = name.startswith(layout_axis(EVERY_COTANGENT))
        return Kind.COTANGENT_LAYOUT if is_cotangent else Kind.LAYOUT
    if name in MODE_AXES:
        return Kind.MODE
    if name == CONFIG:
        return Kind.CONFIG
    if name in (USED, values_axis(EVERY_COTANGENT)):
        return Kind.COTANGENT
    return Kind.SUBSET if name == SUBSET else Kind.VALUES


def layouts_of(call: CallSpec, slot: Slot) -> Sequence[str]:
    """Return the names of the layouts that a slot may be given."""
    spec, contract = slot.spec, call.operator.contract
    if spec.layouts is not None:
        return spec.layouts
    overwritten = (
        contract is not None
        and contract.in_place is call.operator.implementation
        and slot.name == next(iter(call.slots))
    )
    # Entries that share an address are equal, which would undo any structure in the values.
    structured = spec.pinned or spec.transform or (isinstance(spec, Indices) and spec.unique)
    if overwritten or structured or (isinstance(spec, Floats) and spec.symmetric):
        return [name for name in (*LAYOUTS, FAR) if name not in SELF_OVERLAPPING]
    return (*LAYOUTS, FAR)


def batchable(call: CallSpec) -> tuple[str, ...]:
    """Return the names of the tensors that vmap may add a batch axis to."""
    return tuple(name for name, slot in call.slots.items() if slot.role == "argument")


def subsets(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return by label each proper subset of a few names. Of many, take or leave out one."""
    sizes = range(1, len(names)) if len(names) <= _MOST_FOR_ALL_SUBSETS else (1, len(names) - 1)
    groups = [group for size in sizes for group in combinations(names, size)]
    return {_subset_label(group, names): group for group in groups}


def _subset_label(group: Sequence[str], names: Sequence[str]) -> str:
    if len(group) > 2:
        return "all but " + ", ".join(name for name in names if name not in group)
    return "only " + ", ".join(group)


def _shared_patterns(slots: Sequence[Slot]) -> list[str]:
    """Return the patterns that are worth giving to all floating inputs at once."""
    specs = [slot.spec for slot in slots if isinstance(slot.spec, Floats)]
    if len(specs) < 2:
        return []
    patterns = [*floats.PATTERNS, EQUAL]
    if any(isinstance(spec, Initial) for spec in specs):
        patterns.append(floats.MOVED)
    if len([spec for spec in specs if isinstance(spec, Positive)]) > 1:
        patterns += floats.SIGNED_PATTERNS
    return patterns


def all_axes(call: CallSpec, outputs: Sequence[str]) -> dict[str, Axis]:
    """Return every choice of a call by name, given the names of its differentiable outputs."""
    axes = {
        name: axis
        for name, axis in call.draw.axes.items()
        if axis.others and axis.kind != Kind.ASSUMPTION
    }

    def add(name: str, plain: Label, labels: Sequence[Label]) -> None:
        if others := tuple(label for label in dict.fromkeys(labels) if label not in (plain, FAR)):
            axes[name] = Axis(name, axis_kind({}, name), plain, others)

    slots = list(call.slots.values())
    for slot in slots:
        layouts = [name for name in layouts_of(call, slot) if name != EXACT]
        if unknown := [name for name in layouts if name not in (*LAYOUTS, FAR)]:
            raise UsageError(f"unknown layout {unknown[0]!r}; list some of {', '.join(LAYOUTS)}")
        add(layout_axis(slot.name), CONTIGUOUS, layouts)
        add(values_axis(slot.name), floats.NORMAL, patterns_of(slot.spec))
    add(layout_axis(EVERY_INPUT), CONTIGUOUS, LAYOUTS)
    add(values_axis(EVERY_INPUT), floats.NORMAL, _shared_patterns(slots))
    add(SUBSET, ALL, list(subsets(call.differentiable)))
    if outputs:
        patterns = [*floats.COTANGENT_PATTERNS, *call.draw.cotangent_extremes]
        add(values_axis(EVERY_COTANGENT), floats.NORMAL, patterns)
        add(USED, ALL, list(subsets(outputs[:MOST_VARIED_OUTPUTS])))
        separately = outputs[:_MOST_LAID_OUT_OUTPUTS] if len(outputs) > 1 else []
        for tensor in (EVERY_COTANGENT, *map(cotangent_of, separately)):
            add(layout_axis(tensor), CONTIGUOUS, [name for name in LAYOUTS if name != EXACT])
    return axes


def require_known(recipe: Recipe, specify: Specify, op: str) -> None:
    """Raise `UsageError` if the recipe has a choice that the operator named `op` never offers.

    A misspelt one would pass for the plain case. One that a neighbouring call offers is accepted.
    """
    unknown = dict(recipe.choices.items() - (EXAMPLE | IN_FLOAT32).items())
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
        MODE: MODES,
        BATCHED: tuple(subsets(batchable(call))),
        BATCH_AXIS: tuple(BATCH_POSITIONS),
        MAPPED: (THE_GRADIENT,),
        SUBSET: tuple(subsets(call.differentiable)),
        layout_axis(EVERY_INPUT): layouts,
        layout_axis(EVERY_COTANGENT): layouts,
        values_axis(EVERY_INPUT): (
            *floats.PATTERNS,
            *floats.SIGNED_PATTERNS,
            EQUAL,
            floats.MOVED,
        ),
        values_axis(EVERY_COTANGENT): (*floats.COTANGENT_PATTERNS, *EXTREMES),
    }
    for slot in call.slots.values():
        offered[layout_axis(slot.name)] = layouts
        offered[values_axis(slot.name)] = (*patterns_of(slot.spec), *any_values)
    if name.startswith(values_axis("")) and name in offered and floats.bound_of(str(label)):
        return True
    # The outputs have no names before the kernel has run.
    if name.startswith(layout_axis(cotangent_of("output"))):
        return label in layouts
    if name == CONFIG:
        return re.fullmatch(r"config [1-9]\d*", str(label)) is not None
    if name == USED:
        return str(label).startswith(("only output", "all but output"))
    return label in offered.get(name, ())
