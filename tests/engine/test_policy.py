"""Each rule excuses a right kernel that fails without it, and the result counts it."""

import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance import Contract, Domain, Operator, policy
from conformance.facts import Fact
from tests.engine.kernels import (
    at,
    failing,
    kernel,
    quick,
    randn,
    run_unexplained,
    sine,
)

X, ANGLES = randn(3, 5), randn(3, 5, seed=2)


def only_if(condition, fn=torch.sin):
    def picky(x):
        assert condition(x), "not taken"
        return fn(x)

    return picky


class Once(torch.autograd.Function):
    """Frees what it saved, in its first backward."""

    @staticmethod
    def forward(ctx, x):
        ctx.slopes = [x.cos()]
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slopes.pop()


def short_double_backward(g, x):
    return g * kernel(torch.cos, lambda h, x: -h * only_if(lambda x: x.numel() < 30)(x))(x)


def doubling(x):
    return x.copy_(2 * x) if x.is_contiguous() or 0 in x.stride() else x.mul_(2)


def spent(g, x):
    return x.data.cos_() * g


def frugal(x, inplace_backward=False):
    return (sine(spent) if inplace_backward else sine())(x)


def counting(x, count):
    count += 1
    return x.sin()


def straight_through(x):
    return x + (x.round() - x).detach()


def rounding_operator():
    def analytic(x):
        return x.round(), lambda g: {"x": g}

    options = {"framework": straight_through, "analytic": analytic, "contract": Contract()}
    operator = Operator("round", straight_through, domain=Domain(x="a"), **options)
    return conformance.check_operator(operator, dtypes="float64", profile="quick")


def rotated(x, cos, sin):
    return x * cos.detach() + x.flip(-1) * sin.detach()


def last_axis(x):
    return x.softmax(-1)


def second_axis(x):
    return x.softmax(1 if x.ndim > 1 else 0)


def short_sine(x):
    return x.sin() + (torch.nan if x.shape[-1] > 32 else 0.0)


def refusing_contract():
    contract = Contract(refuses=lambda x: x.numel() > 20)
    picky = only_if(lambda x: x.numel() <= 20)
    operator = Operator("sine", picky, domain=Domain(x="a"), framework=torch.sin, contract=contract)
    return conformance.check_operator(operator, dtypes="float32", profile="quick")


def as_float32(x):
    """Reads and writes its memory as float32, as code with raw pointers may."""
    y = torch.zeros_like(x, memory_format=torch.contiguous_format)
    values = x.contiguous().view(-1).view(torch.float32)[: x.numel()]
    y.view(-1).view(torch.float32)[: x.numel()] = values.sin()
    return y


def recomputing(x, w):
    def backward(g, x, w):
        g = g.to(x.dtype) * (x @ w).cos()
        return g @ w.mT, x.mT @ g

    return kernel(lambda x, w: (x @ w).sin(), backward)(x, w)


def guarded(x):
    return x / (x.square().mean(-1, keepdim=True) + 100 * torch.finfo(x.dtype).eps).sqrt()


def vectors(x):
    return torch.linalg.eigh(x + x.mT, "U" if x.dtype == torch.float32 else "L")[1]


def bent(x):
    share = x.float() * x.float().abs() / (x.float().abs() + 1e-7)
    return (share**2 + share.abs() * x.sign()).to(x.dtype)


def entropy(p):
    return kernel(lambda p: -(p * p.log()).sum(-1), lambda g, p: -g[..., None] * p.log())(p)


def narrow(x):
    return x.float().sin().to(x.dtype)


def drop_in(fn, **options):
    x = X.double().requires_grad_()
    return conformance.gradcheck(fn, x, raise_exception=False, **options)


