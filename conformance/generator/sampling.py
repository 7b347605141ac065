"""The values of each kind of `Spec`. Those of `Floats` are made in `floats.py`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from conformance.boundary import Stage, users_code
from conformance.declaration.draw import Draw, Kind, OutsideDomain
from conformance.declaration.specs import Floats, Indices, Initial, Mask, Offsets, Positive, Spec
from conformance.generator import floats
from conformance.generator.floats import EXAMPLE_ROWS, NORMAL, Source, tile_rows
from conformance.generator.recipe import derive_seed

_SHARES_OF_TRUE = {NORMAL: 0.6, "all true": 1.0, "all false": 0.0}
_MOST_SHUFFLED = 2**22  # distinct indices come from a shuffle of the whole range for each entry
_EVEN, _EMPTY, _LONG = "evenly spaced", "with an empty segment", "with one long segment"


@dataclass(frozen=True)
class Constraint:
    """A spec's `transform` onto a smooth set, such as a simplex or a sphere."""

    generate: Callable[[torch.Tensor], torch.Tensor]
    retract: Callable[[torch.Tensor], torch.Tensor]  # differentiable, from nearby onto the set

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self.generate(values)


def patterns_of(spec: Spec) -> tuple[str, ...]:
    """Return the labels of the spec's value patterns, with the plain one first."""
    if isinstance(spec, Initial):
        return NORMAL, floats.MOVED
    if isinstance(spec, Positive):
        signed = floats.SIGNED_PATTERNS if spec.low is not None else ()
        above = (floats.ABOVE_ONE,) if spec.high is not None else ()
        return *floats.patterns_of(spec), *signed, *above
    if isinstance(spec, Floats):
        return floats.patterns_of(spec)
    if spec.pinned or (isinstance(spec, Indices) and spec.unique):
        return (NORMAL,)
    if isinstance(spec, Indices):
        ignored = ("partly ignored", "all ignored") if spec.ignore is not None else ()
        return (NORMAL, "distinct", "duplicated", "all equal", "at the ends of the range", *ignored)
    return tuple(_SHARES_OF_TRUE)


def sample(spec: Spec, pattern: str, dtype: torch.dtype, source: Source) -> torch.Tensor:
    """Return contiguous values, or raise `OutsideDomain` if the source's shape can hold none."""
    if not isinstance(spec, Floats):
        return _make_integers(spec, pattern, source)
    if isinstance(spec, Initial):
        values = floats.make_floats(spec, NORMAL, dtype, source)
        if pattern != floats.MOVED:
            return values.clone()
        # Ones may be variances, and zeros may be counts, so both move up by less than one.
        return (values + (0.25 + source.uniform() / 2).to(values.device)).to(dtype)
    if isinstance(spec, Positive):
        if leaves_range(spec, pattern):
            low = None if pattern.endswith(floats.EITHER_SIGN) else 0.0
            spec = replace(spec, low=low, high=None)
        pattern = "large" if pattern == floats.ABOVE_ONE else pattern
        pattern = pattern.removesuffix(f", {floats.EITHER_SIGN}")
    return floats.make_floats(spec, pattern, dtype, source)


def project(spec: Spec, tensor: torch.Tensor) -> torch.Tensor:
    """Return the part of a point or a gradient along which differences stay in the domain."""
    return (tensor + tensor.mH) / 2 if isinstance(spec, Floats) and spec.symmetric else tensor


def leaves_range(spec: Spec, pattern: str) -> bool:
    """Return whether the pattern has values that the example's sign or range does not suggest."""
    if not isinstance(spec, Positive) or spec.low is None:
        return False
    is_large = pattern == floats.ABOVE_ONE or bool(floats.bound_of(pattern))
    return pattern.endswith(floats.EITHER_SIGN) or (is_large and spec.high is not None)


