"""Running one command until each of its ranks has written a trace, and then ending all of it."""

import os
import pickle
import re
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from conformance.compare.startup import STARTED, VARIABLE, TraceOptions, environment_for
from conformance.compare.traces import SUFFIX, Trace
from conformance.crashes import exit_clause
from conformance.errors import UsageError
from conformance.process_trees import kill_started_by

_POLL, _REAPING = 0.02, 5  # seconds
_LAST_LINES, _LONGEST_LINE = 80, 400  # torchrun prints some 50 lines after the error itself
_NOT_STARTED = (
    ". None of its processes imported torch in a Python that has gradconform and keeps PYTHONPATH."
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def parse_command(command: str) -> tuple[list[str], dict[str, str]]:
    """Return a command's words, and the environment with the variables that it begins by setting.

    Those are taken out, since a PYTHONPATH among them would replace ours.
    """
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"{command}: {error}") from None
    environment = dict(os.environ)
    if words[:1] == ["env"] and len(words) > 1 and not words[1].startswith("-"):
        del words[0]
    while words and _ASSIGNMENT.match(words[0]):
        name, _, environment[name] = words.pop(0).partition("=")
    if not words:
        raise UsageError(f"{command!r} names no program")
    return words, environment


def traces_of(command: str, options: TraceOptions, timeout: float) -> list[Trace]:
    """Return the trace of each rank of a command, in order, or else raise `UsageError`."""
    words, environment = parse_command(command)
    lines: deque[bytes] = deque(maxlen=_LAST_LINES)
    with tempfile.TemporaryDirectory(prefix="gradconform-") as folder:
        environment = environment_for(options._replace(folder=folder), environment)
        try:
            process = subprocess.Popen(
                words,
                env=environment | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # or Ctrl-C would run the script's `finally` blocks
            )
        except OSError as error:
            raise UsageError(f"`{command}` cannot be started: {error.strerror}") from None
        reader = threading.Thread(target=_keep_last_lines, args=(process, lines), daemon=True)
        reader.start()
        try:
            traces, trouble = _wait(process, Path(folder), timeout)
        finally:
            kill_started_by(process.pid, VARIABLE, environment[VARIABLE])
            process.kill()
            # An interrupt within `poll` can leave a lock held, on which a plain wait would hang.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_REAPING)
        reader.join(1)
        if trouble and not Path(folder, STARTED).exists():
            trouble += _NOT_STARTED
    if trouble:
        output = b"".join(lines).decode(errors="replace")
        print(f"The end of its output:\n{output}", file=sys.stderr)
        raise UsageError(f"`{command}` {trouble}")
    return traces


def _keep_last_lines(process: "subprocess.Popen[bytes]", lines: deque[bytes]) -> None:
    assert process.stdout
    with process.stdout as output:
        while line := output.readline(_LONGEST_LINE):
            lines.append(line)


def _wait(
    process: "subprocess.Popen[bytes]", folder: Path, timeout: float
) -> tuple[list[Trace], str]:
    """Return the traces, and a clause on what went wrong if anything did."""
    traces: dict[Path, Trace] = {}
    started = time.monotonic()
    while True:
        status = process.poll()
        for path in set(folder.glob(f"*{SUFFIX}")) - traces.keys():
            traces[path] = pickle.loads(path.read_bytes())
        by_rank = sorted(traces.values(), key=lambda trace: trace.rank)
        has_all = bool(by_rank) and len(by_rank) >= by_rank[0].ranks
        # A script that raises writes its trace too, so it is given time to say how it ended.
        if status:
            return [], exit_clause(status)
        if status == 0 or (has_all and all(trace.is_stopped for trace in by_rank)):
            if has_all and all(trace.parameters for trace in by_rank):
                return by_rank, ""
            return [], "made no step of a torch optimizer that could be seen"
        if timeout and time.monotonic() - started > timeout:
            return [], f"had not made its steps after {timeout:g} s; see --timeout"
        time.sleep(_POLL)
