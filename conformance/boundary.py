"""Whose error it is. The user's code may raise; ours must never pass for theirs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

import torch

from conformance.declaration.draw import OutsideDomain
from conformance.devices import raise_if_lost
from conformance.errors import DebuggerQuit, DeviceLost, InternalError, UsageError, one_line

# These say by their type what happened, whoever raised them.
_EXPLAINED = (torch.OutOfMemoryError, DeviceLost, InternalError, OutsideDomain, UsageError)


class Stage(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    DECLARATION = "declaration"  # a domain, a transform, a predicate or a closed form


class Raised(Exception):
    """The user's code raised `error`, or called `sys.exit`. The engine catches no wider type."""

    def __init__(self, stage: Stage, error: Any) -> None:
        super().__init__(f"the {stage} raises {one_line(error)}")
        self.stage, self.error = stage, error


listeners: list[Callable[[], None]] = []  # told of each call, so that a timeout can be for one


def tell_listeners() -> None:
    for each in listeners:
        each()


@contextmanager
def users_code(stage: Stage, device: str = "cpu") -> Iterator[None]:
    tell_listeners()
    try:
        yield
    except (*_EXPLAINED, DebuggerQuit, Raised):
        raise
    except (Exception, SystemExit) as error:
        raise_if_lost(device, error)
        raise Raised(stage, error) from error


@contextmanager
def our_code() -> Iterator[None]:
    """An error of the user's that nothing dealt with goes on as it was. Any other is a bug."""
    try:
        yield
    except _EXPLAINED:
        raise
    except Raised as raised:
        raise raised.error from raised.error.__cause__
    except Exception as error:
        raise InternalError(error) from error
