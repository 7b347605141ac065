"""Starting pytest on behalf of the command, which then speaks for itself."""

import io
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from conformance.errors import UsageError
from conformance.runner.recorder import Recorder

MOST_DEFAULT_JOBS = 8  # each worker holds its own torch, and its own context on a GPU
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class _RealStreams:
    """pytest's reporter keeps the stream that it was born with; a debugger needs the terminal."""

    def __init__(self) -> None:
        self._streams = sys.stdout, sys.stderr

    def pytest_sessionstart(self) -> None:
        sys.stdout, sys.stderr = self._streams


def launch(
    recorder: Recorder,
    paths: Sequence[str],
    *,
    jobs: int | None,
    arguments: Sequence[str] = (),
    plugins: Sequence[object] = (),
) -> None:
    """Run the tests under `paths`, if any, and those of the recorder's plan. 0 jobs: no worker."""
    for path in paths:
        _require_test_path(path)
    words = ["-p", "xdist", "-p", "gradconform", "-p", "conformance.runner", *arguments]
    words += ["-n", "auto" if jobs is None else str(jobs), "--max-worker-restart=1000000"]
    words += [f"--maxprocesses={MOST_DEFAULT_JOBS}"] * (jobs is None)
    words += ["--color=no", "--tb=short", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
    words += ["-W", "ignore:Benchmarks are automatically disabled"]
    plugins = [recorder, *plugins]
    if jobs == 0:
        words.append("--capture=no")
        plugins.append(_RealStreams())
    log, complaints = io.StringIO(), io.StringIO()
    own_tests = ["--continue-on-collection-errors", "--", *paths]
    with (
        nullcontext(own_tests) if paths else without_project() as place,
        _environment(_ONE_THREAD),
        redirect_stdout(log),
        redirect_stderr(complaints),
    ):
        status = pytest.main([*words, *place], plugins)
    if recorder.usage_error:
        raise UsageError(recorder.usage_error)
    if status == pytest.ExitCode.USAGE_ERROR:
        raise UsageError(_complaint(complaints.getvalue()))
    if status == pytest.ExitCode.INTERNAL_ERROR:
        recorder.errors["pytest"] = log.getvalue() + complaints.getvalue()


def _require_test_path(path: str) -> None:
    file = Path(path.partition("::")[0])
    if not os.path.exists(file):
        raise UsageError(f"{file}: no such file or folder; to select an operator, use --op or -k")
    if file.is_file() and file.suffix != ".py":
        raise UsageError(f"{file}: not a Python file")


@contextmanager
def without_project() -> Iterator[list[str]]:
    """Arguments for a pytest that takes nothing from the folder or the test that it is run in."""
    names = ("ADDOPTS", "PLUGINS", "CURRENT_TEST", "XDIST_WORKER")
    cleared = {f"PYTEST_{name}": "" for name in names}
    with tempfile.TemporaryDirectory(prefix="gradconform-") as empty, _environment(cleared):
        settings = Path(empty, "pytest.ini")
        settings.write_text("[pytest]\n", encoding="utf-8")
        words = ["-c", str(settings), "--disable-plugin-autoload", "--assert=plain"]
        # The latter collects garbage for 1 s.
        words += ["-p", "no:cacheprovider", "-p", "no:unraisableexception"]
        yield [*words, "--noconftest", empty]


def _complaint(text: str) -> str:
    """The gist of what pytest had to say: its usage error, or a conftest.py's exception."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["pytest cannot start"]
    causes = [line[1:].strip() for line in lines if line.startswith("E ")]
    causes += [line.partition("error: ")[2] for line in lines[1:] if ": error: " in line]
    first = lines[0].removeprefix("ERROR: ")
    return " ".join(causes[-1:] if first.startswith("usage:") else [first, *causes[-1:]])


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """A cancelled CI job and a closed terminal should leave a report, as Ctrl-C does."""
    with ExitStack() as stack:
        for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under `nohup`
                previous = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, previous)
        yield
