"""Kernels whose backward assumes a state or a shape that the example happens to have."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from cases.faults.eager import EPS
from cases.faults.sound import rows, wide


def real(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        raise TypeError(f"expected real floats, not {tensor.dtype}")
    return wide(tensor)


def segments(cu_seqlens: Tensor, total: int) -> list[int]:
    bounds = cu_seqlens.tolist()
    lengths = [end - start for start, end in pairwise(bounds)]
    if not lengths or bounds[0] != 0 or bounds[-1] != total or min(lengths) < 0:
        raise ValueError(f"expected offsets that rise from 0 to {total}")
    return lengths


def eager_block_cumsum(x, block_size: Literal[16, 32] = 16):
    return torch.cat([each.cumsum(-1) for each in real(x).split(block_size, -1)], -1).to(x.dtype)


_COMPILED = {}


def _compiled_backward(key, block_size):
    def kernel(grad):
        blocks = real(grad).split(block_size, -1)
        return torch.cat([each.flip(-1).cumsum(-1).flip(-1) for each in blocks], -1)

    return _COMPILED.setdefault(key, kernel)


class BlockCumsum(Function):
    @staticmethod
    def forward(ctx, x, block_size):
        ctx.block_size = block_size
        return eager_block_cumsum(x, block_size)

    @staticmethod
    def backward(ctx, grad):
        return _compiled_backward((grad.dtype, ctx.block_size), ctx.block_size)(grad), None


class BlockCumsumStaleKernel(BlockCumsum):
    """Whichever block size a process meets first serves every later call in that dtype."""

    @staticmethod
    def backward(ctx, grad):
        return _compiled_backward(grad.dtype, ctx.block_size)(grad), None


def block_cumsum(x, block_size: Literal[16, 32] = 16):
    return BlockCumsum.apply(x, block_size)


def block_cumsum_stale_kernel(x, block_size: Literal[16, 32] = 16):
    return BlockCumsumStaleKernel.apply(x, block_size)


def eager_projection(x, weight, tied: bool = False):
    hidden = F.linear(real(x), real(weight))
    return (hidden @ real(weight) if tied else hidden).to(x.dtype)


class _CollectMainGrad(Function):
    """The trainer's part: it reads autograd's gradient only for a weight with a second use."""

    @staticmethod
    def forward(ctx, weight, main_grad, tied):
        ctx.main_grad, ctx.tied = main_grad, tied
        return weight.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.main_grad + grad if ctx.tied else ctx.main_grad.clone(), None, None


class Projection(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.main_grad = weight.main_grad
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        ctx.main_grad.copy_(rows(grad).T @ rows(x))
        return grad @ weight, torch.zeros_like(weight)


class ProjectionUnwrittenPlaceholder(Projection):
    @staticmethod
    def backward(ctx, grad):
        return Projection.backward(ctx, grad)[0], torch.empty_like(ctx.main_grad)


def _project(kernel, x, weight, tied):
    if weight.ndim != 2:
        raise ValueError("expected a matrix of weights")
    main_grad = torch.zeros_like(real(weight))
    weight = _CollectMainGrad.apply(real(weight), main_grad, tied)
    weight.main_grad = main_grad
    hidden = kernel.apply(real(x), weight)
    return (hidden @ weight if tied else hidden).to(x.dtype)


def projection(x, weight, tied: bool = False):
    return _project(Projection, x, weight, tied)


def projection_unwritten_placeholder(x, weight, tied: bool = False):
    return _project(ProjectionUnwrittenPlaceholder, x, weight, tied)


def eager_transpose(x):
    return x.mT.clone(memory_format=torch.contiguous_format)


class Transpose(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return eager_transpose(x)

    @staticmethod
    def backward(ctx, grad):
        return eager_transpose(grad)


class TransposeAssumesSquare(Transpose):
    """Reads the cotangent with the input's row length."""

    @staticmethod
    def backward(ctx, grad):
        return eager_transpose(grad.reshape(ctx.shape)).reshape(ctx.shape)


def transpose(x):
    return Transpose.apply(x)


def transpose_assumes_square(x):
    return TransposeAssumesSquare.apply(x)


