"""The same calls through torch's gradcheck and ours end the same way."""

import inspect

import pytest
import torch
from torch.autograd.gradcheck import GradcheckError

import conformance
from tests.dropin.kernels import altered, layer_norm, normal, one_entry_scaled, scaled

pytestmark = pytest.mark.filterwarnings("ignore")


class NeedsCotangent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return 2 * x

    @staticmethod
    def backward(ctx, cotangent):
        if cotangent is None:
            raise RuntimeError("no cotangent")
        return 2 * cotangent


class Triple(torch.autograd.Function):
    """Forward mode multiplies by `slope`, and the backward cannot be batched."""

    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return 3 * x

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * torch.from_numpy(cotangent.detach().numpy()), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return ctx.slope * torch.from_numpy(tangent.numpy())


def jittered(size):
    return altered(torch.sin, lambda g, *_: g * (1 + size * torch.rand_like(g)))


def with_any_grad_dtype():
    x = normal(3)
    x.grad_dtype = None
    return x


def closing_over_parameters(alter):
    layer = torch.nn.Linear(3, 2).double()
    x = normal(4, 3).detach()
    return lambda *_: alter(layer(x)), tuple(layer.parameters())


def twice(x):
    return x, x


def cplx(*shape):
    return normal(*shape, dtype=torch.complex128)


def sparse():
    return torch.eye(3, dtype=torch.float64).to_sparse().requires_grad_()


def tiny():
    return (normal(4) * 1e-20).detach().requires_grad_()


def wide_range():
    return torch.tensor([0.1, 0.5, 1.0, 2.0, 30.0], dtype=torch.float64, requires_grad=True)


def tied():
    return torch.tensor([2.0, 2.0, 1.0], dtype=torch.float64, requires_grad=True)


FAILS = GradcheckError
each_maximum = altered(torch.amax, lambda g, x, v: v * (x == x.max()))
wrong_sin = scaled(torch.sin, 1.1)
nearly_sin = scaled(torch.sin, 1 + 1e-4)
narrowing = altered(torch.clone, lambda g, *_: g.float())
rows = torch.tensor([0, 2])

