"""Running the `gradconform` command on a script, and reading its results."""

import os
import subprocess
import sys
from pathlib import Path

from conformance.storage import load_run

TWO_RANKS = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def results_of(folder, *words, launcher=""):
    """The results of a subcommand, and all that it has printed."""
    programs = Path(sys.executable).parent
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
    }
    done = subprocess.run(
        [*launcher.split(), "gradconform", *map(str, words)],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (folder / "reports").exists(), done.stdout
    run = load_run(folder / "reports" / "results.json")
    assert run.complete, done.stdout
    return run.results, done


def audited(folder, *words, ranks=1):
    return results_of(folder, "audit", *words, launcher=f"{TWO_RANKS} --no-python" * (ranks > 1))
