"""The generator as Hypothesis strategies, for your own `@given` tests.

A failing example shrinks towards the plain call: small, contiguous, with ordinary values.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from hypothesis import reject, strategies

from conformance.boundary import our_code
from conformance.declaration.domain import Domain, DomainFunction
from conformance.declaration.draw import Kind, OutsideDomain
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats, Spec
from conformance.devices import require_device
from conformance.dtypes import parse_dtype
from conformance.errors import UsageError
from conformance.execution.observation import place_inputs
from conformance.generator.axes import all_axes
from conformance.generator.call import specify_call
from conformance.generator.case import Case, case_of
from conformance.generator.recipe import Recipe

_MOST_DEPARTURES = 5
_Departure = tuple[int, int, int]  # picks a kind of axis, an axis of that kind, and a label


def calls(
    domain: Domain | DomainFunction,
    *,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | str = "cpu",
    max_elements: int = 2**14,
) -> strategies.SearchStrategy[dict[str, Any]]:
    """Keyword arguments. Some or all of the floating tensors that are not constant need a gradient.

    `max_elements` limits each tensor.
    """
    if not callable(domain):
        raise UsageError(f"domain must be a Domain, not {type(domain).__name__}")
    operator = Operator("calls", dict, domain=domain)
    kind, place = parse_dtype(dtype), require_device(device)

    def built(recipe: Recipe) -> Case | None:
        with suppress(OutsideDomain), torch.random.fork_rng([]), our_code():
            call = specify_call(operator, recipe, kind, place)
            return case_of(call) if call.largest <= max_elements else None
        return None

    def arguments(seed: int, departures: list[_Departure]) -> dict[str, Any]:
        case = built(Recipe(seed)) or reject()
        for departure in departures:
            case = built(_departing(case, departure)) or case
        placed = {name: each.tensor for name, each in place_inputs(case).items()}
        return case.call.arguments({k: v.requires_grad_(k in case.wrt) for k, v in placed.items()})

    if built(Recipe(0)) is None:
        raise UsageError(f"the domain has no plain call of at most {max_elements} elements")
    picks = strategies.tuples(*[strategies.integers(0, 255)] * 3)
    departures = strategies.lists(picks, max_size=_MOST_DEPARTURES)
    return strategies.builds(arguments, strategies.integers(0, 2**31), departures)


def tensors(
    spec: Spec | str = "... n",
    *,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | str = "cpu",
    max_elements: int = 2**14,
) -> strategies.SearchStrategy[torch.Tensor]:
    """Of one spec or shape pattern, in every layout and value pattern. None needs a gradient."""
    spec = Floats(spec) if isinstance(spec, str) else spec
    if not isinstance(spec, Spec):
        raise UsageError(f"spec must be a shape pattern, Floats, Indices or Mask, not {spec!r:.60}")
    shape = "... n" if spec.shape is None else spec.shape
    domain = Domain(tensor=replace(spec, shape=shape, optional=False))
    drawn = calls(domain, dtype=dtype, device=device, max_elements=max_elements)
    return drawn.map(lambda call: call["tensor"].detach())


def _departing(case: Case, departure: _Departure) -> Recipe:
    axes = all_axes(case.call, ()).values()
    kinds = sorted({each.kind for each in axes}, key=lambda kind: (kind != Kind.EXTENT, kind))
    alike = [each for each in axes if each.kind == kinds[departure[0] % len(kinds)]]
    axis = alike[departure[1] % len(alike)]
    return case.recipe.choosing({axis.name: axis.others[departure[2] % len(axis.others)]})
