"""Rotation tables and additive masks: inputs that are computed from positions, not trained."""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import torch

from conformance.declaration.draw import OutsideDomain
from conformance.dtypes import roundoff
from conformance.generator.floats import masked_entries
from conformance.inference.structure import Transform, inspected
from conformance.trees import Tensors

# How a table may hold each angle twice along its last axis.
_REPEATS: tuple[Transform, ...] = (
    lambda angles: angles[..., : angles.shape[-1] // 2].tile(2),
    lambda angles: angles[..., ::2].repeat_interleave(2, -1),
)


def is_additive_mask(example: torch.Tensor) -> bool:
    if example.is_complex():
        return False
    values = inspected(example)
    return bool(((values == 0) | masked_entries(values)).all() and values.any())


def rotation_tables(examples: Tensors) -> dict[str, Transform]:
    """For each of a pair of cosines and sines, what makes other tables like them."""
    tables: dict[str, Transform] = {}
    for (first, cosines), (second, sines) in combinations(examples.items(), 2):
        if cosines.shape != sines.shape or cosines.numel() < 2 or cosines.is_complex():
            continue
        error = (inspected(cosines) ** 2 + inspected(sines).abs() ** 2 - 1).abs().max()
        is_binary = not (
            inspected(cosines) * inspected(sines)
        ).any()  # as a mask and its complement are
        if error <= max(1e-5, 4 * roundoff(cosines.dtype)) and not is_binary:
            is_even = cosines.shape[-1] % 2 == 0
            repeat = next(
                (f for f in _REPEATS if is_even and torch.equal(f(cosines), cosines)), None
            )
            has_signs = repeat is not None and not torch.equal(repeat(sines), sines)
            if not has_signs:
                tables[first] = partial(_table, torch.cos, repeat)
                tables[second] = partial(_table, torch.sin, repeat)
    return tables


def _table(
    wave: Callable[..., torch.Tensor], repeat: Transform | None, like: torch.Tensor
) -> torch.Tensor:
    """The angles depend on the shape alone, so that the two tables have the same ones."""
    angles = 7 * torch.rand(
        like.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    if repeat and (not like.ndim or like.shape[-1] % 2):
        raise OutsideDomain
    return wave(repeat(angles) if repeat else angles).to(like.device)
