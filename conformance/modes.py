"""The ways to run a kernel besides a plain forward and backward. This does not import torch."""

from collections.abc import Iterable
from typing import Literal

from conformance.errors import UsageError

MODES = ("jvp", "vmap", "fake", "compile", "autocast", "checkpoint")
# None stands for the modes that the kernel has rules for. A mode that is named is a promise.
Modes = tuple[str, ...] | Literal["all"] | None


def parse_modes(given: Iterable[str] | str | None) -> Modes:
    """Return the `modes` argument of a check in its one form, or raise `UsageError`."""
    if given is None:
        return None
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if names == ("all",):
        return "all"
    for name in names:
        if name not in MODES:
            known = ", ".join(MODES)
            raise UsageError(f'unknown mode {name!r}; choose from {known}, or "all" alone')
    return tuple(dict.fromkeys(names))