def eager_embedding(table, index):
    # Widened, because torch's own CPU backward adds in the table's dtype.
    return F.embedding(index, real(table)).to(table.dtype)


class Embedding(Function):
    @staticmethod
    def forward(ctx, table, index):
        ctx.save_for_backward(index)
        ctx.shape = table.shape
        return eager_embedding(table, index)

    @staticmethod
    def backward(ctx, grad):
        return _add_rows(ctx, real(grad)), None


class EmbeddingSumsInInputDtype(Embedding):
    @staticmethod
    def backward(ctx, grad):
        return _add_rows(ctx, grad), None


def _add_rows(ctx, grad):
    # `index_add_` would add half precision in float32 on the CPU.
    return grad.new_zeros(ctx.shape).index_put_(ctx.saved_tensors, grad, accumulate=True)


def embedding(table, index):
    return Embedding.apply(table, index)


def embedding_sums_in_input_dtype(table, index):
    return EmbeddingSumsInInputDtype.apply(table, index)


def eager_segment_sum(x, cu_seqlens):
    pieces = real(x).split(segments(cu_seqlens, len(x)))
    return torch.stack([each.sum(0) for each in pieces]).to(x.dtype)


class SegmentSum(Function):
    @staticmethod
    def forward(ctx, x, cu_seqlens):
        ctx.save_for_backward(cu_seqlens)
        return eager_segment_sum(x, cu_seqlens)

    @staticmethod
    def backward(ctx, grad):
        return _spread_segments(ctx, grad, accumulate=True), None


class SegmentSumSkipsEmptySegments(SegmentSum):
    """Two segments that start at one row leave a single mark."""

    @staticmethod
    def backward(ctx, grad):
        return _spread_segments(ctx, grad, accumulate=False), None


def _spread_segments(ctx, grad, accumulate):
    bounds = ctx.saved_tensors[0].to(grad.device, torch.long)
    marks = bounds.new_zeros(int(bounds[-1]) + 1)
    marks.index_put_((bounds[:-1],), marks.new_ones(()), accumulate)
    return grad[marks.cumsum(0)[:-1] - 1]


def segment_sum(x, cu_seqlens):
    return SegmentSum.apply(x, cu_seqlens)


def segment_sum_skips_empty_segments(x, cu_seqlens):
    return SegmentSumSkipsEmptySegments.apply(x, cu_seqlens)


def _frozen_norm(x, weight, bias, mean, variance):
    if x.shape[-1:] != weight.shape:
        raise ValueError(f"expected {len(weight)} channels, on the last axis")
    return ((real(x) - mean) * (real(variance) + EPS).rsqrt() * weight + bias).to(x.dtype)


class _FrozenNorm(Function):
    @staticmethod
    def forward(ctx, x, weight, bias, mean, variance):
        ctx.save_for_backward(x, weight, mean, variance)
        return _frozen_norm(x, weight, bias, mean, variance)

    @staticmethod
    def backward(ctx, grad):
        return _frozen_norm_gradients(grad, *ctx.saved_tensors)


class _FrozenNormForgetsTheMean(_FrozenNorm):
    @staticmethod
    def backward(ctx, grad):
        x, weight, _, variance = ctx.saved_tensors
        return _frozen_norm_gradients(grad, x, weight, 0, variance)


def _frozen_norm_gradients(grad, x, weight, mean, variance):
    scaled = real(grad) * (real(variance) + EPS).rsqrt()
    grad_weight = rows(scaled * (real(x) - mean)).sum(0)
    return scaled * weight, grad_weight, rows(real(grad)).sum(0), None, None


class FrozenBatchNorm(nn.Module):
    """Channels last, with the statistics of a batch norm that has seen no data."""

    def __init__(self, kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.weight = nn.Parameter(torch.ones(16))
        self.bias = nn.Parameter(torch.zeros(16))
        self.register_buffer("running_mean", torch.zeros(16))
        self.register_buffer("running_var", torch.ones(16))

    def forward(self, x):
        return self.kernel(x, self.weight, self.bias, self.running_mean, self.running_var)
