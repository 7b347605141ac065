"""The pytest entry point.

pytest imports this in every project of the environment, so it imports nothing of ours until a
project asks for it: that project may well have a `conformance` folder of its own.
"""

import sys
import tomllib
from collections.abc import Generator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import pytest

PREFIX = "--gradconform-"
KNOWN_FAILURES_FILE = "gradconform-known.toml"
CONTROLLER = "gradconform-controller"  # the name of the plugin that gathers the results
_UNREACHED = "gradconform_unreached"  # the attribute by which a report carries them from a worker
_MOST_UNREACHED = 12  # lines in the summary, without -v


def _option(setting: str, text: str, metavar: str = "", action: str = "store") -> dict[str, Any]:
    takes = {"action": action, "metavar": metavar} if metavar else {"action": "store_true"}
    return {"dest": f"gradconform_{setting}", "help": text, "default": None, **takes}


# `gradconform run` takes the same options without the prefix.
OPTIONS = {
    "out": _option("out", "write results.json, report.md and report.html here", "DIR"),
    "profile": _option("profile", "how hard to look: quick, default, deep or large", "NAME"),
    "seed": _option("seed", "the seed that fixes the cases", "N"),
    "device": _option("devices", "check on this device only (repeatable)", "DEVICE", "append"),
    "dtype": _option("dtypes", "check in this dtype only (repeatable)", "DTYPE", "append"),
    "catalogue": _option("catalogues", "check this catalogue (repeatable)", "NAME", "append"),
    "op": _option("operators", "check this catalogue operator only (repeatable)", "NAME", "append"),
    "mode": _option("modes", "also check in this mode, or in all (repeatable)", "MODE", "append"),
    "shard": _option("shard", "run the I-th of N equal parts, counting from 1", "I/N"),
    "timeout": _option("timeout", "seconds after which one case counts as a hang; 0: never", "S"),
    "time-budget": _option("time_budget", "seconds after which a result starts no more cases", "S"),
    "memory-budget": _option("memory_budget", "build no case above this size, as 512MiB", "SIZE"),
    "huge-offsets": _option("huge_offsets", "also try offsets beyond 2**31 elements"),
    "known-failures": _option("known_failures", f"default: {KNOWN_FAILURES_FILE}", "FILE"),
    "strict": _option("strict", "also fail on an unsupported dtype or a stale known failure"),
    "emulate-cuda": _option("emulate_cuda", "with no GPU, run code that asks for one on the CPU"),
    "verbose": _option("verbose", "print every result, with its refusals and what was excused"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradconform", "gradient conformance checks")
    group.addoption("--gradconform", action="store_true", help="summarise the conformance checks")
    audit = "record the kernels that the tests call, and check them at the end"
    group.addoption(PREFIX + "audit", action="store_true", help=audit)
    for name, option in OPTIONS.items():
        aliases = [f"--{name}"] if name == "emulate-cuda" else []
        group.addoption(PREFIX + name, *aliases, **option)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start emulating CUDA before any `conftest.py` can import a kernel."""
    settings = _settings_in(project_root(early_config.rootpath) / "pyproject.toml")
    is_set = isinstance(settings, dict) and settings.get("emulate-cuda") is True
    if is_set or getattr(early_config.known_args_namespace, "gradconform_emulate_cuda", None):
        from conformance import emulate_cuda

        emulate_cuda()


def project_root(start: Path) -> Path:
    """Return the nearest folder at or above `start` that has a pyproject.toml, or else `start`."""
    folders = (start, *start.parents)
    return next((folder for folder in folders if (folder / "pyproject.toml").is_file()), start)


def _is_wanted(config: pytest.Config) -> bool:
    if hasattr(config, "workerinput"):
        return "gradconform" in config.workerinput
    root = project_root(config.rootpath)
    return (
        config.getoption("gradconform")
        or config.getoption("gradconform_audit")
        or any(config.getoption(option["dest"]) is not None for option in OPTIONS.values())
        or (root / KNOWN_FAILURES_FILE).is_file()
        or _settings_in(root / "pyproject.toml") is not None
    )


def _settings_in(project: Path) -> object:
    """Return the project's `tool.gradconform` as it stands, or None."""
    try:
        return tomllib.loads(project.read_text(encoding="utf-8-sig"))["tool"]["gradconform"]
    except (OSError, ValueError, KeyError, TypeError):  # a broken file may not be meant for us
        return None


def pytest_configure(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(CONTROLLER) or not _is_wanted(config):
        return
    spec = find_spec("conformance")
    assert spec
    place = next(iter(spec.submodule_search_locations or [str(spec.origin)]))
    if not Path(place, "runner", "controller.py").is_file():
        raise pytest.UsageError(f"{place} hides gradconform's `conformance` package; rename it")
    from conformance.runner.controller import activate

    activate(config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Skip a test whose `assert_conforms` asks only for absent devices, and note what it missed."""
    report = yield
    if unreached := getattr(sys.modules.get("conformance.api"), "unreached_by_passes", None):
        vars(report)[_UNREACHED] = list(unreached)
        unreached.clear()
    error_type = getattr(sys.modules.get("conformance.errors"), "ConformanceError", ())
    error: Any = call.excinfo and call.excinfo.value
    if isinstance(error, error_type) and error.outcome.verdict == "skipped":
        skip(report, item, "no device of this check is available")
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Say once each thing that an `assert_conforms` passed without reaching."""
    kernels: dict[str, set[str]] = {}  # by what was not reached
    for report in chain.from_iterable(terminalreporter.stats.values()):
        for kernel, text in getattr(report, _UNREACHED, ()):
            kernels.setdefault(text, set()).add(kernel)
    verbosity = terminalreporter.verbosity
    if not kernels or verbosity < -1:  # as under -qq
        return
    lines = sorted(f"{', '.join(sorted(names))}: {text}" for text, names in kernels.items())
    if verbosity < 1 and len(lines) > _MOST_UNREACHED:
        lines[_MOST_UNREACHED:] = [f"and {len(lines) - _MOST_UNREACHED} more, which -v shows"]
    terminalreporter.section("gradconform: passed, but not checked")
    terminalreporter.line("\n".join(lines))


def skip(report: pytest.TestReport, item: pytest.Item, reason: str) -> None:
    report.outcome = "skipped"
    report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {reason}")
