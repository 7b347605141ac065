"""The results.json of each release opens whole."""

import pytest

from conformance.cli import main
from conformance.storage import load_run, save_run
from tests.released.frozen import RELEASES, read_json


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def stored(request):
    return request.param / "results.json"


def leaves(plain, place=()):
    if not plain or not isinstance(plain, dict | list):
        yield place, plain
        return
    for key, item in plain.items() if isinstance(plain, dict) else enumerate(plain):
        yield from leaves(item, (*place, key))


def lost_in(path, original):
    """The places of stored values that `path` lacks or has changed. It may add others."""
    stored, kept = (dict(leaves(read_json(each))) for each in (original, path))
    del stored["format_version",]
    return [place for place, value in stored.items() if place not in kept or kept[place] != value]


@pytest.fixture(autouse=True)
def outside_any_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_stored_field_survives_loading_and_saving(stored, tmp_path):
    save_run(load_run(stored), tmp_path / "results.json")
    assert lost_in(tmp_path / "results.json", stored) == []


def test_report_shows_the_stored_failures(stored, tmp_path):
    assert main(["report", str(stored), "--out", str(tmp_path)]) == 1
    assert lost_in(tmp_path / "results.json", stored) == []
    markdown = (tmp_path / "report.md").read_text(encoding="utf-8")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for result in read_json(stored)["results"]:
        assert f">{result['op']}<" in page
        for finding in result.get("findings", []):
            assert finding["replay"] in markdown


def test_diff_finds_the_stored_failures_new_only_against_a_run_without_them(
    stored, tmp_path, capsys
):
    run = load_run(stored)
    faulty = [result.op for result in run.results if result.findings]
    save_run(run, tmp_path / "same.json")
    assert main(["diff", str(stored), "same.json"]) == 0
    capsys.readouterr()
    for result in run.results:
        result.verdict, result.findings = "pass", []
    save_run(run, tmp_path / "passing.json")
    assert main(["diff", "passing.json", str(stored)]) == 1
    shown = capsys.readouterr().out
    assert faulty and [op for op in faulty if op not in shown] == []