FIRST_ORDER = {
    "right": (lambda: (layer_norm, (normal(3, 5),)), {}, True),
    "bare tensor": (lambda: (torch.sin, normal(3)), {}, True),
    "list, with options": (lambda: (torch.cumsum, [normal(3, 2), 0]), {}, True),
    "scalar": (lambda: (torch.exp, normal()), {}, True),
    "empty": (lambda: (torch.exp, normal(0, 3)), {}, True),
    "integer output": (lambda: (torch.sort, normal(5)), {}, True),
    "view output": (lambda: (torch.t, normal(2, 3)), {}, True),
    "transposed input": (lambda: (layer_norm, normal(4, 3).t()), {}, True),
    "same tensor twice": (lambda: (torch.mul, twice(normal(3))), {}, True),
    "unused input": (lambda: (lambda a, b: a.sin(), (normal(2), normal(3))), {}, True),
    "closure": (lambda: closing_over_parameters(torch.sin), {}, True),
    "closure, wrong": (lambda: closing_over_parameters(wrong_sin), {}, FAILS),
    "wrong": (lambda: (wrong_sin, normal(4)), {}, FAILS),
    "wrong second output": (lambda: (lambda x: (x * 1e6, wrong_sin(x)), normal(4)), {}, FAILS),
    "NaN gradient": (lambda: (one_entry_scaled(torch.sin, 1, torch.nan), normal(3)), {}, FAILS),
    "NaN output": (lambda: (lambda x: (x - 9).log(), normal(3)), {}, FAILS),
    "zero gradient": (lambda: (torch.floor, normal(4)), {}, True),
    "cancelling gradient": (lambda: (lambda x: x.softmax(0).sum(), normal(4)), {}, True),
    "jump": (lambda: (torch.floor, torch.ones(3).double().requires_grad_()), {}, FAILS),
    "random": (lambda: (lambda x: x * torch.rand_like(x), normal(5)), {}, FAILS),
    "tiny inputs": (lambda: (lambda x: x.exp() - 1, tiny()), {}, True),
    "tiny inputs, wrong": (lambda: (scaled(torch.exp, 1.1), tiny()), {}, FAILS),
    "drowned entry": (lambda: (one_entry_scaled(torch.exp, 0, 1.01), wide_range()), {}, FAILS),
    "tied maxima, each with all": (lambda: (each_maximum, tied()), {}, FAILS),
    "tied maxima, none with any": (lambda: (scaled(torch.amax, 0), tied()), {}, FAILS),
    "ties beside a kink": (lambda: (scaled(torch.relu, 1.01), tied() - 1), {}, FAILS),
    "detached": (lambda: (lambda x: x.detach().sin(), normal(3)), {}, FAILS),
    "constant": (lambda: (torch.ones_like, normal(3)), {}, True),
    "only integers out": (lambda: (torch.argmax, normal(3)), {}, True),
    "ignores cotangent": (lambda: (altered(torch.sum, lambda g, *_: g**0), normal(3)), {}, FAILS),
    "no variable": (lambda: (torch.sin, torch.ones(2).double()), {}, ValueError),
    "expanded": (lambda: (torch.sin, normal(1).expand(3)), {}, RuntimeError),
    "function raises": (lambda: (lambda x: x[7], normal(3)), {}, IndexError),
    "complex": (lambda: (lambda a, b: a * b.conj(), (cplx(3), normal(3))), {}, True),
    "conjugate view": (lambda: (torch.exp, cplx(3).detach().conj().requires_grad_()), {}, True),
    "complex to real": (lambda: (torch.abs, cplx(3)), {}, True),
    "no conjugate": (lambda: (altered(torch.exp, lambda g, x, v: v * x.exp()), cplx(3)), {}, FAILS),
    "raise_exception": (lambda: (wrong_sin, normal(3)), {"raise_exception": False}, False),
    "raise_exception, right": (lambda: (torch.sin, normal(3)), {"raise_exception": False}, True),
    "eps": (lambda: (nearly_sin, normal(4)), {"eps": 1e-5}, True),
    "eps, wrong": (lambda: (wrong_sin, normal(4)), {"eps": 1e-5}, FAILS),
    "atol": (lambda: (wrong_sin, normal(4)), {"atol": 0.2}, True),
    "atol, too small": (lambda: (wrong_sin, normal(4)), {"atol": 0.01}, FAILS),
    "rtol": (lambda: (wrong_sin, normal(4)), {"rtol": 0.11}, True),
    "rtol, too small": (lambda: (wrong_sin, normal(4)), {"rtol": 0.09}, FAILS),
    "rtol, tightened": (lambda: (nearly_sin, normal(4)), {"rtol": 1e-6, "atol": 0}, FAILS),
    "not reentrant": (lambda: (jittered(1e-6), normal(4)), {}, FAILS),
    "nondet_tol": (lambda: (jittered(1e-6), normal(4)), {"nondet_tol": 1e-5}, True),
    "nondet_tol, too small": (lambda: (jittered(1e-4), normal(4)), {"nondet_tol": 1e-6}, FAILS),
    "undefined": (lambda: (NeedsCotangent.apply, normal(2)), {}, FAILS),
    "undefined, off": (
        lambda: (NeedsCotangent.apply, normal(2)),
        {"check_undefined_grad": False},
        True,
    ),
    "grad dtypes": (lambda: (narrowing, with_any_grad_dtype()), {"check_grad_dtypes": True}, FAILS),
    "grad dtypes, right": (lambda: (torch.sin, normal(2)), {"check_grad_dtypes": True}, True),
    "backward in float32": (lambda: (narrowing, normal(30)), {}, True),
    "batched": (lambda: (torch.sin, normal(3)), {"check_batched_grad": True}, True),
    "batched, off": (lambda: (Triple.apply, (normal(3), 3)), {}, True),
    "batched, unable": (
        lambda: (Triple.apply, (normal(3), 3)),
        {"check_batched_grad": True},
        FAILS,
    ),
    "forward AD": (lambda: (Triple.apply, (normal(3), 3)), {"check_forward_ad": True}, True),
    "forward AD, wrong": (
        lambda: (Triple.apply, (normal(3), 4)),
        {"check_forward_ad": True},
        FAILS,
    ),
    "forward AD alone": (
        lambda: (torch.sin, normal(3)),
        {"check_forward_ad": True, "check_backward_ad": False},
        True,
    ),
    "batched forward": (
        lambda: (torch.sin, normal(3)),
        {"check_forward_ad": True, "check_batched_forward_grad": True},
        True,
    ),
    "batched forward, unable": (
        lambda: (Triple.apply, (normal(3), 3)),
        {"check_forward_ad": True, "check_batched_forward_grad": True},
        FAILS,
    ),
    "no mode": (lambda: (torch.sin, normal(3)), {"check_backward_ad": False}, AssertionError),
    "batched forward alone": (
        lambda: (torch.sin, normal(3)),
        {"check_batched_forward_grad": True},
        AssertionError,
    ),
    "fast_mode": (lambda: (torch.sin, normal(3)), {"fast_mode": True}, True),
    "fast_mode, wrong": (lambda: (wrong_sin, normal(3)), {"fast_mode": True}, FAILS),
    "masked": (lambda: (lambda x: x.to_dense(masked_grad=True), sparse()), {"masked": True}, True),
    "not masked": (lambda: (lambda x: x.to_dense(masked_grad=True), sparse()), {}, FAILS),
    "sparse output": (lambda: (lambda x: x.to_sparse(), normal(3)), {}, ValueError),
    "sparse gradient": (
        lambda: (lambda w: torch.nn.functional.embedding(rows, w, sparse=True), normal(3, 2)),
        {},
        FAILS,
    ),
}

