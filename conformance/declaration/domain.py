"""The brief way to state a domain: a pattern for each tensor and a list for each option."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conformance.declaration.draw import Draw
from conformance.declaration.specs import Floats, Indices, Spec
from conformance.errors import UsageError

# Builds one call's arguments by name: specs, modules and plain values, nested at will.
DomainFunction = Callable[[Draw], dict[str, Any]]


class Domain:
    """`Domain(x="... d", weight=Floats("d", low=0), eps=[1e-5, 1e-6])`.

    A string is the shape of a floating tensor, a list holds the values of an option, and anything
    else is passed as it is. In a shape, equal names are equal extents, a number is fixed, `2*d` is
    a multiple, and `...` is any number of batch axes, the same wherever it appears.
    """

    def __init__(self, /, **arguments: Any) -> None:
        self.arguments = {
            name: Floats(value) if isinstance(value, str) else value
            for name, value in arguments.items()
        }
        for name, value in self.arguments.items():
            if isinstance(value, list) and not value:
                raise UsageError(f"the list of values for `{name}` is empty")
        named = {extent for pattern in self.patterns().values() for _, extent in pattern}
        for name, value in self.arguments.items():
            if isinstance(value, Indices) and isinstance(value.high, str):  # noqa: SIM102
                if value.high not in named:
                    raise UsageError(f"`{name}` is bounded by {value.high!r}, which no shape names")

    def patterns(self) -> dict[str, list[tuple[int, str]]]:
        """Each stated shape as (factor, name) pairs. A fixed extent has the empty name."""
        return {
            name: _parse(value.shape)
            for name, value in self.arguments.items()
            if isinstance(value, Spec) and isinstance(value.shape, str)
        }

    def __call__(self, draw: Draw) -> dict[str, Any]:
        return {name: resolve(draw, name, value) for name, value in self.arguments.items()}


def resolve(draw: Draw, name: str, value: Any) -> Any:
    """One argument of a `Domain`, with its option chosen and its extents drawn."""
    if isinstance(value, list):
        return draw.option(name, value)
    if isinstance(value, Spec) and isinstance(value.shape, str):
        shape: list[int] = []
        for factor, extent in _parse(value.shape):
            if extent == "...":
                shape += draw.shape("batch", max_rank=3, plain_rank=1)
            else:
                shape.append(factor * draw.extent(extent) if extent else factor)
        value = replace(value, shape=tuple(shape))
    if isinstance(value, Indices) and isinstance(value.high, str):
        value = replace(value, high=draw.extent(value.high))
    return value


def _parse(pattern: str) -> list[tuple[int, str]]:
    terms = []
    for word in pattern.replace(",", " ").split():
        factor, _, name = word.rpartition("*")
        if word.isdecimal():
            terms.append((int(word), ""))
        elif word == "..." or (name.isidentifier() and (factor or "1").isdecimal()):
            terms.append((int(factor or 1), name))
        else:
            raise UsageError(f"cannot read {word!r} in the shape {pattern!r}; try '... rows 2*d 3'")
    if terms.count((1, "...")) > 1:
        raise UsageError(f"the shape {pattern!r} has more than one '...'")
    return terms
