"""`gradconform run` with no path, on a third party's catalogue."""

import json
import shutil

import pytest
import torch

from conformance.cli import main
from tests.runner.project import Project

RUN = "gradconform run --catalogue acme --profile quick --seed 3"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.publish_catalogue()
    # The project's own pytest setup must not matter.
    project.write("conftest.py", "raise RuntimeError('not for the catalogue')\n")
    return project, project.run(f"{RUN} --jobs 1", status=1).stdout


def cases_of(*runs):
    return sorted(
        (r.op, r.device, r.dtype, r.verdict, r.cases_digest, [f.case_id for f in r.findings])
        for run in runs
        for r in run.results
    )


def test_each_cell_gets_a_verdict_and_right_operators_are_timed(whole):
    project, stdout = whole
    run = project.stored()
    assert len(run.results) == 8
    for result in run.results:
        present = result.device == "cpu" or torch.cuda.is_available()
        expected = "pass" if result.op == "acme_square" else "fail"
        assert result.verdict == (expected if present else "skipped")
        timed = result.verdict == "pass" and result.dtype == "float32"
        assert {each.subject for each in result.timings} == (
            {"kernel", "torch"} if timed else set()
        )
    assert run.environment["command"] == RUN
    assert run.environment["torch"] == torch.__version__
    rows = [line.split() for line in stdout.splitlines()]
    assert ["acme_lopsided", "cpu", "FAIL", "FAIL"] in rows
    assert ["acme_square", "cpu", "pass", "pass"] in rows


@pytest.mark.slow
def test_workers_shards_and_other_modules_change_no_case(whole):
    project, _ = whole
    project.run(f"{RUN} --jobs 2 --shard 1/2 --no-timings --out one", status=1)
    project.write("other/test_other.py", f"CONSTANTS = {list(range(40, 900, 7))}\n")
    options = "catalogue=acme profile=quick seed=3 shard=2/2 out=two"
    prefixed = " ".join(f"--gradconform-{option}" for option in options.split())
    project.run(f"pytest --noconftest other {prefixed}", status=1)

    one, two = project.stored("one"), project.stored("two")
    assert len(one.results) == len(two.results) == 4
    assert all(result.cases_digest for result in one.results if result.device == "cpu")
    assert cases_of(one, two) == cases_of(project.stored())


def test_a_catalogue_ships_its_known_failures_which_still_replay(whole, tmp_path):
    project = Project(tmp_path)
    project.publish_catalogue()
    shutil.copytree(whole[0].folder / "reports", tmp_path / "reports")
    project.run("gradconform known --file acme-known.toml", status=0)
    selection = "-k 'lopsided and cpu' --dtype float32"
    project.run(f"gradconform run --catalogue acme {selection} --profile quick -j 1", status=0)
    (result,) = project.stored().results
    assert result.verdict == "known"
    assert "FAIL acme_lopsided" in project.run(result.known[0].replay, status=1).stdout


def test_list_names_the_operators(capsys):
    assert main(["list", "--json"]) == 0
    operators = {each["name"]: each for each in json.loads(capsys.readouterr().out)}
    assert "float32" in operators["addmm"]["dtypes"]
    assert main(["list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == [*operators]
