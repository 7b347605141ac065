"""A kernel that trusts its shapes must not take its caller down."""

import ctypes
import multiprocessing
import os
import signal

import pytest
import torch

import conformance
from tests.engine.kernels import assert_passes, kernel, quick, randn, wrong_if

X = randn(3, 5)


def crash():
    ctypes.string_at(0)


def trusting(x):
    if x.ndim != 2:
        crash()
    return wrong_if(x.shape[1] > 100, x).sin()


def test_a_crash_costs_its_case_and_is_named():
    (result,) = quick(trusting, X, isolate=True).results
    first, *_, last = result.findings
    assert result.verdict == "crash" and result.judged
    assert (first.check, last.check) == ("crash", "gradient")
    assert "Segmentation fault" in first.message and first.case.startswith("x (") and first.case_id


def test_a_kernel_that_crashes_on_its_example_or_nearly_everywhere():
    (finding,) = quick(lambda x: os._exit(3), X, isolate=True).findings
    assert (finding.message, finding.case) == ("The process exited with status 3.", "x (3, 5)")
    picky = quick(lambda x: x.sin() if torch.equal(x.float(), X) else crash(), X, isolate=True)
    assert picky.verdict == "crash" and len(picky.findings) <= 9


def test_isolation_changes_no_result():
    here, there = (quick(torch.sin, X, isolate=each).results[0] for each in (False, True))
    assert (there.verdict, there.cases_digest) == ("pass", here.cases_digest)


def test_a_usage_error_reaches_the_caller():
    with pytest.raises(conformance.UsageError, match="the reference raises"):
        quick(torch.sin, X, reference=lambda x: 1 / 0, isolate=True)


def unforkable(fn):
    """As Numba's OpenMP pool is."""

    def guarded(x):
        if type(multiprocessing.current_process()).__name__ == "ForkProcess":
            os.kill(os.getpid(), signal.SIGTERM)
        return fn(x)

    return guarded


def test_where_no_fork_will_do_the_trial_is_pickled():
    assert quick(unforkable(lambda x: wrong_if(True, x)), X, isolate=True).verdict == "fail"
    assert not multiprocessing.active_children()


def compiled_copy(factor):
    """It writes through a raw pointer, and dies at any rank but two."""

    def copy(x):
        if x.ndim != 2:
            crash()
        x, out = x.contiguous(), torch.empty(x.shape, dtype=x.dtype)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return out

    return kernel(copy, lambda g, x: copy(g) * factor(x))


def test_a_fork_vouches_for_a_guess_before_compiled_code_gets_it():
    (result,) = assert_passes(quick(compiled_copy(lambda _: 1), X)).results
    assert "crashes or hangs on this guess" in result.refusals[0].reason


def test_a_guess_that_compiled_code_survives_is_judged():
    square_only = compiled_copy(lambda x: 1 if len(x) == x.shape[1] else 2)
    assert quick(square_only, randn(4, 4)).verdict == "fail"


def test_where_no_fork_can_vouch_a_guess_needs_a_reference():
    (result,) = assert_passes(quick(unforkable(compiled_copy(lambda _: 1)), X)).results
    assert "nothing can vouch" in result.refusals[0].reason
