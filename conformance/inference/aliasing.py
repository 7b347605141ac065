"""One tensor in two places of a call, and two tensors where the example passes one."""

from dataclasses import replace
from itertools import combinations

from conformance.declaration.draw import Draw, Kind
from conformance.declaration.specs import Floats, Spec
from conformance.generator.axes import ALIASING

_MOST_PAIRS = 3
_LIMITS = ("shape", "low", "high", "zeros", "constant", "symmetric", "transform", "pinned", "dtype")


def vary_aliasing(draw: Draw, places: dict[str, Spec]) -> dict[str, Spec]:
    """`places` holds the spec of each tensor argument. One spec is one tensor."""
    floats = {name: each for name, each in places.items() if isinstance(each, Floats)}
    forms: dict[str, dict[str, Spec]] = {"as in the example": {}}
    for (first, ours), (second, theirs) in combinations(list(floats.items())[:8], 2):
        if ours is theirs:
            forms[f"`{second}` is not `{first}`"] = {second: replace(ours)}
        elif len(forms) <= _MOST_PAIRS and _are_alike(ours, theirs):
            forms[f"`{second}` is `{first}`"] = {second: ours}
    return places | draw.option(ALIASING, forms, kind=Kind.ALIASING) if len(forms) > 1 else places


def _are_alike(first: Floats, second: Floats) -> bool:
    if first.example is None or second.example is None or first.pinned:
        return False
    is_same = all(getattr(first, each) == getattr(second, each) for each in _LIMITS)
    ours, theirs = first.example, second.example
    return is_same and (ours.dtype, ours.device) == (theirs.dtype, theirs.device)
