"""Setting up the plugin in a pytest process that wants it."""

import pickle
import shlex
import tempfile
from pathlib import Path

import pytest

from conformance.errors import UsageError
from conformance.runner.plan import Plan, relative
from conformance.runner.recorder import Recorder
from conformance.runner.settings import Settings, load_settings
from conformance.runner.supervisor import supervise

REPORT_FILES = ("results.json", "report.md", "report.html")


def activate(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        plan, journal = pickle.loads(config.workerinput["gradconform"])
        supervise(config, plan, journal, config.workerinput["workerid"])
        return
    try:
        settings = settings_of(config)
        if settings.out:
            require_writable(settings.out)
        # Only an option adds the catalogue: the project's file also serves `gradconform run`.
        plan = Plan.of(settings, catalogue="catalogues" in settings.options, dedicated=False)
    except UsageError as error:
        raise pytest.UsageError(f"gradconform: {error}") from None
    command = shlex.join(["pytest", *(relative(str(w)) for w in config.invocation_params.args)])
    config.pluginmanager.register(Recorder(plan, command))


def settings_of(config: pytest.Config) -> Settings:
    return load_settings(config.option, config.rootpath, Path.cwd())


def require_writable(folder: Path) -> None:
    """Find out before the work, and without creating the folder, whether reports can go there."""
    try:
        nearest = next(p for p in (folder, *folder.parents) if p.exists() or p.is_symlink())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"{folder}: reports cannot be written there: {error.strerror}") from None
    for name in REPORT_FILES:
        if (folder / name).is_dir():
            raise UsageError(f"{folder / name}: is a folder, so the report cannot be written")
