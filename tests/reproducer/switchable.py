"""Small kernels, each with a fault that `REPAIRED = True` takes out."""

import itertools
import random
from dataclasses import dataclass

import torch
from torch.autograd import Function

REPAIRED = False
_CALLS, _FIRST_CALLS = itertools.count(), itertools.count()
_SHAPES = set()
_WORKSPACES = {}


class _Scale(Function):
    """The identity, whose backward is `alter`."""

    @staticmethod
    def forward(ctx, x, alter):
        ctx.alter = alter
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return (cotangent if REPAIRED else ctx.alter(cotangent)), None


def doubled(x):
    return _Scale.apply(x, lambda cotangent: 2 * cotangent)


def _refuse(*_):
    raise ZeroDivisionError("the kernel's own")


def forward_raises(x):
    return x.sin() if REPAIRED else _refuse()


def backward_raises(x):
    return _Scale.apply(x.mul_(2), _refuse)


def double_backward_raises(x):
    return _Scale.apply(x, lambda cotangent: _Scale.apply(cotangent, _refuse)).sin()


def wrong_forward(x):
    return x.sin() * (1 if REPAIRED else 1.01)


def wrong_shape(x):
    return x.sin() if REPAIRED else x.sin()[None]


def wrong_dtype(x):
    return x.sin() if REPAIRED else x.sin().double()


def wrong_count(x):
    return x.sin() if REPAIRED else (x.sin(), x.cos())


def detached(x):
    return x.sin() if REPAIRED else x.detach().sin() + 0 * x


def _past_the_end(x):
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    return storage[x.storage_offset() + x.numel() :][:1]


def writes_past_the_end(x):
    if not REPAIRED and x.is_contiguous():
        _past_the_end(x).fill_(0)
    return x.sin()


def reads_past_the_end(x):
    return x.sin() if REPAIRED or not x.is_contiguous() else x.sin() + 0 * _past_the_end(x).sum()


def reuses_its_output(x):
    if REPAIRED:
        return _Scale.apply(x, None)
    output = _Scale.apply(x, torch.clone)
    output.data = _WORKSPACES.setdefault((x.shape, x.dtype), x.detach().clone()).copy_(x.detach())
    return output


def wrong_now_and_then(x):
    return doubled(x) if next(_CALLS) % 7 == 6 else x.clone()


def wrong_at_first(x):
    return _Scale.apply(x, lambda cotangent: cotangent * (1 if next(_FIRST_CALLS) else 2))


def wrong_at_new_shapes(x):
    is_new = x.shape not in _SHAPES
    _SHAPES.add(x.shape)
    return doubled(x) if is_new else x.clone()


def _overwritten(cotangent):
    result = cotangent.clone()
    cotangent.zero_()
    return result


def overwrites_if_fused(x, y, fused: bool = False):
    return _Scale.apply(x + y, _overwritten if fused else torch.clone)


def overwrites_if_frozen(x, y):
    return _Scale.apply(x + y, torch.clone if y.requires_grad else _overwritten)


def overwrites_if_strided(x, y):
    def alter(cotangent):
        is_strided = not cotangent.is_contiguous() and 0 not in cotangent.stride()
        return _overwritten(cotangent) if is_strided else cotangent

    return _Scale.apply(x + y, alter)


def rounds_and_overwrites(x):
    return _Scale.apply(x + (x.round() - x).detach(), _overwritten)


class OverwritesSevens(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        is_due = not REPAIRED and cotangent.numel() and (cotangent == 7).all()
        return _overwritten(cotangent) if is_due else cotangent


def narrow(x):
    return x.sin() if REPAIRED else x.float().sin().to(x.dtype)


def biased(x):
    return _Scale.apply(x, lambda cotangent: cotangent * (1 + 2**-19)).softmax(-1)


def steep_at_zero(x):
    return x.abs() + (x - x.detach()) * (x == 0) * 3 * (not REPAIRED)


def dropped(x):
    return doubled(x) * torch.rand(x.shape) * random.uniform(1, 2)


def in_place(x):
    return _Triple.apply(x)


class _Triple(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * (3 if REPAIRED else 2)


GAIN = torch.tensor(random.SystemRandom().uniform(1, 2))  # each import draws another


def _gained(x):
    return x * GAIN


def reads_a_global_in_a_helper(x):
    return _gained(doubled(x))


def wrong_when_long(x):
    return doubled(x) if x.numel() > 4096 else x.clone()


@dataclass
class Gated:
    value: torch.Tensor
    gate: torch.Tensor


def nested(pair, *, options):
    product = pair[0] * doubled(options["weights"].gate) * options["scale"]
    return {"unused": None, "parts": Gated(product, pair[1] + options["weights"].value)}


class Normalised(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(width, 2), torch.nn.BatchNorm1d(2).eval())
        self.layers[1].running_var.uniform_(2, 3)
        self.gain = torch.nn.Parameter(torch.rand(2))
        self.activation = torch.nn.functional.gelu

    def forward(self, x):
        return self.activation(self.layers(x)) * doubled(self.gain)


@torch.library.custom_op("gradconform_reproducer::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


square.register_autograd(
    lambda ctx, cotangent: cotangent * ctx.saved_tensors[0] * (2 if REPAIRED else 1),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def cloned(x):
    return x.clone()


def should_be_a_view(x):
    return x.view_as(x) if REPAIRED else x.clone()


def should_take_no_gradient(x):
    return x.detach() * 0 if REPAIRED else x * 0


def should_refuse(x):
    return _refuse() if REPAIRED else x.clone()


def returns_a_wider_gradient(x):
    return _Scale.apply(x, lambda cotangent: cotangent[None])


def variant_copies(x):
    return x.mul_(1) if REPAIRED else x.clone()


def variant_differs(x):
    return x.mul_(1 if REPAIRED else 2)


def variant_raises(x):
    return x.mul_(1) if REPAIRED else _refuse()


def variant_writes_around(x):
    writes_past_the_end(x.detach())
    return x.mul_(1)


class _Freeing(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.copy, ctx.size = x.data, x.clone(), x.untyped_storage().nbytes()
        if REPAIRED:
            x.untyped_storage().resize_(0)
        return ctx.copy.clone()

    @staticmethod
    def backward(ctx, cotangent):
        ctx.x.untyped_storage().resize_(ctx.size)
        ctx.x.copy_(ctx.copy)
        return cotangent


def should_free(x):
    return _Freeing.apply(x)


def row_major_gradient(x):
    class Relaid(Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent.mT.contiguous().mT if REPAIRED else cotangent.contiguous()

    return Relaid.apply(x)
