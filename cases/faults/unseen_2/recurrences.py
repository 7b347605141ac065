"""These are the kernels that carry a state along a sequence."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from cases.faults.unseen_2.operators import require, widened

# This is one of the tilings that the autotuner of the chunk scan could pick.
_BLOCK_M, _BLOCK_N = 32, 64


def _decays(log_decay):
    """Return the lower triangle whose entry (m, n) is the decay over steps n + 1 to m."""
    steps = log_decay[..., None].expand(*log_decay.shape, log_decay.shape[-1])
    return steps.tril(-1).cumsum(-2).exp().tril()


class ChunkScan(Function):
    """This is the part of a state-space scan that stays inside one chunk."""

    @staticmethod
    def forward(ctx, inputs, log_decay, scores, chunk_size):
        ctx.save_for_backward(inputs, log_decay, scores)
        ctx.chunk_size = chunk_size
        return (scores * _decays(log_decay)) @ inputs

    @staticmethod
    def total(block_sums, chunk_size):
        return block_sums.sum(-2)

    @classmethod
    def backward(cls, ctx, grad):
        inputs, log_decay, scores = ctx.saved_tensors
        decays = _decays(log_decay)
        grad_scores = (grad @ inputs.mT) * decays
        by_row = F.pad((grad_scores * scores).cumsum(-1)[..., :-1], (1, 0)).tril()
        block_sums = torch.stack([rows.sum(-2) for rows in by_row.split(_BLOCK_M, -2)], -2)
        return (scores * decays).mT @ grad, cls.total(block_sums, ctx.chunk_size), grad_scores, None


class ChunkScanClearsTheNextBlock(ChunkScan):
    """A block's pointer overshoots, so clearing its tail erases the start of the next block."""

    @staticmethod
    def total(block_sums, chunk_size):
        block_sums = block_sums.clone()
        for following in range(1, block_sums.shape[-2]):
            end = following * _BLOCK_M
            overshoot = -end % _BLOCK_N
            block_sums[..., following, max(end + overshoot + 1 - chunk_size, 0) : overshoot] = 0
        return block_sums.sum(-2)


