from argparse import Namespace
from pathlib import Path

import pytest

from conformance.dtypes import ALL, dtype_name
from conformance.errors import UsageError
from conformance.settings import DTYPES, load_settings

TABLE = """[tool.gradconform]
profile = "deep"
seed = 4
dtypes = ["torch.float16", "float32"]
devices = "cuda"
memory-budget = "1.5 GiB"
time-budget = 2.5
out = "build/gate"
timings = false
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    below = tmp_path / "tests"
    below.mkdir()
    monkeypatch.chdir(below)

    def load(content, **options):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "pyproject.toml").write_bytes(data)
        named = {f"gradconform_{name}": value for name, value in options.items()}
        return load_settings(Namespace(**named), below)

    return load


def test_options_override_the_file_whose_paths_start_at_its_folder(load):
    settings = load(TABLE, seed="0", dtypes=["float64"])
    assert (settings.profile, settings.seed, settings.timings) == ("deep", 0, False)
    assert (settings.devices, settings.dtypes) == (("cuda",), ("float64",))
    assert (settings.memory_budget, settings.time_budget) == (3 * 2**29, 2.5)
    assert settings.out == Path("../build/gate")


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load(TABLE.replace("\n", "\r\n").encode("utf-8-sig")) == load(TABLE)


def test_a_device_without_an_index_selects_all_of_its_kind(load):
    assert load(TABLE).selects("cuda:1", "float16")
    assert not load(TABLE).selects("cpu", "float16")
    assert not load(TABLE).selects("cuda", "float64")
    assert load("", devices=["cuda:0"]).selects("cuda", "float64")
    assert not load("", devices=["cuda:0"]).selects("cuda:1", "float64")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("profil = 'quick'", "did you mean 'profile'?"),
        ("memory_budget = '1GiB'", "did you mean 'memory-budget'?"),
        ("profile = 'fast'", "unknown profile 'fast'"),
        ("profile = ['quick']", "unknown profile"),
        ("seed = '1'", "seed: expected a seed"),
        ("seed = true", "seed: expected a seed"),
        ("dtypes = ['int8']", "unknown dtype 'int8'"),
        ("dtypes = []", "dtypes: expected a name or a list of names"),
        ("devices = [0]", "devices: expected a name or a list of names"),
        ("strict = 'yes'", "strict: expected true or false"),
        ("timeout = -1", "timeout: expected a timeout"),
        ("memory-budget = 4", "memory-budget: expected a memory budget"),
        ("time-budget = 0", "time-budget: expected a time budget"),
        ("out = 1", "out: expected a path"),
        ("seed = ", "is not valid TOML"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(load, line, cause):
    with pytest.raises(UsageError) as caught:
        load(f"[tool.gradconform]\n{line}\n")
    (message,) = str(caught.value).splitlines()
    assert message.startswith("../pyproject.toml: ")
    assert cause in message


def test_the_dtype_names_are_those_of_the_engine():
    assert tuple(map(dtype_name, ALL)) == DTYPES
