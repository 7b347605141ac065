"""A mode reaches the tensors in any container that a plain check does."""

from dataclasses import dataclass

import torch

from tests.engine.kernels import assert_passes, quick, randn


@dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


def test_dataclasses_go_into_and_out_of_vmap_and_a_checkpoint():
    def kernel(pair):
        return Pair(pair.first * pair.second, pair.first.sin())

    example = Pair(randn(3, 5), randn(3, 5, seed=1))
    assert_passes(quick(kernel, example, modes=["vmap", "checkpoint"]))
