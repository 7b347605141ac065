"""Losses, scatters, ELU and a solver. Each faulty Function inherits from its repair."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from cases.faults.unseen.layers import widen


def _cross_entropy(logits, targets, reduction):
    losses = -logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
    return losses if reduction == "none" else getattr(losses, reduction)()


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx, logits, targets, reduction):
        ctx.save_for_backward(logits, targets)
        ctx.reduction = reduction
        return _cross_entropy(logits, targets, reduction)

    @staticmethod
    def upstream(grad, reduction, batch):
        return grad.reshape(-1, 1) / (batch if reduction == "mean" else 1)

    @classmethod
    def backward(cls, ctx, grad):
        logits, targets = ctx.saved_tensors
        hot = (torch.arange(logits.shape[1]) == targets[:, None]).to(logits)
        upstream = cls.upstream(grad, ctx.reduction, len(logits))
        return (logits.softmax(1) - hot) * upstream, None, None


class CrossEntropyAlwaysAverages(CrossEntropy):
    @staticmethod
    def upstream(grad, reduction, batch):
        return grad.reshape(-1, 1)[:1] / batch


def cross_entropy_from(function=None):
    def cross_entropy(logits: Tensor, targets: Tensor, reduction: str = "mean"):
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
        if logits.dim() != 2 or targets.shape != logits.shape[:1]:
            raise ValueError("expected (batch, classes) logits and one target for each row")
        run = function.apply if function else _cross_entropy
        return run(*widen(logits), targets, reduction).to(logits.dtype)

    return cross_entropy


def _huber(x, t, delta):
    return F.huber_loss(x - t, torch.zeros_like(x), reduction="none", delta=delta).sum(1)


class Huber(Function):
    @staticmethod
    def forward(ctx, x, t, delta):
        ctx.save_for_backward(x, t)
        ctx.delta = delta
        return _huber(x, t, delta)

    @staticmethod
    def backward(ctx, grad):
        x, t = ctx.saved_tensors
        dx = (x - t).clamp(-ctx.delta, ctx.delta) * grad[:, None]
        return dx, -dx, None


class HuberIgnoresItsCotangent(Huber):
    @staticmethod
    def backward(ctx, grad):
        return Huber.backward(ctx, torch.ones_like(grad))


def huber_from(function=None):
    def huber_loss(x: Tensor, t: Tensor, delta: float):
        if x.dim() != 2 or x.shape != t.shape:
            raise ValueError("expected two matrices of one shape")
        return (function.apply if function else _huber)(*widen(x, t), delta).to(x.dtype)

    return huber_loss


def _scatter(x, index, updates):
    return x.index_fill(0, index, 0).index_add(0, index, updates)


class Scatter(Function):
    @staticmethod
    def forward(ctx, x, index, updates):
        ctx.save_for_backward(index)
        return _scatter(x, index, updates)

    @staticmethod
    def backward(ctx, grad):
        (index,) = ctx.saved_tensors
        return grad.index_fill(0, index, 0), None, grad[index]


class ScatterPaysReplacedRows(Scatter):
    @staticmethod
    def backward(ctx, grad):
        return grad.clone(), *Scatter.backward(ctx, grad)[1:]


def scatter_from(function=None):
    def scatter(x: Tensor, index: Tensor, updates: Tensor, overwrite: bool = True):
        if index.dim() != 1 or x.dim() == 0 or updates.shape != (len(index), *x.shape[1:]):
            raise ValueError("expected a vector of row numbers, and one update for each")
        if ((index < 0) | (index >= len(x))).any():
            raise IndexError("row number out of range")
        base, updates = widen(x, updates)
        if overwrite:  # the last write to a row wins
            last = ~(index[:, None] == index).triu(1).any(1)
            index, updates = index[last], updates[last]
        return (function.apply if function else _scatter)(base, index, updates).to(x.dtype)

    return scatter


def _scatter_mul(src, index, size):
    ones = src.new_ones(size, *src.shape[1:])
    index = index.view(-1, *[1] * (src.dim() - 1)).expand_as(src)
    return ones.scatter_reduce(0, index, src, "prod")


def _earlier_factors(src, groups):
    products, running = [], {}
    for row, group in zip(src, groups, strict=True):
        products.append(running.get(group, torch.ones_like(row)))
        running[group] = products[-1] * row
    return torch.stack(products) if products else src


class ScatterMul(Function):
    @staticmethod
    def forward(ctx, src, index, size):
        ctx.save_for_backward(src, index)
        return _scatter_mul(src, index, size)

    @staticmethod
    def backward(ctx, grad):
        src, index = ctx.saved_tensors
        groups = index.tolist()
        later = _earlier_factors(src.flip(0), groups[::-1]).flip(0)
        return grad[index] * _earlier_factors(src, groups) * later, None, None


class ScatterMulDivides(ScatterMul):
    @staticmethod
    def backward(ctx, grad):
        src, index = ctx.saved_tensors
        return (grad * _scatter_mul(src, index, len(grad)))[index] / src, None, None


def scatter_mul_from(function=None):
    def scatter_mul(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None):
        if index.shape != (src.size(dim),) or index.dtype != torch.int64:
            raise ValueError("expected one int64 group number for each slice along dim")
        if dim_size is None:
            dim_size = int(index.max()) + 1 if len(index) else 0
        if ((index < 0) | (index >= dim_size)).any():
            raise IndexError("group number out of range")
        run = function.apply if function else _scatter_mul
        return run(*widen(src.movedim(dim, 0)), index, dim_size).movedim(0, dim).to(src.dtype)

    return scatter_mul


class Elu(Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.save_for_backward(x)
        ctx.alpha = alpha
        return F.elu(x, alpha)

    @staticmethod
    def is_linear(x, alpha):
        return x > 0

    @classmethod
    def backward(cls, ctx, grad):
        (x,) = ctx.saved_tensors
        slope = ctx.alpha * x.masked_fill(x > 0, 0).exp()
        return grad * slope.masked_fill(cls.is_linear(x, ctx.alpha), 1), None


class EluBranchesOnItsOutput(Elu):
    @staticmethod
    def is_linear(x, alpha):
        return F.elu(x, alpha) > 0


def elu_from(function=None):
    def elu(input: Tensor, alpha: float = 1.0):
        return (function.apply if function else F.elu)(*widen(input), alpha).to(input.dtype)

    return elu


def _solve(a, b, lower, unit):
    return torch.linalg.solve_triangular(a, b, upper=not lower, unitriangular=unit)


class TriangularSolve(Function):
    @staticmethod
    def forward(ctx, a, b, lower, unit):
        x = _solve(a, b, lower, unit)
        ctx.save_for_backward(a, x)
        ctx.lower, ctx.unit = lower, unit
        return x

    @staticmethod
    def backward(ctx, grad):
        a, x = ctx.saved_tensors
        db = _solve(a.mT, grad, not ctx.lower, ctx.unit)
        da, skip = -db @ x.mT, int(ctx.unit)
        return da.tril(-skip) if ctx.lower else da.triu(skip), db, None, None


class TriangularSolveDropsTheMatrix(TriangularSolve):
    @staticmethod
    def backward(ctx, grad):
        return None, *TriangularSolve.backward(ctx, grad)[1:]


def solve_from(function=None):
    def triangular_solve(
        a: Tensor,
        b: Tensor,
        left_side: bool = True,
        lower: bool = True,
        unit_diagonal: bool = False,
    ):
        if min(a.dim(), b.dim()) < 2 or a.shape[:-2] != b.shape[:-2]:
            raise ValueError("expected matrices with equal batch shapes")
        run = function.apply if function else _solve
        if left_side:
            return run(*widen(a, b), lower, unit_diagonal).to(b.dtype)
        return run(*widen(a.mT, b.mT), not lower, unit_diagonal).mT.to(b.dtype)

    return triangular_solve
