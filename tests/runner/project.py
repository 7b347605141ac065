"""A user's project in a scratch folder, and ways to run our command and pytest in it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from conformance.storage import load_run

SAMPLES = Path(__file__).parent / "samples"
COMMAND = Path(sys.executable).with_name("gradconform")
# Without cached bytecode, each of the many processes here would take a second longer.
UNINHERITED = ("PYTEST_", "PYTHONDONTWRITEBYTECODE")


class Project:
    def __init__(self, folder, *samples):
        self.folder = folder
        # A project of its own, whatever lies above the scratch folder.
        self.write("pyproject.toml", "[tool.pytest.ini_options]\n")
        for sample in ("kernels.py", *samples):
            shutil.copy(SAMPLES / sample, folder)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(UNINHERITED)}
        self.environment = inherited | {"OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")

    def publish_catalogue(self):
        """What installing a third party's package leaves behind."""
        shutil.copy(SAMPLES / "acme.py", self.folder)
        self.write("acme-known.toml", "")
        self.write("acme-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
        points = "[gradconform.catalogues]\nacme = acme:CATALOGUE\n"
        self.write("acme-1.dist-info/entry_points.txt", points)
        folders = filter(None, [str(self.folder), self.environment.get("PYTHONPATH")])
        self.environment["PYTHONPATH"] = os.pathsep.join(folders)

    def start(self, line, **variables):
        program, *words = shlex.split(line)
        programs = {"gradconform": [COMMAND], "pytest": [sys.executable, "-m", "pytest"]}
        return subprocess.Popen(
            [*programs.get(program, [program]), *words],
            cwd=self.folder,
            env=self.environment | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
        )

    def run(self, line, status, typed="", **variables):
        process = self.start(line, **variables)
        stdout, stderr = process.communicate(typed, timeout=600)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(line, status, stdout, stderr)

    def stored(self, out="reports"):
        path = self.folder / out / "results.json"
        assert json.loads(path.read_text(encoding="utf-8"))["format_version"] == 1
        return load_run(path)


def verdicts(run):
    return {(result.op, result.dtype): result.verdict for result in run.results}
