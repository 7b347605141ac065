"""Gathers the workers' results in the controlling process, and turns their deaths into verdicts."""

import pickle
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from conformance import policy
from conformance.crashes import cause_of_death
from conformance.errors import UsageError
from conformance.reports import write_reports
from conformance.reports.summary import summarise
from conformance.results import AUDIT, Result, Run
from conformance.runner.audits import failures_in_words, gathered
from conformance.runner.collection import CATALOGUE_NODE
from conformance.runner.environment import describe_machine, hardware
from conformance.runner.journal import Journal, Running
from conformance.runner.plan import Plan, calling_test
from conformance.runner.stale import Scope, stale_entries
from conformance.runner.summary import closing_words
from conformance.runner.supervisor import ASSERTED, supervise
from pytest_gradconform import RECORDER

MOST_RERUNS = 24  # of one test, whose checks may differ each time


class Recorder:
    __name__ = RECORDER

    def __init__(self, plan: Plan, command: str) -> None:
        self.plan = plan
        self.out = plan.settings.out and plan.settings.out.absolute()
        self.run = Run(_environment(plan, command), [], complete=False)
        self.selected: set[str] | None = None
        self.finished: set[str] = set()
        self.errors: dict[str, str] = {}  # the failures of tests that no result explains
        self.stale: list[str] = []
        self.usage_error: str | None = None
        self.interrupted = False
        self._passed: set[str] = set()
        self._failures: dict[str, str] = {}
        self._asserted: set[str] = set()
        self._collection_failed = False
        self._collected: set[str] = set()  # the workers that got through collection
        self._deaths: dict[str, tuple[str, Running | None]] = {}
        self._reruns: Counter[str] = Counter()

    @property
    def succeeded(self) -> bool:
        return summarise(self.run).success and not (
            self._failures or self.errors or self.fails_strictly
        )

    @property
    def fails_strictly(self) -> bool:
        unjudged = any(result.verdict in policy.UNJUDGED for result in self.run.results)
        return self.plan.settings.strict and (unjudged or bool(self.stale))

    @pytest.hookimpl(trylast=True)  # after xdist has decided whether there are workers
    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config
        self._journal = Journal(Path(tempfile.mkdtemp(prefix="gradconform-")))
        config.add_cleanup(lambda: shutil.rmtree(self._journal.folder, ignore_errors=True))
        if not config.getoption("tx", None) or config.getoption("collectonly"):
            supervise(config, self.plan, self._journal, worker="")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["gradconform"] = pickle.dumps((self.plan, self._journal))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.selected = {item.nodeid for item in session.items}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None:
        self._collected.add(node.gateway.id)
        self.selected = set(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_failed = True
            self._failures[report.nodeid] = report.longreprtext

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failures[report.nodeid] = report.longreprtext
            if hasattr(report, ASSERTED):
                self._asserted.add(report.nodeid)
        elif report.passed and report.when == "call":
            self._passed.add(report.nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.finished.add(nodeid)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted |= excinfo.type is KeyboardInterrupt  # its subclass stands for -x

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error == "keyboard-interrupt":
            raise KeyboardInterrupt
        if error is None:
            return
        worker = node.gateway.id
        file = self._journal.last_words(worker)
        last_words = file.read_text("utf-8", "replace") if file.exists() else ""
        cause = cause_of_death(last_words)
        running = self._journal.running(worker)
        if running:
            (running.result.findings + running.result.known)[0].message = cause
            self._journal.record(running.result)
            self._journal.note_crashed(running.test)
        self._deaths[worker] = f"{running.result if running else cause}\n\n{last_words}", running
        if worker not in self._collected and not self._may_rerun(running):
            # Every replacement would die in the same place.
            self._failures["collection"] = self._deaths[worker][0]
            pytest.exit(f"a worker died while importing the tests. {cause}", returncode=1)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport, sched: Any) -> None:
        worker = report.node.gateway.id
        report.longrepr, running = self._deaths[worker]
        report.when = "call"
        if running and running.result.verdict == "known":
            reason = f"Skipped: known crash: {running.result.known[0].reason}"
            report.outcome, report.longrepr = "skipped", (report.location[0], 0, reason)
        goes_on = running and self._journal.losses(running.result)
        if (crashitem.startswith(CATALOGUE_NODE) and not goes_on) or not self._may_rerun(running):
            self._journal.note_abandoned(crashitem)
            self.finished.add(crashitem)
            return
        # The test runs again for its remaining checks. Schedulers that group tests see to that.
        with suppress(NotImplementedError):
            sched.mark_test_pending(crashitem)

    def _may_rerun(self, running: Running | None) -> bool:
        if running is None or self.plan.replay:
            return False
        self._reruns[running.test] += 1
        return self._reruns[running.test] <= MOST_RERUNS

    @pytest.hookimpl(tryfirst=True)  # xdist may wait for seconds on an interrupted worker
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.usage_error = self._journal.usage_error()
        if session.exitstatus == pytest.ExitCode.USAGE_ERROR or self.usage_error:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
            return
        self._gather()
        if self.out and self._is_used:
            try:
                write_reports(self.run, self.out)
            except UsageError as error:
                self.usage_error = str(error)
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if session.exitstatus == pytest.ExitCode.OK and self._is_used:
            is_rejected = self._is_audit and not summarise(self.run).success
            if self.fails_strictly or is_rejected or not self.run.complete:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif not summarise(self.run).checked and self._is_asked_for:
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    @property
    def _is_asked_for(self) -> bool:
        options = self.plan.settings.options
        is_switched_on = self._config.getoption("gradconform") or self._is_audit
        return self.plan.dedicated or bool(options) or is_switched_on

    @property
    def _is_audit(self) -> bool:
        return bool(self._config.getoption("gradconform_audit"))

    @property
    def _is_used(self) -> bool:
        """A project's settings must not disturb a pytest run of its other tests."""
        only_lists = any(self._config.getoption(o, None) for o in ("collectonly", "setuponly"))
        return not only_lists and (self._is_asked_for or bool(self.run.results))

    def _gather(self) -> None:
        run, config = self.run, self._config
        run.environment["hardware"] = hardware(self._journal.accelerators())
        run.results = [result for result in self._journal.results() if self._is_ours(result)]
        if self._is_audit:
            run.results = gathered(run.results)
        explained = {_node_of(result) for result in run.results if self._explains_failure(result)}
        self.errors = {test: text for test, text in self._failures.items() if test not in explained}
        ran_all = self.selected is not None and self.selected <= self.finished
        # A test that ended in an error may not have reached its checks.
        lost_checks = self._collection_failed or (self.plan.dedicated and bool(self.errors))
        run.complete = ran_all and not lost_checks and not self.interrupted
        narrowed = any("::" in each for each in config.args) or config.getoption("lf", False)
        passed = self._passed - set(self._failures)
        scope = Scope(self._journal.inventory(), passed, config.rootpath, not narrowed)
        self.stale = stale_entries(self.plan, run.results, scope)
        run.warnings = self.stale + [
            f"{test} failed for a reason other than a finding." for test in sorted(self.errors)
        ]

    def _explains_failure(self, result: Result) -> bool:
        is_asserted = _node_of(result) in self._asserted
        return bool(result.findings) or (is_asserted and result.verdict in policy.UNJUDGED)

    def _is_ours(self, result: Result) -> bool:
        """Every shard imports every file, and so makes the checks that run on import."""
        on_import = calling_test(result.source) not in ("", AUDIT) and "::" not in result.source
        return not on_import or (self.plan.settings.shard or (1, 1))[0] == 1

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.plan.dedicated:
            return
        if self.usage_error:
            terminalreporter.line(f"ERROR: gradconform: {self.usage_error}", red=True)
        elif self._is_used and self._config.getoption("verbose") > -2:
            terminalreporter.section("gradconform")
            terminalreporter.write(failures_in_words(self.run.results))
            terminalreporter.line(closing_words(self.run, self.plan.settings.out))


def _node_of(result: Result) -> str:
    return (
        calling_test(result.source) or f"{CATALOGUE_NODE}{result.op}-{result.device}-{result.dtype}"
    )


def _environment(plan: Plan, command: str) -> dict[str, str]:
    settings = plan.settings
    environment = describe_machine()
    environment["profile"] = settings.profile or "default"
    environment["seed"] = str(settings.seed)
    if settings.devices:
        environment["devices"] = ", ".join(settings.devices)
    if settings.shard:
        environment["shard"] = "{}/{}".format(*settings.shard)
    return environment | {"command": command}
