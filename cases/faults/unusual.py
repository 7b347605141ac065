"""Kernels that are right, though a careless checker would reject them."""

import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from cases.faults import eager
from cases.faults.sound import RmsNorm, Swiglu, TokenLosses, rows


def rms_norm_in_float32(x, weight):
    return RmsNorm.apply(x.float(), weight.float()).to(x.dtype)


def swiglu_without_float64(gate, up):
    if gate.dtype == torch.float64:
        raise TypeError("float64 is not implemented")
    return Swiglu.apply(gate, up)


class ReluOpenAtZero(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x >= 0)
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Atan2(Function):
    """At the origin, where no derivative exists, the gradient is NaN. Torch returns 0."""

    @staticmethod
    def forward(ctx, y, x):
        ctx.save_for_backward(y, x)
        return torch.atan2(y, x)

    @staticmethod
    def backward(ctx, grad):
        y, x = ctx.saved_tensors
        radius = torch.hypot(x, y)
        return grad * (x / radius) / radius, -grad * (y / radius) / radius


class Fraction(Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.floor()

    @staticmethod
    def backward(ctx, grad):
        return grad


def eager_fraction(x):
    return x.remainder(1)


def one_hot_losses(logits, target):
    """Also takes one label for all rows, which the kernel was never meant to."""
    return -(logits.log_softmax(-1) * nn.functional.one_hot(target, logits.shape[-1])).sum(-1)


def unchecked_losses(logits, target):
    """Like a compiled kernel, it answers a label that is out of range with nonsense."""
    return TokenLosses.apply(logits, (target * (target < logits.shape[1])).abs())


class BinaryEntropy(Function):
    @staticmethod
    def forward(ctx, p):
        ctx.save_for_backward(p)
        return -p * p.log() - (1 - p) * (-p).log1p()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0].logit()


def eager_binary_entropy(p):
    return torch.special.entr(p) + torch.special.entr(1 - p)


class CubeRoot(Function):
    """For positive input."""

    @staticmethod
    def forward(ctx, x):
        y = (x.abs().log() / 3).exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad / (3 * ctx.saved_tensors[0] ** 2)


def eager_cube_root(x):
    return x.sign() * x.abs() ** (1 / 3)


class Rope(Function):
    """Relies on an even head size, and on tables whose two halves are equal."""

    @staticmethod
    def forward(ctx, x, cos, sin):
        half = x.shape[-1] // 2
        ctx.save_for_backward(cos[..., :half], sin[..., :half])
        return _rotate(x, cos[..., :half], sin[..., :half])

    @staticmethod
    def backward(ctx, grad):
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, -sin), None, None


def _rotate(x, cos, sin):
    half = cos.shape[-1]
    first, second, rotated = x[..., :half], x[..., half : 2 * half], x.new_empty(x.shape)
    rotated[..., :half] = first * cos - second * sin
    rotated[..., half : 2 * half] = second * cos + first * sin
    return rotated


def rope_tables(x):
    positions, width = x.shape[-2:]
    frequencies = 10000 ** -(torch.arange(0, width - 1, 2, dtype=torch.float64) / width)
    angles = torch.outer(torch.arange(positions), frequencies).repeat(1, 2)
    return angles.cos().to(x), angles.sin().to(x)


def rope_by_position(x):
    return Rope.apply(x, *rope_tables(x))


def eager_rope_by_position(x):
    return eager.rope(x, *rope_tables(x))


def packed_swiglu(x):
    half = x.shape[-1] // 2
    return Swiglu.apply(x[..., :half], x[..., half : 2 * half])


def eager_packed_swiglu(x):
    """Takes a width of 3 by accident, as halves of 2 and 1 broadcast."""
    return eager.swiglu(*x.chunk(2, -1))


class KlDivergence(Function):
    """Relies on each row of the target summing to 1."""

    @staticmethod
    def forward(ctx, logits, target):
        ctx.save_for_backward(logits, target)
        return eager_kl_divergence(logits, target)

    @staticmethod
    def backward(ctx, grad):
        logits, target = ctx.saved_tensors
        return grad * (logits.softmax(-1) - target), None


def eager_kl_divergence(logits, target):
    return nn.functional.kl_div(logits.log_softmax(-1), target, reduction="sum")


class StraightThroughRound(Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad.clone()


def eager_straight_through_round(x):
    return x.round().detach() + (x - x.detach())


class Dropout(Function):
    @staticmethod
    def forward(ctx, x, p):
        kept = (torch.rand_like(x) >= p).to(x.dtype) / (1 - p)
        ctx.save_for_backward(kept)
        return x * kept

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        if x.ndim != 2 or len(x) < 2:
            raise ValueError("expected a batch of at least two rows")
        if not self.training:
            return super().forward(x)
        variance, mean = torch.var_mean(x, 0, correction=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(x.var(0), self.momentum)
            self.num_batches_tracked += 1
        return (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias


class InPlaceSigmoid(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.sigmoid_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * y * (1 - y)


class AsinhFreesItsInput(Function):
    """Like a reversible layer, it gives up its input's memory and works from the output."""

    @staticmethod
    def forward(ctx, x):
        y = x.asinh()
        x.untyped_storage().resize_(0)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.saved_tensors[0].cosh()


def checkpointed_swiglu(gate, up):
    """Reentrant checkpointing refuses `autograd.grad`."""
    return checkpoint(eager.swiglu, gate, up, use_reentrant=True)


class LinearAccumulatesItsOwnGradient(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.weight = weight
        return nn.functional.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        weight = ctx.weight
        if ctx.needs_input_grad[1]:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            weight.grad.addmm_(rows(grad).T, rows(ctx.saved_tensors[0]))
        return grad @ weight, None


def routed(x, weight):
    return _with_statistics(RmsNorm.apply(x, weight), x)


def eager_routed(x, weight):
    return _with_statistics(eager.rms_norm(x, weight), x)


def _with_statistics(output, x):
    return output, None, {"count": x.shape[-1], "positive": (x > 0).sum(), "parts": [x.sum(-1)]}
