"""Which lines of the kernel's own Python have run."""

import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch


class Lines:
    def __init__(self, is_own: Callable[[FrameType], bool]) -> None:
        self._is_own, self._foreign = is_own, set[CodeType]()
        self.missing: dict[CodeType, set[int]] = {}  # of each function that was entered
        self.scopes: dict[CodeType, Mapping[str, Any]] = {}  # its closure and its globals
        self.count = 0  # of the functions entered and the lines run

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Any other tracer is set aside meanwhile, and the backward stays on this thread."""
        other = sys.gettrace()
        with torch.autograd.set_multithreading_enabled(False):
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(other)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        if code in self._foreign:
            return None
        if code not in self.missing:
            if code.co_name == "<module>" or not self._is_own(frame):
                self._foreign.add(code)
                return None
            lines = {line for _, _, line in code.co_lines() if line}
            self.missing[code] = lines - {code.co_firstlineno}
            named = frame.f_locals.keys() & {*code.co_freevars, "self", "cls"}
            self.scopes[code] = ChainMap({k: frame.f_locals[k] for k in named}, frame.f_globals)
            self.count += 1
        return self._on_line if self.missing[code] else None

    def _on_line(self, frame: FrameType, *_: Any) -> Any:
        if frame.f_lineno in (missing := self.missing[frame.f_code]):
            missing.remove(frame.f_lineno)
            self.count += 1
        return self._on_line
