"""The results.json of the release opens whole."""

import pytest

from conformance.cli import main
from conformance.storage import load_run, save_run
from tests.released.frozen import RELEASE, read_json

STORED = RELEASE / "results.json"
FAULTY = ("layout", "tail", "zeros")


def leaves(plain, place=()):
    if not plain or not isinstance(plain, dict | list):
        yield place, plain
        return
    for key, item in plain.items() if isinstance(plain, dict) else enumerate(plain):
        yield from leaves(item, (*place, key))


def lost_in(path):
    """The places of stored values that `path` lacks or has changed. It may add others."""
    stored, kept = (dict(leaves(read_json(each))) for each in (STORED, path))
    del stored["format_version",]
    return [place for place, value in stored.items() if place not in kept or kept[place] != value]


@pytest.fixture(autouse=True)
def outside_any_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_stored_field_survives_loading_and_saving(tmp_path):
    save_run(load_run(STORED), tmp_path / "results.json")
    assert lost_in(tmp_path / "results.json") == []


def test_report_shows_the_stored_failures(tmp_path):
    assert main(["report", str(STORED), "--out", str(tmp_path)]) == 1
    assert lost_in(tmp_path / "results.json") == []
    markdown = (tmp_path / "report.md").read_text(encoding="utf-8")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for result in read_json(STORED)["results"]:
        assert f">{result['op']}<" in page
        for finding in result.get("findings", []):
            assert finding["replay"] in markdown


def test_diff_finds_the_stored_failures_new_only_against_a_run_without_them(tmp_path, capsys):
    run = load_run(STORED)
    save_run(run, tmp_path / "same.json")
    assert main(["diff", str(STORED), "same.json"]) == 0
    capsys.readouterr()
    for result in run.results:
        result.verdict, result.findings = "pass", []
    save_run(run, tmp_path / "passing.json")
    assert main(["diff", "passing.json", str(STORED)]) == 1
    shown = capsys.readouterr().out
    assert [op for op in FAULTY if op not in shown] == []
