"""These are the elementwise, indexing and loss kernels, and the guards that all kernels share."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def require(condition, message):
    if not condition:
        raise ValueError(message)


def widened(*tensors):
    """Return the tensors in float32 or wider, and refuse mixed dtypes and empty tensors."""
    dtype = tensors[0].dtype
    require(dtype in _FLOATS, "the inputs must be real floating-point tensors")
    require(all(t.dtype == dtype for t in tensors), "the inputs must share one dtype")
    require(all(t.numel() for t in tensors), "the inputs must not be empty")
    return [t.to(torch.promote_types(dtype, torch.float32)) for t in tensors]


def _read_as_packed(tensor, shape):
    """Read memory from the tensor's first element on. What lies past its storage reads as zero."""
    stored = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    found = tensor.as_strided((min(stored, shape.numel()),), (1,))
    return F.pad(found, (0, shape.numel() - len(found))).view(shape)


class TotalScores(Function):
    """This sums the paths of lattices in which each step has several parallel arcs."""

    @staticmethod
    def forward(ctx, arc_scores):
        ctx.save_for_backward(arc_scores)
        return widened(arc_scores)[0].logsumexp(2).sum(1).to(arc_scores.dtype)

    @staticmethod
    def backward(ctx, grad):
        (arc_scores,) = widened(*ctx.saved_tensors)
        return arc_scores.softmax(2) * grad[:, None, None]


class TotalScoresReturnsPosteriors(TotalScores):
    """The backward returns the arc posteriors without the gradient of each total."""

    @staticmethod
    def backward(ctx, grad):
        return widened(*ctx.saved_tensors)[0].softmax(2)


def total_scores_from(function=None):
    def get_tot_scores(arc_scores):
        require(arc_scores.ndim == 3, "the scores must be [lattices, steps, arcs]")
        return function.apply(arc_scores) if function else arc_scores.logsumexp(2).sum(1)

    return get_tot_scores


