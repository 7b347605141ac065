"""Setting up the plugin in a pytest process that wants it."""

import pickle
import shlex

import pytest

from conformance.errors import UsageError
from conformance.known_failures import known_failures_of
from conformance.reports import require_writable
from conformance.runner.commands import relative
from conformance.runner.controller import Controller
from conformance.runner.run_config import RunConfig
from conformance.runner.supervisor import Supervisor
from conformance.settings import Settings, load_settings


def activate(config: pytest.Config) -> None:
    """Register the plugin that this process needs, in a worker or under plain pytest."""
    if hasattr(config, "workerinput"):
        run_config, journal = pickle.loads(config.workerinput["gradconform"])
        worker = config.workerinput["workerid"]
        config.pluginmanager.register(Supervisor(run_config, journal, worker))
        return
    try:
        settings = settings_of(config)
        if settings.out:
            require_writable(settings.out)
        known = known_failures_of(settings)
    except UsageError as error:
        raise pytest.UsageError(f"gradconform: {error}") from None
    # Only an option adds the catalogue: the project's file also serves `gradconform run`.
    run_config = RunConfig(settings, known, "catalogues" in settings.options, is_command=False)
    command = shlex.join(["pytest", *map(relative, config.invocation_params.args)])
    config.pluginmanager.register(Controller(run_config, command))


def settings_of(config: pytest.Config) -> Settings:
    return load_settings(config.option, config.rootpath)
