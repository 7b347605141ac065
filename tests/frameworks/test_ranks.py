"""Local kernels travel with each call. One that names a package, as `dist`, pickles slowly."""

import gc
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import get_rank
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.nn.functional import dropout, rms_norm
from torch.testing._internal.distributed.fake_pg import FakeStore

from conformance import Domain, Extent, Floats, UsageError, check, on_ranks
from tests.frameworks import kernels
from tests.frameworks.kernels import around, summed


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def quick(*args, **options):
    return check(*args, profile="quick", **options)


def example_only(*args):
    return quick(*args, time_budget=1e-3)


@pytest.fixture(scope="module")
def shared():
    with on_ranks(kernels.calling, 2, [None], None) as whole:
        yield whole


@pytest.fixture
def placed(shared):
    """The same ranks with other placements, since starting them takes seconds."""

    def place(inputs, outputs, gradients=None):
        vars(shared.adapter).update(inputs=[inputs], outputs=outputs, gradients=[gradients])
        return shared

    return place


def test_uneven_and_empty_shards_are_cut_as_dtensor_cuts(placed):
    whole = placed(Shard(0), Shard(0))
    lengths = [whole(torch.ones(n), lambda x: torch.tensor(x.shape)).tolist() for n in (4, 3, 1)]
    assert lengths == [[2, 2], [2, 1], [1, 0]]


def test_ranks_collect_garbage_though_their_pool_starts_without(placed):
    whole = placed(Shard(0), Shard(0))
    assert whole(torch.ones(2), lambda x: x * gc.isenabled()).tolist() == [1, 1]


def test_the_addends_of_a_partial_input_show_what_is_not_linear(placed):
    whole = placed(Partial(), Replicate())
    reduced = around(summed)
    right = quick(whole, normal(4, 6), lambda x: reduced(x).relu(), reference=lambda x, _: x.relu())
    assert right.verdict == "pass", str(right)
    early = quick(whole, normal(4, 6), lambda x: reduced(x.relu()), reference=lambda x, _: x.relu())
    assert [each.check for each in early.findings] == ["forward"]


def test_a_gradient_that_is_summed_later_is_declared(placed):
    def scaled(x):
        return x * (1 + get_rank())

    assert (
        quick(placed(Replicate(), Partial("avg"), Partial()), normal(4), scaled).verdict == "pass"
    )
    outcome = example_only(placed(Replicate(), Partial("avg")), normal(4), scaled)
    assert "Their sum is right, so an all-reduce is missing" in str(outcome)


@pytest.mark.parametrize(
    ("kernel", "target"),
    [
        pytest.param(around(forward=lambda x: x + get_rank()), "output", marks=pytest.mark.slow),
        (around(backward=lambda g, x: g * (1 + get_rank())), "x"),
    ],
)
def test_a_replica_that_is_wrong_only_on_rank_1(placed, kernel, target):
    (finding,) = quick(placed(Replicate(), Replicate()), normal(4, 6), kernel).findings
    assert (finding.check, finding.target) == ("replicas", target)
    assert "not the same on rank 1 as on rank 0" in finding.message


def test_replicas_may_round_differently(placed):
    def kernel(x):
        return (x.flip(-1) if get_rank() else x).exp().sum(-1)

    assert quick(placed(Replicate(), Replicate()), normal(4, 40), kernel).verdict == "pass"


def test_replicas_of_other_shapes_are_no_refusal(placed):
    def kernel(x):
        return x[: 6 + get_rank()] * 2

    outcome = quick(placed(Replicate(), Replicate()), normal(4), kernel)
    assert "(6,) torch.float32 on rank 0, (7,) torch.float32 on rank 1" in str(outcome.findings[0])


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (around(torch.neg, lambda g, x: g.neg_()), "mutation"),
        (around(backward=lambda g, x: g.new_empty(g.shape) * 0 + g), "memory"),
        (around(backward=lambda g, x: g * (1 + (not x.is_contiguous()))), "layout"),
    ],
)
@pytest.mark.slow
def test_the_ranks_get_the_checks_of_memory(placed, kernel, expected):
    outcome = quick(placed(Shard(0), Shard(0)), normal(4, 6), kernel)
    assert expected in {each.check for each in outcome.findings}, str(outcome)