class TwoProducts(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        product = torch.mul(*widened(x, weight))
        return (2 * product).to(x.dtype), (3 * product).to(x.dtype)

    @staticmethod
    def backward(ctx, grad_y, grad_z):
        x, weight = widened(*ctx.saved_tensors)
        grad = 2 * grad_y.to(x.dtype) + 3 * grad_z.to(x.dtype)
        return grad * weight, (grad * x).sum(0)


class TwoProductsAssumesPackedCotangents(TwoProducts):
    """The backward indexes both cotangents as if they were contiguous."""

    @staticmethod
    def backward(ctx, *grads):
        return TwoProducts.backward(ctx, *(_read_as_packed(g, g.shape) for g in grads))


def two_products_from(function=None):
    def two_products(x, weight):
        require(x.ndim == 2 and weight.shape == x.shape[1:], "the shapes must be [B, N] and [N]")
        return function.apply(x, weight) if function else (2 * x * weight, 3 * x * weight)

    return two_products


class Take(Function):
    @staticmethod
    def forward(ctx, a, indices, axis):
        ctx.save_for_backward(indices)
        ctx.shape, ctx.axis = a.shape, axis
        return a.index_select(axis, indices)

    @staticmethod
    def buffer(grad, shape, axis):
        return grad.new_zeros(shape)

    @classmethod
    def backward(cls, ctx, grad):
        (indices,), (grad,) = ctx.saved_tensors, widened(grad)
        return cls.buffer(grad, ctx.shape, ctx.axis).index_add_(ctx.axis, indices, grad), None, None


class TakeClearsOnlyForFirstAxis(Take):
    """For any axis but the first, the backward adds into a buffer that it has not cleared."""

    @staticmethod
    def buffer(grad, shape, axis):
        return grad.new_empty(shape) if axis else grad.new_zeros(shape)


def take_from(function=None):
    def take(a, indices, axis=0, mode="clip"):
        require(a.dtype in _FLOATS, "the input must be a real floating-point tensor")
        require(a.numel() and indices.numel(), "the inputs must not be empty")
        require(-a.ndim <= axis < a.ndim, "the axis is out of range")
        require(mode in ("clip", "wrap"), "the mode must be 'clip' or 'wrap'")
        axis %= a.ndim
        size, flat = a.shape[axis], indices.flatten().long()
        flat = flat.clamp(0, size - 1) if mode == "clip" else flat % size
        taken = function.apply(a, flat, axis) if function else a.index_select(axis, flat)
        return taken.reshape(a.shape[:axis] + indices.shape + a.shape[axis + 1 :])

    return take


class MseLoss(Function):
    @staticmethod
    def forward(ctx, input, target, reduction):
        ctx.save_for_backward(input, target)
        ctx.reduction = reduction
        squares = torch.sub(*widened(input, target)).square()
        if reduction != "none":
            squares = squares.mean() if reduction == "mean" else squares.sum()
        return squares.to(input.dtype)

    @staticmethod
    def backward(ctx, grad):
        difference = torch.sub(*widened(*ctx.saved_tensors))
        count = difference.numel() if ctx.reduction == "mean" else 1
        grad = 2 / count * difference * grad.to(difference.dtype)
        return grad, -grad, None


class MseLossReadsPastItsCotangent(MseLoss):
    """The backward loads one cotangent per element, even when the loss is a scalar."""

    @staticmethod
    def backward(ctx, grad):
        shape = ctx.saved_tensors[0].shape
        return MseLoss.backward(ctx, _read_as_packed(grad.contiguous(), shape))


def mse_loss_from(function=None):
    def mse_loss(input, target, reduction="mean"):
        require(input.shape == target.shape, "the input and the target must have one shape")
        require(reduction in ("none", "mean", "sum"), "the reduction is unknown")
        if function:
            return function.apply(input, target, reduction)
        return F.mse_loss(input, target, reduction=reduction)

    return mse_loss


class SequenceMask(Function):
    @staticmethod
    def forward(ctx, data, padding, value):
        ctx.save_for_backward(padding)
        ctx.value = value
        return data.masked_fill(padding, value)

    @staticmethod
    def backward(ctx, grad):
        return grad.masked_fill(ctx.saved_tensors[0], 0), None, None


class SequenceMaskFillsItsGradient(SequenceMask):
    """The backward writes the fill value, and not zero, into the gradient of the padding."""

    @staticmethod
    def backward(ctx, grad):
        return grad.masked_fill(ctx.saved_tensors[0], ctx.value), None, None


def sequence_mask_from(function=None):
    def sequence_mask(data, sequence_length=None, use_sequence_length=False, value=0.0):
        require(data.ndim >= 2, "the data must be [time, batch, ...]")
        if not use_sequence_length:
            return data.clone()
        require(
            sequence_length is not None and sequence_length.shape == data.shape[1:2],
            "each sequence needs one length",
        )
        padding = torch.arange(len(data), device=data.device)[:, None] >= sequence_length
        padding = padding.reshape(data.shape[:2] + (1,) * (data.ndim - 2))
        if function:
            return function.apply(data, padding, value)
        return data.masked_fill(padding, value)

    return sequence_mask


def _pooled_segments(row):
    """Number the blocks that pooling adjacent violators leaves in a rising fit of the row."""
    blocks = []
    for total in row:
        count = 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / count:
            earlier_total, earlier_count = blocks.pop()
            total, count = total + earlier_total, count + earlier_count
        blocks.append((total, count))
    return [number for number, (_, count) in enumerate(blocks) for _ in range(count)]


def _segment_means(values, segments):
    (wide,) = widened(values)
    totals = torch.zeros_like(wide).scatter_add(-1, segments, wide)
    counts = torch.zeros_like(wide).scatter_add(-1, segments, torch.ones_like(wide))
    return (totals.gather(-1, segments) / counts.gather(-1, segments)).to(values.dtype)


class Isotonic(Function):
    @staticmethod
    def forward(ctx, inputs, segments):
        ctx.save_for_backward(segments)
        return _segment_means(inputs, segments)

    @staticmethod
    def backward(ctx, grad):
        return _segment_means(grad, ctx.saved_tensors[0]), None


class IsotonicTakesFirstAxisForBatch(Isotonic):
    """The backward splits along the first axis, so each element of a vector is pooled alone."""

    @staticmethod
    def backward(ctx, grad):
        (segments,) = ctx.saved_tensors
        if grad.ndim == 1:
            return _segment_means(grad[:, None], torch.zeros_like(segments)[:, None])[:, 0], None
        return _segment_means(grad, segments), None


def isotonic_from(function=None):
    def isotonic_regression(inputs, decreasing=True, axis=-1):
        require(inputs.ndim and inputs.numel(), "the input needs an axis that is not empty")
        inputs = inputs.movedim(axis, -1)
        rows = (-inputs if decreasing else inputs).detach().reshape(-1, inputs.shape[-1])
        segments = torch.tensor([_pooled_segments(row) for row in rows.tolist()])
        segments = segments.to(inputs.device).view(inputs.shape)
        fit = function.apply(inputs, segments) if function else _segment_means(inputs, segments)
        return fit.movedim(-1, axis), segments.movedim(-1, axis)

    return isotonic_regression


class CovarianceProduct(Function):
    """This multiplies the covariance matrices of the parts of a Gaussian-process kernel."""

    @staticmethod
    def forward(ctx, parts):
        ctx.save_for_backward(parts)
        return widened(parts)[0].prod(0).to(parts.dtype)

    @staticmethod
    def backward(ctx, grad):
        (parts,) = widened(*ctx.saved_tensors)
        others = [torch.cat([parts[:i], parts[i + 1 :]]).prod(0) for i in range(len(parts))]
        return grad * torch.stack(others)


class CovarianceProductDividesByEachPart(CovarianceProduct):
    """The backward divides the whole product by each part, which fails where a part is zero."""

    @staticmethod
    def backward(ctx, grad):
        (parts,) = widened(*ctx.saved_tensors)
        return grad * parts.prod(0) / parts


def covariance_product_from(function=None):
    def covariance_product(parts):
        require(parts.ndim == 3, "the parts must be [parts, N, M]")
        return function.apply(parts) if function else parts.prod(0)

    return covariance_product


class WeightedSoftmaxLoss(Function):
    """The scores are [samples, classes, pixels], and each pixel has a label and a weight."""

    @staticmethod
    def forward(ctx, scores, labels, weights):
        ctx.save_for_backward(scores, labels, weights)
        picked = widened(scores)[0].log_softmax(1).gather(1, labels)
        return -(weights * picked).mean().to(scores.dtype)

    @staticmethod
    def probabilities(scores, weights):
        return scores.softmax(1)

    @classmethod
    def backward(cls, ctx, grad):
        scores, labels, weights = ctx.saved_tensors
        (scores,) = widened(scores)
        residual = cls.probabilities(scores, weights).scatter_add(
            1, labels, -torch.ones_like(weights)
        )
        return residual * weights * grad / labels.numel(), None, None


class WeightedSoftmaxLossScalesLaterSamples(WeightedSoftmaxLoss):
    """The scaling loop counts classes times pixels, so it runs on into the samples that follow."""

    @staticmethod
    def probabilities(scores, weights):
        stray = torch.ones_like(weights)
        for distance in range(1, min(scores.shape[2], len(scores))):
            stray[distance:] *= weights[:-distance]
        return scores.softmax(1) * stray


def weighted_softmax_loss_from(function=None):
    def weighted_softmax_loss(scores, labels, pos_mult=1.0, pos_cid=1):
        require(scores.ndim >= 2, "the scores must be [samples, classes, ...]")
        require(labels.shape == scores.shape[:1] + scores.shape[2:], "each pixel needs one label")
        scores, labels = scores.reshape(*scores.shape[:2], -1), labels.reshape(len(labels), 1, -1)
        dtype = torch.promote_types(scores.dtype, torch.float32)
        weights = torch.ones_like(labels, dtype=dtype).masked_fill(labels == pos_cid, pos_mult)
        if function:
            return function.apply(scores, labels, weights)
        return -(weights * scores.log_softmax(1).gather(1, labels)).mean().to(scores.dtype)

    return weighted_softmax_loss
