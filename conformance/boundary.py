"""The boundary between the user's code, which may raise, and ours, whose errors are bugs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import StrEnum
from typing import Any

import torch

from conformance.declaration.draw import OutsideDomain
from conformance.devices import raise_if_lost, raise_launch_errors, watching
from conformance.errors import DebuggerQuit, DeviceLost, InternalError, UsageError, one_line

# These say by their type what happened, whoever raised them.
_EXPLAINED = (torch.OutOfMemoryError, DeviceLost, InternalError, OutsideDomain, UsageError)


class Stage(StrEnum):
    """The part of the user's code that is running."""

    FORWARD = "forward"
    BACKWARD = "backward"
    DECLARATION = "declaration"  # a domain, a transform, a predicate or a closed form


class Raised(Exception):
    """The user's code raised `error`, or called `sys.exit`. The engine catches no wider type."""

    def __init__(self, stage: Stage, error: Any) -> None:
        super().__init__(f"the {stage} raises {one_line(error)}")
        self.stage, self.error = stage, error


# These are called before each call into the user's code, so that a timeout can apply to one call.
listeners: list[Callable[[], None]] = []
# Each trial runs within these. A recording puts one here, so that a check is no part of its step.
around_trials: list[Callable[[], AbstractContextManager[None]]] = []


def tell_listeners() -> None:
    for listener in listeners:
        listener()


class users_code:
    """A context around a call into the user's code, which turns its errors into `Raised`.

    On an accelerator it ends by waiting, so that an error there is blamed on this call.

    It is a class because it wraps every call, and `contextmanager` costs several times as much.
    """

    def __init__(self, stage: Stage, device: str = "cpu") -> None:
        self._stage, self._device = stage, device

    def __enter__(self) -> None:
        tell_listeners()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and self._device != "cpu":
            with users_code(self._stage), watching(self._device):
                raise_launch_errors(self._device, self._stage is Stage.BACKWARD)
        if error is None or isinstance(error, (*_EXPLAINED, DebuggerQuit, Raised)):
            return
        if isinstance(error, Exception | SystemExit):
            raise_if_lost(self._device, error)
            raise Raised(self._stage, error) from error


@contextmanager
def our_code() -> Iterator[None]:
    """Turn an error of ours into `InternalError`, and re-raise the user's own as it was."""
    try:
        yield
    except _EXPLAINED:
        raise
    except Raised as raised:
        raise raised.error from raised.error.__cause__
    except Exception as error:
        raise InternalError(error) from error