def chunk_scan_from(function=None):
    def mamba_chunk_scan(x, dt, A, B, C, chunk_size=256):
        require(x.ndim == B.ndim == 4 and B.shape == C.shape, "x, B and C must have four axes")
        require(dt.shape == x.shape[:3] and A.shape == x.shape[2:3], "dt and A must match x")
        require(B.shape[:2] == x.shape[:2], "B and C must match x in batch and length")
        require(chunk_size >= 1, "the chunk size must be positive")
        dtype = x.dtype
        x, dt, A, B, C = widened(x, dt, A, B, C)
        require(x.shape[2] % B.shape[2] == 0, "the groups must divide the heads")
        B, C = (t.repeat_interleave(x.shape[2] // t.shape[2], 2) for t in (B, C))
        sequences = [t.transpose(1, 2) for t in (x * dt[..., None], dt * A, B, C)]
        state, outputs = x.new_zeros(len(x), x.shape[2], B.shape[3], x.shape[3]), []
        size = chunk_size if function else 1
        for u, a, b, c in zip(*(t.split(size, 2) for t in sequences), strict=True):
            if function:
                carried = a.cumsum(-1).exp()[..., None] * (c @ state)
                outputs.append(function.apply(u, a, c @ b.mT, chunk_size) + carried)
                written = (b * _decays(a)[..., -1, :, None]).mT @ u
                state = a.sum(-1).exp()[..., None, None] * state + written
            else:
                state = a.exp()[..., None] * state + b.mT @ u
                outputs.append(c @ state)
        return torch.cat(outputs, 2).transpose(1, 2).to(dtype)

    return mamba_chunk_scan


def _outer(column, row):
    return column[..., None] * row[..., None, :]


def _read(key, state):
    return (key[..., None] * state).sum(-2)


def _weigh(state, value):
    return (state * value[..., None, :]).sum(-1)


def _delta_steps(k, v, g, beta):
    """Yield the decayed state, the residual and the new state of each step of the delta rule."""
    state = k.new_zeros(len(k), *k.shape[2:], v.shape[3])
    for t in range(k.shape[1]):
        decayed = g[:, t, ..., None].exp() * state
        residual = v[:, t] - _read(k[:, t], decayed)
        state = decayed + _outer(k[:, t], beta[:, t, :, None] * residual)
        yield decayed, residual, state


def _delta_outputs(q, k, v, g, beta, scale):
    steps = enumerate(_delta_steps(k, v, g, beta))
    return scale * torch.stack([_read(q[:, t], state) for t, (_, _, state) in steps], 1)


class ShardedDeltaRule(Function):
    """One process plays every rank, and each rank sends a state gradient to the one before it."""

    @staticmethod
    def forward(ctx, q, k, v, g, beta, scale, cp_size):
        ctx.save_for_backward(q, k, v, g, beta)
        ctx.scale, ctx.shard = scale, -(-q.shape[1] // cp_size)
        return _delta_outputs(*widened(q, k, v, g, beta), scale).to(q.dtype)

    @staticmethod
    def gates_for_sending(g):
        return g

    @classmethod
    def backward(cls, ctx, grad):
        q, k, v, g, beta, grad = widened(*ctx.saved_tensors, grad)
        grad, steps, rows = ctx.scale * grad, list(_delta_steps(k, v, g, beta)), []
        local = sent = torch.zeros_like(steps[0][0])
        for t in reversed(range(len(steps))):
            decayed, residual, state = steps[t]
            key, rate, seen = k[:, t], beta[:, t, :, None], _outer(q[:, t], grad[:, t])
            local, sent = local + seen, sent + seen
            grad_update = _read(key, local)
            grad_v = rate * grad_update
            grad_k = rate * _weigh(local, residual) - _weigh(decayed, grad_v)
            local = local - _outer(key, grad_v)
            grad_g, grad_beta = (local * decayed).sum(-1), (grad_update * residual).sum(-1)
            rows.append((_weigh(state, grad[:, t]), grad_k, grad_v, grad_g, grad_beta))
            sent = sent - _outer(key, rate * _read(key, sent))
            sent = cls.gates_for_sending(g)[:, t, ..., None].exp() * sent
            local = sent if t % ctx.shard == 0 else g[:, t, ..., None].exp() * local
        return *(torch.stack(column, 1) for column in zip(*rows[::-1], strict=True)), None, None


class ShardedDeltaRuleSendsWithFirstGates(ShardedDeltaRule):
    """The gradient that crosses ranks decays by the gates of the first head and sequence."""

    @staticmethod
    def gates_for_sending(g):
        return g[:1, :, :1]


def delta_rule_from(function=None):
    def chunk_kda(q, k, v, g, beta, scale=None, cp_size=1):
        require(q.ndim == v.ndim == 4, "q and v must be [B, T, H, K] and [B, T, H, V]")
        require(q.shape == k.shape == g.shape, "q, k and g must have one shape")
        require(v.shape[:3] == beta.shape == q.shape[:3], "v and beta must match q")
        require(cp_size >= 1, "there must be at least one rank")
        scale = q.shape[3] ** -0.5 if scale is None else scale
        if function:
            return function.apply(q, k, v, g, beta, scale, cp_size)
        return _delta_outputs(q, k, v, g, beta, scale)

    return chunk_kda


def _hidden_states(x, w_xh, w_hh, bias):
    states = [x.new_zeros(x.shape[1], len(w_hh))]
    for step in x:
        states.append(torch.tanh(step @ w_xh.T + states[-1] @ w_hh.T + bias))
    return torch.stack(states)


class TanhRnn(Function):
    @staticmethod
    def forward(ctx, x, w_xh, w_hh, bias):
        ctx.save_for_backward(x, w_xh, w_hh, bias)
        return _hidden_states(*widened(x, w_xh, w_hh, bias))[1:].to(x.dtype, copy=True)

    @staticmethod
    def carried(grad_step, w_hh):
        return grad_step @ w_hh

    @classmethod
    def backward(cls, ctx, grad):
        x, w_xh, w_hh, bias, grad = widened(*ctx.saved_tensors, grad)
        states, carry, steps = _hidden_states(x, w_xh, w_hh, bias), 0, []
        for t in reversed(range(len(x))):
            steps.append((grad[t] + carry) * (1 - states[t + 1].square()))
            carry = cls.carried(steps[-1], w_hh)
        steps = torch.stack(steps[::-1])
        flat = steps.flatten(0, 1).T
        return steps @ w_xh, flat @ x.flatten(0, 1), flat @ states[:-1].flatten(0, 1), flat.sum(1)


class TanhRnnCarriesNothingBack(TanhRnn):
    """The gradient of a hidden state never reaches the step before it."""

    @staticmethod
    def carried(grad_step, w_hh):
        return 0


def rnn_from(function=None):
    def rnn(x, w_xh, w_hh, bias):
        require(x.ndim == 3 and bias.ndim == 1, "x and the bias must be [T, B, I] and [H]")
        require(w_xh.shape == (len(bias), x.shape[2]), "the input weight must be [H, I]")
        require(w_hh.shape == (len(bias), len(bias)), "the hidden weight must be [H, H]")
        if function:
            return function.apply(x, w_xh, w_hh, bias)
        return _hidden_states(x, w_xh, w_hh, bias)[1:]

    return rnn
