"""Options that the example leaves alone are varied, and each guess is held to its place."""

import enum
import functools
from typing import Literal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
from conformance import Domain, Floats
from tests.engine.kernels import (
    assert_passes,
    at,
    checks_failed,
    kernel,
    pasted,
    quick,
    randn,
    sine,
    wrong_if,
)

X, LABELS = randn(3, 5), torch.tensor([4, 0, 2])
FAST_PATH = 7


class Edge(enum.Enum):
    ZEROS = 0
    WRAP = 1


def flag(x, centred=False):
    return wrong_if(centred, x).sin()


def literal(x, mode: Literal["near", "far"] = "near"):
    return wrong_if(mode.startswith("f"), x).sin()


def member(x, edge=Edge.ZEROS):
    return wrong_if(edge.value, x).sin()


def absent_number(x, window: "int | None" = None):
    return wrong_if(window, x).sin()


def neutral_number(x, shift=0.0):
    return (wrong_if(shift, x) + shift).sin()


def compared_text(x, approximation="none"):
    return _compares(x, approximation)


def _compares(x, approximation):
    return wrong_if(approximation in ("tanh", "sigmoid"), x).sin()


def compared_number(x, order=3):
    return wrong_if(order == FAST_PATH, x).sin()


def matched(x, kind="a"):
    match kind:
        case "b":
            x = wrong_if(True, x)
    return x.sin()


def another_axis(x, dim=-1):
    return wrong_if(dim == 0, x).cumsum(dim)


TRIGGERS = {
    flag: "centred is True",
    literal: "mode is far",
    member: "edge is <Edge.WRAP: 1>",
    absent_number: "window is changed from None to 2",
    neutral_number: "shift is changed from 0.0 to 0.25",
    compared_text: "approximation is tanh or sigmoid",
    compared_number: "order is 7",
    matched: "kind is b",
    another_axis: "dim is 0",
}


@pytest.mark.parametrize("fn", TRIGGERS, ids=lambda fn: fn.__name__)
def test_a_fault_behind_an_option_is_found_and_offered_nothing(fn):
    (finding,) = quick(fn, X).findings
    assert (finding.trigger, finding.declaration) == ([TRIGGERS[fn]], "")


def test_a_stated_value_pins_an_option():
    assert_passes(quick(flag, X, domain=Domain(centred=[False])))


def test_what_the_reference_does_not_take_is_listed_and_left_alone():
    (result,) = assert_passes(quick(flag, X, reference=lambda x: x.sin())).results
    assert "other values of `centred`" in result.unreached


def test_an_option_that_prints_is_left_alone(capsys):
    def chatty(x, verbose=False):
        return print("!") or x.sin() if verbose else x.sin()

    assert_passes(quick(chatty, X))
    assert capsys.readouterr().out == ""


def test_three_options_at_once():
    def fn(x, a=False, b=False, scale=1.0):
        return wrong_if(a and b and scale != 1, x).sin()

    assert len(quick(fn, X).findings[0].trigger) == 3


def test_every_pair_of_many_options_is_covered():
    seen = set()

    def fn(x, a=False, b=False, c=False, d=False, e=0, f=1, g=0.0, h: Literal[4, 5, 6] = 4):
        values = list(zip("abcdefgh", (a, b, c, d, e, f, g, h), strict=True))
        assert not (a and b), "these two exclude each other"
        seen.update((first, second) for first in values for second in values)
        return x.sin()

    assert_passes(conformance.check(fn, X))
    others = [*((k, True) for k in "abcd"), ("e", 1), ("f", 2), ("g", 0.25), ("h", 5), ("h", 6)]
    missing = {(p[0], q[0]) for p in others for q in others if p[0] < q[0] and (p, q) not in seen}
    assert missing == {("a", "b")}


@pytest.mark.parametrize("width", [40, 6, 2], ids=["the example's", "one more", "very short"])
def test_an_option_is_tried_at_several_sizes(width):
    def fn(x, fused=False):
        return wrong_if(fused and x.shape[-1] in (width, width + 2), x).sin()

    assert checks_failed(quick(fn, randn(3, 40))) == {"gradient"}


