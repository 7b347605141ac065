import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, "-B", str(Path(__file__).with_name("fork_server.py"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:
        yield server


@pytest.fixture
def run_script(fork_server, tmp_path):
    """Return a function that runs a script without some modules, and returns any error."""

    def run(source, absent=("conformance", "pytest"), name="reproducer.py"):
        script = tmp_path / name
        script.write_text(source, encoding="utf-8")
        request = {"script": str(script), "directory": str(Path.cwd()), "absent": absent}
        print(json.dumps(request), file=fork_server.stdin, flush=True)
        status, output = json.loads(fork_server.stdout.readline())
        return f"exit status {status}\n{output}" if status else ""

    return run
