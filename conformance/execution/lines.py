"""The user's own Python: whether it is calling, and which of its lines have run."""

import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch


def is_users(frame: FrameType) -> bool:
    """Return whether a frame belongs to neither torch nor gradconform."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "conformance")


def is_user_calling() -> bool:
    """Return whether the function that asks was itself called by the user's code."""
    return is_users(sys._getframe(2))


class Lines:
    """The line coverage of those functions whose frames `is_own` accepts."""

    def __init__(self, is_own: Callable[[FrameType], bool]) -> None:
        self.missing: dict[CodeType, set[int]] = {}  # the unrun lines of each function entered
        self.scopes: dict[CodeType, Mapping[str, Any]] = {}  # the closure and globals of each
        self.count = 0  # of the functions entered and the lines run
        self._is_own = is_own
        # Other code goes by its id, since hashing it is slow. Holding it keeps the id unique.
        self._foreign: dict[int, CodeType] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace the block. Any other tracer is set aside, and the backward stays on this thread."""
        other_tracer = sys.gettrace()
        with torch.autograd.set_multithreading_enabled(False):
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(other_tracer)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if id(code) in self._foreign:
            return None
        if code not in self.missing:
            if code.co_name == "<module>" or not self._is_own(frame):
                self._foreign[id(code)] = code
                return None
            lines = {line for _, _, line in code.co_lines() if line}
            self.missing[code] = lines - {code.co_firstlineno}
            names = frame.f_locals.keys() & {*code.co_freevars, "self", "cls"}
            closure = {name: frame.f_locals[name] for name in names}
            self.scopes[code] = ChainMap(closure, frame.f_globals)
            self.count += 1
        return self._on_line if self.missing[code] else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        missing = self.missing[frame.f_code]
        if frame.f_lineno in missing:
            missing.remove(frame.f_lineno)
            self.count += 1
        return self._on_line