ZEROS = {"values of x": "zero in places"}
STEP = kernel(F.relu, lambda g, x: g * (x >= 0))
RIGHT_KERNELS = {
    "refused_dtype": lambda: quick(only_if(lambda x: x.dtype == X.dtype), X, dtypes="float16"),
    "refused_input": lambda: quick(only_if(lambda x: x.numel() < 99), X),
    "refused_strides": lambda: quick(
        only_if(torch.Tensor.is_contiguous), X, domain=Domain(x="a b")
    ),
    "refused_repeat": lambda: quick(Once.apply, X),
    "refused_double_backward": lambda: conformance.check(sine(short_double_backward), X, order=2),
    "overlapping_write": lambda: at({"layout of x": "overlapping"}, doubling, X),
    "subgradient": lambda: at(ZEROS, lambda x: STEP(x), X, reference=F.relu),
    "jump": lambda: at(ZEROS, lambda x: x + (x >= 0), X, reference=lambda x: x + (x > 0)),
    "staircase": lambda: at(
        {"values of x": "very large"}, lambda x, y: (x * 2**15).round() / 2**15 * y, X, ANGLES
    ),
    "along_constraint": lambda: quick(entropy, X.softmax(-1)),
    "other_draws": lambda: quick(
        lambda x: 2 * x * (torch.rand_like(x) > 0.5), X, reference=F.dropout
    ),
    "narrow_forward": lambda: quick(narrow, X, dtypes="float64"),
    "float32_inside": lambda: quick(narrow, X, reference=torch.sin, dtypes="float64"),
    "two_approximations": lambda: quick(
        lambda x: x * 0.7978845608, X.double(), reference=lambda x: x * (2 / torch.pi) ** 0.5
    ),
    "edge_of_domain": lambda: at(
        {"values of p": "zero in one place"},
        lambda p, q: (p * q).sqrt(),
        X.sigmoid(),
        ANGLES.sigmoid(),
    ),
    "surrogate_reference": lambda: quick(
        kernel(torch.round, lambda g, x: g), X, reference=straight_through
    ),
    "surrogate_in_torch": rounding_operator,
    "wider_output": lambda: quick(
        lambda x, dim: x.float().softmax(dim), X.half(), -1, reference="softmax"
    ),
    "repaired_broadcast": lambda: at(
        {"the rank": "one higher in the first input"},
        kernel(torch.mul, lambda g, a, b: (g * b, g * a)),
        X,
        ANGLES,
    ),
    "repaired_by_autograd": lambda: quick(sine(lambda g, x: (g * x.cos())[None]), X),
    "buffer": lambda: quick(torch.nn.BatchNorm1d(5), X),
    "in_place": lambda: quick(lambda x: x.sigmoid_(), X),
    "state_argument": lambda: quick(counting, X, torch.tensor(0)),
    "waived_overwrite": lambda: quick(sine(spent), X, allow="mutation"),
    "asked_to_overwrite": lambda: quick(frugal, X),
    "constant_table": lambda: quick(rotated, X, ANGLES.cos(), ANGLES.sin()),
    "other_function": lambda: conformance.check(last_axis, X, reference=second_axis),
    "refused_by_contract": refusing_contract,
    "no_oracle": lambda: quick(torch.sin, X, reference=only_if(lambda x: x.numel() < 99)),
    "outside_reference": lambda: quick(
        lambda x: x.log(), X.sigmoid(), reference=torch.log, strict=True
    ),
    "outside_example": lambda: quick(torch.log, X.sigmoid(), strict=True),
    "refused_range": lambda: quick(only_if(lambda x: (x >= 0).all()), X.sigmoid(), strict=True),
    "not_finite": lambda: quick(short_sine, X),
    "ignored_dtype": lambda: quick(kernel(as_float32, lambda g, x: g * x.cos()), X),
    "unasked_mode": lambda: quick(
        kernel(torch.mm, lambda g, x, w: (g @ w.mT, x.mT @ g)), X, ANGLES.T
    ),
    "unasked_recomputation": lambda: quick(recomputing, X, ANGLES.T, domain=Domain(x="a b")),
    "bend_at_zero": lambda: at({"values of x": "zero in one place"}, bent, X),
    "half_inside": lambda: quick(
        lambda x: x.bfloat16().sin().to(x.dtype), X.bfloat16(), reference=torch.sin
    ),
    "unmarked_input": lambda: quick(
        lambda x, w: x * w.detach(), X.clone().requires_grad_(), ANGLES
    ),
    "free_choice": lambda: quick(vectors, randn(4, 4)),
    "dtype_constant": lambda: quick(guarded, X),
    "narrow_output": lambda: quick(lambda x: x.sin().bfloat16(), X),
}
IN_THE_DROP_IN = {
    "float32_backward": lambda: drop_in(sine(lambda g, x: (g.float() * x.float().cos()).double())),
    "callers_tolerance": lambda: drop_in(sine(lambda g, x: g * x.cos() * 1.001), rtol=0.01),
}
# These need a device, a crash, a step or bad luck, so here they are tried on their facts alone.
BY_FACTS = {
    "refused_device": Fact.RAISES | Fact.OTHER_DEVICE | Fact.EXAMPLE,
    "refused_mode": Fact.MODE_RAISES,
    "refused_fake": Fact.FAKE_RAISES,
    "refused_guess": Fact.RAISES | Fact.BACKWARD | Fact.GUESSED,
    "recorded_shapes": Fact.NOT_MADE | Fact.RECORDED,
    "stated_shapes": Fact.NOT_MADE | Fact.PROMISED,
    "unchecked_shapes": Fact.NOT_MADE | Fact.RAW,
    "withheld": Fact.UNSAFE,
    "uninterpretable": Fact.UNINTERPRETABLE,
    "launch_budget": Fact.OVER_BUDGET,
    "needs_gpu": Fact.NO_LAUNCH | Fact.EXAMPLE,
    "crashed_before": Fact.HAS_CRASHED,
    "out_of_memory": Fact.NO_MEMORY,
    "unreached_backward": Fact.UNREACHED_BACKWARD,
    "fatal_guess": Fact.KILLS_CHILD,
    "other_step": Fact.OTHER_STEP,
    "recorded_autocast": Fact.UNDER_AUTOCAST,
    "tail": Fact.IN_A_TAIL,
    "coarse_differences": Fact.COARSE_FORWARD,
    "half_overflow": Fact.HALF_OVERFLOW,
    "no_tangent_rule": Fact.NO_TANGENT_RULE,
    "stacked_activations": Fact.AFTER_STACKING,
    "unrepeatable_call": Fact.NOT_REPEATABLE,
    "further_call": Fact.RESOLVED_ELSEWHERE,
    "unjudged_module": Fact.UNJUDGED_MODULE,
    "stock_module": Fact.BESIDE_GRADIENT,
    "outside_the_step": Fact.OUTSIDE_STEP,
    "unchecked_by_name": Fact.UNCHECKED,
    "few_samples": Fact.FEW_SAMPLES,
    "varying_order": Fact.MARGINAL | Fact.ONCE,
    "unlucky_values": Fact.MARGINAL | Fact.ONE_SEED,
}


