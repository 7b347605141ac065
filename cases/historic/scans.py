"""The historic faults of the scans.

The old formulas had several faults each. Every version here is right wherever the others are
wrong, so that each fault has to be found on its own.
"""

import torch

from cases.historic.rebuild import faulty
from reference_impls.scans.operators import Cumprod, Cumsum, reverse_cumsum


def total_minus_prefix(g, dim):
    return g.sum(dim, keepdim=True) - g.cumsum(dim) + g


class Cancels(Cumsum):
    @staticmethod
    def backward(ctx, g):
        suffix_sums = total_minus_prefix if g.isfinite().all() else reverse_cumsum
        return suffix_sums(g, ctx.dim), None, None


class SubtractsInfinity(Cumsum):
    @staticmethod
    def backward(ctx, g):
        suffix_sums = reverse_cumsum if g.isfinite().all() else total_minus_prefix
        return suffix_sums(g, ctx.dim), None, None


class ReadsLastElement(Cumsum):
    @staticmethod
    def backward(ctx, g):
        torch.atleast_1d(g).select(ctx.dim, -1)  # the total, as the last of the prefix sums
        return Cumsum.backward(ctx, g)


def _underflows(g, y):
    tiny = torch.finfo(y.dtype).smallest_normal
    return ((y.abs() < tiny) | ((g != 0) & ((g * y).abs() < tiny))).any()


class CancelsThenDivides(Cumprod):
    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        dx = total_minus_prefix(g * y, ctx.dim) / x
        return (
            Cumprod.backward(ctx, g) if _underflows(g, y) or not dx.isfinite().all() else (dx, None)
        )


class DividesUnderflow(Cumprod):
    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        dx = reverse_cumsum(g * y, ctx.dim) / x
        return (dx, None) if _underflows(g, y) and dx.isfinite().all() else Cumprod.backward(ctx, g)


class SlicesAxisZero(Cumprod):
    """With a zero in x, sums the products that omit each entry, but misplaces a negative dim."""

    @staticmethod
    def backward(ctx, g):
        x, _ = ctx.saved_tensors
        if ctx.dim >= 0 or x.ndim < 2 or x.all():
            return Cumprod.backward(ctx, g)
        dx, leading = torch.empty_like(x), (slice(None),) * ctx.dim
        for k in range(x.shape[ctx.dim]):
            omitted = x.index_fill(ctx.dim, torch.tensor(k, device=x.device), 1).cumprod(ctx.dim)
            dx.select(ctx.dim, k).copy_((g * omitted)[(*leading, slice(k, None))].sum(ctx.dim))
        return dx, None


class DoesNotConjugate(Cumprod):
    @staticmethod
    def backward(ctx, g):
        return Cumprod.backward(ctx, g.conj())[0].conj().resolve_conj(), None


def _cumsum(function):
    return faulty("cumsum", lambda x, dim: function.apply(x, dim, False))


def _cumprod(function):
    return faulty("cumprod", lambda x, dim: function.apply(x, dim))


FAULTS = {
    "cumsum_cancellation": _cumsum(Cancels),
    "cumsum_infinity": _cumsum(SubtractsInfinity),
    "scan_empty": _cumsum(ReadsLastElement),
    "cumprod_cancellation": _cumprod(CancelsThenDivides),
    "cumprod_underflow": _cumprod(DividesUnderflow),
    "cumprod_negative_dim": _cumprod(SlicesAxisZero),
    "no_conjugate.cumprod": _cumprod(DoesNotConjugate),
}
