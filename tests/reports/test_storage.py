import codecs
import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.errors import UsageError
from conformance.reports import write_reports
from conformance.results import HeatMap, Timing
from conformance.storage import load_run, save_run
from tests.reports.samples import AWKWARD, awkward_run, finding, mixed_run, result, run_of


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "results.json"
    save_run(mixed_run(), path)
    return path


def test_a_saved_run_loads_as_the_same_run(path):
    run = mixed_run()
    run.results[0].timings = [Timing("kernel", 1000, 2e-5, None, 0.02)]  # nothing to round
    save_run(run, path)
    assert load_run(path) == run


def test_a_measurement_is_rounded_and_a_zero_is_kept(path):
    save_run(run_of(result(resolution=1 / 3, error_share=0.0)), path)
    (loaded,) = load_run(path).results
    assert (loaded.resolution, loaded.error_share) == (0.33333, 0.0)


def test_the_file_has_the_documented_shape(path):
    plain = json.loads(path.read_text(encoding="utf-8"))
    assert plain["format_version"] == 1
    assert plain["environment"]["seed"] == "7"
    first = plain["results"][0]
    assert [first[key] for key in ("op", "device", "dtype")] == ["add", "cpu", "float32"]
    assert first["verdict"] == "pass"
    assert "machine" not in first


def test_saving_what_was_loaded_changes_nothing(path):
    before = path.read_bytes()
    save_run(load_run(path), path)
    assert path.read_bytes() == before


def test_nan_and_infinity_survive_in_strict_json(path):
    cells = [[math.nan, math.inf, -math.inf, sys.float_info.max]]
    found = finding(message="NaN", heat_map=HeatMap([4], cells))
    save_run(run_of(result(verdict="fail", findings=[found])), path)
    json.loads(path.read_bytes(), parse_constant=pytest.fail)
    (loaded,) = load_run(path).results[0].findings
    assert repr(loaded.heat_map.cells) == repr(cells)
    assert loaded.message == "NaN"


def test_any_text_survives(path):
    run = awkward_run()
    run.results[0].notes.append("undecodable file name \udcff, NUL \0")
    write_reports(run, path.parent)
    loaded = load_run(path).results[0]
    assert loaded.notes == run.results[0].notes
    assert loaded.findings[0].reproducer == AWKWARD


def test_a_file_with_a_bom_and_crlf_reads_the_same(path):
    clean = load_run(path)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_run(path) == clean


def test_fields_added_later_are_ignored(path):
    clean = load_run(path)
    path.write_bytes(path.read_bytes().replace(b'{"op"', b'{"later":[1],"op"'))
    assert load_run(path) == clean


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"\x89PNG\r\n\x1a\n", "not JSON"),
        (lambda data: b"[" * 100_000, "not JSON"),
        (lambda data: b"[1, 2]", "not a gradconform results file"),
        (lambda data: b'{"benchmarks": []}', "not a gradconform results file"),
        (lambda data: b'{"format_version": 1, "environment": {}}', "results is missing"),
        (lambda data: data.replace(b'version":1', b'version":2'), "version 2 is newer"),
        (lambda data: data.replace(b'"pass"', b'"fine"'), "results[0].verdict should be one of"),
        (lambda data: data.replace(b'"tried":22', b'"tried":"\\n"'), "results[0].tried should be"),
        (lambda data: data.replace(b'"op":"mm",', b""), "results[2].op is missing"),
        (lambda data: data.replace(b"0.25", b"[]"), "error_share should be a number"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError) as raised:
        load_run(path)
    (line,) = str(raised.value).splitlines()
    assert line.startswith(str(path))
    assert cause in line


def test_a_missing_file_and_an_unwritable_place_are_usage_errors(path):
    with pytest.raises(UsageError, match="absent.json: cannot be read"):
        load_run(path.with_name("absent.json"))
    with pytest.raises(UsageError, match="inside.json: cannot be written"):
        save_run(mixed_run(), path / "inside.json")


def test_a_full_disk_leaves_the_previous_results_and_no_litter(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        save_run(run_of(), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_process_killed_while_writing_leaves_the_previous_results(path):
    before = path.read_bytes()
    script = """if True:
        import os, signal, sys
        from conformance.results import Run
        from conformance.storage import save_run
        os.fsync = lambda descriptor: signal.raise_signal(signal.SIGKILL)
        save_run(Run({}, []), sys.argv[1])
    """
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


def test_reports_need_no_torch(path):
    script = """if True:
        import sys
        from conformance.cli import main
        assert main(["diff", sys.argv[1], sys.argv[1]]) == 0
        assert main(["report", sys.argv[1], "--out", sys.argv[1]]) == 1
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, path.parent], check=True)
    written = {file.name for file in path.parent.iterdir()}
    assert written == {"results.json", "report.md", "report.html"}


def test_a_stored_version_1_file_stays_readable(tmp_path):
    """version_1.json came from a real run. It must never be regenerated or edited."""
    stored = Path(__file__).with_name("version_1.json")
    run = load_run(stored)
    failed = next(r for r in run.results if (r.op, r.dtype) == ("blocked_silu", "float32"))
    (found,) = failed.findings
    assert (failed.verdict, found.check, found.entry.index) == ("fail", "gradient", [0, 32])
    assert found.heat_map.cells[0][-1] > 1
    assert failed.timings[0].peak_bytes > 0

    write_reports(run, tmp_path)
    assert "FAIL blocked_silu" in (tmp_path / "report.md").read_text(encoding="utf-8")
    before, after = (json.loads(p.read_bytes()) for p in (stored, tmp_path / "results.json"))
    for old, new in zip(before["results"], after["results"], strict=True):
        assert old.keys() <= new.keys()  # a renamed field would be dropped without a word
