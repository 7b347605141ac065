"""Running the trials of every `check` call in a test process, and recording them in the journal."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

from conformance import policy
from conformance import trial as trial_module
from conformance.crashes import lost_device
from conformance.errors import DeviceLost, UsageError, one_line
from conformance.known_failures import is_stored_name, with_known_failures
from conformance.reports.summary import audit_progress_line
from conformance.results import AUDIT, Finding, Result, Verdict
from conformance.runner.collection import Collection
from conformance.runner.debugger import stopping_before
from conformance.runner.journal import (
    CATALOGUE_NODE,
    Journal,
    Replay,
    RunConfig,
    Running,
    journal_key,
    source_name,
)
from conformance.runner.provenance import accelerator, option_words, path_from
from conformance.runner.seeding import Seeding, example_digest
from conformance.runner.watchdog import Watchdog
from conformance.trial import Pin, Trial
from pytest_gradconform import skip

ASSERTED = "gradconform_asserted"  # marks the report of a test that failed by an assertion
_MOST_DEVICE_LOSSES = 3  # in one result; each takes a new worker
_IMPORT_SECONDS = 600  # importing a test file may load torch, or compile an extension
_ANOTHER_EXAMPLE = (
    "The test made another example than in the run, so the numbers may differ. "
    "If it draws random numbers, give it a seed of its own, or give pytest --gradconform-seed."
)


class TrialReceiver:
    """A pytest plugin whose `run_trials` takes over every `check` call that a test makes."""

    def run_trials(self, trials: list[Trial]) -> list[Result]:
        raise NotImplementedError

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self.receiving(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        with self.receiving(collector):  # a script makes its checks as it is imported
            return (yield)

    @contextmanager
    def receiving(self, node: pytest.Item | pytest.Collector) -> Iterator[None]:
        self._node = node
        self._test = "" if node.nodeid.startswith(CATALOGUE_NODE) else node.nodeid
        self._call_counts: Counter[tuple[str, str, str]] = Counter()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trial_module, "supervisor", self.run_trials)
            yield


class Supervisor(TrialReceiver):
    """The plugin that runs trials so that a crash or a hang still leaves a result.

    `worker` is the name of the xdist worker, or empty where a crash would end pytest itself.
    """

    def __init__(self, run_config: RunConfig, journal: Journal, worker: str) -> None:
        self._run_config, self._settings = run_config, run_config.settings
        self._journal, self._worker = journal, worker
        self._collection = Collection(run_config, journal)
        self._running: Running | None = None  # as the journal has it

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.pluginmanager.register(self._collection)
        for_all_tests = self._run_config.is_command or self._settings.has_seed
        session.config.pluginmanager.register(Seeding(self._settings.seed, for_all_tests))
        traceback_file = self._journal.traceback_file(self._worker) if self._worker else None
        self._watchdog = Watchdog(self._settings.timeout, traceback_file)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._journal.abandoned.get(item.nodeid):  # --dist loadfile would retry it for ever
            pytest.skip("it has crashed a worker already")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" and self._is_last_check_deselected:
            # A failure is put down to the missing result, unless an earlier one can explain it.
            may_have_failed = not self._verdicts <= {*policy.SUCCESSFUL, "skipped"}
            if not (may_have_failed if report.failed else self._verdicts):
                skip(report, item, "its device or dtype is not selected")
        if call.excinfo and call.excinfo.errisinstance((AssertionError, pytest.fail.Exception)):
            vars(report)[ASSERTED] = True
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """For `--gradconform-audit`, record the kernels that the tests call, and check them."""
        config = session.config
        if not config.getoption("gradconform_audit") or config.getoption("collectonly"):
            return (yield)
        from conformance.audit.examination import Examination
        from conformance.audit.step_recorder import StepRecorder

        recorder = StepRecorder(self._settings.memory_budget, is_suite=True)
        with recorder.active():
            outcome = yield
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        if terminal:
            terminal.line("")
        try:
            with self.receiving(session):
                for result in Examination(recorder, self._settings, self.run_trials).results():
                    if terminal:
                        terminal.write_line(audit_progress_line(result))
                        terminal.flush()
        except UsageError as error:
            self._journal.usage_error.put(str(error))
        return outcome

    @contextmanager
    def receiving(self, node: pytest.Item | pytest.Collector) -> Iterator[None]:
        self._is_last_check_deselected = False
        self._verdicts: set[Verdict] = set()  # of this test's checks
        self._is_auditing = isinstance(node, pytest.Session)
        with super().receiving(node):
            self._leave_check()
            try:
                yield
            finally:
                self._watchdog.stop()

    def _leave_check(self) -> None:
        """Note that no check is running. Only the command limits the time of a test's own code."""
        if self._running:
            self._note(None)
        if self._run_config.is_command:
            self._watchdog.restart(0 if isinstance(self._node, pytest.Item) else _IMPORT_SECONDS)
        else:
            self._watchdog.stop()

    def _note(self, running: Running | None) -> None:
        """Leave in the journal what the controller is to record if this process dies now."""
        self._running = running
        self._journal.running.overwrite(running, self._worker)

    def run_trials(self, trials: list[Trial]) -> list[Result]:
        results = []
        self._example = example_digest(trials[0]) if self._test else None
        try:
            for trial in trials:
                self._call_counts[trial.counted_as] += 1
                if self._run_config.replay:
                    results.append(self._replay(trial, self._run_config.replay))
                elif self._settings.selects(*trial.cell[1:]):
                    results.append(self._resume(trial) or self._run(self._configured(trial)))
        finally:
            self._leave_check()
        self._is_last_check_deselected = not results
        self._verdicts.update(result.verdict for result in results)
        return results

    def _resume(self, trial: Trial) -> Result | None:
        """Return the result of a trial that ran before its test crashed a worker, if it did.

        A trial that lost its device goes on with its other cases.
        """
        death = self._journal.deaths.get(self._node.nodeid)
        if death is None:
            return None
        key = journal_key(self._blank_result(trial, "crash"))
        if not (death.goes_on and journal_key(death.result) == key):
            return self._journal.results.get(*key)
        from conformance.generator.recipe import Recipe

        losses = death.result.findings
        fatal = tuple(Recipe.from_id(loss.case_id) for loss in losses)
        rest = replace(trial, fatal=fatal, ends_at_fatal=len(fatal) == _MOST_DEVICE_LOSSES)
        return self._run(self._configured(rest), losses)

    def _replay(self, trial: Trial, replay: Replay) -> Result:
        op, device, dtype = trial.cell
        is_wanted = (
            is_stored_name(replay.op, op)
            and self._call_counts[trial.counted_as] == replay.call
            and self._settings.selects(device, dtype)
        )
        if not is_wanted:  # this pass is never recorded, and lets the test reach the wanted call
            return self._blank_result(trial, "pass")
        trial = replace(self._settings.applied_to(trial), only_case=replay.case_id, pins=())
        if replay.example not in (None, self._example):
            notes = (*trial.operator.notes, _ANOTHER_EXAMPLE)
            trial = replace(trial, operator=replace(trial.operator, notes=notes))
        return self._run(stopping_before(trial) if replay.debug else trial)

    def _configured(self, trial: Trial) -> Trial:
        source = AUDIT if self._is_auditing else self._source(trial)
        known = [*self._run_config.known, *self._collection.shipped_known]
        return with_known_failures(self._settings.applied_to(trial), known, source)

    def _run(self, trial: Trial, losses: Sequence[Finding] = ()) -> Result:
        """Run a trial and record its result. Its `losses` cost earlier workers their device."""
        from conformance.devices import is_available

        if self._journal.accelerators.get(trial.device) is None:
            self._journal.accelerators.put(accelerator(trial.device), trial.device)
        try:
            crashes = [pin for pin in trial.pins if pin.check == "crash"]
            if crashes and is_available(trial.device):
                result = self._run_with_known_crashes(trial, crashes)
            else:
                result = self._watch(trial)
        except DeviceLost as error:
            result = self._give_up_device(error, losses)
        except Exception as error:
            result = self._blank_result(trial, "inconclusive")
            result.notes.append(f"The check ended in an error: {one_line(error)}")
            self._journal.record(result)
            raise
        if losses:
            result.verdict, result.findings = "crash", [*losses, *result.findings]
        for finding in (*result.findings, *result.known, *result.waived):
            finding.replay = self._replay_command(trial, finding.case_id)
        self._journal.record(result)
        return result

    def _run_with_known_crashes(self, trial: Trial, crashes: list[Pin]) -> Result:
        """Return the result of a search that avoids the known crashes, and then of those cases.

        The engine reruns the other known failures itself. If no case crashes any more, the whole
        search runs again.
        """
        from conformance.declaration.draw import EXAMPLE
        from conformance.generator.recipe import Recipe

        searched = self._blank_result(trial, "known")
        triggers = [Recipe.from_id(pin.case_id).choices for pin in crashes]
        # No search can avoid a crash of the plain case or of the example.
        if all(choices and not EXAMPLE.items() <= choices.items() for choices in triggers):
            searched = self._watch(trial if self._worker else replace(trial, isolate=True))
        if searched.findings:
            return searched
        if not self._worker:
            message = "Not run: it is known to crash, and pytest has no worker."
            crash = Finding("crash", message, case_id=crashes[0].case_id)
            return _with_known_crash(searched, crashes[0], crash)
        fixed, wrong = [], []
        for pin in crashes:
            if_fatal = partial(_with_known_crash, searched, pin)
            rerun = self._watch(replace(trial, only_case=pin.case_id, pins=()), if_fatal)
            if rerun.verdict == "crash":  # it killed only a child process
                return if_fatal(rerun.findings[0])
            message = "The case no longer crashes."
            fixed.append(Finding("crash", message, case_id=pin.case_id, reason=pin.reason))
            wrong += rerun.findings
        others = tuple(pin for pin in trial.pins if pin not in crashes)
        result = self._watch(replace(trial, pins=others))
        result.fixed += fixed
        # Such a case may now be answered wrongly, and the search need not have tried it.
        known = {(finding.check, finding.target) for finding in result.known}
        wrong = [finding for finding in wrong if (finding.check, finding.target) not in known]
        if wrong and not result.findings:
            result.verdict, result.findings = "fail", wrong
        return result

    def _watch(self, trial: Trial, if_fatal: Callable[[Finding], Result] | None = None) -> Result:
        """Run a trial, and note before each case what to record if that kills the process.

        That is a crash, unless `if_fatal` makes another result of the crash's finding.
        """
        from conformance import boundary
        from conformance.search.trials import run_trial

        def on_case(case_id: str, case: str) -> None:
            replay = self._replay_command(trial, case_id)
            crash = Finding("crash", "", case=case, case_id=case_id, replay=replay)
            crashed = replace(self._blank_result(trial, "crash"), findings=[crash])
            self._note(Running(if_fatal(crash) if if_fatal else crashed, self._node.nodeid))
            self._watchdog.restart()

        on_case("", "")
        boundary.listeners.append(self._watchdog.note_call)
        try:
            result = run_trial(replace(trial, on_case=on_case, timeout=self._settings.timeout))
        finally:
            boundary.listeners.pop()
        result.source = self._source(trial)
        return result

    def _give_up_device(self, error: DeviceLost, losses: Sequence[Finding]) -> Result:
        """End this worker, for a new one to go on. Without one, return a crash and stop pytest."""
        assert self._running
        result = self._running.ended_by(lost_device(error))
        if self._worker:
            goes_on = False
            if result.findings:  # and otherwise it is a known crash
                (loss,) = result.findings
                is_new = loss.case_id not in [earlier.case_id for earlier in losses]
                result.findings = [*losses, loss] if is_new else list(losses)
                goes_on = is_new and bool(loss.case_id) and len(losses) < _MOST_DEVICE_LOSSES
            self._note(replace(self._running, goes_on=goes_on))
            os._exit(1)  # only a new process gets a working device again
        reason = "a kernel left its device unusable; use -n to go on after it"
        self._node.session.shouldstop = reason
        if error.result and result.findings:  # it has what was found before
            return replace(error.result, source=result.source)
        return result

    def _blank_result(self, trial: Trial, verdict: Verdict) -> Result:
        return replace(trial.blank_result(verdict), source=self._source(trial))

    def _source(self, trial: Trial) -> str:
        if self._is_auditing:  # each worker's audit is kept apart until the controller joins them
            return source_name(AUDIT, self._worker)
        return source_name(self._test, self._call_counts[trial.counted_as])

    def _replay_command(self, trial: Trial, case_id: str) -> str:
        """Return the command that runs a case again, or "" if this run is such a command."""
        if not case_id or self._run_config.replay or trial.run:  # an audit's cases need the step
            return ""
        _, colons, names = self._test.partition("::")
        start = self._node.config.invocation_params.dir  # the test may have changed directory
        test = path_from(start, self._node.path) + colons + names if self._test else ""
        call = self._call_counts[trial.counted_as]
        op, device, dtype = trial.cell
        options = {
            "--device": device,
            "--dtype": dtype,
            "--test": test or None,
            "--call": call if test and call > 1 else None,
            "--seed": self._settings.seed if "seed" in self._settings.options else None,
            "--example": self._example,
            "--catalogue": None if test else self._settings.catalogues,
            "--mode": self._settings.modes,
            "--memory-budget": self._settings.memory_budget,
            "--emulate-cuda": self._settings.emulate_cuda,
        }
        words = ["gradconform", "replay", op, *option_words(options), f"--case={case_id}"]
        return shlex.join(words)


def _with_known_crash(searched: Result, pin: Pin, crash: Finding) -> Result:
    known = [replace(crash, reason=pin.reason), *searched.known]
    return replace(searched, verdict="known", known=known)