def test_a_guessed_value_may_be_refused_under_a_promise_but_not_under_strict():
    def fn(x, groups=1):
        assert groups == 1
        return x.sin()

    assert_passes(quick(fn, X, domain=Domain(x="a b")))
    assert checks_failed(quick(fn, X, strict=True)) == {"forward"}
    assert checks_failed(quick(fn, X, domain=Domain(x="a b", groups=[1, 2]))) == {"forward"}


def test_an_option_that_stops_the_gradient_is_offered_its_usual_value():
    def fn(x, hard=False):
        return x.sin() + (x.detach() if hard else x)

    assert quick(fn, X).declaration == "domain=Domain(hard=[False])"


def test_a_number_that_only_the_backward_uses_is_offered_its_usual_value():
    def fn(x, damping=0.0):
        return sine(lambda g, x: g * x.cos() / (1 + damping))(x)

    assert quick(fn, X).declaration == "domain=Domain(damping=[0.0])"
    assert quick(fn, X, reference=lambda x, damping=0.0: x.sin()).declaration == ""


@pytest.mark.parametrize(("factor", "is_shared"), [(1, False), (1.1, False), (1, True)])
def test_a_guard_that_only_the_backward_has_may_be_switched_off(factor, is_shared):
    def root(x, eps=1e-6):
        def backward(g, x):
            return g / (2 * (x.sqrt() + eps)) * torch.where(x < 0.01, factor, 1)

        return kernel(lambda x: (x + eps * is_shared).sqrt(), backward)(x)

    outcome = conformance.check(root, X.abs() + 0.5)
    assert checks_failed(outcome) == {"gradient"}
    is_meant = factor == 1 and not is_shared
    assert outcome.declaration == "domain=Domain(eps=[0.0])" * is_meant


def test_a_flag_that_asks_for_a_write_hides_no_wrong_gradient():
    def fn(x, inplace=False):
        return (sine(lambda g, x: x.data.cos_() * g * 1.1) if inplace else sine())(x)

    def unasked(x, fast=False):
        return (sine(lambda g, x: x.data.cos_() * g) if fast else sine())(x)

    assert checks_failed(quick(fn, X)) == {"gradient"}
    assert "mutation" in checks_failed(quick(unasked, X))
    assert_passes(quick(F.relu, X))


def biased(is_wrong):
    def fn(x, bias: torch.Tensor | None = None):
        return x.sin() if bias is None else x.sin() + wrong_if(is_wrong, bias).view(x.shape[-1])

    return fn


def test_an_optional_tensor_is_given_a_shape_and_judged():
    assert_passes(quick(biased(False), X))
    (finding,) = quick(biased(True), X, reference=biased(False)).findings
    assert (finding.target, finding.trigger) == ("bias", ["bias is given"])


def test_an_optional_tensor_with_a_refused_gradient_or_no_shape_is_listed():
    def fn(x, weight: torch.Tensor | None = None, table: torch.Tensor | None = None):
        assert table is None or table.ndim == 5
        assert weight is None or not weight.requires_grad
        return x.sin() * (1 if weight is None else weight)

    first, second = assert_passes(quick(fn, X)).results[0].unreached[:2]
    assert "gradient of `weight`" in first and "`table`, for which no shape" in second


def test_a_stated_optional_tensor_is_both_given_and_left_out():
    domain = Domain(x="a d", bias=Floats("d", optional=True))
    assert checks_failed(quick(lambda x, bias=None: biased(True)(x, bias), X, domain=domain))
    unbiased = quick(lambda x, bias: wrong_if(bias is None, x), X, randn(5), domain=domain)
    assert unbiased.findings[0].trigger == ["bias is None"]
    with pytest.raises(conformance.UsageError, match="state its shape"):
        quick(biased(False), X, domain=Domain(bias=Floats(optional=True)))


