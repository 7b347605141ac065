"""A model wrote these faults without seeing the checker's source."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd import Function
from torch.nn import functional


class GeluTanh(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        t = torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3))
        inner = 0.7978845608028654 * (1 + 0.044715 * x**2)
        return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner)


class LayerNorm(Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        rstd = torch.rsqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-5)
        normed = (x - x.mean(-1, keepdim=True)) * rstd
        ctx.save_for_backward(normed, rstd, weight)
        return normed * weight + bias

    @staticmethod
    def backward(ctx, grad):
        normed, rstd, weight = ctx.saved_tensors
        g = grad * weight
        dx = rstd * (g - normed * (g * normed).mean(-1, keepdim=True))
        return dx, (grad * normed).sum_to_size(weight.shape), grad.sum_to_size(weight.shape)


class GaussianNll(Function):
    @staticmethod
    def forward(ctx, mean, target, log_var):
        diff = mean - target
        ctx.save_for_backward(diff, log_var)
        return 0.5 * (log_var + diff * diff * torch.exp(-log_var))

    @staticmethod
    def backward(ctx, grad):
        diff, log_var = ctx.saved_tensors
        scaled = diff * torch.exp(-log_var)
        return grad * scaled, -grad * scaled, 0.5 * grad * (1 + diff * scaled)


class Softplus(Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.logaddexp(x, torch.zeros_like(x))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.sigmoid(ctx.saved_tensors[0])


class Softmax(Function):
    @staticmethod
    def forward(ctx, x, dim):
        y = torch.softmax(x, dim)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return y * (grad - (grad * y).sum(-1, keepdim=True)), None


class Embedding(Function):
    @staticmethod
    def forward(ctx, table, index):
        ctx.save_for_backward(index)
        ctx.shape = table.shape
        return table[index]

    @staticmethod
    def backward(ctx, grad):
        (index,) = ctx.saved_tensors
        result = grad.new_zeros(ctx.shape)
        result[index] += grad
        return result, None


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx, logits, target):
        ctx.save_for_backward(logits, target)
        return functional.cross_entropy(logits, target, ignore_index=-100)

    @staticmethod
    def backward(ctx, grad):
        logits, target = ctx.saved_tensors
        keep = (target != -100).unsqueeze(1)
        hot = torch.zeros_like(logits).scatter_(1, target.clamp(min=0).unsqueeze(1), 1.0)
        return grad * (logits.softmax(1) - hot) * keep / target.numel(), None


class SwiGlu(Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return functional.silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        up = up.as_strided(up.shape, torch.empty(up.shape).stride())
        s = torch.sigmoid(gate)
        return grad * up * s * (1 + gate * (1 - s)), grad * gate * s


class Linear(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rows, g = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        dw = torch.zeros_like(weight)
        for block in range(max(1, len(rows) // 16)):
            part = slice(16 * block, 16 * block + 16)
            dw += g[part].T @ rows[part]
        return grad @ weight, dw


class Cumsum(Function):
    @staticmethod
    def forward(ctx, x):
        return x.cumsum(-1)

    @staticmethod
    def backward(ctx, grad):
        return grad.sum(-1, keepdim=True) - grad.cumsum(-1)


class LogSumExp(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.logsumexp(-1)

    @staticmethod
    def backward(ctx, grad):
        e = ctx.saved_tensors[0].exp()
        return grad.unsqueeze(-1) * e / e.sum(-1, keepdim=True)


class RmsNorm(Function):
    @staticmethod
    def forward(ctx, x, weight):
        rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        ctx.save_for_backward(x, weight, rstd.bfloat16())
        return x * rstd * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        normed, g = x * rstd, grad * weight
        dx = rstd * (g - normed * (g * normed).mean(-1, keepdim=True))
        return dx, (grad * normed).sum_to_size(weight.shape)


class Lerp(Function):
    @staticmethod
    def forward(ctx, start, end, weight):
        ctx.save_for_backward(end - start, weight)
        ctx.shapes = start.shape, end.shape
        return start + weight * (end - start)

    @staticmethod
    def backward(ctx, grad):
        diff, weight = ctx.saved_tensors
        dw = (grad * diff).sum_to_size(weight.shape) * (weight.numel() / max(1, grad.numel()))
        da = (grad * (1 - weight)).sum_to_size(ctx.shapes[0])
        return da, (grad * weight).sum_to_size(ctx.shapes[1]), dw


class MaxPool1d(Function):
    @staticmethod
    def forward(ctx, x):
        y, index = functional.max_pool1d(x, 2, return_indices=True)
        ctx.save_for_backward(index.to(torch.uint8))
        ctx.shape = x.shape
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad.new_zeros(ctx.shape).scatter_add_(-1, ctx.saved_tensors[0].long(), grad)


class LeakyRelu(Function):
    positive = None

    @staticmethod
    def forward(ctx, x):
        LeakyRelu.positive = x > 0
        return torch.where(LeakyRelu.positive, x, 0.1 * x)

    @staticmethod
    def backward(ctx, grad):
        return torch.where(LeakyRelu.positive, grad, 0.1 * grad)


class Sigmoid(Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.sigmoid(x)
        ctx.y = y.clone()
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.y.mul_(1 - ctx.y)


class Huber(Function):
    @staticmethod
    def forward(ctx, x, target, delta):
        ctx.save_for_backward(x - target)
        return functional.huber_loss(x, target, reduction="none", delta=delta)

    @staticmethod
    def backward(ctx, grad):
        dx = grad * ctx.saved_tensors[0].clamp(-1.0, 1.0)
        return dx, -dx, None


class Attention(Function):
    @staticmethod
    def forward(ctx, q, k, v):
        p = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
        ctx.save_for_backward(q, k, v, p)
        return p @ v

    @staticmethod
    def backward(ctx, grad):
        q, k, v, p = ctx.saved_tensors
        dp = grad @ v.mT
        ds = p * (dp - (dp * p).sum(-1, keepdim=True))
        return ds @ k * q.shape[-1] ** -0.5, ds.mT @ q, p.mT @ grad


class Prod(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.prod(-1)
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad.unsqueeze(-1) * torch.where(x == 0, 0.0, y.unsqueeze(-1) / x)


class Solve(Function):
    @staticmethod
    def forward(ctx, a, b):
        x = torch.linalg.solve(a, b)
        ctx.save_for_backward(a, x)
        return x

    @staticmethod
    def backward(ctx, grad):
        a, x = ctx.saved_tensors
        db = torch.linalg.solve(a.mT, grad)
        return -x @ db.mT, db


class Fault(NamedTuple):
    kernel: Callable
    example: Callable
    reference: Callable | None
    cause: str


def normal(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


FAULTS = [
    Fault(
        GeluTanh.apply,
        lambda: normal((4, 16)),
        lambda x: functional.gelu(x, approximate="tanh"),
        "The derivative of the cubic term lacks its factor 3.",
    ),
    Fault(
        LayerNorm.apply,
        lambda: normal((4, 16), (16,), (16,)),
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        "The gradient of x omits the term that subtracts the row mean of grad * weight.",
    ),
    Fault(
        GaussianNll.apply,
        lambda: normal((4, 8), (4, 8), (4, 8)),
        None,
        "The gradient of log_var adds the squared-error term where it should subtract it.",
    ),
    Fault(
        Softplus.apply,
        lambda: normal((4, 16)),
        None,
        "The forward saves its output, so the backward takes the sigmoid of y instead of x.",
    ),
    Fault(
        Softmax.apply,
        lambda: (torch.randn(3, 5, 8), -1),
        lambda x, dim: torch.softmax(x, dim),
        "The backward always sums over the last axis, whatever dim is.",
    ),
    Fault(
        Embedding.apply,
        lambda: (torch.randn(10, 8), torch.tensor([1, 4, 7, 2, 9])),
        lambda table, index: table[index],
        "Rows of repeated indices overwrite each other instead of accumulating.",
    ),
    Fault(
        CrossEntropy.apply,
        lambda: (torch.randn(6, 10), torch.tensor([1, 4, -100, 2, 9, 0])),
        lambda logits, target: functional.cross_entropy(logits, target),
        "The backward divides by the number of all targets, including the ignored ones.",
    ),
    Fault(
        SwiGlu.apply,
        lambda: normal((4, 16), (4, 16)),
        lambda gate, up: functional.silu(gate) * up,
        "The backward reads up as if it were contiguous, which spoils the gradient of gate.",
    ),
    Fault(
        Linear.apply,
        lambda: normal((8, 12), (6, 12)),
        lambda x, weight: x @ weight.T,
        "The weight's gradient drops the rows of a last partial block of 16 after the first.",
    ),
    Fault(
        Cumsum.apply,
        lambda: normal((4, 12)),
        None,
        "The reverse scan is exclusive, so each position misses its own cotangent.",
    ),
    Fault(
        LogSumExp.apply,
        lambda: normal((4, 16)),
        lambda x: x.logsumexp(-1),
        "The backward exponentiates without subtracting the maximum, so it over- or underflows.",
    ),
    Fault(
        RmsNorm.apply,
        lambda: normal((4, 16), (16,)),
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
        "The reciprocal root mean square is saved in bfloat16, so both gradients lose precision.",
    ),
    Fault(
        Lerp.apply,
        lambda: normal((4, 16), (4, 16), (16,)),
        None,
        "The weight's gradient is averaged over the broadcast axes instead of summed.",
    ),
    Fault(
        MaxPool1d.apply,
        lambda: normal((2, 3, 16)),
        lambda x: functional.max_pool1d(x, 2),
        "The argmax positions are saved as uint8, so positions from 256 on wrap around.",
    ),
    Fault(
        LeakyRelu.apply,
        lambda: normal((4, 16)),
        None,
        "The mask is kept on the class, so a second forward replaces it before the first backward.",
    ),
    Fault(
        Sigmoid.apply,
        lambda: normal((4, 16)),
        torch.sigmoid,
        "The backward overwrites its saved copy of the output, so a second backward is wrong.",
    ),
    Fault(
        Huber.apply,
        lambda: (*normal((4, 8), (4, 8)), 1.0),
        lambda x, target, delta: functional.huber_loss(x, target, reduction="none", delta=delta),
        "The backward clamps the residual at 1 instead of at delta.",
    ),
    Fault(
        Attention.apply,
        lambda: normal((2, 5, 8), (2, 5, 8), (2, 5, 8)),
        lambda q, k, v: (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v,
        "The gradient of k lacks the scale 1 / sqrt(head dimension).",
    ),
    Fault(
        Prod.apply,
        lambda: normal((4, 6)),
        None,
        "A zero entry gets gradient zero instead of the product of the other entries.",
    ),
    Fault(
        Solve.apply,
        lambda: (torch.randn(4, 4) + 5 * torch.eye(4), torch.randn(4, 3)),
        None,
        "The gradient of the matrix is transposed.",
    ),
]
