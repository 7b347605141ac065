"""The historic faults of the shape and indexing operators."""

import torch

from cases.historic.rebuild import faulty
from reference_impls.indexing import elements, slices, subscripts
from reference_impls.indexing.keys import Key
from reference_impls.shapes import clone, tiling


class SumsMinusOne(tiling.Expand):
    """Takes every axis whose size is not the input's own for a broadcast one, -1 included."""

    @staticmethod
    def forward(ctx, x, sizes):
        ctx.sizes = sizes[len(sizes) - x.ndim :]
        return tiling.Expand.forward(ctx, x, sizes)

    @staticmethod
    def backward(ctx, g):
        dx, _ = tiling.Expand.backward(ctx, g)
        for axis, size in enumerate(ctx.sizes):
            if size != ctx.shape[axis]:
                dx = dx.sum(axis, keepdim=True)
        return dx, None


class KeepsNewAxes(tiling.Repeat):
    @staticmethod
    def backward(ctx, g):
        dx, _ = tiling.Repeat.backward(ctx, g)
        return dx[(None,) * (g.ndim - dx.ndim)], None


class SplitsIntoPieces(tiling.Repeat):
    @staticmethod
    def backward(ctx, g):
        for axis, count in enumerate(ctx.repeats):
            g = torch.stack(g.tensor_split(count, axis)).sum(0)
        return g.reshape(ctx.shape), None


class ReshapesValue(subscripts.SetItem):
    @staticmethod
    def backward(ctx, g):
        dx, _, dvalue = subscripts.SetItem.backward(ctx, g)
        if dvalue is not None:
            subscripts.Index.apply(g, ctx.key).reshape(ctx.value_shape)
        return dx, None, dvalue


class DoesNotSum(subscripts.AdvancedIndexAdd):
    @staticmethod
    def backward(ctx, g):
        dx, _, dvalue = subscripts.AdvancedIndexAdd.backward(ctx, g)
        return dx, None, None if dvalue is None else subscripts.Index.apply(g, ctx.key)


class CreditsEveryValue(subscripts.SetItem):
    @staticmethod
    def backward(ctx, g):
        ctx.lost = ()
        return subscripts.SetItem.backward(ctx, g)


class CreditsEverySlice(slices.IndexCopy):
    @staticmethod
    def backward(ctx, g):
        *rest, dsource = slices.IndexCopy.backward(ctx, g)
        return *rest, None if dsource is None else g.index_select(ctx.dim, ctx.saved_tensors[0])


class _KeepsIndex(elements.Scatter):
    @staticmethod
    def forward(ctx, x, dim, index, src, in_place):
        ctx.index = index
        return elements.Scatter.forward(ctx, x, dim, index, src, in_place)


class CreditsEveryEntry(_KeepsIndex):
    @staticmethod
    def backward(ctx, g):
        dx, _, _, dsrc, _ = elements.Scatter.backward(ctx, g)
        if dsrc is not None:
            dsrc = torch.zeros_like(dsrc)
            dsrc[tuple(map(slice, ctx.index.shape))] = g.gather(ctx.dim, ctx.index)
        return dx, None, None, dsrc, None


class ShapedLikeIndex(_KeepsIndex):
    @staticmethod
    def backward(ctx, g):
        ctx.src_shape = ctx.index.shape
        return elements.Scatter.backward(ctx, g)


def _expand(x, sizes):
    return SumsMinusOne.apply(x, tuple(sizes))


def _repeat(function):
    return faulty("repeat", lambda x, repeats: function.apply(x, tuple(repeats)))


def _subscript(name, function):
    def implementation(x, key, value):
        return function.apply(
            x, Key(key, x), torch.as_tensor(value, dtype=x.dtype, device=x.device)
        )

    return faulty(name, implementation)


def _index_copy(x, dim, index, source):
    return CreditsEverySlice.apply(clone(x), dim, index, source)


def _scatter(function):
    def implementation(x, dim, index, src):
        if isinstance(src, torch.Tensor):
            return function.apply(x, dim, index, src, False)
        return elements.scatter(x, dim, index, src)

    return faulty("scatter", implementation)


FAULTS = {
    "expand_minus_one": faulty("expand", _expand),
    "repeat_extra_axes": _repeat(KeepsNewAxes),
    "repeat_zero": _repeat(SplitsIntoPieces),
    "set_item_broadcast": _subscript("set_item", ReshapesValue),
    "advanced_add_broadcast": _subscript("advanced_index_add", DoesNotSum),
    "duplicate_writes": _subscript("set_item", CreditsEveryValue),
    "duplicate_writes.index_copy": faulty("index_copy", _index_copy),
    "duplicate_writes.scatter": _scatter(CreditsEveryEntry),
    "scatter_large_src": _scatter(ShapedLikeIndex),
}
