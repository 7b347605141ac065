"""The errors that users see."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conformance.results import Outcome, Result

_LONGEST_MESSAGE = 300  # characters


class UsageError(ValueError):
    """An argument, setting or file cannot be used. The message is one line that names the cause."""


class ConformanceError(AssertionError):
    """`assert_conforms` reached a verdict other than "pass"."""

    def __init__(self, outcome: "Outcome") -> None:
        super().__init__(outcome)
        self.outcome = outcome


class DeviceLost(RuntimeError):
    """The kernel left its device unusable, so this process can check nothing more on it."""

    result: "Result | None" = None  # of the trial that it ended, with what had been found by then


class DebuggerQuit(SystemExit):
    """The user has left the debugger. Any other `SystemExit` inside a kernel is its error."""


class InternalError(RuntimeError):
    """gradconform's own code failed, so there is no verdict."""

    def __init__(self, cause: BaseException | str) -> None:
        if isinstance(cause, BaseException):
            cause = f"this is a bug in gradconform, not in your kernel: {one_line(cause)}"
        super().__init__(cause)


def one_line(error: BaseException) -> str:
    """Return an exception's type and first line, and its second if the first ends in a colon."""
    while hasattr(error, "error_message") and not error.error_message and error.__cause__:
        error = error.__cause__  # Triton's compiler quotes the source first, once for each caller
    message = getattr(error, "error_message", None) or error
    lines = [line.strip() for line in str(message).splitlines() if line.strip()]
    text = " ".join(lines[: 2 if lines and lines[0].endswith(":") else 1])
    return f"{type(error).__name__}: {text[:_LONGEST_MESSAGE]}" if text else type(error).__name__