@pytest.mark.parametrize(
    "kernel",
    [lambda x: rms_norm(x * 1e-3, x.shape[-1:]), lambda x: dropout(x, 0.5), torch.relu_],
)
def test_what_passes_in_one_process_passes_on_ranks(placed, kernel):
    outcome = quick(placed(Shard(0), Shard(0)), normal(4, 6), kernel)
    assert outcome.verdict == "pass", str(outcome)


def test_one_tensor_may_be_two_outputs(placed):
    outcome = quick(placed(Shard(0), Shard(0)), normal(4), lambda x: (x.sin(),) * 2)
    assert outcome.verdict == "pass", str(outcome)


def test_a_weight_that_the_ranks_would_keep_to_themselves_is_refused(placed):
    layer = torch.nn.Linear(6, 6)
    with pytest.raises(UsageError, match="pass it as an argument"):
        quick(placed(Shard(0), Shard(0)), normal(4, 6), lambda x: layer(x))


def test_an_output_that_loses_its_sharded_axis_fails(placed):
    whole, domain = placed(Shard(1), Shard(1)), Domain(x="rows 6", rows=Extent(low=1, high=2))
    outcome = quick(whole, normal(2, 6), lambda x: (2 * x).squeeze(0), domain=domain)
    assert "has no axis for Shard(dim=1)" in str(outcome.findings[0])
    with pytest.raises(UsageError, match="does not fit the example: `output`"):
        quick(placed(Shard(0), Shard(4)), normal(4), torch.sin)


def test_a_wrong_output_is_traced_to_the_shard_that_its_rank_returned(placed):
    def kernel(x):
        return (x * (1 + get_rank())).flatten()

    whole, domain = placed(Shard(0), [Shard(0)]), Domain(x=Floats((3, 6)))
    outcome = quick(whole, normal(3, 6), kernel, reference=lambda x, _: x.flatten(), domain=domain)
    assert "rank 1 is wrong, where the shards have lengths 12, 6" in str(outcome)


def test_a_rank_that_dies_in_a_second_backward_has_not_refused_it(placed):
    outcome = quick(placed(Shard(0), Shard(0)), normal(4), kernels.DiesIfRepeated.apply)
    assert [each.check for each in outcome.findings] == ["state"], str(outcome)


