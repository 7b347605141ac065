"""How hard a check looks. The limits are counts, not times, so that a seed fixes the cases."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    fixed_cases: int  # a longer fixed pass is cut to this
    random_cases: int
    long_extents: tuple[int, ...]  # the steps by which each axis grows
    elements: int  # in the largest generated tensor
    work: float  # element operations in one forward and backward
    shrinks_example: bool = True  # whether most cases are smaller than a large example


_BOTH_SIDES = tuple(
    block + side for block in (32, 64, 128, 1024, 4096, 65536) for side in (-1, 0, 1)
)
PROFILES = {
    "quick": Profile(16, 3, (33, 129), 2**13, 2e6),
    "default": Profile(
        220, 30, (31, 32, 33, 64, 65, 128, 129, 1024, 1025, 4097, 65537), 2**18 + 64, 3e7
    ),
    "deep": Profile(2000, 600, _BOTH_SIDES, 2**21, 5e8),
    "large": Profile(16, 0, (129, 1025, 4097, 16385, 65537, 2**20 + 1), 2**25, 2e10, False),
}
DEFAULT_MEMORY_BUDGET = 4 * 2**30
