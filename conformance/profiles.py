"""How hard a check looks. Every limit is a count, so that a seed fixes the cases."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    fixed_cases: int  # a longer fixed pass is sampled down to this
    random_cases: int
    longest_axis: int
    elements: int  # in the largest generated tensor
    work: float  # element operations in one forward and backward of the oracle


PROFILES = {
    "quick": Profile(fixed_cases=18, random_cases=4, longest_axis=129, elements=2**13, work=2e6),
    "default": Profile(
        fixed_cases=220, random_cases=30, longest_axis=65537, elements=2**18 + 64, work=3e7
    ),
    "deep": Profile(
        fixed_cases=2000, random_cases=600, longest_axis=65537, elements=2**21, work=5e8
    ),
    "large": Profile(
        fixed_cases=24, random_cases=0, longest_axis=2**24 + 1, elements=2**26, work=2e10
    ),
}
DEFAULT_MEMORY_BUDGET = 4 * 2**30
