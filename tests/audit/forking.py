"""Running a function in a new process that need not import torch, which takes seconds."""

import multiprocessing
import os
import runpy
import sys
from contextlib import chdir
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

PRELOADED = [
    "pytest",
    "torch._dynamo",
    "conformance.audit.examination",
    "conformance.cli.audit",
    "conformance.compare.tracer",
    "tests.audit.forking",
]


@cache
def context():
    forkserver.set_forkserver_preload(PRELOADED)
    with chdir(Path(__file__).parents[2]):  # and not in the scratch folder of the first test
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def start(function, *args, folder=".", output=None, **variables):
    """The process, which exits with what the function returns, and may print to a file."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    settings = Path(folder).absolute(), output, inherited | variables
    process = context().Process(target=_child, args=(function, args, *settings))
    process.start()
    return process


def _child(function, args, folder, output, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if output:
        with open(output, "w") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
    sys.exit(function(*args))


def printed_by(function, *args, folder, status, **variables):
    """All that the function prints, once it has ended with this status."""
    output = folder / "printed.txt"
    process = start(function, *args, folder=folder, output=output, **variables)
    process.join(300)
    process.kill()
    printed = output.read_text(encoding="utf-8")
    assert process.exitcode == status, printed
    return printed


def run_script(path, *arguments):
    sys.argv = [str(path), *arguments]
    runpy.run_path(str(path), run_name="__main__")
