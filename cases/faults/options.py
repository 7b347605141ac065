"""Kernels that are right at their defaults, and wrong behind an option that the example omits."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from cases.faults.assumptions import real, segments


def _packed_heads(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen):
    """Each sequence's query, key and value, as (heads, tokens, width)."""
    if q.ndim != 3 or k.shape != v.shape or q.shape[1:] != k.shape[1:]:
        raise ValueError("expected (tokens, heads, width), with the same heads and width")
    q_lengths, k_lengths = segments(cu_seqlens_q, len(q)), segments(cu_seqlens_k, len(k))
    if len(q_lengths) != len(k_lengths) or max(q_lengths + k_lengths) > max_seqlen:
        raise ValueError("expected as many key as query sequences, none over max_seqlen")
    return zip(_split(q, q_lengths), _split(k, k_lengths), _split(v, k_lengths), strict=True)


def _split(packed, lengths):
    return real(packed).transpose(0, 1).split(lengths, 1)


def _join(pieces):
    return torch.cat(list(pieces), 1).transpose(0, 1).contiguous()


def _scores(q, k, softcap):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return softcap * (scores / softcap).tanh() if softcap else scores


def eager_packed_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen: int, softcap: float = 0.0
):
    sequences = _packed_heads(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen)
    outputs = [_scores(query, key, softcap).softmax(-1) @ value for query, key, value in sequences]
    return _join(outputs).to(q.dtype)


class PackedAttention(Function):
    @staticmethod
    def forward(ctx, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen, softcap):
        ctx.save_for_backward(q, k, v, cu_seqlens_q, cu_seqlens_k)
        ctx.max_seqlen, ctx.softcap = max_seqlen, softcap
        return eager_packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen, softcap)

    @staticmethod
    def backward(ctx, grad):
        return _attention_gradients(ctx, grad, ctx.softcap)


class PackedAttentionIgnoresTheCap(PackedAttention):
    @staticmethod
    def backward(ctx, grad):
        return _attention_gradients(ctx, grad, 0.0)


def _attention_gradients(ctx, grad, softcap):
    saved, gradients = ctx.saved_tensors, []
    upstreams = _split(grad, saved[3].diff().tolist())
    for (q, k, v), upstream in zip(_packed_heads(*saved, ctx.max_seqlen), upstreams, strict=True):
        scores = _scores(q, k, softcap)
        weights, inner = scores.softmax(-1), upstream @ v.mT
        inner = weights * (inner - (weights * inner).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        if softcap:
            inner = inner * (1 - (scores / softcap) ** 2)
        gradients.append((inner @ k, inner.mT @ q, weights.mT @ upstream))
    return *map(_join, zip(*gradients, strict=True)), None, None, None, None


def packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen: int, softcap: float = 0.0):
    return PackedAttention.apply(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen, softcap)


def packed_attention_ignores_the_cap(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen: int, softcap: float = 0.0
):
    kernel = PackedAttentionIgnoresTheCap
    return kernel.apply(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen, softcap)


def eager_scan(x, n_steps: int | None = None):
    return real(x)[:n_steps].sin().cumsum(0).to(x.dtype)


class Scan(Function):
    @staticmethod
    def forward(ctx, x, n_steps):
        ctx.save_for_backward(x)
        return eager_scan(x, n_steps)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return _scan_gradient(x, x[: len(grad)].flip(0), grad), None


class ScanReversesBeforeCutting(Scan):
    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return _scan_gradient(x, x.flip(0)[: len(grad)], grad), None


def _scan_gradient(x, last_to_first, grad):
    steps = real(last_to_first).cos() * real(grad).flip(0).cumsum(0)
    return torch.cat([steps.flip(0), torch.zeros_like(x[len(grad) :])])


def scan(x, n_steps: int | None = None):
    return Scan.apply(x, n_steps)


def scan_reverses_before_cutting(x, n_steps: int | None = None):
    return ScanReversesBeforeCutting.apply(x, n_steps)


def eager_logistic_loss(logits, target, pos_weight: Tensor | None = None):
    x, t = real(logits), real(target)
    weight = 1 if pos_weight is None else real(pos_weight)
    return -(weight * t * F.logsigmoid(x) + (1 - t) * F.logsigmoid(-x)).to(logits.dtype)


class LogisticLoss(Function):
    @staticmethod
    def forward(ctx, logits, target, pos_weight):
        ctx.save_for_backward(logits, target, pos_weight)
        return eager_logistic_loss(logits, target, pos_weight)

    @staticmethod
    def backward(ctx, grad):
        return _logistic_gradients(ctx, grad, lambda hit, miss, weight: miss - weight * hit)