MORE_GENERAL = {
    "outside_reference": ["outside_example"],
    "repaired_broadcast": ["repaired_by_autograd"],
    "unasked_mode": ["refused_mode"],
}
# What the result must then list as not checked.
LISTED = {
    "constant_table": "constant table",
    "other_function": "the reference is another function",
    "unmarked_input": "the gradient of `w`",
    "unasked_mode": "autocast",
    "ignored_dtype": "wider dtypes",
}


def without(monkeypatch, *names):
    monkeypatch.setattr(policy, "RULES", [each for each in policy.RULES if each.name not in names])


def test_every_rule_is_tried():
    tried = [*RIGHT_KERNELS, *IN_THE_DROP_IN, *BY_FACTS]
    assert sorted(tried) == sorted(each.name for each in policy.RULES)


@pytest.mark.parametrize("name", RIGHT_KERNELS)
def test_a_rule_is_needed_and_counted(name, monkeypatch):
    outcome = RIGHT_KERNELS[name]()
    result = getattr(outcome, "results", [outcome])[0]
    assert result.rules.get(name) and not result.findings, str(result)
    assert LISTED.get(name, "") in "\n".join(result.unreached)
    monkeypatch.setattr("conformance.trial.supervisor", run_unexplained)
    # A more general rule would stand in for this one, with a note.
    without(monkeypatch, name, *MORE_GENERAL.get(name, ()))
    assert RIGHT_KERNELS[name]().findings


