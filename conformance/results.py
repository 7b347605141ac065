"""What a check found, as plain data. Importing this does not import torch."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from conformance import policy
from conformance.modes import MODES
from conformance.policy import Verdict as Verdict

LAMBDA = " (lambda)"  # in a result, this follows the name of what a lambda calls


def anonymous(op: str) -> str:
    """Return a kernel's name as older stored files have it, where all lambdas share one."""
    return "<lambda>" if op.endswith(LAMBDA) else op


CONTEXT = "context"  # an audit's own check: a call in its step against the same call alone
THE_STEP = "the step"  # the name of an audit's result for all that lies around the kernels
STEP_CHECKS = ("finite", "disconnected", "accumulation", "saved", "hook", "token_weights")
PARAMETERS, STEPS, BACKWARDS = "parameter", "optimizer step", "backward"  # its `counts`
MODULES = "module"  # a comparison counts these too
# The names that failures carry, and that `allow`, known failures and the reports use.
CHECKS = (
    "forward",
    "gradient",
    "mutation",
    "contract",
    "precision",
    "memory",
    "layout",
    "subset",
    "state",
    "replicas",
    "second_order",
    *MODES,
    CONTEXT,
    *STEP_CHECKS,
)
AUDIT = "audit"  # the `source` of an audit's results, unless a test made it
COMPARISON = "compare"  # and that of the result of `gradconform compare`
_BRIEF = 4  # entries of a list that a summary prints


def covers(wanted: str, device: str) -> bool:
    """Return whether a name covers a device: "cuda" every CUDA one, and "cuda:0" plain "cuda"."""
    return wanted in (device, device.partition(":")[0], f"{device}:0")


@dataclass
class Entry:
    """The worst entry of a wrong tensor. Values are text, since they may be complex."""

    index: list[int]
    got: str
    expected: dict[str, str]  # by oracle
    allowed: float


@dataclass
class HeatMap:
    """The error of a wrong tensor, as a share of its allowance.

    The rows run over all leading axes, and each cell holds the worst of a block of entries.
    """

    shape: list[int]
    cells: list[list[float]]  # at most 32 by 32; above 1 is wrong; may hold infinity