class LogisticLossWeighsTheWrongTerm(LogisticLoss):
    @staticmethod
    def backward(ctx, grad):
        return _logistic_gradients(ctx, grad, lambda hit, miss, weight: weight * miss - hit)


def _logistic_gradients(ctx, grad, slope):
    logits, target, pos_weight = ctx.saved_tensors
    x, t, grad = real(logits), real(target), real(grad)
    weight = 1 if pos_weight is None else real(pos_weight)
    return (
        (grad * slope(t * (-x).sigmoid(), (1 - t) * x.sigmoid(), weight)).sum_to_size(x.shape),
        (grad * (F.logsigmoid(-x) - weight * F.logsigmoid(x))).sum_to_size(t.shape),
        None if pos_weight is None else (-grad * t * F.logsigmoid(x)).sum_to_size(weight.shape),
    )


def logistic_loss(logits, target, pos_weight: Tensor | None = None):
    return LogisticLoss.apply(logits, target, pos_weight)


def logistic_loss_weighs_the_wrong_term(logits, target, pos_weight: Tensor | None = None):
    return LogisticLossWeighsTheWrongTerm.apply(logits, target, pos_weight)


def _key_heads(q, k, interleaved):
    """The key head that each query head reads."""
    if q.ndim != 3 or k.ndim != 3 or not 0 < len(k) <= len(q) or len(q) % len(k):
        raise ValueError("expected (heads, tokens, width), with whole groups of query heads")
    heads = torch.arange(len(q), device=q.device)
    return heads % len(k) if interleaved else heads // (len(q) // len(k))


def eager_grouped_scores(q, k, interleaved: bool = False):
    return (real(q) @ real(k)[_key_heads(q, k, interleaved)].mT).to(q.dtype)


class GroupedScores(Function):
    @staticmethod
    def forward(ctx, q, k, interleaved):
        ctx.save_for_backward(q, k)
        ctx.interleaved = interleaved
        return eager_grouped_scores(q, k, interleaved)

    @staticmethod
    def backward(ctx, grad):
        return _grouped_gradients(ctx, grad, divisor=len(ctx.saved_tensors[1]))


class GroupedScoresWrongDivisor(GroupedScores):
    """Right while the size of a group is 1, or equals the number of groups."""

    @staticmethod
    def backward(ctx, grad):
        q, k = ctx.saved_tensors
        return _grouped_gradients(ctx, grad, divisor=len(q) // len(k))


def _grouped_gradients(ctx, grad, divisor):
    """Each query head stores its share of the key's gradient in a slot of its own."""
    q, k, grad = map(real, (*ctx.saved_tensors, grad))
    owners, group = _key_heads(q, k, ctx.interleaved), len(q) // len(k)
    slots = k.new_zeros(group, *k.shape)
    for head, (owner, share) in enumerate(zip(owners.tolist(), grad.mT @ q, strict=True)):
        slots[(head // divisor if ctx.interleaved else head) % group, owner] = share
    return grad @ k[owners], slots.sum(0), None


def grouped_scores(q, k, interleaved: bool = False):
    return GroupedScores.apply(q, k, interleaved)


def grouped_scores_wrong_divisor(q, k, interleaved: bool = False):
    return GroupedScoresWrongDivisor.apply(q, k, interleaved)


def _dropout_mask(x, dropout):
    # Drawn on the CPU, so that one generator's state is enough to repeat it on any device.
    return F.dropout(torch.ones(x.shape, dtype=real(x).dtype, device="cpu"), dropout).to(x.device)


def eager_sine_dropout(x, dropout: float = 0.0):
    return (real(x).sin() * _dropout_mask(x, dropout)).to(x.dtype)


class SineDropout(Function):
    @staticmethod
    def forward(ctx, x, dropout):
        ctx.save_for_backward(x)
        ctx.dropout, ctx.random_state = dropout, torch.get_rng_state()
        return eager_sine_dropout(x, dropout)

    @staticmethod
    def backward(ctx, grad):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(ctx.random_state)
            return _recomputed_gradient(ctx, grad)


class SineDropoutDrawsAgain(SineDropout):
    @staticmethod
    def backward(ctx, grad):
        return _recomputed_gradient(ctx, grad)


def _recomputed_gradient(ctx, grad):
    (x,) = ctx.saved_tensors
    return real(x).cos() * _dropout_mask(x, ctx.dropout) * grad, None


def sine_dropout(x, dropout: float = 0.0):
    return SineDropout.apply(x, dropout)


def sine_dropout_draws_again(x, dropout: float = 0.0):
    return SineDropoutDrawsAgain.apply(x, dropout)
