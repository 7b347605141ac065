"""Runs the trials of every `check` call in a test process, and records them in the journal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pytest

from conformance import trial as trials
from conformance.crashes import lost_device
from conformance.errors import DeviceLost, UsageError, one_line
from conformance.lambdas import anonymous
from conformance.results import AUDIT, Finding, Result, Verdict
from conformance.runner.collection import CATALOGUE_NODE, Collection
from conformance.runner.debugger import stopping_before
from conformance.runner.environment import accelerator
from conformance.runner.journal import Journal, Running
from conformance.runner.plan import Plan, Replay, path_from, replay_command, source_name
from conformance.runner.watchdog import Watchdog
from conformance.trial import Pin, Trial
from pytest_gradconform import skip

ASSERTED = "gradconform_asserted"  # marks the report of a test that failed by an assertion
_MOST_LOSSES = 3  # of the device in one result; each takes a new worker
IMPORT_SECONDS = 600  # importing a test file may load torch, or compile an extension


class Supervisor:
    """`worker` is the name of the xdist worker, or empty where a crash would end pytest itself."""

    def __init__(self, plan: Plan, journal: Journal, collection: Collection, worker: str) -> None:
        self._plan = plan
        self.settings = plan.settings
        self._journal = journal
        self._collection = collection
        self._worker = worker
        self._described: set[str] = set()
        self._calls: Counter[tuple[str, str, str]] = Counter()
        self._noted = self._dropped_last = self._ran_any = False

    def pytest_sessionstart(self) -> None:
        last_words = self._journal.last_words(self._worker) if self._worker else None
        self._watchdog = Watchdog(self.settings.timeout, last_words)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self._supervising(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        """A file may be a script, which makes its checks as it is imported."""
        with self._supervising(collector):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._journal.is_abandoned(item.nodeid):  # --dist loadfile would retry it for ever
            pytest.skip("it has crashed a worker already")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" and self._dropped_last and not (report.passed and self._ran_any):
            skip(report, item, "its device or dtype is not selected")
        if call.excinfo and call.excinfo.errisinstance((AssertionError, pytest.fail.Exception)):
            vars(report)[ASSERTED] = True
        return report

    @contextmanager
    def _supervising(self, node: pytest.Item | pytest.Collector) -> Iterator[None]:
        self._node = node
        self._calls.clear()
        self._dropped_last = self._ran_any = False
        outer, trials.supervisor = trials.supervisor, self._run_call
        self._rest()
        try:
            yield
        finally:
            trials.supervisor = outer
            self._rest()
            self._watchdog.stop()

    @contextmanager
    def auditing(self, session: pytest.Session) -> Iterator[trials.Supervisor]:
        """For the trials that follow the last test."""
        try:
            with self._supervising(session):
                yield self._run_call
        except UsageError as error:
            self._journal.note_usage_error(str(error))

    @property
    def _is_auditing(self) -> bool:
        return isinstance(self._node, pytest.Session)

    def _rest(self) -> None:
        """No check is running. In a plain pytest run, other tests may take as long as they like."""
        if self._noted:
            self._noted = False
            self._journal.note_running(self._worker, None)
        if self._plan.dedicated:
            self._watchdog.restart(0 if isinstance(self._node, pytest.Item) else IMPORT_SECONDS)
        else:
            self._watchdog.stop()

    @property
    def _test(self) -> str:
        return "" if self._node.nodeid.startswith(CATALOGUE_NODE) else self._node.nodeid

    def _note(self, result: Result) -> None:
        self._journal.note_running(self._worker, Running(result, self._node.nodeid))
        self._noted = True
        self._watchdog.restart()

    def _run_call(self, offered: list[Trial]) -> list[Result]:
        results = []
        try:
            for trial in offered:
                self._calls[trial.counted_as] += 1
                if self._plan.replay:
                    results.append(self._replay(trial, self._plan.replay))
                elif self.settings.selects(*trial.cell[1:]):
                    results.append(self._resume(trial) or self._run(self._amended(trial)))
        finally:
            self._rest()
        self._dropped_last = not results
        self._ran_any |= bool(results)
        return results

    def _resume(self, trial: Trial) -> Result | None:
        """A test that runs again after a crash repeats no trial, least of all the fatal one."""
        if not self._journal.has_crashed(self._node.nodeid):
            return None
        recorded = self._journal.recorded(*trial.cell, self._source(trial))
        if recorded and (losses := self._journal.losses(recorded)):
            from conformance.generator.recipe import Recipe

            self._journal.note_losses(recorded, [])
            fatal = tuple(Recipe.from_id(each.case_id) for each in losses)
            rest = replace(trial, fatal=fatal, ends_at_fatal=len(fatal) == _MOST_LOSSES)
            return self._run(self._amended(rest), losses)
        return recorded

    def _replay(self, trial: Trial, replay: Replay) -> Result:
        op, device, dtype = trial.cell
        is_wanted = replay.op in (op, anonymous(op))
        is_wanted &= self._calls[trial.counted_as] == replay.call
        if not (is_wanted and self.settings.selects(device, dtype)):
            return self._blank(trial, "pass")  # never recorded; lets the test reach the wanted call
        trial = replace(self._amended(trial), only_case=replay.case_id, pins=())
        return self._run(stopping_before(trial) if replay.debug else trial)

    def _amended(self, trial: Trial) -> Trial:
        source = AUDIT if self._is_auditing else self._source(trial)
        return self._plan.amended(trial, source, self._collection.shipped_known)

    def _run(self, trial: Trial, losses: Sequence[Finding] = ()) -> Result:
        """`losses` are its cases that have cost earlier workers their device."""
        if trial.device not in self._described:
            self._described.add(trial.device)
            self._journal.note_accelerator(accelerator(trial.device))
        try:
            result = self._run_pinned(trial)
        except DeviceLost as error:
            result = self._give_up(error, losses)
        except Exception as error:
            result = self._blank(trial, "inconclusive")
            result.notes.append(f"The check ended in an error: {one_line(error)}")
            self._journal.record(result)
            raise
        result.source = self._source(trial)
        if losses:
            result.verdict, result.findings = "crash", [*losses, *result.findings]
        for finding in (*result.findings, *result.known, *result.waived):
            finding.replay = self._replay_command(trial, finding.case_id)
        self._journal.record(result)
        return result

    def _run_pinned(self, trial: Trial) -> Result:
        """The engine reruns pinned cases itself, except those that would take it down.

        Those come last, after a search that keeps away from them.
        """
        from conformance.declaration.draw import EXAMPLE
        from conformance.generator.recipe import Recipe

        crashes = [pin for pin in trial.pins if pin.check == "crash"]
        if not crashes:
            return self._watch(trial)
        others = tuple(pin for pin in trial.pins if pin.check != "crash")
        result = self._blank(trial, "known")
        recipes = [Recipe.from_id(pin.case_id) for pin in crashes]
        if all(each.choices and not EXAMPLE.items() <= each.choices.items() for each in recipes):
            result = self._watch(replace(trial, isolate=trial.isolate if self._worker else True))
            result.source = self._source(trial)
        if result.findings:
            return result
        fixed = []
        for pin in crashes:
            if not self._worker:
                result = self._if_fatal(trial, pin.case_id, "", (pin, result))
                result.known[0].message = "Not run: it is known to crash, and pytest has no worker."
                return result
            alone = replace(trial, only_case=pin.case_id, pins=())
            if (survived := self._watch(alone, (pin, result))).verdict == "crash":  # in a child
                crash = replace(survived.findings[0], reason=pin.reason)
                return replace(result, verdict="known", known=[crash, *result.known])
            if survived.verdict != "skipped":
                message = "The case no longer crashes."
                fixed.append(Finding("crash", message, case_id=pin.case_id, reason=pin.reason))
        result = self._watch(replace(trial, pins=others))
        result.fixed += fixed
        return result

    def _watch(self, trial: Trial, expected: tuple[Pin, Result] | None = None) -> Result:
        """`expected` is a known crash, with the result of the search around it."""
        from conformance import boundary
        from conformance.search.run import run_trial

        def on_case(case_id: str, case: str) -> None:
            self._note(self._if_fatal(trial, case_id, case, expected))

        on_case("", "")
        boundary.listeners.append(self._watchdog.note_call)
        try:
            return run_trial(replace(trial, on_case=on_case, timeout=self.settings.timeout))
        finally:
            boundary.listeners.pop()

    def _if_fatal(
        self, trial: Trial, case_id: str, case: str, expected: tuple[Pin, Result] | None
    ) -> Result:
        finding = Finding("crash", "", case=case, case_id=case_id)
        finding.replay = self._replay_command(trial, case_id)
        if expected:
            pin, searched = expected
            finding.reason = pin.reason
            return replace(searched, verdict="known", known=[finding, *searched.known])
        return replace(self._blank(trial, "crash"), findings=[finding])

    def _give_up(self, error: DeviceLost, losses: Sequence[Finding]) -> Result:
        running = self._journal.running(self._worker)
        assert running
        if self._worker:
            new = [replace(each, message=lost_device(error)) for each in running.result.findings]
            ids = [each.case_id for each in (*losses, *new)]
            if new and all(ids) and len(set(ids)) == len(ids) <= _MOST_LOSSES:
                self._journal.note_losses(running.result, [*losses, *new])
            self._watchdog.abandon(error)
        running.result.findings[0].message = lost_device(error)
        self._node.session.shouldstop = (
            "a kernel left its device unusable; use -n to go on after it"
        )
        return running.result

    def _blank(self, trial: Trial, verdict: Verdict) -> Result:
        return replace(trial.blank_result(verdict), source=self._source(trial))

    def _source(self, trial: Trial) -> str:
        if self._is_auditing:
            return f"{AUDIT} (call {self._worker})"
        return source_name(self._test, self._calls[trial.counted_as])

    def _replay_command(self, trial: Trial, case_id: str) -> str:
        if not case_id or trial.run:  # an audit's cases depend on the step
            return ""
        _, colons, names = self._test.partition("::")
        start = self._node.config.invocation_params.dir  # the test may have changed directory
        file = path_from(start, self._node.path)
        test = file + colons + names if self._test else ""
        call = self._calls[trial.counted_as]
        return replay_command(self._blank(trial, "fail"), case_id, test, call, self.settings)


def supervise(config: pytest.Config, plan: Plan, journal: Journal, worker: str) -> None:
    """Make this process one that runs checks."""
    collection = Collection(plan, journal)
    config.pluginmanager.register(collection)
    config.pluginmanager.register(Supervisor(plan, journal, collection, worker))
