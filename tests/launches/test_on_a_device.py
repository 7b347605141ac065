"""What a launch on a GPU is compiled from, as far as Triton's front end shows without one."""

import torch
import triton
import triton.language as tl
from triton.runtime.jit import compute_cache_key

from conformance.devices import without_tf32
from conformance.execution.launches import hooks
from conformance.execution.launches.interpreter import BoundLaunch


@triton.jit
def square(matrix):
    places = matrix + 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    tl.store(places, tl.dot(tl.load(places), tl.load(places)))


def compiled():
    """The IR that a launch would be compiled from, and the key under which that is kept."""

    def run(kernel, *args, grid, warmup, **options):
        bound = BoundLaunch(kernel, args, options, grid)
        return bound.compile_front_end(), compute_cache_key({}, bound.specialisation, bound.options)

    return hooks._launch(run, square, [torch.ones(16, 16)], {"grid": (1,), "warmup": False}, None)


def test_an_oracle_gets_its_own_compilation_without_tf32():
    with without_tf32("cuda"):
        exact, exact_key = compiled()
    usual, usual_key = compiled()
    assert "tf32" in usual and "tf32" not in exact and exact_key != usual_key
