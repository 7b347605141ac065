"""A callable from a released package, with one ordinary example."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Call:
    name: str  # "package.callable", unique
    package: str  # the PyPI distribution
    build: Callable[[], tuple]  # returns (fn, *example_args); call it after torch.manual_seed(0)
    kwargs: dict = field(default_factory=dict)  # for fn, not for the checker
    is_handwritten: bool = False  # a custom backward is in the example's graph


def collector(calls: list[Call]) -> Callable:
    """Return a decorator that appends a builder to `calls`.

    Builders import their own package, so the corpus can be listed with none installed.
    """

    def call(name: str, package: str, *, is_handwritten: bool = False, **kwargs) -> Callable:
        def add(build: Callable[[], tuple]) -> Callable[[], tuple]:
            calls.append(Call(name, package, build, kwargs, is_handwritten))
            return build

        return add

    return call
