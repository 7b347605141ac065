"""Each collective needs even shards, as torch documents. Three have a wrong backward besides."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import conformance
from cases.outside_frameworks import collectives
from conformance import Domain, Extent

EVEN = 'domain=Domain(**{"x.shape[0]": Extent(multiple_of=2)})'
FAULTS = {"gather": "layout", "all_gather": "layout", "all_reduce_max": "gradient"}


def checked(collective, **options):
    example = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    with conformance.on_ranks(collective, 2, inputs=[Shard(0)], outputs=Shard(0)) as whole:
        return conformance.check(whole, example, **options)


@pytest.mark.parametrize("collective", collectives.COLLECTIVES, ids=lambda each: each.__name__)
def test_the_verdict_is_right(collective):
    fault = [FAULTS[collective.__name__]] if collective.__name__ in FAULTS else []
    first = checked(collective)
    assert [each.declaration for each in first.findings] == [""] * len(fault) + [EVEN], str(first)
    declared = checked(collective, domain=Domain(**{"x.shape[0]": Extent(multiple_of=2)}))
    assert [each.check for each in declared.findings] == fault, str(declared)
    assert declared.verdict == ("fail" if fault else "pass")


def gradient(collective, values, cotangent):
    x = values.clone().requires_grad_()
    outputs = collective(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return torch.autograd.grad(outputs, x, [cotangent] * len(outputs))[0]


def depends_on_the_strides(collective):
    of = partial(gradient, collective, torch.zeros(2, 3))
    transposed, stepped = torch.arange(6.0).view(3, 2).T, torch.arange(12.0).view(2, 6)[:, ::2]
    return sum(not torch.equal(of(g), of(g.contiguous())) for g in (transposed, stepped)) > 0


def credits_the_smaller_input():
    """Rank 0 holds 0 and rank 1 holds 1, so the right gradients are 0 and 2."""
    x = torch.tensor([float(dist.get_rank())])
    return gradient(collectives.all_reduce_max, x, torch.ones(1)).item() == 1


def on_one_rank(rank, store, shows, seen):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    seen[rank] = shows()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("shows", "is_faulty"),
    [
        (partial(depends_on_the_strides, collectives.gather), True),
        (partial(depends_on_the_strides, collectives.all_gather), True),
        (partial(depends_on_the_strides, collectives.all_reduce), False),
        (credits_the_smaller_input, True),
    ],
    ids=["gather", "all_gather", "all_reduce", "all_reduce_max"],
)
def test_a_fault_shows_without_the_checker(shows, is_faulty, tmp_path):
    seen = torch.zeros(2, dtype=torch.bool).share_memory_()
    arguments = (tmp_path / "store").as_uri(), shows, seen
    torch.multiprocessing.start_processes(on_one_rank, arguments, 2, start_method="fork")
    assert seen.any() == is_faulty
