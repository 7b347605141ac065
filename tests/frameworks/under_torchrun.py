"""Each of two ranks runs this."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import conformance
from tests.frameworks import kernels

dist.init_process_group("gloo")
world, x = dist.group.WORLD, torch.linspace(-1, 1, 4)

with pytest.raises(conformance.UsageError, match="on_ranks"):
    conformance.check(kernels.around(kernels.summed), x)

with conformance.on_ranks(kernels.calling, 2, [Replicate()], Shard(0)) as whole:
    assert os.getpid() == whole(x, kernels.process_id)[2 * dist.get_rank()]
    copied = kernels.around(backward=lambda g, x: kernels.summed(g))
    conformance.assert_conforms(whole, x, copied, profile="quick")
    outcome = conformance.check(whole, x, torch.sin, time_budget=1e-3)  # the example shows it
    assert "all-reduce is missing" in str(outcome)
    with pytest.raises(conformance.UsageError, match="unknown profile"):
        conformance.check(whole, x, copied, profile="none")

with conformance.on_ranks(kernels.calling, 2, [Shard(0)], Shard(0), timeout=3) as whole:
    with pytest.raises(RuntimeError, match="rank 1 raises ValueError"):
        whole(x[:1], kernels.refuses_if_empty)
    skipping = kernels.around(backward=kernels.skips_if_empty)
    with pytest.raises(RuntimeError, match="rank 0 still waits"):
        whole(x[:1].requires_grad_(), skipping).sum().backward()
    assert torch.equal(whole(x, kernels.refuses_if_empty), x)

assert dist.group.WORLD is world and kernels.summed(torch.ones(1)) == 2
print(f"rank-{dist.get_rank()}-done\n", end="", flush=True)
dist.destroy_process_group()
