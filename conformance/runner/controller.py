"""Gathering the workers' results in the process that starts them, and recording their deaths."""

import gc
import pickle
import shlex
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from conformance import policy
from conformance.audit.combining import join_audits
from conformance.crashes import cause_of_death
from conformance.errors import UsageError
from conformance.known_failures import known_failures_of
from conformance.reports import require_writable, write_reports
from conformance.reports.summary import results_text, summarise, summary_text
from conformance.results import AUDIT, Result, Run
from conformance.runner.journal import (
    CATALOGUE_NODE,
    Inventory,
    Journal,
    RunConfig,
    Running,
    calling_test,
    journal_key,
)
from conformance.runner.provenance import describe_run, hardware, relative
from conformance.runner.stale import Scope, stale_entries
from conformance.runner.supervisor import ASSERTED, Supervisor
from conformance.settings import load_settings
from pytest_gradconform import CONTROLLER

_YOUNG_OBJECTS = 50_000  # between two collections of garbage, in a worker of the command
_MOST_RERUNS = 24  # of one test after crashes, since its checks may differ each time


class Controller:
    """The plugin that turns a pytest session into a `Run`, its reports and its exit status."""

    __name__ = CONTROLLER

    def __init__(self, run_config: RunConfig, command: str) -> None:
        self.run = Run(describe_run(run_config.settings, command), [], complete=False)
        self.selected: set[str] | None = None  # these two and the next are keyed by node id
        self.finished: set[str] = set()
        self.failures: dict[str, str] = {}
        self.errors: dict[str, str] = {}  # the failures that no result explains
        self.usage_error: str | None = None
        self.interrupted = False
        self._run_config, self.settings = run_config, run_config.settings
        self._out = self.settings.out and self.settings.out.absolute()
        self._stale_warnings: list[str] = []
        self._passed: set[str] = set()
        self._failed_by_assertion: set[str] = set()
        self._has_collection_failed = False
        self._workers_past_collection: set[str] = set()
        self._deaths: dict[str, tuple[str, Running | None]] = {}  # by worker, until reported
        self._rerun_counts: Counter[str] = Counter()

    @property
    def succeeded(self) -> bool:
        has_failures = self.failures or self.errors or self._fails_strictly
        return summarise(self.run).success and not has_failures

    @property
    def _fails_strictly(self) -> bool:
        is_any_unjudged = any(result.verdict in policy.UNJUDGED for result in self.run.results)
        return self.settings.strict and (is_any_unjudged or bool(self._stale_warnings))

    @pytest.hookimpl(trylast=True)  # after xdist has decided whether there are workers
    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config
        self._is_audit = bool(config.getoption("gradconform_audit"))
        has_option = self.settings.options or config.getoption("gradconform") or self._is_audit
        self._is_asked_for = self._run_config.is_command or bool(has_option)
        self._journal = Journal(Path(tempfile.mkdtemp(prefix="gradconform-")))
        config.add_cleanup(lambda: shutil.rmtree(self._journal.folder, ignore_errors=True))
        if not config.getoption("tx", None) or config.getoption("collectonly"):
            config.pluginmanager.register(Supervisor(self._run_config, self._journal, worker=""))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["gradconform"] = pickle.dumps((self._run_config, self._journal))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.selected = {item.nodeid for item in session.items}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None:
        self._workers_past_collection.add(node.gateway.id)
        self.selected = set(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._has_collection_failed = True
            self.failures[report.nodeid] = report.longreprtext

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.failures[report.nodeid] = report.longreprtext
            if hasattr(report, ASSERTED):
                self._failed_by_assertion.add(report.nodeid)
        elif report.passed and report.when == "call":
            self._passed.add(report.nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.finished.add(nodeid)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted |= excinfo.type is KeyboardInterrupt  # its subclass stands for -x

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        """Record the result that a dead worker had left ready, with the cause of its death."""
        if error == "keyboard-interrupt":
            raise KeyboardInterrupt
        if error is None:
            return
        worker = node.gateway.id
        file = self._journal.traceback_file(worker)
        traceback = file.read_text("utf-8", "replace") if file.exists() else ""
        cause = cause_of_death(traceback)
        running = self._journal.running.get(worker)
        if running:
            self._journal.record(running.ended_by(cause))
            self._journal.deaths.put(running, running.test)
        description = f"{running.result if running else cause}\n\n{traceback}"
        if worker in self._workers_past_collection:
            self._deaths[worker] = description, running
        elif not self._grant_rerun(running):  # every replacement would die in the same place
            self.failures["collection"] = description
            pytest.exit(f"a worker died while importing the tests. {cause}", returncode=1)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport, sched: Any) -> None:
        """Report the test that a worker died in, and run it again if it may have further checks."""
        report.longrepr, running = self._deaths.pop(report.node.gateway.id)
        report.when = "call"
        if running and running.result.verdict == "known":
            reason = f"Skipped: known crash: {running.result.known[0].reason}"
            report.outcome, report.longrepr = "skipped", (report.location[0], 0, reason)
        may_have_more_checks = not crashitem.startswith(CATALOGUE_NODE)
        if running and (running.goes_on or may_have_more_checks) and self._grant_rerun(running):
            with suppress(NotImplementedError):  # schedulers that group tests rerun it themselves
                sched.mark_test_pending(crashitem)
        else:
            self._journal.abandoned.put(True, crashitem)
            self.finished.add(crashitem)

    def _grant_rerun(self, running: Running | None) -> bool:
        """Count a crash of the running test, and return whether that may run again."""
        if running is None or self._run_config.replay:
            return False
        self._rerun_counts[running.test] += 1
        return self._rerun_counts[running.test] <= _MOST_RERUNS

    @pytest.hookimpl(tryfirst=True)  # xdist may wait for seconds on an interrupted worker
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.usage_error = self._journal.usage_error.get()
        if session.exitstatus == pytest.ExitCode.USAGE_ERROR or self.usage_error:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
            return
        self._gather_results()
        self._gather_warnings()
        if not self._should_report:
            return
        try:
            if self._out:
                write_reports(self.run, self._out)
        except UsageError as error:
            self.usage_error = str(error)
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if session.exitstatus == pytest.ExitCode.OK:
            summary = summarise(self.run)
            has_audit_failed = self._is_audit and not summary.success
            if self._fails_strictly or has_audit_failed or not self.run.complete:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif not summary.checked and self._is_asked_for:
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    @property
    def _should_report(self) -> bool:
        """Return false for a run of a project's other tests, which its settings must not affect."""
        if self._config.getoption("collectonly", None) or self._config.getoption("setuponly", None):
            return False
        return self._is_asked_for or bool(self.run.results)

    def _gather_results(self) -> None:
        run = self.run
        run.environment["hardware"] = hardware(self._journal.accelerators.values())
        results = sorted(self._journal.results.values(), key=journal_key)
        # Every shard imports every file, so only the first keeps the checks that run on import.
        if self.settings.shard and self.settings.shard[0] > 1:
            results = [result for result in results if not _is_made_on_import(result)]
        run.results = [result for result in results if calling_test(result.source) != AUDIT]
        if self._is_audit:
            audited = [result for result in results if calling_test(result.source) == AUDIT]
            run.results += join_audits(audited)
        # These died after their last test, as in an audit, so pytest has not reported them.
        self.failures |= {f"worker {name}": text for name, (text, _) in self._deaths.items()}
        explained = {_node_id(result) for result in run.results if self._explains_failure(result)}
        self.errors = {test: text for test, text in self.failures.items() if test not in explained}
        has_run_all = self.selected is not None and self.selected <= self.finished
        # A test that ended in an error may not have reached its checks.
        lacks_checks = self._has_collection_failed or (self._run_config.is_command and self.errors)
        run.complete = has_run_all and not (lacks_checks or self._deaths or self.interrupted)

    def _explains_failure(self, result: Result) -> bool:
        """Return whether the result can be the reason why its test failed."""
        is_asserted = _node_id(result) in self._failed_by_assertion
        return bool(result.findings) or (is_asserted and result.verdict in policy.UNJUDGED)

    def _gather_warnings(self) -> None:
        config = self._config
        is_narrowed = any("::" in path for path in config.args) or config.getoption("lf", False)
        inventory = self._journal.inventory.get() or Inventory()
        passed = self._passed - set(self.failures)
        scope = Scope(inventory, passed, config.rootpath, not is_narrowed)
        self._stale_warnings = stale_entries(self._run_config, self.run.results, scope)
        self.run.warnings = self._stale_warnings + [
            f"{test} failed for a reason other than a finding." for test in sorted(self.errors)
        ]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._run_config.is_command:
            return
        if self.usage_error:
            terminalreporter.line(f"ERROR: gradconform: {self.usage_error}", red=True)
        elif self._should_report and self._config.getoption("verbose") > -2:  # not under -qq
            terminalreporter.section("gradconform")
            verbose = self.settings.verbose  # pytest has shown what a test asserts on
            shown = [result for result in self.run.results if verbose or result.source == AUDIT]
            terminalreporter.write(results_text(shown, verbose))
            terminalreporter.line(summary_text(self.run, self.settings.out))


def _is_made_on_import(result: Result) -> bool:
    return calling_test(result.source) not in ("", AUDIT) and "::" not in result.source


def _node_id(result: Result) -> str:
    """Return pytest's id of the test that made a result."""
    in_catalogue = f"{CATALOGUE_NODE}{result.op}-{result.device}-{result.dtype}"
    return calling_test(result.source) or in_catalogue


def activate(config: pytest.Config) -> None:
    """Register the plugin that this process needs, in a worker or under plain pytest."""
    if hasattr(config, "workerinput"):
        run_config, journal = pickle.loads(config.workerinput["gradconform"])
        worker = config.workerinput["workerid"]
        if run_config.is_command:
            # Torch brings a million objects, which the collector would walk again and again while
            # they are imported, and several times more at the end.
            gc.set_threshold(_YOUNG_OBJECTS)
            config.add_cleanup(gc.freeze)
        config.pluginmanager.register(Supervisor(run_config, journal, worker))
        return
    try:
        settings = load_settings(config.option, config.rootpath)
        if settings.out:
            require_writable(settings.out)
        known = known_failures_of(settings)
    except UsageError as error:
        raise pytest.UsageError(f"gradconform: {error}") from None
    # Only an option adds the catalogue: the project's file also serves `gradconform run`.
    run_config = RunConfig(settings, known, "catalogues" in settings.options, is_command=False)
    command = shlex.join(["pytest", *map(relative, config.invocation_params.args)])
    config.pluginmanager.register(Controller(run_config, command))
