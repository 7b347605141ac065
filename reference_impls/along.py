"""The shapes of operators that work along one axis."""

from conformance import Draw

Shape = tuple[int, ...]


def shape_and_dim(draw: Draw, plain_extent: int = 7) -> tuple[Shape, int]:
    """A shape of rank 0 to 4 and one of its axes, whose extent is the choice `n` wherever it is.

    The plain axis is -1, so a fault needing a negative dim and one more thing is one step away.
    """
    rank = draw.option("rank of x", [2, 0, 1, 3, 4], kind="rank")
    axes = max(rank, 1)
    dim = draw.option("dim", [-1, *range(-axes, axes)])
    if rank == 0:
        return (), dim
    shape = [draw.extent(f"other extent {position}") for position in range(rank - 1)]
    shape.insert(dim % rank, draw.extent("n", plain_extent))
    return tuple(shape), dim


def extent_along(shape: Shape, dim: int) -> int:
    """As in torch, rank 0 counts as one axis of extent 1."""
    return shape[dim] if shape else 1


def with_extent(shape: Shape, dim: int, extent: int) -> Shape:
    """`shape` with another extent on `dim`. Rank 0 stays rank 0."""
    return tuple(extent if axis == dim % len(shape) else old for axis, old in enumerate(shape))
