"""Twelve silent faults for finetune.py, each with the place where it first acts."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Fault(NamedTuple):
    """One fault, and what a comparison with a sound run should report.

    `apply` takes the script's setup (`model`, `loss_scale`, `make_optimizer`) and changes it,
    before the model is distributed or compiled. `flags` are the further flags that the faulty
    command needs, as one string. `place` is the first module at fault, in the order of the
    forward or of the backward. For a reduction or an optimizer it is an affected parameter,
    or "" if all are affected.
    """

    apply: Callable
    stage: str
    place: str
    flags: str = ""
    ranks: int = 1


LAYER = "bert.encoder.layer"


def replacing(suffix, forward):
    """Return an `apply` that gives `forward` to each module whose path ends in `suffix`."""

    def apply(setup):
        found = [module for path, module in setup.model.named_modules() if path.endswith(suffix)]
        if not found:
            raise LookupError(f"no module path ends in {suffix!r}")
        for module in found:
            module.forward = partial(forward, module)

    return apply


def in_one_module(stage, place, forward):
    return Fault(replacing(place, forward), stage, place)


# Forwards


def tanh_gelu(module, x):
    """The kernel computes the tanh approximation, where the model asks for the exact GELU."""
    return F.gelu(x, approximate="tanh")


def unbiased_layer_norm(module, x):
    """The variance is divided by n - 1."""
    rstd = torch.rsqrt(x.var(-1, keepdim=True) + module.eps)
    return (x - x.mean(-1, keepdim=True)) * rstd * module.weight + module.bias


def unmasked_attention(module, hidden_states, attention_mask=None, **kwargs):
    """The padding mask does not reach the kernel."""
    return type(module).forward(module, hidden_states, attention_mask=None, **kwargs)


def row_parallel_linear(module, x):
    """Both shards of a row-parallel product add the bias."""
    shards = zip(x.chunk(2, -1), module.weight.chunk(2, -1), strict=True)
    return sum(F.linear(columns, weight, module.bias) for columns, weight in shards)


# Backwards


class ConstantVarianceNorm(torch.autograd.Function):
    """The backward lacks the term that comes from the variance."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        out, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
        ctx.save_for_backward((x - mean) * rstd, rstd, weight)
        return out

    @staticmethod
    def backward(ctx, grad):
        normed, rstd, weight = ctx.saved_tensors
        scaled = grad * weight
        grad_x = rstd * (scaled - scaled.mean(-1, keepdim=True))
        return grad_x, (grad * normed).sum((0, 1)), grad.sum((0, 1)), None


def constant_variance_norm(module, x):
    return ConstantVarianceNorm.apply(x, module.weight, module.bias, module.eps)


class MismatchedGelu(torch.autograd.Function):
    """The forward is the exact GELU, but the backward is that of x * sigmoid(1.702 x)."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(ctx, grad):
        z = 1.702 * ctx.saved_tensors[0].float()
        gate = torch.sigmoid(z)
        return grad * gate * (1 + z * (1 - gate))


def mismatched_gelu(module, x):
    return MismatchedGelu.apply(x)


class OverwritingEmbedding(torch.autograd.Function):
    """The backward stores where it should add, so a repeated token keeps its last gradient."""

    @staticmethod
    def forward(ctx, ids, weight):
        ctx.save_for_backward(ids)
        ctx.shape = weight.shape
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx, grad):
        ids = ctx.saved_tensors[0].flatten()
        # A plain indexed store would leave the winner to the order of the threads.
        last = ~(ids[:, None] == ids).triu(1).any(1)
        rows = grad.flatten(0, -2) * last[:, None]
        return None, grad.new_zeros(ctx.shape).index_add_(0, ids, rows)


def overwriting_embedding(module, ids):
    return OverwritingEmbedding.apply(ids, module.weight)


class NarrowStatisticsSoftmax(torch.autograd.Function):
    """The backward recomputes the probabilities from a log-sum-exp that was saved as float16."""

    @staticmethod
    def forward(ctx, scores):
        ctx.save_for_backward(scores, scores.logsumexp(-1, keepdim=True).half())
        return scores.softmax(-1)

    @staticmethod
    def backward(ctx, grad):
        scores, statistics = ctx.saved_tensors
        probabilities = torch.exp(scores - statistics.float())
        return probabilities * (grad - (grad * probabilities).sum(-1, keepdim=True))


def narrow_statistics_attention(module, hidden_states, attention_mask=None, **kwargs):
    query, key, value = (
        project(hidden_states).unflatten(-1, (module.num_attention_heads, -1)).transpose(1, 2)
        for project in (module.query, module.key, module.value)
    )
    scores = (query @ key.mT * module.scaling).float()
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attention_mask, -math.inf)
    elif attention_mask is not None:
        scores = scores + attention_mask
    probabilities = NarrowStatisticsSoftmax.apply(scores)
    return (probabilities @ value).transpose(1, 2).flatten(2), probabilities


# Reductions

UNREDUCED = f"{LAYER}.3.intermediate.dense.bias"


def sum_parts(setup):
    """The micro-batches are summed, not averaged. Clipping then hides most of it."""
    setup.loss_scale = 1.0


def skip_all_reduce(setup):
    """One parameter is on DDP's ignore list, so each rank keeps its own gradient."""
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(setup.model, [UNREDUCED])


# Optimizers


def decay_vectors(setup):
    """The first group's weight decay also reaches the biases and the LayerNorm weights."""
    make = setup.make_optimizer

    def make_optimizer(model):
        optimizer = make(model)
        matrices, vectors = optimizer.param_groups
        vectors["weight_decay"] = matrices["weight_decay"]
        return optimizer

    setup.make_optimizer = make_optimizer


def freeze_step_count(setup):
    """The step count is never written back, so each step takes the first's bias correction."""
    make = setup.make_optimizer

    def forget(optimizer, args, kwargs):
        for state in optimizer.state.values():
            state["step"].zero_()

    def make_optimizer(model):
        optimizer = make(model)
        optimizer.register_step_post_hook(forget)
        return optimizer

    setup.make_optimizer = make_optimizer


FAULTS = {
    "tanh_gelu": Fault(
        replacing(".intermediate_act_fn", tanh_gelu),
        "forward",
        f"{LAYER}.0.intermediate.intermediate_act_fn",
    ),
    "unbiased_variance": in_one_module(
        "forward", f"{LAYER}.3.attention.output.LayerNorm", unbiased_layer_norm
    ),
    "dropped_mask": in_one_module("forward", f"{LAYER}.2.attention.self", unmasked_attention),
    "doubled_bias": in_one_module("forward", f"{LAYER}.4.output.dense", row_parallel_linear),
    "constant_variance": Fault(
        replacing(".LayerNorm", constant_variance_norm), "backward", f"{LAYER}.5.output.LayerNorm"
    ),
    "mismatched_gelu": in_one_module(
        "backward", f"{LAYER}.1.intermediate.intermediate_act_fn", mismatched_gelu
    ),
    "overwritten_rows": in_one_module(
        "backward", "bert.embeddings.word_embeddings", overwriting_embedding
    ),
    "narrow_statistics": in_one_module(
        "backward", f"{LAYER}.4.attention.self", narrow_statistics_attention
    ),
    "summed_parts": Fault(sum_parts, "reduction", "", "--parts 2"),
    "skipped_all_reduce": Fault(skip_all_reduce, "reduction", UNREDUCED, "--parallel ddp", 2),
    "decayed_vectors": Fault(decay_vectors, "optimizer", "bert.embeddings.LayerNorm.weight"),
    "frozen_step_count": Fault(freeze_step_count, "optimizer", ""),
}
