"""Each hand-written backward of a call, held alone against its own forward."""

from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import roundoff, widen
from conformance.execution.function import Function
from conformance.execution.graph import FunctionCall, function_calls, node_name, nodes_behind
from conformance.execution.isolation import seed_generators
from conformance.execution.torch_function import NonLeaf
from conformance.oracles.differences import flat, step_scales, unflat
from conformance.oracles.numerical import signed_noise
from conformance.oracles.sources import Point
from conformance.trees import leaves, map_leaves

_MOST_CALLS = 3  # of one Function
_COARSEST = 1e-3  # relative error of a backward that is still taken for the derivative


class _Kind(Enum):
    DERIVATIVE = auto()
    SURROGATE = auto()  # it passes a gradient where the forward is flat, or reverses an identity's
    OTHER = auto()


def behind_other_formulas(function: Function, point: Point, is_gross: bool) -> set[str]:
    """The inputs whose gradient passes a backward that is neither derivative nor surrogate.

    The others can be wrong only through a surrogate, or through a `detach` among stock nodes.
    One difference sees only a gross error, so for a slight one it clears no derivative.
    """
    with function_calls() as calls:
        outputs, pullback = function.vjp(function.copies(point.inputs), point.wrt)
    if any("CppNode" in node_name(node) for node in nodes_behind(outputs.values())):
        return set(point.wrt)  # it cannot be called alone
    reached: set[int] = set()
    for kind in {each.function for each in calls} - {NonLeaf}:
        own = [each for each in calls if each.function is kind]
        kinds = {_kind(each, function.device) for each in own[-_MOST_CALLS:]}
        if _Kind.OTHER in kinds or not (is_gross or _Kind.SURROGATE in kinds):
            reached |= {id(source) for each in own for source in each.sources}
    return {name for name, source in pullback.sources.items() if id(source) in reached}


def _kind(call: FunctionCall, device: str) -> _Kind:
    with suppress(Raised):
        kinds = set(_kinds_by_input(call, device))
        # A learnt step size has a surrogate too, though the output does move with it.
        return _Kind.SURROGATE if _Kind.SURROGATE in kinds else max(kinds, key=lambda k: k.value)
    return _Kind.OTHER


def _kinds_by_input(call: FunctionCall, device: str) -> Iterator[_Kind]:
    yield _Kind.DERIVATIVE
    for name, tensor in leaves(call.arguments):
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.numel():
            yield _along(call, name, tensor.detach(), device)


def _along(call: FunctionCall, name: str, point: torch.Tensor, device: str) -> _Kind:
    """One central difference, along a random direction of one argument."""

    def run(value: torch.Tensor) -> torch.Tensor:
        def fresh(key: str, leaf: Any) -> Any:
            leaf = value if key == name else leaf
            return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

        arguments = map_leaves(fresh, call.arguments)
        seed_generators(0, device)
        with users_code(Stage.FORWARD, device):
            result = call.function.apply(*arguments)
        outputs = [each for _, each in leaves(result) if isinstance(each, torch.Tensor)]
        vectors = [flat(widen(each)) for each in outputs if each.requires_grad]
        return torch.cat([flat(widen(value))[:0], *vectors])

    def claimed(cotangent: torch.Tensor) -> float:
        source = point.clone().requires_grad_()
        total = run(source) @ cotangent
        with users_code(Stage.BACKWARD, device):
            total.backward(inputs=[source])
        return 0.0 if source.grad is None else (flat(widen(source.grad)) @ direction).item()

    step, scales = roundoff(point.dtype) ** (1 / 3), step_scales(point)
    direction = scales * signed_noise(scales, 1)
    ahead, centre, behind, *close = (
        run(
            (point + way * step * unflat(direction, point)).to(point.dtype).requires_grad_()
        ).detach()
        for way in (1, 0, -1, step**0.5, -(step**0.5))
    )
    if any(each.shape != centre.shape for each in (ahead, behind, *close)):
        return _Kind.OTHER
    # An entry that moves to one side only is on a step or a kink.
    is_smooth = (ahead + behind - 2 * centre).abs() <= (ahead - behind).abs() / 8
    is_flat = (torch.stack([ahead, behind, *close]) == centre).any(0)
    slopes = (ahead - behind) / (2 * step)
    noise = signed_noise(slopes, 2).double()
    moving = noise * (is_smooth & ~is_flat)
    true, got = (moving @ slopes.nan_to_num()).item(), claimed(moving)
    allowed = min(max(16 * step, 1e-4), _COARSEST) * (moving * slopes).nan_to_num().norm().item()
    if abs(got - true) <= allowed:
        # In a tail the forward is flat to rounding, and a true slope is next to nothing.
        passes = abs(claimed(noise * is_flat)) > step**1.5 * (centre * is_flat).norm().item()
        return _Kind.SURROGATE if passes else _Kind.DERIVATIVE
    is_identity = centre.shape == direction.shape and torch.equal(centre, flat(widen(point)))
    return _Kind.SURROGATE if is_identity and got * true < 0 else _Kind.OTHER