def _make_integers(spec: Spec, pattern: str, source: Source) -> torch.Tensor:
    """Return contiguous indices or a mask that satisfy the spec and follow the pattern."""
    if spec.example is not None and (spec.pinned or pattern == EXAMPLE_ROWS):
        return tile_rows(spec.example, source.shape)
    if isinstance(spec, Mask):
        values = source.uniform() < _SHARES_OF_TRUE.get(pattern, _SHARES_OF_TRUE[NORMAL])
    else:
        assert isinstance(spec, Indices)
        values = _make_indices(spec, pattern, source).to(spec.dtype)
    with users_code(Stage.DECLARATION):
        return spec.transform(values).contiguous() if spec.transform else values


def _make_indices(spec: Indices, pattern: str, source: Source) -> torch.Tensor:
    count = int(spec.high) - spec.low
    uniform = source.uniform()
    if not source.size:
        return uniform
    length = source.shape[-1] if source.shape else 1
    if count < (length if spec.unique else 1):
        raise OutsideDomain
    values = (uniform * count).long()
    if spec.unique or (pattern == "distinct" and length <= count <= _MOST_SHUFFLED // source.size):
        pool = Source((*source.shape[:-1], count), source.generator.initial_seed(), source.device)
        values = pool.uniform().argsort(-1)[..., :length].reshape(source.shape).contiguous()
    elif pattern == "duplicated":
        values.view(-1)[-1] = values.view(-1)[0]
    elif pattern == "all equal":
        values = values.view(-1)[0].expand(source.shape).contiguous()
    elif pattern == "at the ends of the range":
        values = (uniform < 0.5).long() * (count - 1)
    values = values + spec.low
    if spec.ignore is not None and pattern.endswith("ignored"):
        ignored = source.some_places() | (pattern == "all ignored")
        values = values.masked_fill(ignored, spec.ignore)
    return values


def with_offsets(template: dict[str, Any], draw: Draw, seed: int) -> dict[str, Any]:
    """Return the arguments with each `Offsets` pinned to its values, and the options that follow.

    Offsets are drawn before other tensors, since an option may hold their longest segment.
    """
    specs = {name: value for name, value in template.items() if isinstance(value, Offsets)}
    if not specs or draw.wants_example:
        return template
    axis = f"values of {next(iter(specs))}"
    pattern = draw.option(axis, [NORMAL, _EVEN, _EMPTY, _LONG], kind=Kind.VALUES)
    template, is_paired = dict(template), len(specs) > 1
    vectors: dict[Any, torch.Tensor] = {}
    pinned: dict[int, Spec] = {}  # by the id of the spec, so that one given twice stays one tensor
    for name, spec in specs.items():
        # Vectors that are equal in the example stay so, as in self-attention.
        in_example = None if spec.example is None else tuple(spec.example.tolist())
        key = tuple(spec.shape or ()), spec.total, in_example
        if key not in vectors:
            vectors[key] = _make_offsets(draw, spec, pattern, derive_seed(seed, name), is_paired)
        fixed = Spec(vectors[key].shape, example=vectors[key].to(spec.dtype), pinned=True)
        template[name] = pinned.setdefault(id(spec), fixed)
    longest = max(int(vector.diff().max()) for vector in vectors.values())
    return template | {name: longest for spec in specs.values() for name in spec.longest_names}


def _make_offsets(
    draw: Draw, spec: Offsets, pattern: str, seed: int, is_paired: bool
) -> torch.Tensor:
    (count,), total = map(int, spec.shape or ()), int(spec.total)
    draw.require(count >= 2)
    example = spec.example
    if is_paired and example is not None and pattern == NORMAL:
        if (len(example), int(example[-1])) == (count, total):
            return example.detach().cpu().long()
    if pattern == _EVEN or total <= count:  # with so few rows, some segments may be empty
        return torch.arange(count, device="cpu") * total // (count - 1)
    if pattern == _LONG:
        offsets = torch.arange(count, device="cpu")
    else:
        cuts = Indices(low=1, high=total, unique=True)
        offsets = _make_integers(cuts, NORMAL, Source([count], seed, "cpu")).sort().values
    offsets[0], offsets[-1] = 0, total
    if pattern == _EMPTY:
        draw.require(count > 2)
        place = 1 + seed % (count - 2)
        offsets[place] = offsets[place + (1 if seed % 3 == 0 else -1)]
    return offsets
