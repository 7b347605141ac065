"""The failures that no declaration answers, each shown in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd import grad


class Bug(NamedTuple):
    check: str
    shows: Callable[..., bool]  # takes the callable and its example


def leaf(values):
    return values.detach().clone().requires_grad_()


def slope_error(fn, x, step):
    """Relative to a central difference, along one direction."""
    x, direction = leaf(x.double()), torch.randn(x.shape).double()
    weights = torch.randn(fn(x).shape).double()
    claimed = (grad(fn(x), x, weights)[0] * direction).sum()
    true = ((fn(x + step * direction) - fn(x - step * direction)) * weights).sum() / (2 * step)
    return abs(claimed / true - 1).item()


def overwrites_its_input(module, x):
    given = x.detach().clone()
    module(given)
    return not torch.equal(given, x)


def replays_the_later_calls_hashes(model, x):
    def gradient(is_disturbed):
        torch.manual_seed(0)
        given = leaf(x)
        loss = model(given).square().sum()
        if is_disturbed:
            model(leaf(x))
        loss.backward()
        return given.grad

    return (gradient(True) - gradient(False)).abs().max() > 0.01


def is_damped(fn, matrices):
    """By design, but the forward is not, and so the gradient drifts as the inputs shrink."""
    return slope_error(fn, matrices, 1e-6) < 1e-6 and slope_error(fn, matrices / 1e4, 1e-10) > 1e-3


def registration_is_damped(fn, x, y):
    return is_damped(lambda y: fn(x.double(), y)[0], y)


def is_wrong_at_equal_eigenvalues(fn, _):
    return not slope_error(lambda x: fn((x + x.T) / 2), 2 * torch.eye(4), 1e-6) < 0.01


def is_wrong_at_a_zero_right_side(fn, *_):
    """The result is the right side over the root of the matrix."""
    rhs = leaf(torch.zeros(1, 1))
    return not (grad(fn(torch.tensor([[1e-3]]), rhs), rhs)[0] * 1e-3**0.5 - 1).abs() < 0.01


def has_nan_gradient(fn, x, *rest):
    x = leaf(x)
    output = fn(x, *rest)
    return output.isfinite().all() and grad(output.sum(), x)[0].isnan().any()


def sums_term_after_term(loss, *_):
    x, labels = torch.randn(1025), torch.randint(10, [1025])
    single, double = (grad(loss(each, labels), each)[0] for each in (leaf(x), leaf(x.double())))
    return (single - double).abs().max() > 1e-4 * double.abs().max()


BUGS = {
    "pytorch_tabnet.Sparsemax": Bug("mutation", overwrites_its_input),
    "reformer_pytorch.Reformer": Bug("state", replays_the_later_calls_hashes),
    "roma.special_procrustes": Bug("gradient", is_damped),
    "roma.procrustes": Bug("gradient", is_damped),
    "roma.rigid_points_registration": Bug("gradient", registration_is_damped),
    "geoopt.linalg.sym_logm": Bug("gradient", is_wrong_at_equal_eigenvalues),
    "linear_operator.sqrt_inv_matmul": Bug("gradient", is_wrong_at_a_zero_right_side),
    "torchmetrics.pairwise_euclidean_distance": Bug(
        "gradient", lambda fn, x, y: has_nan_gradient(fn, 0 * x, 0 * y)
    ),
    "torchcomp.limiter_gain": Bug(
        "gradient", lambda fn, x, *rest: has_nan_gradient(fn, x.relu(), *rest)
    ),
    "snntorch.sigmoid": Bug("gradient", lambda fn, x: has_nan_gradient(fn, 100 * x)),
    "nn.SoftMarginLoss": Bug(
        "forward", lambda loss, *_: loss(torch.tensor([10.0]), torch.tensor([-10.0])).isinf()
    ),
    "nn.MultiLabelMarginLoss": Bug("precision", sums_term_after_term),
}
