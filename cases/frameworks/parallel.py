"""Layers that span ranks. Each faulty class differs from its right parent in one mistake."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd import Function
from torch.distributed.tensor import Partial, Replicate, Shard

import conformance
from cases.faults.records import Kernel, linear_call, loss_call, normal, two_matrices


def summed(tensor, op=dist.ReduceOp.SUM):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, op)
    return total


def lengths(own):
    """Of every rank's shard."""
    return summed(F.one_hot(torch.tensor(dist.get_rank()), dist.get_world_size()) * own).tolist()


class ColumnParallelLinear(Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return x @ weight.T + bias

    @staticmethod
    def backward(ctx, g):
        dx, *rest = linear_gradients(ctx, g)
        return summed(dx), *rest


def linear_gradients(ctx, g):
    x, weight = ctx.saved_tensors
    rows, inputs = (torch.atleast_2d(each).flatten(0, -2) for each in (g, x))
    return g @ weight, rows.T @ inputs, rows.sum(0)


class ColumnParallelForgetsTheSum(ColumnParallelLinear):
    @staticmethod
    def backward(ctx, g):
        return linear_gradients(ctx, g)


class RowParallelLinear(Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return summed(x @ weight.T) + bias

    @staticmethod
    def backward(ctx, g):
        return linear_gradients(ctx, g)


class RowParallelSumsTheCotangent(RowParallelLinear):
    @staticmethod
    def backward(ctx, g):
        return linear_gradients(ctx, summed(g))


class VocabularyParallelLoss(Function):
    @staticmethod
    def forward(ctx, logits, target):
        start = sum(lengths(logits.shape[-1])[: dist.get_rank()])
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        top = summed(F.pad(wide, (0, 1), value=-torch.inf).amax(-1), dist.ReduceOp.MAX)
        shifted = wide - top[..., None]
        total = summed(shifted.exp().sum(-1))
        is_target = torch.arange(logits.shape[-1]) == (target - start)[..., None]
        ctx.save_for_backward(shifted.exp() / total[..., None], is_target, target)
        return (total.log() - summed(shifted.where(is_target, 0).sum(-1))).to(logits.dtype)

    @staticmethod
    def backward(ctx, g):
        probabilities, is_target, _ = ctx.saved_tensors
        return (probabilities - is_target.to(g.dtype)) * g[..., None], None


class VocabularyParallelAssumesEvenShards(VocabularyParallelLoss):
    @staticmethod
    def backward(ctx, g):
        probabilities, _, target = ctx.saved_tensors
        width = probabilities.shape[-1]
        is_target = torch.arange(width) == (target - dist.get_rank() * width)[..., None]
        return (probabilities - is_target.to(g.dtype)) * g[..., None], None


class AllGather(Function):
    @staticmethod
    def forward(ctx, rows):
        counts, rank = lengths(len(rows)), dist.get_rank()
        ctx.own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        padded = F.pad(rows, (0, 0, 0, max(counts) - len(rows))).contiguous()
        pieces = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(pieces, padded)
        return torch.cat([piece[:count] for piece, count in zip(pieces, counts, strict=True)])

    @staticmethod
    def backward(ctx, g):
        return summed(g)[ctx.own]


class AllGatherKeepsItsOwnRows(AllGather):
    @staticmethod
    def backward(ctx, g):
        return g[ctx.own]


def contrastive_loss(gather):
    def loss(queries, keys):
        matches = (queries * keys).sum(-1)
        return ((queries @ gather.apply(keys).T).logsumexp(-1) - matches).sum()

    return loss


def whole_contrastive_loss(queries, keys):
    return F.cross_entropy(queries @ keys.T, torch.arange(len(keys)), reduction="sum")


def passed_on(tensor, step):
    """What the rank `step` places before this one holds."""
    rank, count = dist.get_rank(), dist.get_world_size()
    received = torch.empty(tensor.shape, dtype=tensor.dtype)
    sending = dist.isend(tensor.contiguous(), (rank + step) % count)
    dist.recv(received, (rank - step) % count)
    sending.wait()
    return received


class RingExchange(Function):
    @staticmethod
    def forward(ctx, block):
        if len(set(lengths(len(block)))) > 1:
            raise ValueError("the blocks of a ring must be equally long")
        return passed_on(block, 1)

    @staticmethod
    def backward(ctx, g):
        return passed_on(g, -1)


class RingGoesOnInTheBackward(RingExchange):
    """On two ranks, both ways round are the same."""

    @staticmethod
    def backward(ctx, g):
        return passed_on(g, 1)


@dataclass(frozen=True)
class Parallel:
    name: str
    faulty: Kernel
    repaired: Kernel
    reference: Kernel
    example: Any
    inputs: list
    outputs: Any
    words: str  # that a finding must hold
    ranks: int = 2

    def arguments(self):
        torch.manual_seed(0)
        return self.example()

    def on_ranks(self, kernel):
        return conformance.on_ranks(kernel, self.ranks, self.inputs, self.outputs)


PARALLEL = [
    Parallel(
        "column_parallel_linear",
        ColumnParallelForgetsTheSum.apply,
        ColumnParallelLinear.apply,
        F.linear,
        linear_call,
        [Replicate(), Shard(0), Shard(0)],
        Shard(-1),
        "Their sum is right, so an all-reduce is missing.",
    ),
    Parallel(
        "row_parallel_linear",
        RowParallelSumsTheCotangent.apply,
        RowParallelLinear.apply,
        F.linear,
        linear_call,
        [Shard(-1), Shard(-1), Replicate()],
        Replicate(),
        "the other ranks agree",
    ),
    Parallel(
        "vocabulary_parallel_loss",
        VocabularyParallelAssumesEvenShards.apply,
        VocabularyParallelLoss.apply,
        lambda logits, target: -logits.log_softmax(-1).gather(-1, target[..., None])[..., 0],
        loss_call,
        [Shard(-1), Replicate()],
        Replicate(),
        "rank 1",
    ),
    Parallel(
        "contrastive_loss",
        contrastive_loss(AllGatherKeepsItsOwnRows),
        contrastive_loss(AllGather),
        whole_contrastive_loss,
        two_matrices,
        [Shard(0), Shard(0)],
        Partial(),
        "The gradient of `keys` is wrong",
    ),
    Parallel(
        "ring_exchange",
        RingGoesOnInTheBackward.apply,
        RingExchange.apply,
        lambda block: block.roll(len(block) // 3, 0),
        lambda: (normal(6, 4),),
        [Shard(0)],
        Shard(0),
        "shard of rank",
        ranks=3,
    ),
]
