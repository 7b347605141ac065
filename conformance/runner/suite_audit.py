"""`pytest --gradconform-audit`, in each process that runs tests."""

from collections.abc import Generator

import pytest

from conformance.errors import UsageError
from conformance.runner.journal import Journal
from conformance.runner.supervisor import Supervisor
from conformance.runner.terminal import audit_progress_line
from conformance.settings import Settings


class SuiteAudit:
    """The plugin that records the kernels which the tests call, and checks them after the last."""

    def __init__(self, settings: Settings, journal: Journal, supervisor: Supervisor) -> None:
        self._settings, self._journal, self._supervisor = settings, journal, supervisor

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        from conformance.audit.recording import Audit

        # Modules are left out, since a suite makes them without end.
        audit = Audit(self._settings.memory_budget, checks_modules=False)
        with audit.recording():
            outcome = yield
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        if terminal:
            terminal.line("")
        try:
            with self._supervisor.receiving(session):
                for result in audit.results(self._settings, self._supervisor.run_trials):
                    if terminal:
                        terminal.write_line(audit_progress_line(result))
                        terminal.flush()
        except UsageError as error:
            self._journal.usage_error.put(str(error))
        return outcome