@pytest.mark.parametrize("name", IN_THE_DROP_IN)
def test_the_drop_in_follows_the_same_policy(name, monkeypatch):
    assert IN_THE_DROP_IN[name]()
    without(monkeypatch, name)
    assert not IN_THE_DROP_IN[name]()


@pytest.mark.parametrize("name", BY_FACTS)
def test_a_rule_matches_its_facts(name, monkeypatch):
    assert policy.rule_for(BY_FACTS[name]).name == name
    without(monkeypatch, name)
    assert policy.rule_for(BY_FACTS[name]) is None


def test_a_small_error_that_comes_once_is_bad_luck_and_a_gross_one_is_not():
    def wrong_once(factor):
        calls = itertools.count()
        return sine(lambda g, x: g * x.cos() * (factor if next(calls) == 0 else 1))

    assert quick(wrong_once(1 + 2e-6), X, reference=torch.sin).results[0].rules["varying_order"]
    assert failing(wrong_once(2), X, reference=torch.sin) == {"state"}


def test_an_error_far_past_the_tolerance_is_no_bad_luck_however_small():
    shapes, x = set(), X.double()

    def on_first_calls(g, x):
        is_new = x.shape not in shapes
        shapes.add(x.shape)
        return g * x.cos() * (1 + 0.02 * is_new)

    rare = sine(lambda g, y: g * y.cos() * (1 + 0.02 * ((y - 0.301).abs() < 0.001).double()))
    assert failing(sine(on_first_calls), x, reference=torch.sin) == {"state"}
    (finding,) = quick(rare, randn(4, 6).double(), reference=torch.sin).findings
    assert "It depends on the values" in finding.message and not finding.trigger


def test_a_constant_table_hides_no_other_fault():
    def narrow(x, cos, sin):
        return rotated(x.float(), cos.float(), sin.float()).double()

    tables = ANGLES.double().cos(), ANGLES.double().sin()
    assert failing(narrow, X.double(), *tables) == {"precision"}


def test_the_convention_and_the_kernels_refusals_fail_under_strict():
    assert failing(rotated, X, ANGLES.cos(), ANGLES.sin(), strict=True) == {"gradient"}
    outcome = conformance.check(last_axis, X, reference=second_axis, strict=True)
    assert "has rank" in outcome.findings[0].message
    assert "is not finite" in str(quick(short_sine, X, strict=True).findings[0])
    raw = kernel(as_float32, lambda g, x: g * x.cos())
    assert failing(raw, X, strict=True) == {"forward"}


def test_only_the_policy_refuses_a_case():
    root = Path(conformance.__file__).parent
    makers = [
        e.name
        for e in root.rglob("*.py")
        if re.search(r"(?<!class )\bRefused\([^)]", e.read_text())
    ]
    assert makers == ["case_result.py"]


def test_strict_lets_stand_only_the_refusals_that_are_not_the_kernels():
    kept = {e.name for e in policy.RULES if e.refusal and Fact.STRICT not in e.unless}
    no_right_answer = {"refused_by_contract", "no_oracle", "outside_reference", "overlapping_write"}
    undefined = {"outside_example", "refused_range", "unreached_backward"}
    never_run = {"withheld", "crashed_before", "out_of_memory"}
    never_launched = {"uninterpretable", "launch_budget", "needs_gpu"}
    assert kept == no_right_answer | undefined | never_run | never_launched


@pytest.mark.parametrize(
    ("verdicts", "strict", "succeeds"),
    [
        (["pass", "known", "skipped", "unsupported"], False, True),
        (["pass", "unsupported"], True, False),
        (["pass", "inconclusive"], False, False),
        (["pass", "crash"], False, False),
        (["unsupported"], False, False),
        (["skipped"], False, False),
        ([], False, False),
    ],
)
def test_which_verdicts_succeed(verdicts, strict, succeeds):
    assert policy.succeeds(verdicts, strict) == succeeds
