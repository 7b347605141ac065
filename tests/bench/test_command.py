import json
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from conformance.cli import main
from conformance.storage import load_run, save_run
from tests.reports.samples import result, run_of, timings

RESULTS = Path("reports/results.json")
BRIEF = ["--size", "2^8", "--size", "1024", "--seconds", "0", "--device", "cpu"]
USER_TESTS = """
import pytest, torch, conformance

scale = None

@pytest.fixture
def configured(monkeypatch):
    monkeypatch.setitem(globals(), "scale", 2)

def scaled(x):
    assert x.numel() < 600, "too long"
    return x * scale

def test_twice(configured):
    conformance.assert_conforms(scaled, torch.randn(4, 8), reference=lambda x: x * 2)
    conformance.assert_conforms(scaled, torch.randn(4, 8))
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def test_a_catalogue_operator_is_timed_and_nothing_reads_as_passed(capsys):
    assert main(["bench", "--op", "addmm", *BRIEF, "--benchmark-json", "raw/all.json"]) == 0
    (logged,) = load_run(RESULTS).results
    assert (logged.op, logged.dtype, logged.verdict) == ("addmm", "float32", "skipped")
    assert [timing.subject for timing in logged.timings] == ["kernel", "torch"] * 2
    assert 0 < logged.timings[0].peak_bytes < logged.timings[2].peak_bytes
    assert "peak memory" in capsys.readouterr().out
    assert "Nothing was checked" in RESULTS.with_name("report.md").read_text(encoding="utf-8")

    document = json.loads(Path("raw/all.json").read_bytes())
    raw = document["benchmarks"]
    assert document["machine_info"]["python_version"] == platform.python_version()
    assert len({each["fullname"] for each in raw}) == 2 * len({each["group"] for each in raw}) == 8
    assert all(each["options"]["disable_gc"] for each in raw)
    ours = [s for t in logged.timings for s in (t.forward_seconds, t.backward_seconds)]
    assert sorted(each["stats"]["median"] for each in raw) == pytest.approx(sorted(ours), 1e-3)
    compare = [sys.executable, "-m", "pytest_benchmark", "compare", "raw/all.json"]
    assert "backward kernel" in subprocess.check_output(compare, encoding="utf-8")


def test_verdicts_already_there_are_kept():
    failed = result("addmm", "fail", notes=["a note"], timings=timings())
    before = run_of(failed, result("other", timings=timings()), complete=False)
    save_run(before, RESULTS)
    before = load_run(RESULTS)
    for _ in range(2):
        assert main(["bench", "--op", "addmm", *BRIEF]) == 0
    after = load_run(RESULTS)
    timed = after.results[0]
    assert timed.timings[-1].elements < 2048
    assert [note[:29] for note in timed.notes] == ["a note", "Timed by `gradconform bench -"]
    after.results[0] = replace(timed, notes=["a note"], timings=before.results[0].timings)
    assert after == before


def test_a_users_kernels_are_timed_while_their_fixtures_are_in_place(capsys):
    Path("test_bench_of_user.py").write_text(USER_TESTS)
    assert main(["bench", "test_bench_of_user.py", *BRIEF]) == 0
    first, second = load_run(RESULTS).results
    assert (first.op, first.source) == ("scaled", "test_bench_of_user.py::test_twice")
    assert second.source == "test_bench_of_user.py::test_twice (call 2)"
    assert [timing.subject for timing in first.timings] == ["kernel", "torch"]
    assert [timing.subject for timing in second.timings] == ["kernel"]
    assert "Not timed at 1,024 elements: the kernel raises" in capsys.readouterr().out


def test_a_check_made_on_import_is_timed_whatever_the_project_tells_pytest(monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--benchmark-disable")
    Path("bench_script.py").write_text("""if True:
        import time, torch, conformance

        def slow(x):
            time.sleep(0.01)
            return x.sin()

        conformance.check(slow, torch.randn(4, 8))
    """)
    assert main(["bench", "bench_script.py", "--size", "64", "--seconds", "0"]) == 0
    ((timing,),) = (each.timings for each in load_run(RESULTS).results)
    assert timing.backward_seconds < 0.01 <= timing.forward_seconds


def test_timing_nothing_is_no_success(capsys):
    assert main(["bench", "--op", "addmm", "--size", "2^40"]) == 1
    assert "over the memory budget" in capsys.readouterr().out
    assert not RESULTS.exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--size", "0"], "expected a size"),
        (["--seconds", "nan"], "--seconds"),
        (["--op", "admm"], "unknown operator"),
        (["--dtype", "float8"], "float8"),
        (["--device", "nowhere"], "unknown device"),
        (["--benchmark-json", "damaged"], "is a folder"),
        (["absent.py"], "no such file"),
        (["--out", "damaged"], "results.json: truncated"),
    ],
)
def test_bad_input_gets_one_line(capsys, words, cause):
    damaged = Path("damaged/results.json")
    damaged.parent.mkdir()
    damaged.write_text('{"format_version": 1,')
    assert main(["bench", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert damaged.read_text() == '{"format_version": 1,'


@pytest.mark.parametrize(("error", "status"), [("MemoryError", 0), ("KeyboardInterrupt", 130)])
def test_finished_timings_survive_trouble_in_a_later_round(error, status):
    file = Path(f"test_bench_{error}.py")
    file.write_text(f"""if True:
        import torch, conformance

        large_calls = []

        def tiring(x):
            large_calls.extend([1] * (x.numel() > 600))
            if len(large_calls) > 6:
                raise {error}
            return x.sin()

        def test_both():
            conformance.check(torch.cos, torch.randn(4, 8))
            conformance.check(tiring, torch.randn(4, 8))
    """)
    assert main(["bench", str(file), *BRIEF]) == status
    sizes = [len(each.timings) for each in load_run(RESULTS).results]
    assert sizes == ([2] if status else [2, 1])
