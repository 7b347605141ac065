"""A check of a Triton kernel on the CPU: its findings, its verdicts and what it costs."""

from contextlib import suppress

import pytest
import torch
import triton

import conformance
from conformance.execution.launches import hooks, self_test
from tests.engine.kernels import checks_failed, quick, randn
from tests.launches import kernels
from tests.launches.kernels import eager_gate, gate, gate_backward
from tests.launches.launching import line_of

X, W = randn(3, 32), randn(32, seed=1)
A, B = randn(4, 16).bfloat16(), randn(16, 8, seed=1).bfloat16()


@pytest.mark.parametrize(
    ("dtype", "reference"), [(torch.float32, eager_gate), (torch.bfloat16, None)]
)
def test_a_right_kernel_passes_in_few_calls_and_specialisations(dtype, reference):
    calls, kernel = [], gate()

    def counted(x, w):
        calls.append(x.shape[-1])
        return kernel(x, w)

    outcome = conformance.check(counted, X.to(dtype), W.to(dtype), reference=reference)
    (result,) = outcome.results
    assert result.verdict == "pass" and "interpreted on the CPU" in str(outcome), outcome
    assert len(calls) <= 400 and max(calls) > 128
    assert 1 < result.specialisations["gate_forward"] <= 15
    assert 3 < result.specialisations["gate_backward"] <= 15 + 2


@pytest.mark.parametrize(
    ("fault", "marker", "words"),
    [
        ("load", "load", "`gate_backward` loads outside `W`"),
        ("race", "race", "race for an entry of `DW`"),
        ("unwritten", "store", "holds uninitialised memory"),
    ],
)
def test_a_fault_of_memory_is_named_by_its_line(fault, marker, words):
    (finding,) = quick(gate(fault), X, W, reference=eager_gate).findings
    assert finding.check == "memory" and words in finding.message
    assert line_of(gate_backward.fn, marker) in finding.message and not finding.declaration


def test_masked_lanes_matter_only_if_the_result_depends_on_them():
    assert quick(kernels.centre(has_other=True), X).verdict == "pass"
    line = line_of(kernels.centre_rows, "masked")
    outcome = quick(kernels.centre(has_other=False), X)
    assert f"masked lanes that are loaded without `other` at {line}" in str(outcome)


@pytest.mark.parametrize(
    ("fault", "block"),
    [
        pytest.param("first config", 16, marks=pytest.mark.slow),
        ("second block of the last config", 64),
    ],
)
def test_a_fault_under_one_config_names_it(fault, block):
    (finding,) = quick(gate(fault), X, W, reference=eager_gate).findings
    assert f"the autotuner picks BLOCK={block} for `gate_backward`" in finding.message
    assert not gate_backward.cache  # nothing was timed


def falling_back(x, w):
    with suppress(RuntimeError), torch.enable_grad():
        gate("assembly")(x.detach().requires_grad_(), w.detach()).sum().backward()
    return eager_gate(x, w)


@pytest.mark.parametrize("kernel", [gate("assembly"), falling_back])
def test_what_the_interpreter_cannot_run_is_unsupported(kernel):
    outcome = quick(kernel, X, W, reference=eager_gate)
    assert outcome.verdict == "unsupported" and not outcome.findings
    assert line_of(gate_backward.fn, "assembly") in str(outcome)


@pytest.mark.slow
def test_a_fault_does_not_hide_behind_sizes_that_cannot_be_interpreted():
    def kernel(x, w):
        return gate("assembly" if x.shape[1] > 32 else "last config")(x, w)

    assert checks_failed(quick(kernel, X, W, reference=eager_gate)) == {"gradient"}


def with_fallback(x, w):
    return gate()(x, w) if x.is_cuda else eager_gate(x, w)


def only_on_cuda(x, w):
    assert x.is_cuda
    return gate()(x, w)


@pytest.mark.parametrize("kernel", [with_fallback, only_on_cuda])
def test_a_kernel_that_launches_nothing_is_inconclusive(kernel):
    outcome = quick(kernel, X, W)
    assert outcome.verdict == "inconclusive" and "emulate_cuda()" in str(outcome), outcome


def test_a_wrong_fallback_fails_all_the_same():
    def kernel(x, w):
        return gate()(x, w) if x.is_cuda else x.tanh() * w

    assert checks_failed(quick(kernel, X, W, reference=eager_gate)) == {"forward"}


@pytest.mark.slow
def test_a_product_that_takes_only_bfloat16_is_judged_in_float64():
    (result,) = quick(kernels.product(), A, B).results
    assert result.verdict == "pass", result
    (finding,) = quick(kernels.product("scale"), A, B).findings
    assert (finding.check, finding.target) == ("gradient", "b")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["last tile", "far tile"])
def test_a_fault_past_the_first_tile(fault):
    (finding,) = conformance.check(kernels.product(fault), A, B, reference=torch.mm).findings
    assert (finding.check, finding.target) == ("gradient", "b") and finding.trigger


@pytest.mark.slow
def test_the_default_of_tf32_is_named_and_can_be_declared():
    example = kernels.product(dtype=torch.float32), A.float(), B.float()
    assert quick(*example, reference=torch.mm).declaration == "tf32=True"


@pytest.fixture
def other_triton(monkeypatch):
    monkeypatch.setattr(self_test, "interpret", lambda *_: None)
    hooks._mismatch.cache_clear()
    yield
    hooks._mismatch.cache_clear()


def test_a_triton_whose_internals_differ_is_refused(other_triton):
    outcome = quick(gate(), X, W, reference=eager_gate)
    assert outcome.verdict == "unsupported" and "its self-test fails" in str(outcome), outcome


def test_a_forward_that_needs_whole_blocks_is_offered_that_domain():
    def doubled(x):
        y = torch.empty_like(x := x.contiguous())
        kernels.double_blocks[(triton.cdiv(x.numel(), 16),)](x, y)
        return y

    outcome = quick(doubled, randn(32), reference=lambda x: 2 * x, order=0)
    assert checks_failed(outcome) == {"memory"} and "multiple_of=16" in outcome.declaration


def test_an_autotuner_of_a_packages_own_is_pinned_too_and_so_is_a_reproducer(monkeypatch):
    class Timing(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            raise AssertionError("it would time its configs")

    monkeypatch.setattr(gate_backward, "__class__", Timing)
    (finding,) = quick(gate("last config"), X, W, reference=eager_gate).findings
    assert "BLOCK=64" in finding.message
    with pytest.raises(AssertionError, match="gradient of `x`"):
        exec(finding.reproducer, {"__name__": "__main__"})


@torch.library.custom_op("launches::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    y = x.new_empty(x.shape, dtype=torch.float32)
    rows, width = x.shape
    launch = kernels.centre_rows[(rows,)]
    launch(x.contiguous()[0], y[0], width, True, triton.next_power_of_2(width))
    return (factor * y).to(x.dtype)


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.002, "fail")])
def test_casts_and_views_inside_a_custom_operator(factor, verdict):
    class Centre(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: scaled(x, 1.0))
        backward = staticmethod(lambda ctx, grad: scaled(grad, factor))

    outcome = quick(Centre.apply, X.bfloat16())
    assert outcome.verdict == verdict, str(outcome)
    assert all(finding.check == "gradient" for finding in outcome.findings)


def test_a_config_that_fails_a_static_assertion_is_passed_over_in_the_wide_run_too():
    (result,) = quick(gate("no small blocks"), X.bfloat16(), W.bfloat16()).results
    assert result.verdict == "pass" and "itself in float64" in result.oracles, str(result)
