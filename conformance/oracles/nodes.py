"""Each hand-written backward of a call, held alone against its own forward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import is_inexact, roundoff, widen
from conformance.execution.dispatch import Interceptor, as_plain
from conformance.execution.function import Function
from conformance.execution.graph import FunctionCall, function_calls, node_name, nodes_behind
from conformance.execution.isolation import seed_generators
from conformance.execution.torch_function import NonLeaf
from conformance.frameworks.adapter import Bridge
from conformance.oracles.differences import flat, step_scales, unflat
from conformance.oracles.numerical import signed_noise
from conformance.oracles.primitives import STEPPING
from conformance.oracles.sources import Point
from conformance.subclasses import example_values, is_opaque, wrap_of
from conformance.trees import Tensors, leaves, map_leaves, tensors_among

_MOST_CALLS = 3  # of one Function
_COARSEST = 1e-3  # relative error of a backward that is still taken for the derivative
_DIFFERENCE_ERROR = 1000  # squared steps: what truncation and rounding may leave in one difference
_CLOSER = 1000  # times, to autograd's gradient of the forward than to the derivative


class _Kind(Enum):
    DERIVATIVE = auto()
    SURROGATE = auto()  # it passes a gradient where the forward is flat, or alters an identity's
    STOPPED = auto()  # it is what autograd makes of the forward, in which a gradient is stopped
    ATTACHED = auto()  # it gives a fixed gradient to an input that the forward ignores, as a loss
    OTHER = auto()


def behind_other_formulas(function: Function, point: Point, is_gross: bool) -> set[str]:
    """The inputs whose gradient passes a backward that is neither derivative nor surrogate.

    The others can be wrong only through a surrogate, or through a `detach` among stock nodes.
    One difference sees only a gross error, so for a slight one it clears no derivative.
    """
    with function_calls() as calls:
        outputs, pullback = function.vjp(function.copies(point.inputs), point.wrt)
    if _has_native(outputs):
        return set(point.wrt)  # it cannot be called alone
    reached: set[int] = set()
    for kind in {each.function for each in calls} - {NonLeaf}:
        if kind.__module__.startswith("torch.distributions."):
            continue  # as stock as the samplers that have a node in C++
        own = [each for each in calls if each.function is kind and _is_handwritten(each)]
        if not own:
            continue
        with ExitStack() as stack:
            for scope in pullback.scopes:  # it may read parameters that it is not given
                stack.enter_context(scope())
            kinds = {_kind(each, function.device) for each in own[-_MOST_CALLS:]}
        if _Kind.OTHER in kinds or not (is_gross or kinds - {_Kind.DERIVATIVE}):
            reached |= {id(source) for each in own for source in each.sources}
    return {name for name, source in pullback.sources.items() if id(source) in reached}


def is_stock(function: Function, point: Point) -> bool:
    """Whether autograd derives the whole gradient, with no hand-written backward."""
    with function_calls() as calls:
        outputs, _ = function.vjp(function.copies(point.inputs), point.wrt)
    is_own = any(each.function is not NonLeaf and _is_handwritten(each) for each in calls)
    return not is_own and not _has_native(outputs)


def _has_native(outputs: Tensors) -> bool:
    return any("CppNode" in node_name(node) for node in nodes_behind(outputs.values()))


def _is_handwritten(call: FunctionCall) -> bool:
    start = call.arguments[0] if call.function is Bridge else None
    return not start or start.adapter.has_own_rules(start.arguments)


def _kind(call: FunctionCall, device: str) -> _Kind:
    # A subclass may refuse any of our own arithmetic on it.
    has_opaque = any(map(is_opaque, tensors_among(call.arguments)))
    with suppress(Raised), users_code(Stage.FORWARD) if has_opaque else nullcontext():
        kinds = set(_kinds_by_input(call, device))
        # A learnt step size has a surrogate too, though the output does move with it.
        return _Kind.SURROGATE if _Kind.SURROGATE in kinds else max(kinds, key=lambda k: k.value)
    return _Kind.OTHER


def _kinds_by_input(call: FunctionCall, device: str) -> Iterator[_Kind]:
    yield _Kind.DERIVATIVE
    for name, tensor in leaves(call.arguments):
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.numel():
            point = (tensor if is_opaque(tensor) else example_values(tensor)).detach()
            if point.layout != torch.strided:
                yield _Kind.OTHER
                continue
            watcher = _Quantising()
            with nullcontext() if is_opaque(tensor) else watcher.active():
                kind = _along(call, name, point, device)
            # The largest entries set a quantiser's scale, so it is flat only in the others.
            if kind is _Kind.OTHER and watcher.is_seen:
                is_flat = _along(call, name, point, device, is_small_only=True) is _Kind.SURROGATE
                kind = _Kind.SURROGATE if is_flat else kind
            yield kind


class _Quantising(Interceptor):
    """Notes whether real numbers are rounded to whole ones, or to a single byte."""

    is_counting, stays_local, is_seen = False, True, False

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        if name == "_to_copy" and torch.is_tensor(args[0]) and args[0].is_floating_point():
            self.is_seen |= result.itemsize == 1 and result.dtype != torch.bool
        self.is_seen |= name.rstrip("_") in STEPPING
        return result


def _is_packed(tensor: torch.Tensor) -> bool:
    """Such as a quantised one. Arithmetic, and even `clone`, may turn it into a plain tensor."""
    return hasattr(tensor, "__tensor_flatten__")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if _is_packed(tensor) else tensor.clone()


def _line_through(
    point: Any, step: float, is_small_only: bool
) -> tuple[torch.Tensor, Callable[[float], torch.Tensor]]:
    """A flat direction, and the points along it. A packed tensor moves by its floating parts."""
    if not _is_packed(point):
        scales = step_scales(point)
        scales = scales.where(scales <= scales.median(), 0) if is_small_only else scales
        direction = scales * signed_noise(scales, 1)
        return direction, lambda far: (point + far * unflat(direction, point)).to(point.dtype)

    def moved(far: float) -> torch.Tensor:
        with users_code(Stage.FORWARD):
            names, context = point.__tensor_flatten__()
            parts = {name: getattr(point, name) for name in names}
            parts |= {k: v.detach() * (1 + far) for k, v in parts.items() if is_inexact(v.dtype)}
            return point.__tensor_unflatten__(parts, context, point.size(), point.stride())

    with users_code(Stage.FORWARD):
        return flat(widen(moved(step) - moved(-step))) / (2 * step), moved


def _along(
    call: FunctionCall, name: str, point: torch.Tensor, device: str, is_small_only: bool = False
) -> _Kind:
    """One central difference, along a random direction of one argument."""
    own = call.function.apply

    def run(value: torch.Tensor, apply: Callable[..., Any]) -> torch.Tensor:
        def fresh(key: str, leaf: Any) -> Any:
            if key != name:
                return _copy(leaf) if isinstance(leaf, torch.Tensor) else leaf
            wrap = wrap_of(leaf)
            return wrap(_copy(value)) if wrap else _copy(value)

        arguments = map_leaves(fresh, call.arguments)
        seed_generators(0, device)
        with users_code(Stage.FORWARD, device):
            result = apply(*arguments)
        outputs = [each for _, each in leaves(result) if isinstance(each, torch.Tensor)]
        with users_code(Stage.FORWARD, device):
            tracked = [each for each in outputs if each.requires_grad]
            vectors = [flat(widen(as_plain(e) if wrap_of(e) else e)) for e in tracked]
        return torch.cat([flat(widen(value))[:0], *vectors])

    def gradient(at: torch.Tensor, cotangent: torch.Tensor, apply: Any = own) -> torch.Tensor:
        source = _copy(at).detach().requires_grad_()
        outputs = run(source, apply)
        with users_code(Stage.BACKWARD, device):
            (outputs @ cotangent).backward(inputs=[source])
        return flat(widen(torch.zeros_like(at) if source.grad is None else source.grad))

    def claimed(cotangent: torch.Tensor) -> float:
        return (gradient(point, cotangent) @ direction).item()

    step = roundoff(point.dtype) ** (1 / 3)
    direction, moved = _line_through(point, step, is_small_only)
    ahead, centre, behind, *close = (
        run(moved(way * step).requires_grad_(), own).detach()
        for way in (1, 0, -1, step**0.5, -(step**0.5))
    )
    if any(each.shape != centre.shape for each in (ahead, behind, *close)):
        return _Kind.OTHER
    # An entry that moves to one side only is on a step or a kink.
    is_smooth = (ahead + behind - 2 * centre).abs() <= (ahead - behind).abs() / 8
    is_flat = (torch.stack([ahead, behind, *close]) == centre).any(0)
    slopes = (ahead - behind) / (2 * step)
    noise = signed_noise(slopes, 2).double()
    if is_flat.all() and claimed(0 * noise):
        return _Kind.ATTACHED
    moving = noise * (is_smooth & ~is_flat)
    true, got = (moving @ slopes.nan_to_num()).item(), claimed(moving)
    size = (moving * slopes).nan_to_num().norm().item()
    # A reversible block recomputes what autograd would have recorded, a `detach` inside included.
    if abs(got - true) > _DIFFERENCE_ERROR * step**2 * size:
        with suppress(Raised):
            recorded = gradient(point, moving, partial(_recorded, call.function)) @ direction
            if abs(got - recorded.item()) < abs(got - true) / _CLOSER:
                return _Kind.STOPPED
    allowed = min(max(16 * step, 1e-4), _COARSEST) * size
    if abs(got - true) <= allowed:
        # In a tail the forward is flat to rounding, and a true slope is next to nothing.
        passes = abs(claimed(noise * is_flat)) > step**1.5 * (centre * is_flat).norm().item()
        return _Kind.SURROGATE if passes else _Kind.DERIVATIVE
    is_identity = centre.shape == direction.shape and torch.equal(centre, flat(widen(point)))
    if is_identity and (got * true < 0 or _gates(gradient, point)):
        return _Kind.SURROGATE
    return _Kind.OTHER


class _AlwaysRecording(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func.__name__ == "_set_grad_enabled" else func(*args, **kwargs or {})


def _recorded(function: Any, *arguments: Any) -> Any:
    """A Function's forward as plain code, which autograd differentiates itself."""
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    with function_calls() as inner, _AlwaysRecording():
        result = function.forward(*[FunctionCtx()] * takes_context, *arguments)
    return () if inner else result  # another hand-written backward would vouch for nothing


def _gates(gradient: Callable[..., torch.Tensor], point: torch.Tensor) -> bool:
    """Whether an identity's backward stops or clips entries by their values, wherever they lie.

    A lost tail stays in its place when the values move, and a factor lets no entry pass whole.
    """
    values = flat(widen(point))
    cotangent = signed_noise(values, 3).to(point.dtype.to_real()).double()

    def shares(values: torch.Tensor, cotangent: torch.Tensor) -> torch.Tensor:
        return gradient(unflat(values, point).to(point.dtype), cotangent) / cotangent

    own, moved = shares(values, cotangent), shares(values.roll(1), cotangent.roll(1))
    passes_small = bool((shares(values / 2**10, cotangent / 2**20) == 1).all())
    only_lessens = bool(0 <= own.min() <= own.max() <= 1)
    return passes_small and only_lessens and torch.allclose(own.roll(1), moved)
