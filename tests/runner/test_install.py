"""The command works when installed outside the checkout. Nothing is downloaded."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.runner.project import Project, verdicts

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def call(*words, cwd=None):
    subprocess.run(words, cwd=cwd, check=True)


@pytest.fixture
def source(tmp_path):
    """A copy, since a build leaves files in its tree."""
    folder = tmp_path / "source"
    for package in ("conformance", "reference_impls"):
        shutil.copytree(ROOT / package, folder / package, ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", "pytest_gradconform.py", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_git_url(source):
    """pip builds a wheel from the clone, so this also tries the wheel, without ignored files."""
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    call("git", "init", "--quiet", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", *author, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "-mAll", cwd=source)
    return f"git+{source.as_uri()}"


def test_an_installed_command_runs_from_any_folder(tmp_path, source):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    # Lends the dependencies. A folder added this way has its own .pth files ignored, and with
    # them the editable install.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [home / "bin/python", "-m", "pip"]
    call(*pip, "install", *OFFLINE, "--no-compile", "--ignore-installed", as_git_url(source))
    for data in source.glob("[cr]*/**/*.*"):
        assert (site / data.relative_to(source)).exists()
    shutil.rmtree(source)

    (tmp_path / "elsewhere").mkdir()
    project = Project(tmp_path / "elsewhere")
    project.environment.pop("PYTHONPATH", None)
    words = "--op addmm --dtype float32 --device cpu --profile quick --jobs 1 --no-timings"
    project.run(f"{home}/bin/gradconform run {words}", status=0)
    assert verdicts(project.stored()) == {("addmm", "float32"): "pass"}
    assert "addmm" in (project.folder / "reports/report.html").read_text("utf-8")