@dataclass
class Finding:
    """One failed check on one argument or output."""

    check: str  # one of CHECKS, or "crash"
    message: str
    target: str = ""  # the argument or output at fault
    trigger: list[str] = field(default_factory=list)  # empty when the plain case fails
    case: str = ""  # the smallest case, in words
    case_id: str = ""  # holds the whole recipe, for replaying and pinning
    entry: Entry | None = None
    heat_map: HeatMap | None = None
    reproducer: str = ""
    replay: str = ""  # a command line; set only in a recorded run
    reason: str = ""  # why it is a known failure
    declaration: str = ""  # if it may be deliberate: keyword arguments of `check` that say so
    in_step: bool | None = None  # in an audit: whether a recorded call shows it
    example: str = ""  # the user's example, in words, if it fails too
    code: str = ""  # where to look, as in "Sine.backward at kernels.py:12"
    exception: str = ""  # several lines: the user's frames, and the whole text of what was raised
    tensor_file: str = ""  # the recorded tensors that the reproducer loads from beside itself
    control_id: str = ""  # a case without the trigger, which is right; a known failure keeps it
    # If a case has more wrong targets than get a finding each, the last finding lists them all.
    all_targets: list[str] = field(default_factory=list)
    tensor_bytes: bytes = field(default=b"", repr=False, compare=False)  # never in results.json

    @property
    def script_file(self) -> str:
        """Return the reproducer's file name among the reports, if it has a `tensor_file`."""
        digest = hashlib.sha256(self.reproducer.encode(errors="replace")).hexdigest()[:8]
        return f"{self.check}-{digest}.py" if self.tensor_file else ""

    def save_reproducer(self, path: str | PathLike[str]) -> None:
        """Write the script, and beside it the recorded tensors that it needs."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(self.reproducer, encoding="utf-8")
        if self.tensor_bytes:
            Path(path).with_name(self.tensor_file).write_bytes(self.tensor_bytes)

    def __str__(self) -> str:
        rows = [("code", self.code), ("example", self.example), ("smallest case", self.case)]
        if self.entry:
            values = {"got": self.entry.got, **self.entry.expected}
            values["allowed error"] = f"{self.entry.allowed:.1g}"
            shown = "   ".join(f"{name} {value}" for name, value in values.items())
            rows.append((f"at {self.entry.index}", shown))
        rows.append(("exception", self.exception.replace("\n", "\n" + " " * 15)))
        rows += [("known", self.reason), ("replay", self.replay)]
        rows.append(("if deliberate", self.declaration))
        return "\n".join([self.message, *(f"{name:<14} {text}" for name, text in rows if text)])


@dataclass
class Agreement:
    """The numbers of cases in which one oracle agreed and disagreed with the kernel."""

    agreed: int = 0
    disagreed: int = 0


@dataclass
class Refusal:
    """The cases that were refused for one reason."""

    reason: str
    count: int
    first: str  # the first case refused for this reason

    def __str__(self) -> str:
        return f"refused {self.count}: {self.reason} (first: {self.first})"


@dataclass
class Timing:
    """How long one forward and backward take at one size."""

    subject: str  # "kernel" or "torch"
    elements: int
    forward_seconds: float
    backward_seconds: float | None
    spread: float  # interquartile range over median
    peak_bytes: int | None = None
    forward_bytes: int | None = None  # of the inputs and the outputs
    backward_bytes: int | None = None  # of the cotangents and the gradients


@dataclass
class CurvePoint:
    """The relative error between two runs at one module or parameter, and its allowance."""

    name: str
    error: float
    allowed: float


@dataclass
class Result:
    """The verdict on one operator, on one device, in one dtype."""

    op: str
    device: str
    dtype: str
    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    waived: list[Finding] = field(default_factory=list)  # found, but named in `allow`
    known: list[Finding] = field(default_factory=list)  # pinned cases that still fail
    fixed: list[Finding] = field(default_factory=list)  # pinned cases that now pass
    allow: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tried: int = 0
    judged: int = 0
    resolution: float | None = None  # the smallest relative gradient error that would be seen
    error_share: float | None = None  # the worst passing error, as a share of its allowance
    kernel_error: float | None = None  # on the first case, relative to the largest entry
    eager_error: float | None = None  # the same for the reference, run in the tested dtype
    oracles: dict[str, Agreement] = field(default_factory=dict)
    coverage: dict[str, dict[str, int]] = field(default_factory=dict)  # axis, value, cases
    refusals: list[Refusal] = field(default_factory=list)
    rules: dict[str, int] = field(default_factory=dict)  # how often each of `policy.RULES` applied
    unjudged: dict[str, int] = field(default_factory=dict)  # cases that proved nothing, by reason
    unreached: list[str] = field(default_factory=list)  # what the verdict does not cover
    modes: dict[str, int] = field(default_factory=dict)  # the cases compared in each
    # For each Triton kernel: how many variants of it were compiled, or would be on a GPU.
    specialisations: dict[str, int] = field(default_factory=dict)
    domain: str = ""  # the shapes and options that an example's kernel took, as Python text
    cases_digest: str = ""  # equal when two runs tried the same cases
    timings: list[Timing] = field(default_factory=list)
    formula: str = ""
    family: str = ""
    profile: str = "default"
    seed: int = 0
    seconds: float = 0.0
    source: str = ""  # the pytest node that made the call; empty for a catalogue operator
    machine: str = ""  # tells apart equal cells in a run merged from several machines
    # In an audit: the path of each module that calls it, if known, a space, and "file.py:12".
    locations: list[str] = field(default_factory=list)
    faulty_locations: int = 0  # how many of them, from the first, are wrong in the step
    module_classes: dict[str, str] = field(default_factory=dict)  # by path, down to each caller
    remarks: list[str] = field(default_factory=list)  # what may be a mistake, and fails nothing
    counts: dict[str, int] = field(default_factory=dict)  # of what the step's checks covered
    curves: dict[str, list[CurvePoint]] = field(default_factory=dict)  # along a compared model

    @property
    def may_be_deliberate(self) -> bool:
        """Return whether it fails, and a declaration answers every finding."""
        return bool(self.findings) and all(finding.declaration for finding in self.findings)

    @property
    def counts_in_words(self) -> str:
        return in_words(plural(count, noun) for noun, count in self.counts.items())

    @property
    def places(self) -> list[tuple[str, str]]:
        """Return the locations in brief, as pairs of a label and a text."""
        paths = [location.rpartition(" ")[0] for location in self.locations]
        # A layer of an `nn.Sequential` goes by a number, which alone would read as a count.
        modules = [f"layer {path}" if path.isdecimal() else path for path in paths]
        wrong, others = modules[: self.faulty_locations], modules[self.faulty_locations :]
        rows = {
            "code": [location.rpartition(" ")[2] for location in self.locations],
            "wrong in": wrong,
            "also affects" if any(wrong) else "called in": others,
        }
        return [(label, in_words(texts)) for label, texts in rows.items() if any(texts)]

    def __str__(self) -> str:
        return self.describe()

    def describe(self, verbose: bool = False) -> str:
        """Return what a reader acts on, and if `verbose` all that was refused or excused too."""
        title = f"{self.op}  {self.device} {self.dtype}"
        lines = []
        groups = {self.verdict.upper(): self.findings, "KNOWN": self.known, "WAIVED": self.waived}
        for label, findings in groups.items():
            for finding in findings:
                lines.append(f"{label} {title}  {finding.check}")
                lines += [f"  {line}" for line in str(finding).splitlines()]
        if not self.findings and not self.known:
            lines.insert(0, f"{self.verdict.upper()} {title}")
        lines += [f"  {label}: {text}" for label, text in self.places]
        if self.tried:
            lines.append(f"  {self._tally()}")
        lines += [f"  {line}" for line in (self._details() if verbose else self._gaps())]
        lines += [f"  remark: {remark}" for remark in self.remarks]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])

    def _tally(self) -> str:
        """Return the line that says how much was checked, and how sharply."""
        refused = sum(refusal.count for refusal in self.refusals)
        rest = self.tried - self.judged - refused
        line = f"cases: {self.tried} tried, {self.judged} judged"
        if refused:
            line += f", {refused} refused"
        if rest > 0:
            line += f", {rest} proved nothing"
        if self.counts:
            line = f"checked: {self.counts_in_words}"
        if self.resolution is not None and not self.findings:
            line += f"; a relative error of {self.resolution:.1g} would be seen"
        return line

    def _gaps(self) -> list[str]:
        """Return the lines on what a result without findings leaves open."""
        if self.findings:
            return []
        lines = [f"not checked: {text}" for text in self.unreached]
        if rest := lines[_BRIEF + 1 :]:
            lines[_BRIEF:] = [f"not checked: {len(rest) + 1} more, listed in `unreached`"]
        refused = sum(refusal.count for refusal in self.refusals)
        if refused > self.judged or (refused and self.verdict in policy.UNJUDGED):
            lines.insert(0, str(max(self.refusals, key=lambda refusal: refusal.count)))
        return lines

    def _details(self) -> list[str]:
        """Return the lines that account for every case."""
        lines = [
            f"{label}: {', '.join(f'{name} {count}' for name, count in counted.items())}"
            for label, counted in (("modes", self.modes), ("excused", self.rules))
            if counted
        ]
        lines += map(str, self.refusals)
        lines += [f"proved nothing {count}: {why}" for why, count in self.unjudged.items()]
        return lines + [f"not checked: {text}" for text in self.unreached]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def in_words(texts: Iterable[str], most: int = _BRIEF) -> str:
    """Return the first few distinct texts as a list in a sentence, with a count of any others."""
    listed = list(dict.fromkeys(filter(None, texts))) or [""]
    if len(listed) > most + 1:
        listed[most:] = [f"{len(listed) - most} more"]
    return f"{', '.join(listed[:-1])} and {listed[-1]}" if listed[1:] else listed[0]


def refused_devices(results: list[Result]) -> dict[str, str]:
    """Map a sentence to each device that refused all kernels, or one that ran elsewhere."""
    ran = {
        (result.op, result.device)
        for result in results
        if result.verdict not in ("unsupported", "skipped")
    }
    ops, devices = {op for op, _ in ran}, {device for _, device in ran}
    refusals: dict[object, tuple[str, str]] = {}
    for result in results:
        op, device = result.op, result.device
        is_refused = result.verdict == "unsupported" and (op, device) not in ran
        if ran and is_refused and (op in ops or device not in devices):
            why = result.refusals[0].reason if result.refusals else " ".join(result.notes)
            subject = (op, device) if device in devices else device
            refusals.setdefault(subject, (f"{op} was not judged on {device}: {why}", device))
    return dict(refusals.values())


@dataclass
class Outcome:
    """What one `check` call found: a result for each device and dtype."""

    results: list[Result]

    @property
    def verdict(self) -> Verdict:
        """Return the worst verdict. A refused device spoils a pass; a refused dtype does not."""
        verdict = policy.worst(result.verdict for result in self.results)
        is_spoilt = verdict in policy.SUCCESSFUL and refused_devices(self.results)
        return "unsupported" if is_spoilt else verdict

    @property
    def findings(self) -> list[Finding]:
        return [finding for result in self.results for finding in result.findings]

    @property
    def declaration(self) -> str:
        """Return the keyword arguments with which the check was seen to pass, if there are any."""
        texts = {finding.declaration for finding in self.findings}
        return texts.pop() if len(texts) == 1 else ""

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for result in self.results for note in result.notes))

    def __str__(self) -> str:
        results = sorted(self.results, key=lambda result: result.may_be_deliberate)
        return "\n".join([*map(str, results), *refused_devices(results)])


@dataclass
class Run:
    """The contents of one results.json."""

    # Versions, hardware, start time, profile, seed, and the `command` that repeats the run.
    environment: dict[str, str]
    results: list[Result]
    complete: bool = True
    warnings: list[str] = field(default_factory=list)  # such as a stale known failure
    parts: list[dict[str, str]] = field(default_factory=list)  # the environments of a merged run
