from dataclasses import replace

import pytest

from conformance.cli import main
from conformance.reports.changes import compare_runs
from conformance.storage import save_run
from tests.reports.samples import finding, mixed_run, result, run_of, timings


def kinds(old, new):
    changes = compare_runs(run_of(*filter(None, [old])), run_of(*filter(None, [new])))
    return [kind for kind, found in vars(changes).items() if found]


@pytest.fixture
def diff(tmp_path, capsys):
    def diff(old, new, *options):
        save_run(old, tmp_path / "old.json")
        save_run(new, tmp_path / "new.json")
        status = main(["diff", str(tmp_path / "old.json"), str(tmp_path / "new.json"), *options])
        return status, "".join(capsys.readouterr())

    return diff


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("pass", "pass", []),
        ("skipped", None, []),
        ("pass", "fail", ["new_failures"]),
        ("pass", "crash", ["new_failures"]),
        ("known", "fail", ["new_failures"]),
        ("skipped", "fail", ["new_failures"]),
        (None, "fail", ["new_failures"]),
        ("fail", "fail", ["still_failing"]),
        ("fail", "pass", ["fixes"]),
        ("known", "pass", ["fixes"]),
        ("fail", "known", ["others"]),
        ("fail", "skipped", ["vanished"]),
        ("pass", None, ["vanished"]),
        ("fail", "unsupported", ["weakened"]),
        ("pass", "inconclusive", ["weakened"]),
        (None, "pass", ["added"]),
    ],
)
def test_each_change_of_verdict_has_its_kind(old, new, expected):
    assert kinds(old and result(verdict=old), new and result(verdict=new)) == expected


def test_a_second_fault_in_a_failing_result_is_new():
    worse = result(verdict="fail", findings=[finding(), finding("mutation")])
    assert kinds(result(verdict="fail"), worse) == ["new_failures"]


@pytest.mark.parametrize(
    ("trigger", "kind"),
    [([], "new_failures"), (["causal is True"], "new_failures"), (["rows is 9"], "still_failing")],
)
def test_a_fault_with_another_trigger_is_new(trigger, kind):
    def failing(trigger):
        return result(verdict="fail", findings=[replace(finding(), trigger=trigger)])

    assert kinds(failing(["rows is greater than 8"]), failing(trigger)) == [kind]


def test_waiving_a_failure_is_no_fix():
    assert kinds(result(verdict="fail"), result(allow=["layout"])) == ["weakened"]


def test_a_relabelled_machine_is_the_same_machine():
    assert kinds(result(machine="torch 2.11"), result(machine="torch 2.13")) == []


def test_machines_are_compared_each_with_itself():
    old = run_of(result(machine="A"), result(verdict="fail", machine="B"))
    new = run_of(result(verdict="fail", machine="A"), result(machine="B"))
    changes = compare_runs(old, new)
    assert "(A): pass -> fail" in changes.new_failures[0]
    assert changes.fixes == ["add  cpu float32  (B): fail -> pass"]


@pytest.mark.parametrize(
    ("later", "slower"),
    [
        (timings(kernel=3), True),
        (timings(kernel=6, torch=2), True),
        (timings(kernel=1.2), False),
        (timings(kernel=3, torch=3), False),
        (timings(kernel=1, torch=0.2), False),
        (timings(kernel=3, spread=0.5), False),
        (timings(kernel=0.3), False),
    ],
)
def test_a_slowdown_must_exceed_the_noise_and_the_machines_own(later, slower):
    assert kinds(result(timings=timings()), result(timings=later)) == ["slowdowns"] * slower


def test_only_a_new_failure_fails_the_command(diff):
    assert diff(mixed_run(), mixed_run())[0] == 0
    old = run_of(result("a", "fail"), result("b"), result("c", timings=timings()))
    new = run_of(result("a"), result("c", timings=timings(kernel=4)), torch="2.14")
    status, text = diff(old, new)
    assert status == 0
    assert "Fixes (1)\n  a  cpu float32: fail -> pass" in text
    assert "Vanished (1)\n  b  cpu float32: was pass" in text
    assert "c  cpu float32: forward at 100,000 elements, 1.49 ms -> 5.96 ms (4.0×)" in text
    assert "torch: 2.13.0 -> 2.14" in text
    assert diff(old, new, "--strict")[0] == 1
    assert "0 slowdowns" in diff(old, new, "--slowdown", "5")[1]
    status, text = diff(new, old)
    assert status == 1
    assert "layout: The gradient of `logits` is wrong" in text


@pytest.mark.parametrize(
    ("new", "said"),
    [(run_of(result(), complete=False), "is incomplete"), (run_of(), "checked nothing")],
)
def test_a_run_that_may_hide_a_failure_does_not_pass(diff, new, said):
    status, text = diff(run_of(result()), new)
    assert status == 1
    assert said in text


def test_two_benchmarks_can_be_compared(diff):
    benchmark = run_of(result(verdict="skipped", timings=timings()))
    assert diff(benchmark, benchmark)[0] == 0


@pytest.mark.parametrize("factor", ["0.5", "nan"])
def test_a_senseless_factor_is_refused(diff, factor):
    status, text = diff(run_of(), run_of(), "--slowdown", factor)
    assert status == 2
    assert "--slowdown is a factor of at least 1" in text
