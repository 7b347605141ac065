"""Offsets that cut packed rows into segments, and the options that describe them."""

from typing import Any

import torch

from conformance.declaration.draw import Draw, Kind
from conformance.declaration.specs import Indices, Offsets, Spec
from conformance.generator.floats import NORMAL, Source
from conformance.generator.integers import make_integers
from conformance.generator.recipe import derive_seed

_EVEN, _EMPTY, _LONG = "evenly spaced", "with an empty segment", "with one long segment"


def with_offsets(template: dict[str, Any], draw: Draw, seed: int) -> dict[str, Any]:
    """The arguments, with the values of each `Offsets` fixed. Options depend on those values."""
    specs = {name: each for name, each in template.items() if isinstance(each, Offsets)}
    if not specs or draw.wants_example:
        return template
    axis = f"values of {next(iter(specs))}"
    pattern = draw.option(axis, [NORMAL, _EVEN, _EMPTY, _LONG], kind=Kind.VALUES)
    template, made, pinned = dict(template), dict[Any, torch.Tensor](), dict[int, Spec]()
    for name, spec in specs.items():
        # Vectors that are equal in the example stay so, as in self-attention.
        own = None if spec.example is None else tuple(spec.example.tolist())
        key = tuple(spec.shape or ()), spec.total, own
        if key not in made:
            made[key] = _offsets(draw, spec, pattern, derive_seed(seed, name), len(specs) > 1)
        fixed = Spec(made[key].shape, example=made[key].to(spec.dtype), pinned=True)
        template[name] = pinned.setdefault(id(spec), fixed)
    longest = max(int(each.diff().max()) for each in made.values())
    return template | {name: longest for each in specs.values() for name in each.longest_names}


def _offsets(draw: Draw, spec: Offsets, pattern: str, seed: int, is_paired: bool) -> torch.Tensor:
    (count,), total = map(int, spec.shape or ()), int(spec.total)
    draw.require(count >= 2)
    example = spec.example
    if is_paired and example is not None and pattern == NORMAL:
        if (len(example), int(example[-1])) == (count, total):
            return example.detach().cpu().long()
    if pattern == _EVEN or total <= count:  # with so few rows, some segments may be empty
        return torch.arange(count, device="cpu") * total // (count - 1)
    cuts = make_integers(
        Indices(low=1, high=total, unique=True), NORMAL, Source([count], seed, "cpu")
    )
    offsets = cuts.sort().values
    if pattern == _LONG:
        offsets = torch.arange(count, device="cpu")
    offsets[0], offsets[-1] = 0, total
    if pattern == _EMPTY:
        draw.require(count > 2)
        place = 1 + seed % (count - 2)
        offsets[place] = offsets[place + (1 if seed % 3 == 0 else -1)]
    return offsets