def test_the_ranks_have_the_default_dtype_of_their_driver(placed):
    torch.set_default_dtype(torch.float64)
    try:
        assert placed(Shard(0), Shard(0))(normal(2), lambda _: torch.ones(1)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_open_block_leaves_other_checks_alone(shared):
    outcome = quick(lambda x: x.sin() if len(x) > 1 else os._exit(3), normal(4), isolate=True)
    assert outcome.verdict == "crash"


def test_a_pool_starts_no_further_pool(monkeypatch):
    monkeypatch.setattr("conformance.frameworks.ranks.pool.is_serving", True)
    with pytest.raises(UsageError, match="as it is imported"), on_ranks(abs, 1, [Shard(0)], None):
        pass


def test_a_rank_that_raises_refuses_one_case(placed):
    whole = placed(Shard(0), Shard(0))
    with pytest.raises(RuntimeError, match=r"rank 1 raises ValueError.*kernels.py:\d+\nplease"):
        whole(normal(1), kernels.refuses_if_empty)
    (result,) = quick(whole, normal(4), kernels.refuses_if_empty).results
    assert result.verdict == "pass" and any("rank 1" in each.reason for each in result.refusals)


def test_a_rank_that_dies_fails_one_case(placed):
    (result,) = quick(placed(Shard(0), Shard(0)), normal(4), kernels.dies_if_empty).results
    assert result.verdict == "fail" and result.judged > 10
    assert "Rank 1 crashed: Killed. The shards are uneven." in result.findings[0].message


def test_a_rank_that_waits_forever_fails_one_case(placed):
    kernel = around(backward=kernels.skips_if_empty)
    (result,) = quick(placed(Shard(0), Shard(0)), normal(4), kernel).results
    assert result.verdict == "fail" and result.judged > 10
    words = "Rank 0 waits forever in `all_reduce` at kernels.py:14, and rank 1 has returned."
    assert words in result.findings[0].message


def is_alive(pid):
    return subprocess.run(["kill", "-0", str(pid)], capture_output=True).returncode == 0


@pytest.mark.slow
def test_a_slow_rank_has_until_the_timeout_and_no_process_is_left():
    with on_ranks(kernels.calling, 2, [Shard(0)], Shard(0), timeout=3.5) as whole:
        assert whole(torch.tensor([0, 2.5]), kernels.sleeps).tolist() == [2.5, 2.5]
        pids = whole(normal(2), kernels.process_id).tolist()
        with pytest.raises(RuntimeError, match="rank 1 is still running after the timeout of 3.5"):
            whole(torch.tensor([0, 99.0]), kernels.sleeps)
        pids += whole(normal(2), kernels.process_id).tolist()
        assert is_alive(pids[-1])
    assert len(set(pids)) == 5 and not any(map(is_alive, pids))
    with pytest.raises(UsageError, match="`with` block"):
        whole(normal(2), kernels.process_id)


@pytest.mark.slow
def test_a_reproducer_starts_its_own_ranks(placed):
    kernel = around(backward=lambda g, x: g * (1 + get_rank()))
    (finding,) = example_only(placed(Replicate(), Replicate()), normal(4), kernel).findings
    done = subprocess.run(
        [sys.executable, "-c", finding.reproducer], capture_output=True, text=True
    )
    assert "AssertionError: The gradient of `x` is not the same on rank 1" in done.stderr


@pytest.mark.slow
def test_under_torchrun_one_rank_searches_and_all_get_its_outcome():
    script = Path(__file__).with_name("under_torchrun.py")
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    environment = os.environ | {"PYTHONPATH": str(script.parents[2])}
    done = subprocess.run(
        [sys.executable, *command, "--local-addr=127.0.0.1", script],
        capture_output=True,
        text=True,
        env=environment,
        timeout=200,
    )
    assert sorted(done.stdout.split()) == ["rank-0-done", "rank-1-done"], done.stderr


@pytest.mark.parametrize("has_group", [False, True])
@pytest.mark.parametrize("kernel", [around(summed), around(backward=lambda g, x: summed(g))])
def test_a_plain_check_of_a_collective_points_to_on_ranks(kernel, has_group, request):
    if has_group:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        request.addfinalizer(dist.destroy_process_group)
        assert quick(around(), normal(4)).verdict == "pass"
    with pytest.raises(UsageError, match="on_ranks"):
        check(kernel, normal(4))


def test_one_call_shows_both_hidden_parameters_and_a_collective(request):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    request.addfinalizer(dist.destroy_process_group)
    tables, calls = [normal(5, 3).requires_grad_()], []

    def lookup(index):
        calls.append(index)
        return around(summed)(tables[0][index])

    with pytest.raises(UsageError, match="on_ranks"):
        check(lookup, torch.tensor([1, 2]))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.sin, 0, [Shard(0)], Shard(0)), "ranks must be a number from 1 to 64"),
        ((torch.sin, 2, Shard(0), Shard(0)), "inputs must be a list"),
        ((torch.sin, 2, [0], Shard(0)), "inputs takes Shard"),
        ((torch.sin, 2, [Shard(0)], Partial("max")), "must be a sum or avg"),
        ((lambda x, lock=threading.Lock(): x, 2, [Shard(0)], Shard(0)), "cannot be sent"),  # noqa: B008
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(UsageError, match=words), on_ranks(*arguments):
        pass


@pytest.mark.parametrize(("placement", "words"), [(None, "no placement"), (Shard(2), "no axis")])
def test_placements_that_do_not_fit_the_example_are_named(placed, placement, words):
    with pytest.raises(UsageError, match=words):
        check(placed(placement, Shard(0)), normal(4, 6), torch.sin)


def test_an_accelerators_error_that_stays_is_no_refusal(placed):
    def lost_when_narrow(x):
        if x.shape[-1] == 1:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        return x.sin()

    for fn in (placed(Shard(0), Shard(0)), kernels.calling):
        outcome = check(fn, normal(4, 16), lost_when_narrow, reference=lambda x, _: x.sin())
        assert outcome.verdict == "crash" or torch.accelerator.is_available()


def test_an_argument_that_the_ranks_cannot_import_is_not_the_kernels_fault(placed, monkeypatch):
    module = types.ModuleType("only_in_the_driver")
    exec("def doubled(x):\n    return 2 * x", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(UsageError, match="cannot be sent to the ranks.*only_in_the_driver"):
        quick(placed(Shard(0), Shard(0)), normal(4), module.doubled)


def test_a_deadlock_in_which_the_ranks_spin_is_named_at_once(placed):
    with pytest.raises(RuntimeError, match="0 waits forever at kernels.py"):
        placed(Shard(0), Shard(0))(torch.ones(4), kernels.spins)
