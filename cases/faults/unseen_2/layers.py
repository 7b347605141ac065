"""These are the convolutions and the gated feed-forward kernels."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from cases.faults.unseen_2.operators import require, widened


class VolumeConv(Function):
    @staticmethod
    def forward(ctx, x, weight, stride, padding):
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv3d(*widened(x, weight), None, stride, padding).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, grad = widened(*ctx.saved_tensors, grad)
        grad_x = torch.nn.grad.conv3d_input(x.shape, weight, grad, ctx.stride, ctx.padding)
        grad_weight = torch.nn.grad.conv3d_weight(x, weight.shape, grad, ctx.stride, ctx.padding)
        return grad_x, grad_weight, None, None


class VolumeConvStoresAtOutputDepth(VolumeConv):
    """Each slice of the input gradient is stored at the depth of the last output that reads it."""

    @staticmethod
    def backward(ctx, grad):
        grad_x, *rest = VolumeConv.backward(ctx, grad)
        stored = torch.zeros_like(grad_x)
        last = min(grad.shape[2], grad_x.shape[2]) - 1
        for depth in range(grad_x.shape[2]):
            stored[:, :, min((depth + ctx.padding[0]) // ctx.stride[0], last)] = grad_x[:, :, depth]
        return stored, *rest


def volume_conv_from(function=None):
    def conv(x, weight, pad_d=0, pad_h=0, pad_w=0, str_d=1, str_h=1, str_w=1):
        require(x.ndim == weight.ndim == 5, "an image is a volume of depth one: [N, C, D, H, W]")
        stride, padding = (str_d, str_h, str_w), (pad_d, pad_h, pad_w)
        if function:
            return function.apply(x, weight, stride, padding)
        return F.conv3d(x, weight, None, stride, padding)

    return conv


def _shifted(x, steps):
    """Return the sequences in which position i holds position i + steps, or zero if none exists."""
    reach = abs(steps)
    return F.pad(x, (0, 0, reach, reach)).narrow(1, reach + steps, x.shape[1])


class DilatedConv(Function):
    """This is a depthwise convolution with three taps over sequences of shape [N, L, C]."""

    @staticmethod
    def forward(ctx, x, weight, dilation):
        ctx.save_for_backward(x, weight)
        ctx.dilation = dilation
        wide, weight = widened(x, weight)
        return sum(_shifted(wide, (i - 1) * dilation) * weight[i] for i in range(3)).to(x.dtype)

    @staticmethod
    def combine(left, centre, right, dilation):
        return left + centre + right

    @classmethod
    def backward(cls, ctx, grad):
        x, weight, grad = widened(*ctx.saved_tensors, grad)
        offsets = (-ctx.dilation, 0, ctx.dilation)
        shares = [_shifted(grad, -offset) * weight[i] for i, offset in enumerate(offsets)]
        grad_weight = torch.stack([(_shifted(x, offset) * grad).sum((0, 1)) for offset in offsets])
        return cls.combine(*shares, ctx.dilation), grad_weight, None


class DilatedConvLosesOverlappingWrites(DilatedConv):
    """All three taps load the gradient before any stores it, so only the last store survives."""

    @staticmethod
    def combine(left, centre, right, dilation):
        stored = centre.clone()
        stored[:, :-dilation] = left[:, :-dilation]
        stored[:, dilation:] = right[:, dilation:]
        return stored


def dilated_conv_from(function=None):
    def dilated_conv(x, weight, dilation):
        require(x.ndim == 3 and weight.shape == (3, x.shape[2]), "expected [N, L, C] and [3, C]")
        require(dilation >= 1, "the dilation must be positive")
        if function:
            return function.apply(x, weight, dilation)
        return F.conv1d(x.mT, weight.T[:, None], None, 1, dilation, dilation, x.shape[2]).mT

    return dilated_conv


def _silu_slope(x):
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (-x).sigmoid())


class ScaledSwiglu(Function):
    @staticmethod
    def forward(ctx, fc1_output, scale):
        ctx.save_for_backward(fc1_output, scale)
        both, scale = widened(fc1_output, scale)
        gate, up = both.chunk(2, 1)
        return (F.silu(gate) * up * scale[:, None]).to(fc1_output.dtype)

    @staticmethod
    def backward(ctx, grad):
        both, scale, grad = widened(*ctx.saved_tensors, grad)
        gate, up = both.chunk(2, 1)
        scaled = grad * scale[:, None]
        grad_both = torch.cat([scaled * up * _silu_slope(gate), scaled * F.silu(gate)], 1)
        return grad_both, (grad * F.silu(gate) * up).sum(1)


class ScaledSwigluStoresEveryRowFirst(ScaledSwiglu):
    """The output pointers never advance, so every row lands in row 0 and the rest stay unset."""

    @staticmethod
    def backward(ctx, grad):
        grad_both, grad_scale = ScaledSwiglu.backward(ctx, grad)
        stored = torch.empty_like(grad_both)
        stored[0] = grad_both[-1]
        return stored, grad_scale


def swiglu_from(function=None):
    def swiglu(fc1_output, scale=None):
        require(fc1_output.ndim == 2 and fc1_output.shape[1] % 2 == 0, "expected [rows, 2 * H]")
        if scale is None:
            scale = fc1_output.new_ones(len(fc1_output))
        require(scale.shape == fc1_output.shape[:1], "each row needs one scale")
        if function:
            return function.apply(fc1_output, scale)
        gate, up = fc1_output.chunk(2, 1)
        return F.silu(gate) * up * scale[:, None]

    return swiglu


def _experts(x, gate_up_proj, down_proj, top_k_index, top_k_weights):
    out = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(gate_up_proj, down_proj, strict=True)):
        tokens, slots = torch.where(top_k_index == expert)
        gate, up = (x[tokens] @ gate_up.T).chunk(2, 1)
        routed = (F.silu(gate) * up) @ down.T * top_k_weights[tokens, slots, None]
        out = out.index_add(0, tokens, routed.to(out.dtype))
    return out


class FusedMoe(Function):
    @staticmethod
    def forward(ctx, x, gate_up_proj, down_proj, top_k_index, top_k_weights):
        ctx.save_for_backward(x, gate_up_proj, down_proj, top_k_weights, top_k_index)
        *tensors, weights = widened(x, gate_up_proj, down_proj, top_k_weights)
        return _experts(*tensors, top_k_index, weights).to(x.dtype)

    @staticmethod
    def accumulate(through_gate, through_up):
        return through_gate + through_up

    @classmethod
    def backward(cls, ctx, grad):
        *tensors, top_k_index = ctx.saved_tensors
        x, gate_up_proj, down_proj, weights, grad = widened(*tensors, grad)
        grad_x, grad_weights = torch.zeros_like(x), torch.zeros_like(weights)
        grad_gate_up, grad_down = [], []
        for expert, (gate_up, down) in enumerate(zip(gate_up_proj, down_proj, strict=True)):
            tokens, slots = torch.where(top_k_index == expert)
            weight = weights[tokens, slots, None]
            gate, up = (x[tokens] @ gate_up.T).chunk(2, 1)
            hidden, grad_hidden = F.silu(gate) * up, grad[tokens] @ down
            grad_weights = grad_weights.index_put((tokens, slots), (grad_hidden * hidden).sum(1))
            grad_gate = weight * grad_hidden * up * _silu_slope(gate)
            grad_up = weight * grad_hidden * F.silu(gate)
            w_gate, w_up = gate_up.chunk(2)
            grad_x = grad_x.index_add(0, tokens, cls.accumulate(grad_gate @ w_gate, grad_up @ w_up))
            grad_gate_up.append(torch.cat([grad_gate, grad_up], 1).T @ x[tokens])
            grad_down.append(grad[tokens].T @ (weight * hidden))
        return grad_x, torch.stack(grad_gate_up), torch.stack(grad_down), None, grad_weights


class FusedMoeKeepsOneOfTwoProducts(FusedMoe):
    """Two products share an accumulator and one is lost, as on the GPU that miscompiles them."""

    @staticmethod
    def accumulate(through_gate, through_up):
        return through_up


def moe_from(function=None):
    def fused_moe(x, gate_up_proj, down_proj, top_k_index, top_k_weights):
        experts, width, inner = down_proj.shape
        require(x.ndim == 2 and x.shape[1] == width, "the tokens must be [T, H]")
        require(gate_up_proj.shape == (experts, 2 * inner, width), "expected [E, 2 * I, H]")
        require(top_k_index.ndim == 2 and len(top_k_index) == len(x), "the routes must be [T, K]")
        require(top_k_weights.shape == top_k_index.shape, "each route needs one weight")
        require(((top_k_index >= 0) & (top_k_index < experts)).all(), "an expert is out of range")
        run = function.apply if function else _experts
        return run(x, gate_up_proj, down_proj, top_k_index, top_k_weights)

    return fused_moe