flat_sin = altered(torch.sin, lambda g, x, v: v * x.detach().cos())
SECOND_ORDER = {
    "right": (lambda: (layer_norm, normal(2, 4)), {}, True),
    "two inputs and outputs": (lambda: (lambda a, b: (a * b, a.exp()), (normal(2),) * 2), {}, True),
    "linear": (lambda: (torch.sum, normal(3)), {}, True),
    "complex": (lambda: (torch.exp, cplx(3)), {}, True),
    "silently zero": (lambda: (flat_sin, normal(3)), {}, FAILS),
    "raise_exception": (lambda: (flat_sin, normal(3)), {"raise_exception": False}, False),
    "atol": (lambda: (flat_sin, normal(3)), {"atol": 2.0}, True),
    "grad_outputs": (lambda: (torch.sin, normal(3), normal(3, seed=1)), {}, True),
    "constant grad_outputs": (lambda: (flat_sin, normal(3), torch.ones(3).double()), {}, FAILS),
    "strided": (lambda: (torch.sin, normal(2, 3)), {"gen_non_contig_grad_outputs": True}, True),
    "batched": (lambda: (torch.sin, normal(3)), {"check_batched_grad": True}, True),
    "forward over reverse": (lambda: (torch.sin, normal(3)), {"check_fwd_over_rev": True}, True),
    "forward over reverse alone": (
        lambda: (torch.sin, normal(3)),
        {"check_fwd_over_rev": True, "check_rev_over_rev": False, "check_undefined_grad": False},
        True,
    ),
    "no mode": (lambda: (torch.sin, normal(3)), {"check_rev_over_rev": False}, AssertionError),
    "undefined without reverse": (
        lambda: (torch.sin, normal(3)),
        {"check_fwd_over_rev": True, "check_rev_over_rev": False},
        AssertionError,
    ),
    "the other flags": (
        lambda: (torch.sin, normal(3)),
        {"fast_mode": True, "masked": True, "check_grad_dtypes": True, "nondet_tol": 1e-9},
        True,
    ),
}


def ending(checker, make, flags):
    torch.manual_seed(0)
    try:
        return checker(*make(), **flags)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_gradcheck_ends_as_torchs_does(name):
    make, flags, expected = FIRST_ORDER[name]
    assert ending(torch.autograd.gradcheck, make, flags) is expected
    assert ending(conformance.gradcheck, make, flags) is expected


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_gradgradcheck_ends_as_torchs_does(name):
    make, flags, expected = SECOND_ORDER[name]
    assert ending(torch.autograd.gradgradcheck, make, flags) is expected
    assert ending(conformance.gradgradcheck, make, flags) is expected


@pytest.mark.parametrize("name", ["gradcheck", "gradgradcheck"])
def test_signatures_are_torchs(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(checker).parameters.values()]
        for checker in (getattr(conformance, name), getattr(torch.autograd, name))
    )
    assert ours == theirs
