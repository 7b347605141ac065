"""The brief way to state a domain: a pattern for each tensor and a list for each option."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from conformance.declaration.draw import Draw
from conformance.declaration.specs import Floats, Indices, Offsets, Spec
from conformance.errors import UsageError

# It returns one call's arguments by name: specs, modules and plain values, nested at will.
DomainFunction = Callable[[Draw], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Extent:
    """Limits on a named extent of a `Domain`, both inclusive."""

    low: int = 0
    high: int | None = None
    multiple_of: int = 1
    like: str | None = None  # of an example's axis: it stays as long as this other one

    def __post_init__(self) -> None:
        top = self.low + self.multiple_of if self.high is None else self.high
        if self.low < 0 or self.multiple_of < 1 or top - top % self.multiple_of < self.low:
            raise UsageError(f"no extent satisfies {self}")


_UNLIMITED = Extent()


class Domain:
    """A set of calls, such as `Domain(x="... d", w=Floats("d", low=0), eps=[1e-5, 1e-6])`.

    A string is the shape of a floating tensor, a list holds the values of an option, and anything
    else is passed as it is. In a shape, equal names are equal extents, a number is fixed, `2*d` is
    a multiple, and `...` is any number of batch axes, the same wherever it appears.
    `d=Extent(low=1)` limits an extent; `batch=Extent(low=1)` keeps the batch axes from being empty.
    Parameters and inferred extents go by the names that findings use: `self.weight`, `x.shape[1]`.
    """

    def __init__(self, /, **arguments: Any) -> None:
        self.limits = {
            name: value for name, value in arguments.items() if isinstance(value, Extent)
        }
        self.arguments = {
            name: Floats(value) if isinstance(value, str) else value
            for name, value in arguments.items()
            if name not in self.limits
        }
        self._validate()

    def _validate(self) -> None:
        for name, value in self.arguments.items():
            if isinstance(value, list) and not value:
                raise UsageError(f"the list of values for `{name}` is empty")
        named = self.extent_names()
        bounds = [spec.high for spec in self.arguments.values() if isinstance(spec, Indices)]
        bounds += [spec.total for spec in self.arguments.values() if isinstance(spec, Offsets)]
        for used in [*self.limits, *bounds]:
            is_inferred = used in self.limits and ".shape[" in str(used)
            if isinstance(used, str) and used not in named | {"batch"} and not is_inferred:
                raise UsageError(f"no shape in the domain has an extent named {used!r}")

    def patterns(self) -> dict[str, list[tuple[int, str]]]:
        """Return each stated shape as (factor, name) pairs. A fixed extent has the empty name."""
        return {
            name: _parse(value.shape)
            for name, value in self.arguments.items()
            if isinstance(value, Spec) and isinstance(value.shape, str)
        }

    def extent_names(self) -> set[str]:
        return {extent for pattern in self.patterns().values() for _, extent in pattern}

    def __call__(self, draw: Draw) -> dict[str, Any]:
        return {name: self.resolve(draw, name, {}) for name in self.arguments}

    def resolve(self, draw: Draw, name: str, plain: Mapping[str, int]) -> Any:
        """Return one argument, with its option chosen or its extents drawn around `plain`."""
        value = self.arguments[name]
        if isinstance(value, list):
            return draw.option(name, value)
        if not isinstance(value, Spec):
            return value
        if value.optional and not draw.option(name, {"given": True, "None": False}):
            return None
        return self.sized(draw, value, plain)

    def sized(self, draw: Draw, value: Spec, plain: Mapping[str, int]) -> Spec:
        """Return a spec with a length in place of each extent that it names."""
        if isinstance(value.shape, str):
            shape: list[int] = []
            for factor, extent in _parse(value.shape):
                if extent == "...":
                    shape += draw.shape("batch", max_rank=3, plain_rank=1, low=self.least_batch)
                else:
                    shape.append(factor * self.extent(draw, extent, plain) if extent else factor)
            value = replace(value, shape=tuple(shape))
        if isinstance(value, Indices) and isinstance(value.high, str):
            value = replace(value, high=self.extent(draw, value.high, plain))
        if isinstance(value, Offsets) and isinstance(value.total, str):
            value = replace(value, total=self.extent(draw, value.total, plain))
        return value

    def extent(self, draw: Draw, name: str, plain: Mapping[str, int]) -> int:
        """Return the length of a named extent, drawn within its limits."""
        limit = self.limits.get(name, _UNLIMITED)
        return draw.extent(
            name, plain.get(name), low=limit.low, high=limit.high, multiple_of=limit.multiple_of
        )

    @property
    def least_batch(self) -> int:
        return self.limits.get("batch", _UNLIMITED).low


def _parse(pattern: str) -> list[tuple[int, str]]:
    """Return a shape pattern such as "... 2*d 3" as (factor, name) pairs."""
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
