"""`x[key]`, `x[key] = value` and its accumulating form."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Operator
from reference_impls.analytic import selection
from reference_impls.common import Scalar, unbroadcast, wide
from reference_impls.indexing import key_domains
from reference_impls.indexing.derivations import adding, overwriting
from reference_impls.indexing.keys import Key
from reference_impls.indexing.writing import accumulating, last_writers
from reference_impls.transformable import transformable, transformable_in_place

_operator = partial(Operator, family="indexing", order=2)


class Index(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Key) -> Tensor:
        ctx.key, ctx.shape = key, x.shape
        region = key.region(x)
        if not key.copies:
            return region
        # Detached, so that autograd does not take a rearranged copy for a view of something.
        return (key.arrange(region[key.indices]) if key.indices else region.clone()).detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        terms = wide(g) if ctx.key.indices else g
        dx = terms.new_zeros(ctx.shape)
        _add(dx, ctx.key, terms)
        return dx.to(g.dtype), None


@transformable
def index(x: Tensor, key: Any) -> Tensor:
    return Index.apply(x, Key(key, x))


def _add(x: Tensor, key: Key, value: Tensor) -> None:
    if key.indices:
        key.region(x).index_put_(key.indices, key.rows(value), accumulate=True)
    else:
        key.region(x).add_(key.rows(value))


def _write(x: Tensor, key: Key, rows: Tensor) -> None:
    if key.indices:
        key.region(x).index_put_(key.indices, rows)
    else:
        key.region(x).copy_(rows)


class SetItem(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Key, value: Tensor) -> Tensor:
        ctx.key, ctx.value_shape, ctx.lost = key, value.shape, ()
        rows = key.rows(value)
        if key.indices:
            winners, ctx.lost = last_writers(key.destinations(), prod(key.indexed_extents))
            if len(ctx.lost):
                # Every write to a destination now carries the winner's value.
                rows = rows.index_select(0, winners)
        _write(x, key, rows)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        key, dx, dvalue = ctx.key, None, None
        if ctx.needs_input_grad[0]:
            dx = g.clone()
            _write(dx, key, g.new_zeros(()))
        if ctx.needs_input_grad[2]:
            rows = key.region(g)[key.indices]
            if len(ctx.lost):
                rows.index_fill_(0, ctx.lost, 0)
            dvalue = unbroadcast(key.arrange(rows), ctx.value_shape)
        return dx, None, dvalue


@transformable_in_place
def set_item(x: Tensor, key: Any, value: Tensor | Scalar) -> Tensor:
    """`x[key] = value`, in place. Returns `x`."""
    return SetItem.apply(x, Key(key, x), _like(value, x))


class AdvancedIndexAdd(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Key, value: Tensor) -> Tensor:
        ctx.key, ctx.value_shape = key, value.shape
        with accumulating(x) as total:
            _add(total, key, wide(value))
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        needs_x, _, needs_value = ctx.needs_input_grad
        dvalue = unbroadcast(Index.apply(g, ctx.key), ctx.value_shape) if needs_value else None
        return g if needs_x else None, None, dvalue


@transformable_in_place
def advanced_index_add(x: Tensor, key: Any, value: Tensor | Scalar) -> Tensor:
    """`x[key] += value`, in place, except that repeated destinations accumulate. Returns `x`."""
    return AdvancedIndexAdd.apply(x, Key(key, x), _like(value, x))


def _like(value: Tensor | Scalar, x: Tensor) -> Tensor:
    return torch.as_tensor(value, dtype=x.dtype, device=x.device)


def _torch_set_item(x: Tensor, key: Any, value: Any) -> Tensor:
    x[key] = value
    return x


def _torch_index_add(x: Tensor, key: Any, value: Tensor | Scalar) -> Tensor:
    entries = key if isinstance(key, tuple) else (key,)
    if all(isinstance(entry, Tensor) and entry.ndim for entry in entries):
        return x.index_put_(entries, _like(value, x), accumulate=True)
    # `index_put` takes tensors only, so any other key is spelled as flat positions.
    positions = torch.arange(x.numel(), device=x.device).view(x.shape)[key]
    added = x.flatten().index_put((positions,), _like(value, x), accumulate=True)
    return x.copy_(added.view(x.shape))


def _is_basic(key: Any, **_: Any) -> bool:
    entries = key if isinstance(key, tuple) else (key,)
    return not any(isinstance(entry, Tensor | list | bool) for entry in entries)


OPERATORS = [
    _operator(
        "index",
        index,
        domain=key_domains.reading,
        framework=lambda x, key: x[key],
        analytic=lambda x, key: selection(lambda x: x[key], x=x),
        contract=Contract(view=_is_basic),
        formula="dx = 0; dx[key] += g",
    ),
    _operator(
        "set_item",
        set_item,
        domain=key_domains.assigning,
        framework=_torch_set_item,
        analytic=lambda x, key, value: overwriting(x, lambda t: t[key], "value", value),
        contract=Contract(view=None, in_place=set_item),
        formula="dx = g zeroed at key; dvalue = unbroadcast(win * g[key], value)",
        framework_caveat=(
            "Where a destination is named twice, torch leaves the winner undefined and also "
            "credits the overwritten values."
        ),
    ),
    _operator(
        "advanced_index_add",
        advanced_index_add,
        domain=key_domains.adding,
        framework=_torch_index_add,
        analytic=lambda x, key, value: adding(x, lambda t: t[key], "value", value),
        contract=Contract(view=None, in_place=advanced_index_add),
        formula="dx = g; dvalue = unbroadcast(g[key], value)",
    ),
]
