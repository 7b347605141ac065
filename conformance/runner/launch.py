"""Starting pytest for the `gradconform` command, which prints its own output."""

import io
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from conformance.errors import UsageError
from conformance.profiles import SHARING_A_GPU
from conformance.runner.controller import Controller
from conformance.settings import Settings

_MOST_DEFAULT_JOBS = 8  # each worker holds its own torch, and its own context on a GPU


class _RealStreams:
    """The plugin that gives a debugger the terminal, once pytest's reporter has taken the log."""

    def __init__(self) -> None:
        self._streams = sys.stdout, sys.stderr

    def pytest_sessionstart(self) -> None:
        sys.stdout, sys.stderr = self._streams


def wants_catalogue(paths: Sequence[str], settings: Settings) -> bool:
    """Return whether a command with these test paths also covers the catalogue."""
    is_wanted = not paths or "catalogues" in settings.options
    if settings.operators and not is_wanted:
        raise UsageError("--op selects catalogue operators; to select your own tests, use -k")
    return is_wanted


def launch(
    controller: Controller,
    paths: Sequence[str],
    *,
    jobs: int | None,
    arguments: Sequence[str] = (),
    plugins: Sequence[object] = (),
) -> None:
    """Run pytest on the tests under `paths`, if any. With 0 jobs they run in this process."""
    for path in paths:
        _require_test_path(path)
    # The last import comes before a `conformance` folder of the project's can hide this package.
    words = ["-p", "xdist", "-p", "gradconform", "-p", "conformance.runner", *arguments]
    if controller.settings.emulate_cuda:
        words.append("--emulate-cuda")
    if jobs is None:
        words += ["-n", "auto", f"--maxprocesses={_MOST_DEFAULT_JOBS}"]
    else:
        words += ["-n", str(jobs)]
    words.append("--max-worker-restart=1000000")  # the controller limits the reruns itself
    words += ["--color=no", "--tb=short", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
    words += ["-W", "ignore:Benchmarks are automatically disabled"]
    plugins = [controller, *plugins]
    if jobs == 0:
        words.append("--capture=no")
        plugins.append(_RealStreams())
    log, error_log = io.StringIO(), io.StringIO()
    with (
        tempfile.TemporaryDirectory(prefix="gradconform-") as empty,
        pytest.MonkeyPatch.context() as patch,
        redirect_stdout(log),
        redirect_stderr(error_log),
    ):
        for library in ("OMP", "MKL", "OPENBLAS"):
            patch.setenv(f"{library}_NUM_THREADS", "1")
        for name, value in SHARING_A_GPU.items():
            patch.setenv(name, os.environ.get(name, value))
        own_tests = ["--continue-on-collection-errors", "--", *paths]
        words += own_tests if paths else _without_project(empty, patch)
        status = pytest.main(words, plugins)
    if controller.usage_error:
        raise UsageError(controller.usage_error)
    if status == pytest.ExitCode.USAGE_ERROR:
        raise UsageError(_gist(error_log.getvalue()))
    if status == pytest.ExitCode.INTERNAL_ERROR:
        controller.errors["pytest"] = log.getvalue() + error_log.getvalue()


def _require_test_path(path: str) -> None:
    file = Path(path.partition("::")[0])
    if not os.path.exists(file):
        raise UsageError(f"{file}: no such file or folder; to select an operator, use --op or -k")
    if file.is_file() and file.suffix != ".py":
        raise UsageError(f"{file}: not a Python file")


def _without_project(empty_folder: str, patch: pytest.MonkeyPatch) -> list[str]:
    """Return arguments for a pytest that takes nothing from the current folder or test."""
    for name in ("ADDOPTS", "PLUGINS", "CURRENT_TEST", "XDIST_WORKER"):
        patch.setenv(f"PYTEST_{name}", "")
    ini_file = Path(empty_folder, "pytest.ini")
    ini_file.write_text("[pytest]\n", encoding="utf-8")
    words = ["-c", str(ini_file), "--disable-plugin-autoload", "--assert=plain"]
    words += ["-p", "no:cacheprovider"]
    words += ["-p", "no:unraisableexception"]  # it would collect garbage for a second
    return [*words, "--noconftest", empty_folder]


def _gist(text: str) -> str:
    """Return pytest's usage error, or the exception of a conftest.py, in one line."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["pytest cannot start"]
    causes = [line[1:].strip() for line in lines if line.startswith("E ")]
    causes += [line.partition("error: ")[2] for line in lines[1:] if ": error: " in line]
    first = lines[0].removeprefix("ERROR: ")
    return " ".join(causes[-1:] if first.startswith("usage:") else [first, *causes[-1:]])


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Treat a cancelled CI job and a closed terminal as Ctrl-C, so that they leave a report."""
    with ExitStack() as stack:
        for name in ("SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)  # Windows has no SIGHUP
            if number and signal.getsignal(number) is not signal.SIG_IGN:  # as under `nohup`
                previous = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, previous)
        yield
