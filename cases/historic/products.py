"""The historic faults of the BLAS operators, convolution and loss scaling."""

from dataclasses import replace
from functools import partial

import torch

from cases.historic.rebuild import faulty
from reference_impls import blas
from reference_impls.common import wide
from reference_impls.convolution import conv2d, deconv2d, infer_cover_all
from reference_impls.convolution.functions import Deconv2d, GradWeight, checked_y_size
from reference_impls.convolution.geometry import Geometry
from reference_impls.loss_scaling import carried_scale
from reference_impls.loss_scaling.declarations import judged_conv2d
from reference_impls.loss_scaling.functions import ScaledConv2d
from reference_impls.onnx_export import addmm_to_onnx, evaluate


class UnconjugatedDot(blas.Dot):
    @staticmethod
    def backward(ctx, g):
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        return g * b if needs_a else None, g * a if needs_b else None


def unconjugated_addmm(c, a, b, beta=1, alpha=1):
    transposes = replace(blas.MM, da=lambda h, b: h @ b.mT, db=lambda a, h: a.mT @ h)
    return blas.AddProduct.apply(c, a, b, beta, alpha, transposes)


def swapped_export(c, a, b, beta=1, alpha=1):
    return evaluate(addmm_to_onnx(beta=alpha, alpha=beta), c, a, b)


class OneCoverFlag(Deconv2d):
    @staticmethod
    def backward(ctx, g):
        (_, weight), geometry, y_size = ctx.saved_tensors, ctx.geometry, ctx.sizes[0]
        grads = list(Deconv2d.backward(ctx, g))
        if weight is not None:
            axes = zip(g.shape[2:], y_size, map(geometry.axis, (0, 1)), strict=True)
            cover_all = any(infer_cover_all(n, m, *axis) for n, m, axis in axes)
            steps = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
            grads[0] = conv2d(g, weight, None, *steps, cover_all)
        return tuple(grads)


def one_cover_flag(
    y, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, output_size=None
):
    options = stride, padding, dilation, groups
    with torch.no_grad():
        size = deconv2d(y, weight, bias, *options, output_size).shape[2:]
    return OneCoverFlag.apply(y, weight, bias, Geometry.of(weight.shape, *options), size)


class DividesInHalf(ScaledConv2d):
    @staticmethod
    def backward(ctx, g):
        grads = list(ScaledConv2d.backward(ctx, g))
        if grads[1] is not None:
            terms = (wide(g) / carried_scale(g)).to(g.dtype)
            grads[1] = GradWeight.apply(ctx.saved_tensors[0], terms, ctx.geometry)
        return tuple(grads)


class RoundsBeforeDividing(ScaledConv2d):
    @staticmethod
    def backward(ctx, g):
        grads = list(ScaledConv2d.backward(ctx, g))
        if grads[1] is not None:
            total = GradWeight.apply(ctx.saved_tensors[0], g, ctx.geometry)
            grads[1] = (wide(total) / carried_scale(g)).to(g.dtype)
        return tuple(grads)


def _scaled_conv2d(function):
    def layer(x, weight, bias, cover_all, chooser, order, log, **steps):
        geometry = Geometry.of(weight.shape, **steps)
        size = checked_y_size(x, weight, bias, geometry, cover_all)
        return function.apply(x, weight, bias, geometry, size, chooser, order, log)

    return faulty("scaled_conv2d", partial(judged_conv2d, layer=layer))


FAULTS = {
    "no_conjugate": faulty("dot", lambda a, b: UnconjugatedDot.apply(a, b)),
    "no_conjugate.addmm": faulty("addmm", unconjugated_addmm),
    "addmm_export_swapped": faulty("addmm", swapped_export),
    "deconv_one_cover_flag": faulty("deconv2d", one_cover_flag),
    "unscale_early": _scaled_conv2d(DividesInHalf),
    "unscale_late": _scaled_conv2d(RoundsBeforeDividing),
}
