"""The ways to run a kernel besides a plain forward and backward. This does not import torch."""

from collections.abc import Iterable
from typing import Literal

from conformance.errors import UsageError

MODES = ("jvp", "vmap", "fake", "compile", "autocast", "checkpoint")
# None is the rules that the kernel itself supplies. A mode that is named is a promise.
Modes = tuple[str, ...] | Literal["all"] | None


def parse_modes(given: Iterable[str] | str | None) -> Modes:
    if given is None:
        return None
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if names == ("all",):
        return "all"
    for name in (each for each in names if each not in MODES):
        raise UsageError(f'unknown mode {name!r}; choose from {", ".join(MODES)}, or "all" alone')
    return tuple(dict.fromkeys(names))
