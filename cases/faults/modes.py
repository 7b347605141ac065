"""For each mode, kernels whose plain forward and backward are right, and their repaired twins."""

import random

import torch
from torch import Tensor
from torch.autograd import Function

from cases.faults.records import Pair, normal, two_matrices


class Gate(Function):
    @staticmethod
    def forward(a, b):
        return a.sigmoid() * b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        s = a.sigmoid()
        return (g * b * s * (1 - s)).sum_to_size(a.shape), (g * s).sum_to_size(b.shape)

    @staticmethod
    def jvp(ctx, da, db):
        a, b = ctx.saved_tensors
        s = a.sigmoid()
        return da * b * s * (1 - s) + db * s

    @classmethod
    def vmap(cls, info, axes, a, b):
        members = [
            cls.apply(
                *(e if k is None else e.select(k, at) for e, k in zip((a, b), axes, strict=True))
            )
            for at in range(info.batch_size)
        ]
        return torch.stack(members), 0


class TangentLacksATerm(Gate):
    @staticmethod
    def jvp(ctx, da, db):
        return Gate.jvp(ctx, da, torch.zeros_like(db))


class TangentLosesTheTail(Gate):
    @staticmethod
    def jvp(ctx, da, db):
        tangent = Gate.jvp(ctx, da, db)
        tangent[..., 32:] = 0
        return tangent


class BatchAssumedFirst(Gate):
    @classmethod
    def vmap(cls, info, axes, a, b):
        def first(tensor, axis):
            if axis is None:
                return tensor, None
            return tensor.reshape(tensor.movedim(axis, 0).shape), 0  # a reshape moves nothing

        (a, of_a), (b, of_b) = map(first, (a, b), axes)
        return Gate.vmap(info, (of_a, of_b), a, b)


def operator(
    name, fake=lambda x, w: x.new_empty(torch.broadcast_shapes(x.shape, w.shape)), scale=None
):
    """x.sin() * w. `scale` gives a factor for the gradient of x."""

    @torch.library.custom_op(f"modes::{name}", mutates_args=())
    def scaled_sine(x: Tensor, w: Tensor) -> Tensor:
        return (x.sin() * w).contiguous()

    def backward(ctx, g):
        x, w = ctx.saved_tensors
        of_x = g * w * x.cos() * (scale(g) if scale else 1)
        return of_x.sum_to_size(x.shape), (g * x.sin()).sum_to_size(w.shape)

    scaled_sine.register_fake(fake)
    scaled_sine.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    return scaled_sine


scaled_sine = operator("scaled_sine")
fake_keeps_strides = operator("fake_keeps_strides", fake=lambda x, w: torch.empty_like(x * w))
# The compiler traces a backward once, with tensors that are not of the plain class.
traced_backward_differs = operator("traced", scale=lambda g: 1 if type(g) is Tensor else 2)


class Linear(Function):
    """It recomputes its product in the backward."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x.mm(w.T).tanh()

    @staticmethod
    def gradients(ctx, g):
        x, w = ctx.saved_tensors
        inner = g * (1 - x.mm(w.T).tanh() ** 2)
        return inner.mm(w), inner.T.mm(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, g):
        return Linear.gradients(ctx, g)


class RecomputesOutsideAutocast(Linear):
    @staticmethod
    def backward(ctx, g):
        return Linear.gradients(ctx, g)


class Dropout(Function):
    @staticmethod
    def seed():
        return int(torch.randint(2**31, ()))

    @classmethod
    def forward(cls, ctx, x):
        generator = torch.Generator().manual_seed(cls.seed())
        ctx.save_for_backward(mask := torch.rand(x.shape, generator=generator) < 0.5)
        return 2 * x * mask

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


class SeedFromPython(Dropout):
    """A checkpoint restores only torch's generators."""

    @staticmethod
    def seed():
        return random.randrange(2**31)


def _pair(name, mode, faulty, repaired, example=two_matrices, is_supplied=False):
    options = {} if is_supplied else {"modes": [mode]}
    return Pair(
        name=name,
        kind=mode,
        faulty=faulty,
        repaired=repaired,
        reference=None,
        example=example,
        options=options,
        check=mode,
    )


def _row_and_weight():
    return normal(4, 16), normal(16)


MODE_PAIRS = [
    _pair("tangent_lacks_a_term", "jvp", TangentLacksATerm.apply, Gate.apply, is_supplied=True),
    _pair("tangent_loses_the_tail", "jvp", TangentLosesTheTail.apply, Gate.apply, is_supplied=True),
    _pair("batch_assumed_first", "vmap", BatchAssumedFirst.apply, Gate.apply, is_supplied=True),
    _pair("fake_keeps_strides", "fake", fake_keeps_strides, scaled_sine, _row_and_weight, True),
    _pair(
        "traced_backward_differs", "compile", traced_backward_differs, scaled_sine, _row_and_weight
    ),
    _pair("recomputes_outside_autocast", "autocast", RecomputesOutsideAutocast.apply, Linear.apply),
    _pair(
        "seed_from_python",
        "checkpoint",
        SeedFromPython.apply,
        Dropout.apply,
        lambda: (normal(4, 16),),
    ),
]
