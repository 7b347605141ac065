"""The runs that one comparison makes, and the result that they lead to."""

from dataclasses import replace

from conformance.compare.comparison_result import compare_traces
from conformance.compare.processes import traces_of
from conformance.compare.startup import TraceOptions
from conformance.compare.traces import Trace
from conformance.errors import UsageError
from conformance.results import COMPARISON, THE_STEP, Result

_UNALTERED = "The command is neither compiled nor checkpointed, so give a second one to compare."
_EMULATED = "CUDA was emulated on the CPU. Nothing ran on a GPU."
_EAGER = "The runs differ when compiled too. They ran again eagerly, to show their modules."
_ONLY_COMPILED = "The runs agree when nothing is compiled."
_MASKS = "But compiled code may make other random masks. Switch off dropout in both runs."


class ComparedCommands:
    """A baseline and a candidate. One command is both, and as the baseline it runs plainly."""

    def __init__(self, commands: list[str], options: TraceOptions, timeout: float) -> None:
        self._commands, self._options, self._timeout = commands, options, timeout
        self._traces: dict[tuple[str, TraceOptions], list[Trace]] = {}
        self._is_compiled = self._has_drawn = False
        self.hardware = ""

    def result(self) -> Result:
        """Return the result. Compiled code hides its modules, so a failure is repeated eagerly."""
        result = self._compare(self._options)
        if result.verdict == "fail" and self._is_compiled:
            try:
                eager = self._compare(self._options._replace(compiles=False))
            except UsageError as error:  # such as too little memory, without the compiler
                return replace(result, notes=[*result.notes, f"An eager run failed: {error}"])
            if eager.verdict == "fail":
                result = replace(eager, notes=[*eager.notes, _EAGER])
            elif eager.verdict == "pass" and self._has_drawn:
                note = f"{result.findings[0].message} {_ONLY_COMPILED} {_MASKS}"
                result = replace(eager, verdict="inconclusive", notes=[note])
            elif eager.verdict == "pass":
                result.findings[0].message += f" {_ONLY_COMPILED}"
        if self._options.emulates_cuda and result.device == "cpu":
            result.notes.append(_EMULATED)
        return result

    def _compare(self, options: TraceOptions) -> Result:
        first, last, is_alone = self._commands[0], self._commands[-1], len(self._commands) == 1
        plain = options._replace(compiles=False, checkpoints=False) if is_alone else options

        def perturb(roundoff: float) -> list[Trace]:
            title = f"the baseline again, moved by {roundoff:+.0e} to measure its rounding"
            return self._run(title, first, plain._replace(perturbation=roundoff))

        baseline = self._run("the baseline", first, plain)
        if is_alone and not baseline[0].is_altered:
            cell = THE_STEP, baseline[0].device, baseline[0].dtype
            return Result(*cell, "inconclusive", source=COMPARISON, notes=[_UNALTERED])
        candidate = self._run("the candidate", last, options)
        self._is_compiled |= baseline[0].is_compiled or candidate[0].is_compiled
        self._has_drawn |= any(event.has_drawn for event in baseline[0].events)
        self.hardware = candidate[0].hardware
        return compare_traces(baseline, candidate, perturb)

    def _run(self, title: str, command: str, options: TraceOptions) -> list[Trace]:
        """Return a command's traces, and run it only if it has not run with these options."""
        if (command, options) not in self._traces:
            print(f"running {title}", flush=True)
            try:
                traces = self._traces[command, options] = traces_of(command, options, self._timeout)
            except UsageError as error:
                raise UsageError(f"{title}: {error}") from None
            if not traces[0].is_compiled:  # so an eager run would be the same
                self._traces[command, options._replace(compiles=False)] = traces
        return self._traces[command, options]
