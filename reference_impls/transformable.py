"""Forward mode, `vmap` and `torch.func` for an operator that has only a backward.

A backward is linear in its cotangent, so differentiating it by the cotangent gives the forward
derivative. A batch is a loop. Each such rule is again a plain differentiable function, and goes
through the same `_Lifted`, so the transforms compose to any depth.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from conformance.execution.wrapping import FlatCall

Implementation = TypeVar("Implementation", bound=Callable[..., Any])
Plain = Callable[..., tuple[Tensor, ...]]


def transformable(fn: Implementation, in_place: bool = False) -> Implementation:
    """Outside a transform it is `fn` itself. Inside one, its outputs are never views."""

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active():
            return fn(*args, **kwargs)
        flat = FlatCall(fn, args, kwargs)
        tensors = flat.tensors
        if not any(map(_is_transformed, tensors.values())):
            return fn(*args, **kwargs)

        def plain(*given: Tensor) -> tuple[Tensor, ...]:
            return flat.run({at: each.clone() for at, each in zip(tensors, given, strict=True)})

        first, *others = tensors.values()
        result = flat.rebuild(_Lifted.apply(plain, first.clone() if in_place else first, *others))
        return first.copy_(result) if in_place else result

    return cast(Implementation, call)


def transformable_in_place(fn: Implementation) -> Implementation:
    """For one that overwrites and returns its first tensor."""
    return transformable(fn, in_place=True)


def _is_transformed(tensor: Tensor) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_wrapped or forward_ad.unpack_dual(tensor).tangent is not None


class _Lifted(torch.autograd.Function):
    @staticmethod
    def forward(plain: Plain, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.detach().clone() for each in plain(*(e.detach() for e in tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.plain, *tensors = inputs
        ctx.is_floating = [each.is_floating_point() or each.is_complex() for each in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        tensors, given = ctx.saved_tensors, _given(cotangents)
        wrt = [at for at, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        rule = partial(_vjp, ctx.plain, wrt, list(given))
        gradients = dict(zip(wrt, _Lifted.apply(rule, *tensors, *given.values()), strict=True))
        return None, *map(gradients.get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        given = _given(tangents[1:])
        # Torch switches forward mode off in here, and an outer level would then see a constant.
        with forward_ad._set_fwd_grad_enabled(True):
            tensors = [forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors]
            found = _Lifted.apply(partial(_jvp, ctx.plain, list(given)), *tensors, *given.values())
        return tuple(e if has else None for e, has in zip(found, ctx.is_floating, strict=True))

    @staticmethod
    def vmap(info: Any, axes: Any, plain: Plain, *tensors: Tensor) -> Any:
        pairs = list(zip(tensors, axes[1:], strict=True))
        members = [
            _Lifted.apply(plain, *(e if axis is None else e.select(axis, at) for e, axis in pairs))
            for at in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*members, strict=True))), 0


def _given(tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {at: each for at, each in enumerate(tensors) if each is not None}


def _variables(tensors: Sequence[Tensor], wrt: Sequence[int]) -> list[Tensor]:
    """Each a node of its own, even if one tensor is passed twice."""
    return [
        (e.clone() if e.requires_grad else e.detach().requires_grad_()) if at in wrt else e
        for at, e in enumerate(tensors)
    ]


def _pull(outputs: Sequence[Tensor], inputs: list[Tensor], seeds: Sequence[Tensor]) -> Any:
    live = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if y.requires_grad]
    if not live or not inputs:
        return tuple(map(torch.zeros_like, inputs))
    roots, seeds = zip(*live, strict=True)
    return torch.autograd.grad(roots, inputs, seeds, create_graph=True, materialize_grads=True)


@torch.enable_grad()
def _vjp(plain: Plain, wrt: list[int], used: list[int], *given: Tensor) -> tuple[Tensor, ...]:
    count = len(given) - len(used)
    inputs = _variables(given[:count], wrt)
    outputs = plain(*inputs)
    return _pull([outputs[at] for at in used], [inputs[at] for at in wrt], given[count:])


@torch.enable_grad()
def _jvp(plain: Plain, wrt: list[int], *given: Tensor) -> tuple[Tensor, ...]:
    count = len(given) - len(wrt)
    inputs = _variables(given[:count], wrt)
    outputs = plain(*inputs)
    seeds = [torch.zeros_like(each, requires_grad=each.requires_grad) for each in outputs]
    gradients = _pull(outputs, [inputs[at] for at in wrt], seeds)
    found = iter(_pull(gradients, [each for each in seeds if each.requires_grad], given[count:]))
    return tuple(next(found) if each.requires_grad else each for each in seeds)
