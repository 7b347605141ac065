"""What a recording sees, and that the step does not notice it."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import conformance
from tests.audit.steps import (
    Layer,
    Sine,
    audit,
    bad_sine,
    model_of,
    modules,
    sine,
    step,
    verdicts,
)
from tests.engine.kernels import randn


def patched_things():
    node = torch.autograd.function.BackwardCFunction
    return (
        nn.Module.__call__,
        torch.autograd._engine_run_backward,
        dict(vars(Sine)),
        dict(vars(node)),
    )


def test_no_number_random_state_or_gradient_changes():
    def trained(context):
        model = nn.Sequential(model_of(sine, bad_sine), nn.Dropout(), nn.BatchNorm1d(6))
        model[0][0].fn = lambda x: sine(x) * x.detach().abs().mean().item()
        with context(model) as recording:
            step(model)
        if context is conformance.record:
            assert recording.check(profile="quick").verdict == "fail"
        return [*(p.grad for p in model.parameters()), *model.buffers(), torch.get_rng_state()]

    plain, recorded = trained(lambda _: torch.enable_grad()), trained(conformance.record)
    assert all(map(torch.equal, plain, recorded))


def test_it_is_undone_after_an_exception():
    before = patched_things()
    with pytest.raises(ZeroDivisionError), conformance.record():
        step(model_of(sine, lambda x: 1 / 0))
    assert patched_things() == before


def test_it_holds_no_tensor_of_the_step():
    seen = []

    def watched(x):
        seen.append(weakref.ref(x.untyped_storage()))
        return sine(x)

    gc.disable()
    try:
        with conformance.record() as recording:
            step(model_of(watched, watched))
        assert recording.memory and [each() for each in seen] == [None, None]
    finally:
        gc.enable()


def test_more_layers_take_no_more_memory():
    def held(depth):
        with conformance.record() as recording:
            step(nn.Sequential(*(Layer(lambda x: sine(x.tanh())) for _ in range(depth))))
        return recording.memory

    assert held(40) == held(4)


def test_a_call_beyond_the_budget_is_inconclusive_and_says_why():
    with conformance.record(memory_budget=150) as recording:
        sine(randn(30).requires_grad_()).sum().backward()
    (result,) = recording.check().results
    assert recording.memory <= 150
    assert result.verdict == "inconclusive" and "memory budget" in str(result)


def test_a_block_with_nothing_to_check_is_inconclusive_and_one_with_stock_operators_is_not():
    assert verdicts(audit(model_of(torch.sin))) == {"the step": "pass"}
    with conformance.record() as recording:
        model_of(torch.sin)(randn(4, 6))
    outcome = recording.check()
    assert outcome.verdict == "inconclusive" and "nothing to check" in str(outcome)


def test_a_call_without_a_backward_gives_up_its_place():
    def run(model):
        for rows in range(2, 20, 2):
            model(randn(rows, 6))
        step(model)

    assert verdicts(audit(model_of(bad_sine), run)) == {"BadSine": "fail"}
    unused = audit(model_of(bad_sine), lambda model: model(randn(4, 6)))
    assert "never ran" in str(unused["BadSine"]) and unused["the step"].verdict == "inconclusive"


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints_keep_paths_and_gradients_straight(use_reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=use_reentrant)
            return x

    with conformance.record() as recording:
        step(Checkpointed(*model_of(sine, bad_sine, sine)))
    bad, good = recording.check(profile="quick").results
    assert (bad.op, modules(bad), {e.check for e in bad.findings}) == (
        "BadSine",
        ["1"],
        {"gradient"},
    )
    assert good.verdict == "pass" and sorted(modules(good)) == ["0", "2"]


@pytest.mark.parametrize("factor", [1, 1.2])
def test_a_kernel_is_called_under_the_autocast_of_its_step(factor):
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x.mm(w).to(x.dtype)

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return g @ w.mT, (x.mT @ g) * factor

    with conformance.record() as recording:
        with torch.autocast("cpu", torch.bfloat16):
            y = Product.apply(randn(4, 6).requires_grad_(), randn(6, 5, seed=1).requires_grad_())
        y.square().sum().backward()
    outcome = recording.check(profile="quick")
    assert [(e.check, e.target) for e in outcome.findings] == [("gradient", "w")] * (factor != 1)
    assert factor == 1 or "torch.autocast('cpu'" in outcome.findings[0].reproducer


def test_a_custom_operator_goes_by_its_own_name():
    @torch.library.custom_op("audited::scaled_sum", mutates_args=())
    def scaled_sum(parts: list[torch.Tensor], *, scale: float) -> torch.Tensor:
        return sum(parts) * scale

    def backward(ctx, g):
        return [g * 2.0, g]

    scaled_sum.register_autograd(backward)
    (result,) = audit(model_of(lambda x: scaled_sum([x, x.sin()], scale=2.0))).values()
    assert result.op == "audited::scaled_sum" and result.findings[0].target == "parts[1]"
    assert result.locations == [f"0 test_recording.py:{backward.__code__.co_firstlineno}"]


def test_two_kernels_of_one_name_get_a_result_each():
    other = type("Sine", (bad_sine.__self__,), {})
    assert verdicts(audit(model_of(sine, other.apply))) == {"Sine": "pass", "Sine (2)": "fail"}


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_region_runs_eagerly_and_the_result_says_so(fullgraph):
    model, graphs = model_of(sine, bad_sine), []
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=fullgraph)
    results = audit(model, lambda _: step(compiled))
    assert verdicts(results) == {"BadSine": "fail", "Sine": "pass", "the step": "pass"}
    assert modules(results["BadSine"]) == ["1"] and "ran eagerly" in str(results["the step"])
    assert not graphs


def test_a_check_inside_a_recording_still_compiles():
    graphs = []
    compiled = torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)
    with conformance.record():
        conformance.check(compiled, randn(3), profile="quick")
    assert graphs


def test_a_call_under_a_transform_is_listed():
    class Mapped(Sine):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.sin())
        setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))

    with conformance.record() as recording:
        gradient = torch.func.grad(lambda x: Mapped.apply(x).sum())(randn(3))
    assert torch.equal(gradient, randn(3).cos())
    assert recording.check().verdict == "inconclusive"


@pytest.mark.parametrize(("ranks", "verdict"), [(1, "pass"), (2, "inconclusive")])
def test_under_ddp_paths_are_the_models_and_a_collective_of_several_is_listed(ranks, verdict):
    class Summed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            torch.distributed.all_reduce(g := g.clone())
            return g

    backend, store = (
        ("gloo", torch.distributed.HashStore()) if ranks == 1 else ("fake", FakeStore())
    )
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=ranks)
    try:
        model = model_of(Summed.apply, bad_sine)
        if ranks == 1:  # it cannot reduce over ranks that are faked
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        results = audit(model)
    finally:
        torch.distributed.destroy_process_group()
    assert verdicts(results) == {"BadSine": "fail", "Summed": verdict}
    assert modules(results["BadSine"]) == ["1"]
    assert ("collective" in str(results["Summed"])) == (ranks > 1)


def test_a_check_inside_a_recording_is_no_part_of_the_step():
    with conformance.record() as recording:
        conformance.check(sine, randn(3), profile="quick")
        conformance.gradcheck(sine, randn(3, dtype=torch.float64).requires_grad_())
    assert [each.op for each in recording.check().results] == ["the step"]


def test_misuse_is_named():
    with pytest.raises(conformance.UsageError, match="nn.Module"), conformance.record(sine):
        pass
    with conformance.record() as recording, pytest.raises(conformance.UsageError, match="after"):
        recording.check()
    with pytest.raises(conformance.UsageError, match="unknown profile"):
        recording.check(profile="fast")


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_a_node_of_cpp_code_is_listed():
    with torch.library._scoped_library("unrecorded", "DEF") as library:
        library.define("copy(Tensor x) -> Tensor")
        library.impl("copy", lambda x: x.detach().clone(), "CPU")
        results = audit(model_of(lambda x: torch.ops.unrecorded.copy(x)))
        waiver = {"WarnNotImplemented": "unchecked=True"}
        waived = audit(model_of(lambda x: torch.ops.unrecorded.copy(x)), declarations=waiver)
    assert "C++" in str(results["WarnNotImplemented"]) and results["Layer"].verdict == "fail"
    assert [each["WarnNotImplemented"].verdict for each in (results, waived)] == [
        "inconclusive",
        "skipped",
    ]


def test_no_waiver_hides_a_fault():
    results = audit(model_of(bad_sine), declarations={"BadSine": "unchecked=True"})
    assert results["BadSine"].verdict == "fail"


def test_a_float32_kernel_is_held_to_float32_under_autocast():
    def run(model):
        with torch.autocast("cpu", torch.bfloat16):
            step(model)

    assert audit(model_of(lambda x: bad_sine(x.float())), run)["BadSine"].findings[0].in_step


class Settings(dict):
    __getattr__ = dict.get


def test_odd_arguments_reach_the_kernel_as_they_are():
    class Scaled(Sine):
        @staticmethod
        def forward(ctx, x, settings):
            ctx.settings = {"itself": vars(ctx), "scale": settings.scale}
            return x * settings.scale

        @staticmethod
        def backward(ctx, g):
            return g * ctx.settings["scale"], None

    settings = Settings(scale=randn(6))
    assert verdicts(audit(model_of(lambda x: Scaled.apply(x, settings)))) == {"Scaled": "pass"}
    settings["itself"] = settings
    results = audit(model_of(lambda x: Scaled.apply(x, settings), sine))
    assert verdicts(results).items() >= {"the recording": "inconclusive", "Sine": "pass"}.items()
    assert "RecursionError" in str(results["the recording"])


def test_a_nested_tensor_is_listed():
    x = torch.nested.nested_tensor([randn(2, 3), randn(4, 3)], layout=torch.jagged)
    with conformance.record() as recording:
        sine(x.requires_grad_()).values().sum().backward()
    assert "nested" in str(recording.check())


def test_steps_may_run_in_several_threads():
    before, interval = patched_things(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with conformance.record() as recording, ThreadPoolExecutor(3) as pool:
            list(pool.map(step, [model_of(sine, sine) for _ in range(30)]))
    finally:
        sys.setswitchinterval(interval)
    assert patched_things() == before
    outcome = recording.check(profile="quick")
    assert outcome.verdict == "pass", str(outcome)
