"""A known failure covers its own fault, and no other."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from conformance.generator.recipe import Recipe
from conformance.inference.declare import declare
from conformance.known_failures import KnownFailure
from conformance.search.trials import run_trial
from conformance.trial import Pin, Trial
from tests.engine.kernels import randn, sine

CONDITIONS = {
    "always": lambda x, flag: True,
    "a tail": lambda x, flag: x.shape[-1] > 32 and x.shape[-1] % 32,
    "odd widths": lambda x, flag: x.shape[-1] % 2,
    "one row": lambda x, flag: x.ndim == 2 and len(x) == 1,
    "many rows": lambda x, flag: x.shape[:-1].numel() > 1024,
    "some rows": lambda x, flag: x.shape[:-1].numel() > 500,
    "wide rows": lambda x, flag: x.shape[-1] > 1000,
    "many elements": lambda x, flag: x.numel() > 2000,
    "unequal extents": lambda x, flag: x.ndim > 1 and x.shape[-1] != x.shape[-2],
    "zeros": lambda x, flag: (x == 0).any(),
    "large values": lambda x, flag: (x.abs() > 8).any(),
    "rare values": lambda x, flag: ((x - 0.3).abs() < 0.002).any(),
    "a flag": lambda x, flag: flag,
    "rank 3": lambda x, flag: x.ndim > 2,
    "padded widths": lambda x, flag: x.shape[-1].bit_count() > 1,
}
# An entry that was stored before there were controls has to do without one.
ENTRIES = [pytest.param(True, id="new", marks=pytest.mark.slow), pytest.param(False, id="stored")]


@cache
def found(fault):
    return search(fault)


def search(*faults, pins=(), example=None, dtype=torch.float32, size=0.5):
    """Return the result of a search that ends at its first new finding."""

    def wave(x, flag=False):
        is_wrong = any(CONDITIONS[each](x.detach(), flag) for each in faults)
        return sine(lambda g, x: g * x.cos() * (1 + size * is_wrong))(x)

    x = (randn(4, 16) if example is None else example).to(dtype)
    operator = declare(wave, (x,), {}, lambda x, flag=False: x.sin())
    trial = Trial(operator, "cpu", dtype, pins=tuple(pins), seed=len(pins), until=lambda _: True)
    return run_trial(trial)


def pins_of(result, with_control=True):
    assert result.findings
    return [
        Pin(each.check, each.target, each.case_id, "known", each.control_id * with_control)
        for each in result.findings
    ]


@pytest.mark.parametrize("with_control", ENTRIES)
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(fault, marks=pytest.mark.slow if number % 2 else ())
        for number, fault in enumerate(CONDITIONS)
        if fault not in ("some rows", "wide rows")
    ],
)
def test_it_covers_its_own_fault_under_another_seed(fault, with_control):
    result = search(fault, pins=pins_of(found(fault), with_control))
    assert result.verdict == "known", str(result)
    assert result.judged > 100  # the search has gone on past it


@pytest.mark.parametrize("with_control", ENTRIES)
@pytest.mark.parametrize(
    ("known", "new"),
    [
        ("padded widths", "wide rows"),
        ("many rows", "always"),
        ("a flag", "always"),
        ("zeros", "always"),
        ("large values", "a tail"),
        ("many rows", "some rows"),
        ("many rows", "wide rows"),
        ("a tail", "wide rows"),
        ("odd widths", "wide rows"),
        ("one row", "many rows"),
        ("zeros", "large values"),
        ("a flag", "a tail"),
        ("rank 3", "a flag"),
    ],
)
def test_a_fault_with_another_trigger_fails(known, new, with_control):
    result = search(known, new, pins=pins_of(found(known), with_control))
    assert result.verdict == "fail" and result.known


@pytest.mark.parametrize("known", ["odd widths", "one row"])
def test_the_control_tells_a_short_trigger_from_none(known):
    assert search("always", pins=pins_of(found(known))).verdict == "fail"


@pytest.mark.parametrize(
    ("fault", "example"),
    [("a tail", randn(4, 100)), ("odd widths", randn(4, 5)), ("zeros", randn(4, 16).relu())],
)
@pytest.mark.slow
def test_an_example_that_has_the_trigger_is_covered(fault, example):
    pins = pins_of(search(fault, example=example))
    assert search(fault, pins=pins, example=example).verdict == "known"
    assert search("always", pins=pins, example=example).verdict == "fail"
    assert search(fault, "a flag", pins=pins, example=example).verdict == "fail"


def test_two_known_faults_are_each_taken_away():
    pins = pins_of(found("a tail")) + pins_of(found("a flag"))
    assert search("a tail", "a flag", pins=pins).verdict == "known"


def test_a_mended_fault_covers_nothing():
    result = search("a flag", pins=pins_of(found("a tail")))
    assert result.fixed and result.findings


@pytest.mark.parametrize("size", [0.5, 0.002], ids=["in half precision", "in float32 alone"])
def test_one_entry_covers_both_parts_of_a_half_precision_check(size):
    options = {"dtype": torch.bfloat16, "size": size}
    pins = pins_of(search("a flag", **options))
    result = search("a flag", pins=pins, **options)
    assert (result.verdict, len(result.known), result.fixed) == ("known", 1, [])


def test_the_search_keeps_away_from_a_known_crash_and_goes_on():
    crash = [Pin("crash", "", Recipe(0, {"flag": "True"}).id, "known")]
    assert search("a flag", pins=crash).rules["crashed_before"]
    assert search("a flag", "a tail", pins=crash).findings


@pytest.mark.parametrize(("wrong_then", "wrong_now", "verdict"), [(3, 4, "fail"), (5, 5, "known")])
def test_it_covers_the_targets_that_were_wrong_when_it_was_written(wrong_then, wrong_now, verdict):
    def run(wrong, pins=()):
        def total(*xs):
            return sum(map(sine(lambda g, x: g), xs[:wrong])) + sum(map(torch.sin, xs[wrong:]))

        operator = declare(total, tuple(randn(5, 3)), {}, lambda *xs: sum(map(torch.sin, xs)))
        trial = Trial(operator, "cpu", torch.float32, "quick", pins=tuple(pins))
        return run_trial(trial)

    then = run(wrong_then)
    pins = [KnownFailure.of(then, finding, "known").pin for finding in then.findings]
    result = run(wrong_now, pins)
    assert result.verdict == verdict, str(result)
    if verdict == "known":  # as entries were stored before they listed the targets
        assert run(wrong_now, [replace(pin, all_targets=()) for pin in pins]).verdict == "known"
