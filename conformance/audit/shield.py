"""Keeping an error of the recorder out of the user's step."""

from collections.abc import Iterator
from contextlib import contextmanager

from conformance.errors import one_line
from conformance.execution.dispatch import unobserved


class Shield:
    def __init__(self) -> None:
        self.errors: dict[str, None] = {}  # they make the audit inconclusive

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            with unobserved():
                yield
        except Exception as error:  # it reads objects of the user's, which may do anything
            self.errors[one_line(error)] = None
