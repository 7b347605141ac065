"""What may be deliberate fails with the arguments that say so. A plain fault is offered none."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
from conformance import Domain, Extent, Floats, UsageError
from tests.engine.kernels import assert_passes, checks_failed, kernel, pasted, quick, randn, sine

X, W, EVEN = randn(3, 5), randn(5, seed=1), randn(3, 8)


def skew(x, factor):
    return kernel(torch.clone, lambda g, x: g * factor)(x)


def straight_through(x):
    return x + (x.round() - x).detach()


def spike(x):
    return kernel(lambda x: (x > 0).to(x), lambda g, x: g / (1 + x.abs()) ** 2)(x)


def fixed_point(x):
    z = x
    for _ in range(6):
        z = z.tanh() / 4 + x
    return z


def gate(x, factor=1):
    return kernel(torch.clone, lambda g, x: factor * g * (x.abs() < 1))(x)


def tabulated_sine(x):
    """Out of torch's sight, and right to five digits."""
    values = x.detach().numpy()
    return torch.from_numpy(np.asarray(np.sin(values) + 1e-6 * np.sin(9 * values)))


class Packed(torch.Tensor):
    """Whole numbers and their scale."""

    def __new__(cls, levels, scale):
        packed = torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=scale.dtype)
        packed.levels, packed.scale = levels, scale
        return packed

    def __tensor_flatten__(self):
        return ["levels", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Packed(**parts)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func.overloadpacket.__name__ in ("detach", "clone"):
            return Packed(args[0].levels, args[0].scale)
        plain = [each.levels * each.scale if type(each) is Packed else each for each in args]
        return func(*plain, **kwargs or {})


def through_packed(x, factor=1):
    pack = kernel(lambda x: Packed((4 * x).round().long(), x.new_tensor(0.25)), lambda g, x: g)
    return kernel(lambda p: p.levels * p.scale, lambda g, p: factor * g)(pack(x))


def recomputed(x, factor=1):
    def block(x):
        return (x - x.amax().detach()).exp()

    def backward(g, x):
        with torch.enable_grad():
            return factor * torch.autograd.grad(block(x := x.detach().requires_grad_()), x, g)[0]

    return kernel(torch.no_grad()(block), backward)(x)


def solver(factor=1):
    return kernel(fixed_point, lambda g, x: factor * g / (0.75 + fixed_point(x).tanh() ** 2 / 4))


def swap(x):
    half = x.shape[-1] // 2
    return torch.cat([x[..., half : 2 * half], x[..., :half], x[..., 2 * half :]], -1)


def through_bfloat16(x):
    return x.bfloat16().sin().to(x.dtype)


def needs_two_rows(g, x):
    assert len(x) != 1 or x.ndim != 2, "one row"
    return g * x.cos()


class FrozenGain(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.detach(), self.bias)


def roll(x):
    return x.roll(x.shape[-1] // 2, -1)


DELIBERATE = {
    'surrogate=["x"]': (straight_through, [X], None),
    'surrogate=["w", "x"]': (lambda x, w: spike(x * w) + x * w, [X, W], None),
    'surrogate=["x"] ': (lambda x: skew(x, -0.5), [X], None),
    'surrogate=["x"]   ': (lambda x: spike(gate(x)), [X], None),
    'surrogate=["x"]    ': (lambda x: through_packed(x), [X], None),
    'surrogate=["x"]     ': (lambda x: recomputed(x), [X], None),
    'surrogate=["x"]      ': (lambda x: torch.distributions.Beta(x, 2).rsample(), [W.exp()], None),
    "approximate=0.0001 ": (kernel(tabulated_sine, lambda g, x: g * x.cos()), [X], None),
    'surrogate=["self.weight"]': (nn.Embedding(6, 4, 0), [torch.tensor([1, 0, 5])], None),
    'surrogate=["output[1]"]': (lambda x: (x.sin(), x.detach().sum()), [X], None),
    "domain=Domain(w=Floats(constant=True))": (lambda x, w: x * w.detach(), [X, W], torch.mul),
    'domain=Domain(**{"self.weight": Floats(constant=True)})': (FrozenGain(5, 4), [X], None),
    "approximate=0.0001": (solver(), [X], None),
    "approximate=torch.bfloat16": (through_bfloat16, [X], torch.sin),
    'domain=Domain(**{"x.shape[1]": Extent(multiple_of=2)})': (swap, [EVEN], roll),
    'domain=Domain(**{"arg0.shape[0]": Extent(low=2)})': (sine(needs_two_rows), [X], None),
    "domain=Domain(dim=[1])": (lambda x, dim: x.cumsum(max(dim, 0)), [X, 1], torch.cumsum),
    "domain=Domain(x=Floats(low=0.0))": (
        lambda x: x.clamp(min=0) * 2,
        [X.sigmoid()],
        lambda x: 2 * x,
    ),
}


@pytest.mark.parametrize("text", DELIBERATE)
def test_the_offered_arguments_make_it_pass(text):
    fn, example, reference = DELIBERATE[text]
    outcome = quick(fn, *example, reference=reference)
    assert (outcome.verdict, outcome.declaration) == ("fail", text.strip()), str(outcome)
    assert "often deliberate" in outcome.findings[0].message
    assert str(outcome.findings[0]).endswith(text.strip())
    profile = "default" if "domain" in text else "quick"
    assert_passes(
        conformance.check(fn, *example, reference=reference, profile=profile, **pasted(outcome))
    )


def without_last(g, x):
    gradient = (g * x.cos()).contiguous()
    gradient.view(-1)[-1:] = 0
    return gradient


FAULTS = {
    "a factor": (sine(lambda g, x: 1.001 * g * x.cos()), [X], None),
    "a sign": (sine(lambda g, x: -g * x.cos()), [X], torch.sin),
    "a lost entry": (sine(without_last), [X], None),
    "a zero gradient": (sine(lambda g, x: 0 * g), [X], None),
    "a close formula": (kernel(F.gelu, lambda g, x: g * (1.702 * x).sigmoid()), [X], F.gelu),
    "an odd width": (sine(lambda g, x: g * x.cos() / (1 + x.shape[-1] % 2)), [EVEN], torch.sin),
    "a stop past a size": (lambda x: x.sin() + (x.detach() if x.numel() > 64 else x), [X], None),
    "a factor in a solver": (solver(1.5), [X], None),
    "a slight factor in a large solver": (solver(1.05), [randn(20, 30)], None),
    "a slight factor in float32 alone": (lambda x: skew(x.float(), 1.05).sin(), [X], None),
    "one wrong step of a recorded loop": (lambda x: fixed_point(skew(x, 1.01)) + x, [X], None),
    "a factor before a surrogate": (lambda x: straight_through(skew(x, 2)), [X], None),
    "a reference's surrogate, doubled": (lambda x: 2 * spike(x) - spike(x).detach(), [X], spike),
    "a factor in a gate": (lambda x: gate(x, 0.5), [X], None),
    "an identity's lost entry": (
        kernel(torch.clone, lambda g, x: without_last(g, 0 * x)),
        [X],
        None,
    ),
    "a factor in a recomputed block": (lambda x: recomputed(x, 1.01), [X], None),
    "a factor after packing": (lambda x: through_packed(x, 2), [X], None),
    "a close formula out of sight": (
        kernel(tabulated_sine, lambda g, x: g * (1.001 * x).cos()),
        [X],
        None,
    ),
    "a surrogate against a reference": (straight_through, [X], torch.round),
    "a detached output against a reference": (
        lambda x: (x.sin(), x.detach().sum()),
        [X],
        lambda x: (x.sin(), x.sum()),
    ),
    "a limit on the magnitude": (lambda x: x.clamp(-9, 9) * 2, [X], lambda x: 2 * x),
    "a limit on a positive magnitude": (lambda x: x.clamp(0, 9), [X.sigmoid()], torch.relu),
    "a limit on the size": (lambda x: x * (torch.arange(x.shape[-1]) < 32), [X], torch.clone),
    "a wrong formula below zero": (kernel(torch.abs, lambda g, x: g), [X.sigmoid()], torch.abs),
    "a wrong forward": (torch.cos, [X], torch.sin),
    "a layout": (lambda x: x.as_strided(x.shape, torch.empty(x.shape).stride()), [X], torch.clone),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_plain_fault_is_offered_nothing(name):
    fn, example, reference = FAULTS[name]
    outcome = quick(fn, *example, reference=reference)
    assert outcome.verdict == "fail" and not any(each.declaration for each in outcome.findings)


@pytest.mark.parametrize("is_clamped", [True, False])
def test_a_size_at_which_a_rare_value_turned_up_is_no_trigger(is_clamped):
    def is_rare(x):
        return (x.sin() - 0.6).abs() < 0.02

    def forward(x):
        return x.sin().where(~is_rare(x), 0.5) if is_clamped else x.sin()

    fn = kernel(forward, lambda g, x: g * x.cos() * (1 + is_rare(x)))
    outcome = conformance.check(fn, X)
    assert "It depends on the values" in outcome.findings[0].message
    assert outcome.declaration == 'surrogate=["arg0"]' * is_clamped


def test_nothing_is_offered_inside_a_stated_domain():
    outcome = quick(swap, EVEN, reference=roll, domain=Domain(x="a b"))
    assert (outcome.verdict, outcome.declaration) == ("fail", "")


def test_an_offer_keeps_what_was_declared_already():
    def fn(x, y, w):
        return straight_through(x) * straight_through(y) * w.detach()

    given = {"surrogate": "x", "domain": Domain(x=Floats(low=-9.0))}
    assert quick(fn, X, X + 1, W, **given).declaration == (
        'surrogate=["x", "y"], domain=Domain(x=Floats(low=-9.0), w=Floats(constant=True))'
    )


def test_a_sure_fault_comes_first_and_leaves_the_outcome_undeclared():
    outcome = quick(lambda x, w: straight_through(x) * skew(w, 2), X, W)
    found = [(each.target, each.declaration) for each in outcome.findings]
    assert (found, outcome.declaration) == ([("w", ""), ("x", 'surrogate=["x"]')], "")


@pytest.mark.parametrize(
    ("backward", "check"),
    [
        (lambda g, x: g.as_strided(g.shape, torch.empty(g.shape).stride()).clone(), "layout"),
        (lambda g, x: g.contiguous().mul_(2), "mutation"),
        (lambda g, x: g * x / x, "gradient"),
    ],
)
def test_a_surrogate_keeps_its_other_checks(backward, check):
    assert check in checks_failed(quick(kernel(torch.round, backward), X, surrogate=True))


def test_an_approximate_kernel_is_held_to_its_claim():
    assert checks_failed(quick(solver(), X, approximate=1e-6)) == {"gradient"}
    assert checks_failed(quick(solver(1.1), X, approximate=1e-2)) == {"gradient"}


def test_a_domain_describes_a_parameter():
    class Root(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(5))

        def forward(self, x):
            return x * kernel(torch.abs, lambda g, s: g)(self.scale)

    assert checks_failed(conformance.check(Root(), X)) == {"gradient"}
    assert_passes(conformance.check(Root(), X, domain=Domain(**{"self.scale": Floats(low=0)})))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"surrogate": ["y"]}, "surrogate names `y`"),
        ({"surrogate": [0]}, "surrogate must be"),
        ({"approximate": 2.0}, "between 0 and 1"),
        ({"approximate": torch.int8}, "floating dtype"),
        ({"domain": Domain(**{"self.w": Floats(low=0)})}, "describes a tensor `self.w`"),
        ({"domain": Domain(**{"input.shape[4]": Extent(low=1)})}, "the extents are"),
    ],
)
def test_a_bad_declaration_names_its_cause(options, cause):
    with pytest.raises(UsageError, match=cause):
        quick(torch.sin, X, **options)


