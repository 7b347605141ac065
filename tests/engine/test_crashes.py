"""A kernel that trusts its shapes must not take its caller down, nor disturb its other threads."""

import ctypes
import importlib
import os
import signal
import subprocess
import sys
import textwrap
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance.execution.touched import touched_by
from conformance.search import child_process
from tests.engine.kernels import assert_passes, checks_failed, kernel, quick, randn, wrong_if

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
    assert "in `crash` (tests/engine/test_crashes.py:" in first.message


def test_a_kernel_that_crashes_on_its_example_or_nearly_everywhere():
    (finding,) = quick(lambda x: os._exit(3), X, isolate=True).findings
    assert (finding.message, finding.case) == ("The process exited with status 3.", "x (3, 5)")
    picky = quick(lambda x: x.sin() if torch.equal(x.float(), X) else crash(), X, isolate=True)
    assert picky.verdict == "crash" and len(picky.findings) <= 9


def test_isolation_changes_no_result():
    here, there = (quick(torch.sin, X, isolate=each).results[0] for each in (False, True))
    assert (there.verdict, there.cases_digest) == ("pass", here.cases_digest)


def test_a_child_has_the_callers_settings_and_its_threads():
    def insisting(x):
        assert torch.get_num_threads() == 2 and torch.is_autocast_enabled("cpu")
        return x.sin() + torch.ones(2**16).cos().mean()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.autocast("cpu"):
            insisting(X)  # so that the parent has a pool
            assert_passes(quick(insisting, X, isolate=True, time_budget=30))
    finally:
        torch.set_num_threads(threads)


def test_a_usage_error_reaches_the_caller():
    with pytest.raises(conformance.UsageError, match="the reference raises"):
        quick(torch.sin, X, reference=lambda x: 1 / 0, isolate=True)


def test_a_time_budget_ends_a_hang(monkeypatch):
    def sleepy(x):
        time.sleep(600 * (x.shape[-1] > 5))
        return x.sin()

    monkeypatch.setattr(child_process, "_LEAST_PATIENCE", 0)
    (finding,) = quick(sleepy, X, isolate=True, time_budget=2).findings
    assert finding.message.startswith("The process hung in `sleepy`") and finding.case == "x (3, 6)"


# Raw pointers


def copying(trouble=lambda x, out: None):
    def copy(x):
        x, out = x.contiguous(), torch.empty(x.shape, dtype=x.dtype)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        trouble(x, out)
        return out

    return copy


def raw(trouble):
    return kernel(copying(trouble), lambda g, _: g)


@pytest.mark.parametrize("width", [5, 33], ids=["the example", "a generated case"])
def test_raw_code_runs_in_a_child_unasked(width):
    outcome = quick(raw(lambda x, _: x.shape[-1] == width and crash()), X)
    assert outcome.verdict == "crash" and outcome.findings[0].case_id


def test_raw_code_in_the_backward_or_in_an_operator_does_too():
    fatal = copying(lambda x, _: x.shape[-1] == 33 and crash())
    assert quick(kernel(torch.clone, lambda g, _: fatal(g)), X).verdict == "crash"

    @torch.library.custom_op("test_crashes::copy", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return fatal(x)

    operator.register_autograd(lambda _, g: g)
    assert quick(operator, X).verdict == "crash"


def test_raw_code_stays_in_the_process_if_told_to():
    pids = set()
    assert_passes(quick(raw(lambda *_: pids.add(os.getpid())), X, isolate=False))
    assert pids == {os.getpid()}


def test_a_death_on_a_guess_is_a_refusal_and_hides_no_fault():
    def fn(factor):
        copy = copying(lambda x, _: x.ndim != 2 and crash())
        return kernel(copy, lambda g, x: g * (factor if x.shape[-1] > 32 else 1))

    (result,) = assert_passes(quick(fn(1), X, reference=torch.clone)).results
    assert "crashes or hangs on this guess" in result.refusals[0].reason
    assert quick(fn(1), X, reference=torch.clone, strict=True).verdict == "crash"
    assert checks_failed(quick(fn(2), X, reference=torch.clone)) == {"gradient"}


def store(out, side):
    """One element too many, wherever the rows are no multiple of 5."""
    if out.numel() and out.shape[-1] % 5:
        offset = out.nbytes if side == "after" else -out.itemsize
        ctypes.memset(out.data_ptr() + offset, 0, out.itemsize)


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_store_beside_what_the_kernel_allocates_is_named(side):
    stray = copying(lambda _, out: store(out, side))
    kernels = {
        "`output`": kernel(stray, lambda g, _: g),
        "the gradient of `arg0`": kernel(torch.clone, lambda g, _: stray(g)),
        "a tensor of shape": kernel(lambda x: 1 * stray(x), lambda g, _: g),
    }
    for words, fn in kernels.items():
        (finding,) = quick(fn, X).findings
        assert finding.check == "memory" and f"overwrites memory {side} {words}" in finding.message


def test_margins_leave_offsets_and_resizing_as_they_were():
    def unusual(x):
        grown = torch.zeros(1, dtype=x.dtype).resize_(x.numel()).copy_(x.flatten())
        whole = copying()(grown)
        return whole.as_strided([x.numel()], [1], 0).view(x.shape)

    def freeing(x):
        torch.empty(4).untyped_storage().resize_(0)
        return copying()(x)

    for forward in (unusual, freeing):
        (result,) = assert_passes(quick(kernel(forward, lambda g, _: g), X)).results
        assert not result.refusals


def test_a_wrong_first_backward_is_still_seen():
    calls = []

    def backward(g, _):
        calls.append(copying()(g))
        return calls[-1] * (2 if len(calls) == 1 else 1)

    assert checks_failed(quick(kernel(torch.clone, backward), X)) == {"state"}


def test_an_audit_outlives_a_raw_kernel():
    fn = raw(lambda x, _: x.shape[-1] == 33 and crash())
    with conformance.record() as recording:
        fn(X.clone().requires_grad_()).square().sum().backward()
    assert recording.check(profile="quick").verdict == "crash"


# Stock operators that check nothing


def ctc(logits, targets, frames, lengths):
    return F.ctc_loss(logits.log_softmax(-1), targets, frames, lengths)


def batch_norm(x, weight, bias):
    return torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0]


