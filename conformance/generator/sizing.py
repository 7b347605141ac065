"""Plain cases of a wanted size, for timing."""

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import Kind, OutsideDomain
from conformance.declaration.operator import Operator
from conformance.generator.call import specify_call
from conformance.generator.case import Case, build_case
from conformance.generator.recipe import Recipe

_MOST_DOUBLINGS = 24.0
_BISECTIONS = 16


def case_of_size(operator: Operator, device: str, dtype: torch.dtype, elements: int) -> Case | None:
    """Return the plain case with all extents scaled alike, to about this many elements.

    Return None if the domain has no call within a factor of two of it.
    """
    plain = best = specify_call(operator, Recipe(0), dtype, device)
    extents = [axis for axis in plain.draw.axes.values() if axis.kind == Kind.EXTENT]
    low, high = -_MOST_DOUBLINGS, _MOST_DOUBLINGS
    for _ in range(_BISECTIONS):
        exponent = (low + high) / 2
        choices = {axis.name: max(1, round(int(axis.plain) * 2**exponent)) for axis in extents}
        try:
            # Shapes alone are wanted, and a domain's modules may be vast at this scale.
            with torch.device("meta"):
                scaled = specify_call(operator, Recipe(0, choices), dtype, device)
        except (OutsideDomain, Raised):
            low, high = (low, exponent) if exponent > 0 else (exponent, high)
            continue
        if abs(scaled.largest - elements) < abs(best.largest - elements):
            best = scaled
        low, high = (exponent, high) if scaled.largest < elements else (low, exponent)
    if not elements / 2 <= best.largest <= elements * 2:
        return None
    try:
        return build_case(operator, best.recipe, dtype, device)
    except OutsideDomain:
        return None