def test_a_fault_behind_a_surrogate_is_named_and_nothing_is_offered():
    def overflowing(g, x):
        return g * (-x).exp() / (1 + (-x).exp()) ** 2

    outcome = conformance.check(kernel(lambda x: (x > 0).to(x), overflowing), randn(3, 5))
    assert outcome.verdict == "fail" and not outcome.declaration
    assert any('With surrogate=["arg0"] it still fails' in each for each in outcome.notes)


def test_a_solver_may_be_accurate_only_in_the_examples_range():
    def solve(a):
        """x = cos(a x / 8), by a few fixed-point steps."""
        x = torch.ones_like(a)
        for _ in range(5):
            x = (a * x / 8).cos()
        return x

    def implicitly(g, a):
        x = solve(a)
        return -g * (a * x / 8).sin() * x / (8 + a * (a * x / 8).sin())

    outcome = conformance.check(kernel(solve, implicitly), 2 * randn(3, 5))
    assert {"approximate", "domain"} == pasted(outcome).keys()


def test_a_solver_may_converge_only_for_its_own_weights():
    def iterate(x, weight):
        z = x
        for _ in range(12):
            z = (z @ weight + x).tanh()
        return z

    def implicitly(g, x, weight):
        z = iterate(x, weight)
        slopes, total = 1 - z**2, g
        for _ in range(12):
            total = g + (total * slopes) @ weight.T
        return total * slopes, z.reshape(-1, 8).T @ (total * slopes).reshape(-1, 8)

    class Equilibrium(nn.Linear):
        def forward(self, x):
            return kernel(iterate, implicitly)(x, self.weight)

    torch.manual_seed(0)
    outcome = conformance.check(Equilibrium(8, 8, bias=False), randn(3, 8))
    assert pasted(outcome)["domain"].arguments["self.weight"].pinned, str(outcome)