def test_unchecked_operators_get_no_guesses_and_leave_the_caller_alive():
    labels = torch.tensor([[1, 2, 3], [4, 1, 1]]), torch.tensor([8, 7]), torch.tensor([3, 2])
    outcomes = [
        quick(lambda v, g: torch._weight_norm(v, g, 0), randn(4, 16), randn(4, 1), order=2),
        quick(lambda *args: ctc(*args), randn(8, 2, 5), *labels, reference=ctc),
        quick(batch_norm, randn(6, 5), randn(5), randn(5, seed=1)),
    ]
    for (result,) in (each.results for each in outcomes):
        assert result.verdict != "crash" and result.rules["unchecked_shapes"]


def test_the_same_operator_behind_its_checks_is_ordinary():
    (result,) = assert_passes(quick(torch.nn.BatchNorm1d(5), randn(6, 5))).results
    assert "unchecked_shapes" not in result.rules


# Where no fork will do

PARENT = os.getpid()


def unforkable(x):
    """As Numba's OpenMP pool is."""
    if os.getpid() != PARENT:
        os.kill(os.getpid(), signal.SIGTERM)
    return wrong_if(True, x)


def test_where_a_fork_is_refused_the_trial_is_pickled():
    assert quick(unforkable, X, isolate=True).verdict == "fail"


def test_a_kernel_whose_threads_a_fork_lacks_is_still_judged(monkeypatch):
    monkeypatch.setattr(child_process, "_PATIENCE_FOR_A_GUESS", 1.0)
    with ThreadPoolExecutor(1) as pool:
        fn = raw(lambda *_: pool.submit(int).result())
        fn(X)
        (result,) = assert_passes(quick(fn, X)).results
    assert "ran in the caller's own process" in result.notes[-1]


SCRIPT = """
    import ctypes, types, torch, conformance
    from conformance.search import child_process

    child_process.sys = types.SimpleNamespace(platform="win32")
    print("started", flush=True)

    def raw(x):
        x.data_ptr()
        if x.shape[-1] == 129:
            ctypes.string_at(0)
        return x.sin()

    @torch.library.custom_op("script::sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.data_ptr() * 0 + x

    sine.register_autograd(lambda _, g: g)
    for fn in (raw, lambda x: torch.ops.script.sine(x)):
        (result,) = conformance.check(fn, torch.randn(3, 5), profile="quick").results
        print(result.verdict, any("caller's own process" in each for each in result.notes))
"""


@pytest.mark.slow
def test_without_fork_a_script_needs_no_guard_and_is_not_run_again(tmp_path):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["started", "crash False", "pass True"], done.stderr
    assert "started" not in done.stderr


def test_a_new_interpreter_does_not_pass_a_kernel_without_its_patch(tmp_path, monkeypatch):
    (tmp_path / "patched_library.py").write_text(
        "def activation(x):\n    return x.sin()\n\n"
        "def layer(x):\n    x.detach().data_ptr()\n    return activation(x)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module("patched_library")
    library.activation = lambda x: wrong_if(True, x).sin()
    monkeypatch.setattr(child_process, "sys", SimpleNamespace(platform="darwin"))
    (result,) = quick(library.layer, X).results
    assert checks_failed(result) == {"gradient"}
    assert any("patched in" in note for note in result.notes)


# Threads


def test_checks_in_threads_give_the_results_that_they_give_alone():
    kernels = [torch.sin, F.dropout, lambda x: wrong_if(True, F.dropout(x)), F.dropout]

    def summary(fn):
        (result,) = quick(fn, X).results
        return result.verdict, result.cases_digest, result.judged

    alone = list(map(summary, kernels))
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(summary, kernels)) == alone
    assert warnings.filters == filters


def test_a_raw_view_of_the_calls_own_memory_is_not_restored_once_that_is_freed():
    def call():
        out = torch.zeros(8)
        memory = (ctypes.c_float * 8).from_address(out.data_ptr())
        torch.frombuffer(memory, dtype=torch.float32).add_(captured)
        return {"output": out}

    captured = torch.frombuffer(bytearray(32), dtype=torch.float32)
    assert list(touched_by(call, {}, ()).tensors) == [id(captured)]
