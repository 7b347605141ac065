"""`pytest --gradconform-audit`, in each process that runs tests."""

from collections.abc import Generator

import pytest

from conformance.audit.examination import Examination
from conformance.audit.recorder import Recorder
from conformance.audit.recording import declarations_of
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.runner.audits import progress_line
from conformance.runner.supervisor import Supervisor


class SuiteAudit:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._settings = supervisor, supervisor.settings

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.config.getoption("collectonly"):
            return (yield)
        budget = self._settings.memory_budget or DEFAULT_MEMORY_BUDGET
        recorder = Recorder(None, budget, keeps_roots=False)  # a suite makes modules without end
        with recorder.active():
            outcome = yield
        with self._supervisor.auditing(session) as run:
            terminal = session.config.pluginmanager.get_plugin("terminalreporter")
            if terminal:
                terminal.line("")
            for each in Examination(recorder, run, declarations_of(self._settings, {})).results():
                if terminal:
                    terminal.write_line(progress_line(each))
                    terminal.flush()
        return outcome


def audit_suite(config: pytest.Config) -> None:
    """The controller of xdist's workers runs no tests, and so has no supervisor."""
    for each in config.pluginmanager.get_plugins():
        if isinstance(each, Supervisor):
            config.pluginmanager.register(SuiteAudit(each))
