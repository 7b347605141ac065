"""Each hand-written backward of a call, compared alone with its own forward.

A gradient that is not the derivative may be meant so, as a straight-through estimator is. The kind
of each backward decides whether such a declaration is offered.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from enum import IntEnum, auto
from functools import partial
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import is_inexact, roundoff
from conformance.execution.dispatch import as_plain
from conformance.execution.function import Function
from conformance.execution.graph import FunctionCall, function_calls, node_name, nodes_behind
from conformance.execution.isolation import seed_generators
from conformance.execution.torch_function import NonLeaf
from conformance.frameworks.adapter import Bridge
from conformance.oracles.choices import ChoiceRecorder, Chosen
from conformance.oracles.differences import as_vector, step_scales, unflat
from conformance.oracles.numerical import signed_noise
from conformance.oracles.sources import Point
from conformance.subclasses import example_values, is_opaque, wrap_of
from conformance.trees import Tensors, leaves, map_leaves, tensors_among

_MOST_CALLS = 3  # of one Function
_MOST_BEND = 1 / 8  # of an entry's change over both steps; with more, it is on a kink or a jump
# The relative error of a backward that is still taken for the derivative, and its bounds.
_DERIVATIVE_STEPS, _FINEST, _COARSEST = 16, 1e-4, 1e-3
_DIFFERENCE_ERROR = 1000  # squared steps: what truncation and rounding may leave in one difference
_CLOSER = 1000  # times, to autograd's gradient of the forward than to the derivative
_SMALL_VALUES, _SMALL_COTANGENTS = 2**-10, 2**-20  # factors that bring both below any threshold


class _Kind(IntEnum):
    """What a backward computes. A Function has the greatest kind that any of its inputs shows."""

    DERIVATIVE = auto()
    STOPPED = auto()  # it is what autograd makes of the forward, in which a gradient is stopped
    ATTACHED = auto()  # it gives a fixed gradient to an input that the forward ignores, as a loss
    OTHER = auto()
    # It passes a gradient where the forward is flat, or alters an identity's. It outranks OTHER,
    # since a learnt step size has a surrogate too, though the output does move with it.
    SURROGATE = auto()


def behind_other_formulas(function: Function, point: Point, is_gross: bool) -> set[str]:
    """Return the inputs whose gradient passes a backward that is neither derivative nor surrogate.

    The others can be wrong only through a surrogate, or through a `detach` among stock nodes.
    One difference sees only a gross error, so for a slight one it clears no derivative.
    """
    with function_calls() as calls:
        outputs, pullback = function.vjp(function.copies(point.inputs), point.wrt)
    if _has_native_node(outputs):
        return set(point.wrt)  # it cannot be called alone
    handwritten = [call for call in calls if _is_handwritten(call)]
    suspects: set[int] = set()
    for autograd_function in {call.function for call in handwritten}:
        if autograd_function.__module__.startswith("torch.distributions."):
            continue  # as stock as the samplers that have a node in C++
        own_calls = [call for call in handwritten if call.function is autograd_function]
        with ExitStack() as stack:
            for scope in pullback.scopes:  # it may read parameters that it is not given
                stack.enter_context(scope())
            kinds = {_kind_of_call(call, function.device) for call in own_calls[-_MOST_CALLS:]}
        if _Kind.OTHER in kinds or (kinds == {_Kind.DERIVATIVE} and not is_gross):
            suspects |= {id(source) for call in own_calls for source in call.sources}
    return {name for name, source in pullback.sources.items() if id(source) in suspects}


def is_stock(function: Function, point: Point) -> bool:
    """Return whether autograd derives the whole gradient, with no hand-written backward."""
    with function_calls() as calls:
        outputs, _ = function.vjp(function.copies(point.inputs), point.wrt)
    return not any(map(_is_handwritten, calls)) and not _has_native_node(outputs)


def _has_native_node(outputs: Tensors) -> bool:
    return any("CppNode" in node_name(node) for node in nodes_behind(outputs.values()))


def _is_handwritten(call: FunctionCall) -> bool:
    if call.function is Bridge:
        start = call.arguments[0]
        return start.adapter.has_own_rules(start.arguments)
    return call.function is not NonLeaf


def _kind_of_call(call: FunctionCall, device: str) -> _Kind:
    # A subclass may refuse any of our own arithmetic on it.
    has_opaque = any(map(is_opaque, tensors_among(call.arguments)))
    with suppress(Raised), users_code(Stage.FORWARD) if has_opaque else nullcontext():
        kinds = [
            _kind_for_argument(call, name, leaf, device)
            for name, leaf in leaves(call.arguments)
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf.numel()
        ]
        return max(kinds, default=_Kind.DERIVATIVE)
    return _Kind.OTHER


def _kind_for_argument(call: FunctionCall, name: str, tensor: torch.Tensor, device: str) -> _Kind:
    point = (tensor if is_opaque(tensor) else example_values(tensor)).detach()
    if point.layout != torch.strided:
        return _Kind.OTHER
    argument, recorder = _Argument(call, name, point, device), ChoiceRecorder(Chosen.ROUNDED)
    with nullcontext() if is_opaque(tensor) else recorder.active():
        kind = argument.kind(moves_largest=True)
    # The largest entries set a quantiser's scale, so it is flat only in the others.
    if kind is _Kind.OTHER and recorder.tape[Chosen.ROUNDED]:
        if argument.kind(moves_largest=False) is _Kind.SURROGATE:
            return _Kind.SURROGATE
    return kind


class _Argument:
    """One call of an autograd Function, as a function of one tensor, whose value is `point`."""

    def __init__(self, call: FunctionCall, name: str, point: torch.Tensor, device: str) -> None:
        self._call, self._name, self._point, self._device = call, name, point, device
        self._step = roundoff(point.dtype) ** (1 / 3)

    def kind(self, moves_largest: bool) -> _Kind:
        """Return the kind of the backward, by one central difference along a random direction."""
        point, step, apply = self._point, self._step, self._call.function.apply
        direction, point_at = _line_through(point, step, moves_largest)
        ahead, centre, behind, *close = (
            self._outputs(point_at(steps * step).requires_grad_(), apply).detach()
            for steps in (1, 0, -1, step**0.5, -(step**0.5))
        )
        if any(outputs.shape != centre.shape for outputs in (ahead, behind, *close)):
            return _Kind.OTHER
        is_smooth = (ahead + behind - 2 * centre).abs() <= _MOST_BEND * (ahead - behind).abs()
        is_flat = (torch.stack([ahead, behind, *close]) == centre).any(0)
        slopes = (ahead - behind) / (2 * step)
        noise = signed_noise(slopes, 2).double()

        def claimed(cotangent: torch.Tensor, apply: Callable[..., Any] = apply) -> float:
            return (self._gradient(point, cotangent, apply) @ direction).item()

        if is_flat.all() and claimed(torch.zeros_like(noise)):
            return _Kind.ATTACHED
        cotangent = noise.where(is_smooth & ~is_flat, 0)
        true, got = (cotangent @ slopes.nan_to_num()).item(), claimed(cotangent)
        error, size = abs(got - true), (cotangent * slopes).nan_to_num().norm().item()
        # A reversible block recomputes what autograd would have recorded, with any `detach` in it.
        if error > _DIFFERENCE_ERROR * step**2 * size:
            with suppress(Raised):
                recorded = claimed(cotangent, partial(_as_plain_code, self._call.function))
                if abs(got - recorded) < error / _CLOSER:
                    return _Kind.STOPPED
        if error <= min(max(_DERIVATIVE_STEPS * step, _FINEST), _COARSEST) * size:
            # In a tail the forward is flat to rounding, and a true slope is next to nothing.
            tail_slope = step**1.5 * (centre * is_flat).norm().item()
            passes_where_flat = abs(claimed(noise.where(is_flat, 0))) > tail_slope
            return _Kind.SURROGATE if passes_where_flat else _Kind.DERIVATIVE
        is_identity = centre.shape == direction.shape and torch.equal(centre, as_vector(point))
        if is_identity and (got * true < 0 or self._gates_by_value()):
            return _Kind.SURROGATE
        return _Kind.OTHER

    def _gates_by_value(self) -> bool:
        """Return whether an identity's backward stops or clips entries by their values alone.

        A lost tail stays in its place when the values move, and a factor lets no entry pass whole.
        """
        point, values = self._point, as_vector(self._point)
        cotangent = signed_noise(values, 3).to(point.dtype.to_real()).double()

        def passed_shares(values: torch.Tensor, cotangent: torch.Tensor) -> torch.Tensor:
            tensor = unflat(values, point).to(point.dtype)
            return self._gradient(tensor, cotangent, self._call.function.apply) / cotangent

        shares = passed_shares(values, cotangent)
        rolled = passed_shares(values.roll(1), cotangent.roll(1))
        of_small = passed_shares(values * _SMALL_VALUES, cotangent * _SMALL_COTANGENTS)
        only_lessens = bool(0 <= shares.min() <= shares.max() <= 1)
        moves_with_values = torch.allclose(shares.roll(1), rolled)
        return only_lessens and moves_with_values and bool((of_small == 1).all())

    def _outputs(self, value: torch.Tensor, apply: Callable[..., Any]) -> torch.Tensor:
        """Return, as one flat vector, the outputs that require a gradient."""

        def fresh(name: str, leaf: Any) -> Any:
            if name != self._name:
                return _copy(leaf) if isinstance(leaf, torch.Tensor) else leaf
            wrap = wrap_of(leaf)
            return wrap(_copy(value)) if wrap else _copy(value)

        arguments = map_leaves(fresh, self._call.arguments)
        seed_generators(0, self._device)
        with users_code(Stage.FORWARD, self._device):
            vectors = [
                as_vector(as_plain(output) if wrap_of(output) else output)
                for _, output in leaves(apply(*arguments))
                if isinstance(output, torch.Tensor) and output.requires_grad
            ]
        return torch.cat([as_vector(value)[:0], *vectors])

    def _gradient(
        self, value: torch.Tensor, cotangent: torch.Tensor, apply: Callable[..., Any]
    ) -> torch.Tensor:
        source = _copy(value).detach().requires_grad_()
        outputs = self._outputs(source, apply)
        with users_code(Stage.BACKWARD, self._device):
            (outputs @ cotangent).backward(inputs=[source])
        return as_vector(torch.zeros_like(value) if source.grad is None else source.grad)


def _line_through(
    point: Any, step: float, moves_largest: bool
) -> tuple[torch.Tensor, Callable[[float], torch.Tensor]]:
    """Return a flat direction, and a function from a distance to the point that far along it."""
    if not _is_packed(point):
        scales = step_scales(point)
        if not moves_largest:
            scales = scales.where(scales <= scales.median(), 0)
        direction = scales * signed_noise(scales, 1)
        shaped = unflat(direction, point)
        return direction, lambda distance: (point + distance * shaped).to(point.dtype)

    def with_floats_scaled(distance: float) -> torch.Tensor:
        with users_code(Stage.FORWARD):
            names, context = point.__tensor_flatten__()
            inner = {name: getattr(point, name) for name in names}
            for name, tensor in inner.items():
                if is_inexact(tensor.dtype):
                    inner[name] = tensor.detach() * (1 + distance)
            return point.__tensor_unflatten__(inner, context, point.size(), point.stride())

    with users_code(Stage.FORWARD):
        change = as_vector(with_floats_scaled(step) - with_floats_scaled(-step))
        return change / (2 * step), with_floats_scaled


def _is_packed(tensor: torch.Tensor) -> bool:
    """Return whether it is made of other tensors, as a quantised one is."""
    return hasattr(tensor, "__tensor_flatten__")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    # Arithmetic, and even `clone`, may turn a packed tensor into a plain one.
    return tensor if _is_packed(tensor) else tensor.clone()


def _as_plain_code(function: Any, *arguments: Any) -> Any:
    """Return what a Function's forward gives when autograd records it like any other code."""
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    context = [FunctionCtx()] if takes_context else []
    with function_calls() as inner, _AlwaysRecording():
        result = function.forward(*context, *arguments)
    return () if inner else result  # another hand-written backward would prove nothing


class _AlwaysRecording(TorchFunctionMode):
    """A mode in which `torch.no_grad` has no effect."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func.__name__ == "_set_grad_enabled" else func(*args, **kwargs or {})
