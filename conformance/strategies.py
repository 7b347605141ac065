"""These Hypothesis strategies draw the generator's calls and tensors for your own `@given` tests.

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
# A departure from the plain case picks a kind of choice, a choice of that kind, and its label.
_Departure = tuple[int, int, int]


def calls(
    domain: Domain | DomainFunction,
    *,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | str = "cpu",
    max_elements: int = 2**14,
) -> strategies.SearchStrategy[dict[str, Any]]:
    """Return a strategy for keyword arguments, with at most `max_elements` in each tensor.

    Some or all of the floating tensors that are not constant require a gradient.
    """
    if not callable(domain):
        raise UsageError(f"domain must be a Domain, not {type(domain).__name__}")
    operator = Operator("calls", dict, domain=domain)
    return cases(operator, parse_dtype(dtype), require_device(device), max_elements).map(_arguments)


def tensors(
    spec: Spec | str = "... n",
    *,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | str = "cpu",
    max_elements: int = 2**14,
) -> strategies.SearchStrategy[torch.Tensor]:
    """Return a strategy for tensors of one spec, in any layout. They require no gradient."""
    spec = Floats(spec) if isinstance(spec, str) else spec
    if not isinstance(spec, Spec):
        raise UsageError(f"spec must be a shape pattern, Floats, Indices or Mask, not {spec!r:.60}")
    shape = "... n" if spec.shape is None else spec.shape
    domain = Domain(tensor=replace(spec, shape=shape, optional=False))
    drawn = calls(domain, dtype=dtype, device=device, max_elements=max_elements)
    return drawn.map(lambda call: call["tensor"].detach())


def cases(
    operator: Operator,
    dtype: torch.dtype,
    device: str,
    max_elements: int,
    varies_cotangents: bool = False,
) -> strategies.SearchStrategy[Case]:
    """Return a strategy for an operator's cases, each a few departures from the plain one."""
    outputs = ["output"] if varies_cotangents else []

    def build(recipe: Recipe) -> Case | None:
        with suppress(OutsideDomain), torch.random.fork_rng([]), our_code():
            call = specify_call(operator, recipe, dtype, device)
            return case_of(call) if call.largest <= max_elements else None
        return None

    def departed(seed: int, departures: list[_Departure]) -> Case:
        case = build(Recipe(seed)) or reject()
        for departure in departures:  # one that makes no valid call is left out
            case = build(_with_departure(case, outputs, departure)) or case
        return case

    if build(Recipe(0)) is None:
        raise UsageError(f"the domain has no plain call of at most {max_elements} elements")
    pick = strategies.integers(0, 255)
    departures = strategies.lists(strategies.tuples(pick, pick, pick), max_size=_MOST_DEPARTURES)
    return strategies.builds(departed, strategies.integers(0, 2**31), departures)


def _with_departure(case: Case, outputs: list[str], departure: _Departure) -> Recipe:
    """Return the case's recipe with one more choice. Picks of zero change its first extent."""
    kind_pick, axis_pick, label_pick = departure
    axes = all_axes(case.call, outputs).values()
    kinds = sorted({axis.kind for axis in axes}, key=lambda kind: (kind != Kind.EXTENT, kind))
    candidates = [axis for axis in axes if axis.kind == kinds[kind_pick % len(kinds)]]
    chosen = candidates[axis_pick % len(candidates)]
    return case.recipe.choosing({chosen.name: chosen.others[label_pick % len(chosen.others)]})


def _arguments(case: Case) -> dict[str, Any]:
    inputs = {
        name: tensor.requires_grad_(name in case.wrt) for name, tensor in place_inputs(case).items()
    }
    return case.call.arguments(inputs)