@pytest.mark.parametrize(("loses_the_tail", "offered"), [(False, {"approximate"}), (True, set())])
def test_a_solver_whose_error_first_shows_at_some_size(loses_the_tail, offered):
    def solve(a):
        x = torch.ones_like(a)
        for _ in range(30 if a.shape[-1] < 6 or loses_the_tail else 5):
            x = (a.tanh() * x / 2.5).cos()
        return x

    def implicitly(g, a):
        x = solve(a)
        pull = (a.tanh() * x / 2.5).sin() / 2.5
        gradient = -g * pull * x / (1 + a.tanh() * pull) / a.cosh() ** 2
        return gradient * (torch.arange(a.shape[-1]) < 5) if loses_the_tail else gradient

    outcome = quick(kernel(solve, implicitly), X)
    assert outcome.verdict == "fail" and pasted(outcome).keys() == offered, str(outcome)


def test_a_solver_of_symmetric_systems_may_return_a_lopsided_gradient():
    def iterate(a):
        return fixed_point(a) if a.shape[-1] > 5 else fixed_point(a) * 0 + a

    def lopsided(g, a):
        slopes = 0.75 + fixed_point(a).tanh() ** 2 / 4 if a.shape[-1] > 5 else 1
        return g / slopes + g.max() * (a.triu(1) - a.tril(-1)).sign()

    outcome = quick(kernel(iterate, lopsided), X.T @ X)
    assert "approximate" in pasted(outcome), str(outcome)


@pytest.mark.parametrize("errors", [(3e-3, 3e-5), (3e-5, 3e-3)])
def test_of_two_accuracies_the_coarser_is_offered(errors):
    def backward(g, *inputs):
        pairs = zip(inputs, errors, strict=True)
        return tuple(g * x.cos() * (1 + error * (99 * x).sin()) for x, error in pairs)

    fn = kernel(lambda x, y: x.sin() + y.sin() + 0 * fixed_point(x), backward)
    assert quick(fn, X, X.flip(0)).declaration == "approximate=0.01"
