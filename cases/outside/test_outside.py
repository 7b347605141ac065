"""One natural example each, and no configuration."""

import pytest
import torch

import conformance
from cases.outside import corpus, planting, torch_modules
from cases.outside.bugs import BUGS

CALLS = corpus.CALLS + torch_modules.CALLS
HANDWRITTEN = [each for each in CALLS if each.is_handwritten and each.name not in BUGS]


def built(call):
    torch.manual_seed(0)
    return call.build()


def pasted(declaration):
    names = {name: getattr(conformance, name) for name in conformance.__all__}
    return eval(f"dict({declaration})", {"torch": torch, **names})


def test_the_corpus_is_broad():
    assert len(corpus.CALLS) >= 80
    assert len({each.package for each in corpus.CALLS}) >= 15
    assert 2 * sum(each.is_handwritten for each in corpus.CALLS) >= len(corpus.CALLS)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_the_verdict_is_right(call, record_property):
    outcome = conformance.check(*built(call), kwargs=call.kwargs)
    record_property("declaration", outcome.declaration)
    if call.name in BUGS:
        assert BUGS[call.name].check in {each.check for each in outcome.findings}, str(outcome)
    elif outcome.declaration:
        conformance.assert_conforms(*built(call), kwargs=call.kwargs, **pasted(outcome.declaration))
    else:
        assert outcome.verdict == "pass", str(outcome)


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_shows_without_the_checker(name):
    (call,) = [each for each in CALLS if each.name == name]
    assert BUGS[name].shows(*built(call))


@pytest.mark.parametrize("fault", planting.FAULTS, ids=lambda fault: fault.__name__)
@pytest.mark.parametrize("call", HANDWRITTEN, ids=lambda call: call.name)
def test_a_planted_fault_is_caught_and_offered_nothing(call, fault, monkeypatch, request):
    if call.name == "mambapy.Mamba" and fault is not planting.factor:
        reason = "a few lost entries of its scan move the model's gradients by less than rounding"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    options = {"kwargs": call.kwargs, "profile": "quick"}
    fn, *args = built(call)
    declared = pasted(conformance.check(fn, *args, **options).declaration)
    if "surrogate" in declared:  # only a reference can say what a surrogate should be
        del declared["surrogate"]
        declared["reference"] = planting.spared(fn)
    spare, *spare_args = built(call)
    planting.plant(fault, lambda: spare(*spare_args, **call.kwargs), monkeypatch)
    outcome = conformance.check(fn, *args, **options, **declared)
    if not outcome.findings:  # most are caught by the quick profile, in a tenth of the time
        outcome = conformance.check(fn, *args, kwargs=call.kwargs, **declared)
    assert any(not each.declaration for each in outcome.findings), str(outcome)
