"""How hard a check looks. The limits are counts, not times, so that a seed fixes the cases."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Profile:
    """The numbers and sizes of the cases that a search tries."""

    fixed_cases: int  # a longer fixed pass is cut to this
    random_cases: int
    long_extents: tuple[int, ...]  # the steps by which each axis grows
    elements: int  # in the largest generated tensor
    work: float  # element operations in one forward and backward
    rerun_every: int  # one case in so many gets the `state` and `second_order` checks,
    reruns_options: bool = True  # and so does each value of an option
    shrinks_example: bool = True  # whether most cases are smaller than a large example
    option_cases: int = 12  # with an example: for its options, alone and combined
    primitives: int = 300_000  # a fixed pass that would run more, at one call a case, is cut
    is_exhaustive: bool = False  # each rank gets every layout, and each weight every pattern
    passes_named_sizes: bool = True  # whether a size in the source lifts the limit on elements
    specialisations: float = 15  # of one Triton kernel, besides one for each further config
    interpreted_calls: float = 100  # of a kernel that Triton's interpreter runs
    interpreter_steps: float = 600  # loads, stores and products in one of those calls
    interpreted_work: float = 80_000  # such steps in all the calls of a plan

    def lighter(self) -> "Profile":
        """Return the profile for a second dtype, in which layouts and the like add little."""
        fixed_cases, random_cases = max(self.fixed_cases // 4, 16), self.random_cases // 4
        return replace(
            self,
            fixed_cases=fixed_cases,
            random_cases=random_cases,
            interpreted_calls=self.interpreted_calls / 3,
            interpreted_work=self.interpreted_work / 3,
        )

    def interpreted(self) -> "Profile":
        """Return the profile for Triton's interpreter, in which each call is slow."""
        if self.is_exhaustive:
            return self
        return replace(
            self,
            random_cases=min(self.random_cases, 4),
            rerun_every=16,
            reruns_options=False,
            passes_named_sizes=False,
        )


PROFILES = {
    "quick": Profile(
        fixed_cases=16,
        random_cases=3,
        long_extents=(33, 129),
        elements=2**13,
        work=2e6,
        rerun_every=8,
        reruns_options=False,
        passes_named_sizes=False,
    ),
    "default": Profile(
        fixed_cases=220,
        random_cases=16,
        long_extents=(31, 32, 33, 64, 65, 128, 129, 1024, 1025, 4097, 65537),
        elements=2**18 + 64,
        work=1.6e7,
        rerun_every=6,
        option_cases=80,
        interpreted_calls=300,
        interpreter_steps=1000,
        interpreted_work=200_000,
    ),
    "deep": Profile(
        fixed_cases=2000,
        random_cases=600,
        long_extents=tuple(
            n + side for n in (32, 64, 128, 1024, 4096, 65536) for side in (-1, 0, 1)
        ),
        elements=2**21,
        work=5e8,
        primitives=10**8,
        rerun_every=1,
        option_cases=2000,
        is_exhaustive=True,
        specialisations=math.inf,
        interpreted_calls=30_000,
        interpreter_steps=100_000,
        interpreted_work=math.inf,
    ),
    "large": Profile(
        fixed_cases=16,
        random_cases=0,
        long_extents=(129, 1025, 4097, 16385, 65537, 2**20 + 1),
        elements=2**25,
        work=2e10,
        rerun_every=8,
        reruns_options=False,
        shrinks_example=False,
    ),
}
DEFAULT_MEMORY_BUDGET = 4 * 2**30
# The environment of a process that we start. JAX would otherwise take three quarters of a GPU.
SHARING_A_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
