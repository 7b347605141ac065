"""Values for index tensors and masks."""

import torch

from conformance.boundary import Stage, users_code
from conformance.declaration.draw import OutsideDomain
from conformance.declaration.specs import Indices, Mask, Spec
from conformance.generator.floats import EXAMPLE_ROWS, NORMAL, Source, tile_rows


def patterns_of(spec: Spec) -> tuple[str, ...]:
    if spec.pinned or (isinstance(spec, Indices) and spec.unique):
        return (NORMAL,)
    if isinstance(spec, Indices):
        ignored = ("partly ignored", "all ignored") if spec.ignore is not None else ()
        return (NORMAL, "distinct", "duplicated", "all equal", "at the ends of the range", *ignored)
    return (NORMAL, "all true", "all false")


def make_integers(spec: Spec, pattern: str, source: Source) -> torch.Tensor:
    if spec.example is not None and (spec.pinned or pattern == EXAMPLE_ROWS):
        return tile_rows(spec.example, source.shape)
    if isinstance(spec, Mask):
        values = source.uniform() < {"all true": 2, "all false": -1}.get(pattern, 0.6)
    else:
        assert isinstance(spec, Indices)
        values = _indices(spec, pattern, source).to(spec.dtype)
    with users_code(Stage.DECLARATION):
        return spec.transform(values).contiguous() if spec.transform else values


def _indices(spec: Indices, pattern: str, source: Source) -> torch.Tensor:
    count = int(spec.high) - spec.low
    ranks = source.uniform()
    if not source.size:
        return ranks
    length = source.shape[-1] if source.shape else 1
    if count < (length if spec.unique else 1):
        raise OutsideDomain
    values = (ranks * count).long()
    if spec.unique or (pattern == "distinct" and length <= count <= 2**22 // source.size):
        pool = Source((*source.shape[:-1], count), source.generator.initial_seed(), source.device)
        values = pool.uniform().argsort(-1)[..., :length].reshape(source.shape).contiguous()
    elif pattern == "duplicated":
        values.view(-1)[-1] = values.view(-1)[0]
    elif pattern == "all equal":
        values = values.view(-1)[0].expand(source.shape).contiguous()
    elif pattern == "at the ends of the range":
        values = (ranks < 0.5) * (count - 1)
    values = values + spec.low
    if spec.ignore is not None and pattern.endswith("ignored"):
        ignored = source.some_places() | (pattern == "all ignored")
        values = values.masked_fill(ignored, spec.ignore)
    return values