def test_an_ignore_marker_is_drawn_though_the_example_has_none():
    def loss(x, target, ignore_index=-100):
        x = wrong_if((target == ignore_index).any() and ignore_index < 0, x)
        return F.cross_entropy(x, target, ignore_index=ignore_index)

    assert "ignored" in conformance.check(loss, X, LABELS).findings[0].trigger[0]


class Gate(nn.Linear):
    def forward(self, x):
        return super().forward(wrong_if(not self.training, x))


def test_a_module_is_tried_in_its_other_mode_and_left_in_its_own():
    gate = Gate(5, 4)
    assert quick(gate, X).findings[0].trigger == ["self.training is False"]
    assert gate.training
    assert_passes(quick(gate, X, domain=Domain(**{"self.training": [True]})))


def test_a_plain_reference_keeps_a_module_in_its_mode():
    assert_passes(quick(nn.Dropout(0.5).eval(), X, reference=torch.clone))


def test_a_mode_that_stops_the_gradient_is_offered_the_examples():
    class Quantiser(nn.Module):
        def forward(self, x):
            return x.sin() + (x if self.training else x.detach())

    outcome = quick(Quantiser(), X)
    assert pasted(outcome)["domain"].arguments == {"self.training": [True]}


def test_a_named_reference_lends_its_options():
    def loss(input, target, label_smoothing=0.0):
        return F.cross_entropy(
            wrong_if(label_smoothing, input), target, label_smoothing=label_smoothing
        )

    assert checks_failed(quick(loss, X, LABELS, reference="cross_entropy")) == {"gradient"}


def test_every_member_of_a_long_enum_is_tried():
    Letter = enum.Enum("Letter", list("abcdefghijkl"))

    def fn(x, letter=Letter.a, centred=False):
        return wrong_if(letter is Letter.l, x).sin()

    assert quick(fn, X).findings[0].trigger == ["letter is <Letter.l: 12>"]


def test_a_chunk_as_long_as_the_examples_axis_does_not_grow_with_it():
    def scan(x, chunk_size):
        return wrong_if(x.shape[-1] > chunk_size, x).cumsum(-1)

    assert checks_failed(quick(scan, X, 5)) == {"gradient"}
    stored = at({"x.shape[1]": 33}, scan, X, 5)  # an id without the choice keeps its call
    assert stored.verdict == "pass"


def test_an_option_called_dim_may_be_a_width():
    def mean(x, dim):
        return kernel(lambda x: x.mean(-1), lambda g, x: g[..., None].expand(x.shape) / dim)(x)

    (result,) = assert_passes(quick(mean, X, 5)).results
    assert "`dim` equals an extent in the example, so it followed that extent." in result.notes


def test_an_axis_at_its_default_is_varied_or_listed_whatever_the_kernel_is():
    assert quick(functools.partial(another_axis), X).findings[0].trigger == ["dim is 0"]
    (result,) = assert_passes(quick(lambda x, dim=None: x.sum(dim), X)).results
    assert "other values of `dim`" in result.unreached


def test_a_function_among_an_options_values_has_a_label_without_its_address():
    domain = Domain(then=[lambda x: x, lambda x: wrong_if(True, x)])
    (finding,) = quick(lambda x, then: then(x), X, torch.sin, domain=domain).findings
    assert finding.trigger[0].endswith("<lambda> #2>")


def test_a_default_axis_that_is_not_the_references_fails():
    outcome = quick(lambda x, dim=0: x.softmax(dim), X, reference=lambda x, dim=-1: x.softmax(dim))
    assert checks_failed(outcome) == {"forward"}


def test_a_number_of_heads_that_equals_the_batch_does_not_hold_it_back():
    def attend(x, heads):
        return wrong_if(len(x) > 32, x).unflatten(-1, (heads, -1)).cumsum(-1)

    assert checks_failed(quick(attend, randn(4, 16), 4)) == {"gradient"}
