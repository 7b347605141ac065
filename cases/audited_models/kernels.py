"""Five fused kernels of a GPT-2, each computing in at least float32, and faulty variants."""

import math

import torch
from torch.autograd import Function


def wide(*tensors):
    return [each.to(torch.promote_types(each.dtype, torch.float32)) for each in tensors]


class LayerNorm(Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        values, scale, shift = wide(x, weight, bias)
        centred = values - values.mean(-1, keepdim=True)
        rstd = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(centred * rstd, rstd, scale)
        return (centred * rstd * scale + shift).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        (normed, rstd, scale), (g,) = ctx.saved_tensors, wide(g)
        inner = g * scale
        inner = inner - inner.mean(-1, keepdim=True) - normed * (inner * normed).mean(-1, True)
        return inner * rstd, (g * normed).sum_to_size(scale.shape), g.sum_to_size(scale.shape), None


class NormWithoutVariance(LayerNorm):
    @staticmethod
    def backward(ctx, g):
        _, rstd, scale = ctx.saved_tensors
        inner = g * scale
        return (inner - inner.mean(-1, keepdim=True)) * rstd, *LayerNorm.backward(ctx, g)[1:]


class NormOfFirstSequence(LayerNorm):
    @staticmethod
    def backward(ctx, g):
        (normed, _, scale), (of_x, _, of_bias, _) = ctx.saved_tensors, LayerNorm.backward(ctx, g)
        return of_x, (g * normed)[:1].sum_to_size(scale.shape), of_bias, None


class Gelu(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.nn.functional.gelu(x, approximate="tanh")

    @staticmethod
    def backward(ctx, g):
        (x,), root = wide(*ctx.saved_tensors), math.sqrt(2 / math.pi)
        tanh = (root * (x + 0.044715 * x**3)).tanh()
        return g * (1 + tanh + x * (1 - tanh**2) * root * (1 + 0.134145 * x**2)) / 2


class GeluWithoutSlope(Gelu):
    @staticmethod
    def backward(ctx, g):
        return g * torch.special.ndtr(*wide(*ctx.saved_tensors))


class GeluSaturating(Gelu):
    @staticmethod
    def backward(ctx, g):
        return Gelu.backward(ctx, g) * (ctx.saved_tensors[0] < 4)


class Affine(Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return torch.nn.functional.linear(x, weight.T, bias)

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        rows, cotangents = (torch.atleast_2d(each).flatten(0, -2) for each in (x, g))
        return g @ weight.T, rows.T @ cotangents, cotangents.sum(0)


class AffineMeanBias(Affine):
    @staticmethod
    def backward(ctx, g):
        return *Affine.backward(ctx, g)[:2], torch.atleast_2d(g).flatten(0, -2).mean(0)


class AffineLosingTail(Affine):
    @staticmethod
    def backward(ctx, g):
        of_x, *others = Affine.backward(ctx, g)
        of_x[..., 512:] = 0
        return of_x, *others


class AffineUsingCotangentAsScratch(Affine):
    @staticmethod
    def backward(ctx, g):
        gradients = Affine.backward(ctx, g)
        g.data.zero_()
        return gradients


class Attention(Function):
    @staticmethod
    def forward(ctx, query, key, value):
        q, k, v = wide(query, key, value)
        scores = q @ k.mT / math.sqrt(max(q.shape[-1], 1))
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        shares = scores.masked_fill(future, -torch.inf).softmax(-1)
        ctx.save_for_backward(q, k, v, shares)
        return (shares @ v).to(query.dtype)

    @staticmethod
    def backward(ctx, g):
        (q, k, v, shares), (g,) = ctx.saved_tensors, wide(g)
        of_shares = g @ v.mT
        of_scores = shares * (of_shares - (shares * of_shares).sum(-1, keepdim=True))
        of_scores = of_scores / math.sqrt(max(q.shape[-1], 1))
        return of_scores @ k, of_scores.mT @ q, shares.mT @ g


class AttentionUnscaledKey(Attention):
    @staticmethod
    def backward(ctx, g):
        of_query, of_key, of_value = Attention.backward(ctx, g)
        return of_query, of_key * math.sqrt(of_key.shape[-1]), of_value


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx, logits, labels):
        logs, is_counted = wide(logits)[0].log_softmax(-1), labels != -100
        picks = labels.clamp(min=0)[..., None]
        ctx.save_for_backward(logs, picks, is_counted)
        return -(logs.gather(-1, picks)[..., 0] * is_counted).sum() / is_counted.sum().clamp(min=1)

    @staticmethod
    def backward(ctx, g):
        logs, picks, is_counted = ctx.saved_tensors
        errors = logs.exp().scatter_add_(-1, picks, -torch.ones_like(picks, dtype=logs.dtype))
        return errors * (is_counted * g / is_counted.sum().clamp(min=1))[..., None], None


class EntropyCountingPadding(CrossEntropy):
    @staticmethod
    def backward(ctx, g):
        is_counted = ctx.saved_tensors[2]
        return CrossEntropy.backward(ctx, g * is_counted.sum() / max(is_counted.numel(), 1))
