"""Where two traced runs are said to part, and when they are not."""

import pytest
import torch

from conformance.compare.divergence import first_module
from conformance.compare.gaps import EventGap, Gap
from conformance.compare.perturbation import Perturbation
from conformance.compare.traces import EventKey, ModuleEvent, Role
from tests.compare.training import compared

HALF, DROPOUT = {"bfloat16": True}, {"dropout": 0.2}


@pytest.mark.parametrize(
    ("candidate", "common"),
    [
        ({"norm": "fused"}, {}),
        ({"norm": "fused"}, HALF),
        ({"norm": "fused"}, {"clamps": True}),
        ({"norm": "fused"}, DROPOUT),
        (HALF, {}),
        ({"parts": 4}, {}),
        ({"wraps": True}, {}),
        ({"scaler": True}, {}),
        ({"norm": "fused"}, {"scaler": True, "overflows": True}),
        ({"reentrant": True}, DROPOUT),
        ({"reentrant": False}, DROPOUT),
    ],
    ids=str,
)
def test_the_same_step_passes(candidate, common):
    result = compared(candidate, common)
    assert result.verdict == "pass" and not result.unreached, str(result)
    assert result.counts["parameter"] == 10 and result.counts["optimizer step"] == 2


@pytest.mark.parametrize(
    ("candidate", "common", "check", "place", "words"),
    [
        ({"norm": "forward"}, {}, "forward", "second.norm", "The forward of `second.norm`"),
        ({"norm": "forward"}, HALF, "forward", "second.norm", "The forward of `second.norm`"),
        ({"norm": "forward", "wraps": True}, {}, "forward", "second.norm", "All before it agrees"),
        ({"norm": "nan"}, {}, "forward", "second.norm", "is not finite"),
        ({"residual": 1.01}, {}, "forward", "second", "The forward of `second`"),
        ({"norm": "backward"}, {}, "gradient", "second.norm", "The backward of `second.norm`"),
        ({"norm": "backward"}, HALF, "gradient", "second.norm", "The backward of `second.norm`"),
        ({"norm": "backward", "scaler": True}, {}, "gradient", "second.norm", "The backward"),
        ({"norm": "backward", "reentrant": True}, {}, "gradient", "second.norm", "The backward"),
        ({"norm": "weight"}, {}, "gradient", "second.norm", "each by a factor of 1.2"),
        ({"smoothing": 0.1}, {}, "gradient", "the loss", "another loss"),
        ({"divisor": 2}, {}, "gradient", "every parameter", "is 0.5 times"),
        ({"parts": 4, "divisor": 1}, {}, "gradient", "every parameter", "is 4 times"),
        ({"halves": True}, {}, "gradient", "first.up.bias", "the accumulation or the reduction"),
        ({"stale": True}, {}, "gradient", "head.", "In step 2, the backward agrees"),
        ({"clip": 0.01}, {}, "gradient", "head.", "agree until they are clipped"),
        ({"beta": 0.5}, {}, "optimizer", "head.", "In step 2, the optimizer is at fault"),
        ({"freezes": True}, {}, "optimizer", "stem.", "only the baseline trains"),
        ({"clamps": True}, {}, "optimizer", "head.weight", "changed after the optimizer's update"),
    ],
    ids=str,
)
def test_only_the_first_difference_fails(candidate, common, check, place, words):
    result = compared(candidate, common)
    (finding,) = result.findings
    assert (result.verdict, finding.check) == ("fail", check), str(result)
    assert finding.target == place or (place.endswith(".") and finding.target.startswith(place))
    assert words in finding.message


@pytest.mark.parametrize(
    ("candidate", "common", "words"),
    [
        ({"overflows": False}, {"overflows": True}, "gradient of `stem.bias` is not finite"),
        ({"seed": 1}, {}, "different initial weights, in `stem.weight`"),
        ({"data": 1}, {}, "different data"),
        ({"data": 1, "parts": 4}, {}, "so do the data"),
        ({"norm": "fused"}, {"unseeded": True}, "different data each time"),
        ({"draws": 3}, DROPOUT, "different random masks in `first.drop`"),
        ({"parts": 4}, DROPOUT, "masks that `first.drop` draws"),
    ],
    ids=str,
)
def test_runs_that_cannot_be_compared_are_inconclusive(candidate, common, words):
    result = compared(candidate, common)
    assert result.verdict == "inconclusive" and words in result.notes[0], str(result)


def test_a_fault_does_not_hide_behind_equal_masks():
    result = compared({"norm": "backward"}, DROPOUT)
    assert (result.verdict, result.op) == ("fail", "second.norm")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_plain_baseline_shows_a_checkpoint_that_forgets_its_masks(reentrant):
    options = {"reentrant": reentrant, "forgets_masks": True, **DROPOUT}
    result = compared({}, options, is_plain=True)
    assert result.verdict == "fail" and "The backward of `second.drop`" in str(result)


def test_garbage_in_padding_is_a_remark_and_elsewhere_a_fault():
    padded = compared({"norm": "last row"}, {"pads": True})
    assert padded.verdict == "pass" and "`second.norm` differ" in padded.remarks[0]
    assert compared({"norm": "last row"}).op == "second.norm"


def test_an_error_that_begins_within_its_allowance_is_traced_back():
    def gaps(*errors):
        keys = (EventKey(name, 0, Role.OUTPUT, (64,), 0) for name in "abc")
        events = (ModuleEvent(key, (), None) for key in keys)
        return [
            EventGap(position, event, event, Gap(errors[position], 0.1))
            for position, event in enumerate(events)
        ]

    divergence = first_module(gaps(0.004, 0.06, 0.11), roundoff=0.004)
    assert divergence.place == "b" and "Further on, the output of `c`" in divergence.message
    assert first_module(gaps(0.004, 0.006, 0.11), roundoff=0.004).place == "c"
    assert first_module(gaps(0.004, 0.06, 0.09), roundoff=0.004) is None


def with_complex_weights(_):
    model = torch.nn.Linear(4, 40)
    model.phase = torch.nn.Parameter(torch.ones(40, dtype=torch.complex64))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        (model(torch.randn(3, 4)) * model.phase).abs().sum().backward()
        optimizer.step()


def test_a_parameter_that_cannot_be_compared_is_listed():
    (line,) = compared({}, train=with_complex_weights).unreached
    assert line.startswith("`phase`, whose values are complex")


def test_what_only_one_run_has_is_listed():
    result = compared({"extra": True})
    assert result.verdict == "pass"
    assert result.unreached == ["what only the candidate calls: `second.extra`"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("roundoff", [2.0**-8, -(2.0**-6)])
def test_perturbed_weights_are_restored_exactly(dtype, roundoff):
    weights = torch.cat([torch.linspace(-3, 3, 999), torch.tensor([0, torch.inf])]).to(dtype)
    parameter, perturbation = torch.nn.Parameter(weights.clone()), Perturbation(roundoff)
    perturbation.move(parameter)
    moved = (parameter - weights)[:-1].float().norm() / weights[:-1].float().norm()
    assert 0.5 < moved / abs(roundoff) < 2 and parameter[-2:].tolist() == [0, torch.inf]
    perturbation.restore()
    assert torch.equal(parameter, weights)


def test_the_curves_jump_at_the_fault():
    curves = compared({"norm": "backward"}).curves
    assert all(point.error <= point.allowed for point in curves["forward"])
    above = [point.name for point in curves["backward"] if point.error > point.allowed]
    assert above[0] == "second.norm" and curves["backward"][0].name == "head"
