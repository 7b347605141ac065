"""The file of known failures, the command that writes it, and entries that have gone stale."""

from dataclasses import replace

import pytest

import conformance.known_failures as known
from conformance.cli import main
from conformance.errors import UsageError
from conformance.known_failures import KnownFailure, read_known
from conformance.results import Finding, Result, Run
from conformance.runner.journal import Inventory, RunConfig
from conformance.runner.stale import Scope, stale_entries
from conformance.settings import Settings
from conformance.storage import save_run

ENTRY = '[[known]]\nop = "mine"\ncheck = "layout"\ncase = "c1"\nreason = "Strides"\n'
MINE = KnownFailure(op="mine", check="layout", case="c1", reason="Strides")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").touch()
    return tmp_path / "gradconform-known.toml"


def test_the_command_appends_once_and_keeps_any_text(file):
    name = 'größe "<b>|`\\\x7f\n🙂'
    failed = Result(name, "cpu", "float32", "fail", [Finding("gradient", name, "x", case_id="c2")])
    save_run(Run({}, [failed, Result("fine", "cpu", "float32", "pass")]), "reports/results.json")
    file.write_text(f"# Reviewed weekly\n{ENTRY}")
    assert main(["known"]) == main(["known", "reports"]) == 0
    assert file.read_text("utf-8").startswith(f"# Reviewed weekly\n{ENTRY}")
    assert read_known(file) == [MINE, KnownFailure.of(failed, failed.findings[0], name)]


def test_a_failure_without_a_case_is_not_accepted(file, capsys):
    crashed = Result("mine", "cpu", "float32", "crash", [Finding("crash", "Died")])
    save_run(Run({}, [crashed]), "results.json")
    assert main(["known", "results.json"]) == 1
    assert "no case to pin" in capsys.readouterr().out
    assert not file.exists()


@pytest.mark.parametrize("device", ["cuda:1", "npu", "vulkan"])
def test_an_entry_may_be_for_a_device_that_is_absent(file, device):
    file.write_text(f'{ENTRY}device = "{device}"\n')
    assert read_known(file) == [replace(MINE, device=device)]


def test_a_file_saved_on_windows_reads_the_same(file):
    file.write_bytes(ENTRY.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_known(file) == [MINE]


@pytest.mark.parametrize(
    ("installed", "applies"),
    [("2.11.0", False), ("2.12.0a0+git1f2e", True), ("2.13.1+cpu", True), ("2.14.0.dev1", False)],
)
def test_an_entry_applies_only_to_its_versions_of_torch(file, monkeypatch, installed, applies):
    monkeypatch.setattr(known, "version", lambda _: installed)
    monkeypatch.setattr(known, "_torch_release", known._torch_release.__wrapped__)
    file.write_text(f'{ENTRY}torch = ">=2.12,<2.14"\n')
    (entry,) = read_known(file)
    assert entry.matches("mine", "cpu", "float32") == applies
    scope = Scope(Inventory(catalogue={"other": ["float32"]}), set(), file.parent, True)
    assert bool(stale_entries(RunConfig(Settings(), [entry]), [], scope)) == applies


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("reason", "reasons", "entry 1: unknown key 'reasons'; did you mean 'reason'?"),
        ('"Strides"', '" "', "entry 1: reason is missing or empty"),
        ('case = "c1"', "", "entry 1: case is missing or empty"),
        ('"c1"', "1", "entry 1: case should be text"),
        ('"layout"', '"layuot"', "did you mean 'layout'?"),
        ("op =", 'dtype = "half"\nop =', "unknown dtype 'half'"),
        ("op =", 'device = "cdua"\nop =', "unknown device 'cdua'; did you mean 'cuda'?"),
        ("op =", 'device = "gpu"\nop =', "unknown device 'gpu'"),
        ("op =", 'device = "cuda:first"\nop =', "device should be as"),
        ("op =", 'torch = "2.13"\nop =', "torch should be as"),
        ("[[known]]", "[known]", "double brackets"),
        ("[[known]]", "[[failure]]", "unknown key 'failure'"),
        ('"Strides"\n', '"Stri', "is not valid TOML"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(file, old, new, cause):
    file.write_text(ENTRY.replace(old, new))
    with pytest.raises(UsageError) as caught:
        read_known(file)
    assert str(caught.value).startswith(f"{file}: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "stale"),
    [
        ({}, False),  # in the catalogue, and left to another shard
        ({"op": "renamed"}, True),
        ({"dtype": "float16"}, True),
        ({"op": "renamed", "dtype": "float64"}, False),  # its dtype is not selected
        ({"test": "a.py::ran"}, True),
        ({"test": "a.py::ran (call 2)"}, True),
        ({"test": "a.py::ran", "device": "cpu"}, True),
        ({"test": "a.py::ran", "device": "cuda"}, False),  # the test may use it where there is one
        ({"test": "a.py::ran[cuda]", "device": "cuda"}, False),
        ({"test": "a.py::deselected"}, False),
        ({"test": "a.py::renamed"}, True),
        ({"test": "uncollected.py::test"}, False),
        ({"test": "deleted.py::test"}, True),
    ],
)
def test_an_entry_is_stale_only_if_the_run_would_have_met_it(tmp_path, changes, stale):
    for name in ("a.py", "uncollected.py"):
        (tmp_path / name).touch()
    inventory = Inventory({"a.py::ran", "a.py::deselected"}, {"mine": ["float32"]})
    run_config = RunConfig(Settings(dtypes=("float32", "float16")), [replace(MINE, **changes)])
    warnings = stale_entries(
        run_config, [], Scope(inventory, {"a.py::ran"}, tmp_path, whole_files=True)
    )
    assert ["matches nothing" in warning for warning in warnings] == [True] * stale
