"""Modes as promises, their finer faults, and the inputs that came with them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
from cases.faults.modes import Gate, scaled_sine
from conformance.api import check_operator
from conformance.catalogue import find_operator
from conformance.oracles import allowance_terms
from tests.engine.kernels import assert_passes, failing, kernel, quick, randn, sine
from tests.reproducer.conftest import fork_server, run_script  # noqa: F401

X, Y = randn(3, 5), randn(3, 5, seed=1)
EAGER = ["jvp", "vmap", "autocast", "checkpoint"]


def test_a_named_mode_is_a_promise_and_an_unasked_one_is_not():
    assert failing(sine(), X, modes=["jvp"]) == {"jvp"}
    (result,) = assert_passes(quick(lambda x, y: sine()(Gate.apply(x, y)), X, Y)).results
    assert result.rules["refused_mode"] and "the mode `jvp`" in " ".join(result.unreached)


def test_a_named_mode_that_judges_nothing_is_inconclusive():
    outcome = quick(torch.sin, X, modes="fake")
    assert outcome.verdict == "inconclusive" and "no custom operator" in str(outcome)
    with pytest.raises(conformance.UsageError, match="unknown mode 'vjp'"):
        quick(torch.sin, X, modes=["vjp"])


def test_a_kernel_with_no_rule_of_its_own_runs_only_under_autocast():
    assert quick(sine(), X).results[0].modes == {"autocast": 1}
    assert not quick(sine(), X, modes=()).results[0].modes


@pytest.mark.parametrize(
    "example",
    [
        lambda: (nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.Dropout(), nn.ReLU()), X),
        lambda: (lambda x, y: (torch.maximum(x, y).sort(), None, {"sum": x.sum()}), X, Y),
        lambda: (F.cross_entropy, X.bfloat16(), torch.tensor([0, 4, 2])),
        lambda: (lambda x, y: x.mul_(y), X.cfloat(), Y.cfloat()),
    ],
)
def test_stock_torch_passes_in_each_mode(example):
    torch.manual_seed(0)
    outcome = quick(*example(), modes=EAGER)
    assert not outcome.findings and outcome.results[0].modes.keys() >= {*EAGER[:3]}, str(outcome)


def test_a_custom_operator_loses_its_tangent_which_fails_only_if_promised():
    assert failing(scaled_sine, X, Y, modes=["jvp"]) == {"jvp"}


@pytest.mark.slow
def test_nested_forward_mode_is_checked_where_it_is_asked_for():
    example = X.double(), Y.double()
    assert_passes(quick(Gate.apply, *example, order=2))
    (finding,) = quick(Gate.apply, *example, order=2, modes="jvp").findings
    assert finding.target == "forward over forward"
    assert_passes(quick(lambda a, b: a.sigmoid() * b, *example, order=2, modes="jvp"))


def test_forward_over_reverse_sees_a_backward_that_drops_tangents():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x), ctx.save_for_forward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * torch.autograd.forward_ad.unpack_dual(*ctx.saved_tensors).primal.cos()

        @staticmethod
        def jvp(ctx, tangent):
            return tangent * ctx.saved_tensors[0].cos()

    assert [e.target for e in quick(Sine.apply, X, order=2).findings] == ["forward over reverse"]


def test_a_tangent_may_take_either_side_of_a_kink_but_no_other_value():
    def relu(at_zero):
        class Relu(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.x = x.detach()
                return x.relu()

            backward = staticmethod(lambda ctx, g: g * (ctx.x > 0))
            jvp = staticmethod(lambda ctx, t: t * ((ctx.x > 0) + at_zero * (ctx.x == 0)))

        return Relu.apply

    assert_passes(quick(relu(1), X))
    assert failing(relu(3), X) == {"jvp"}


class AveragedOverBatch(Gate):
    @staticmethod
    def backward(ctx, g):
        of_a, of_b = Gate.backward(ctx, g)
        is_batched = torch._C._functorch.is_functorch_wrapped_tensor(g)
        return of_a, of_b / 3 if is_batched else of_b


def test_a_wrong_per_sample_gradient_is_found_and_reproduced(run_script):  # noqa: F811
    (finding,) = quick(AveragedOverBatch.apply, X, Y).findings
    assert (finding.check, finding.target) == ("vmap", "b") and "per-sample" in finding.message
    assert "AssertionError: The gradient of `b`" in run_script(finding.reproducer, absent=())


def test_the_operators_of_a_backward_are_held_to_their_schemas_and_fakes():
    @torch.library.custom_op("modes::cosine", mutates_args=())
    def cosine(x: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
        scratch.data.add_(len(x.shape) > 2)
        return x.cos().contiguous()

    @cosine.register_fake
    def _(x, scratch):
        assert x.numel() < 99
        return x.new_empty(x.shape)

    def through(scratch):
        return lambda x: scaled_sine(
            sine(lambda g, x: g * cosine(x, scratch(x)))(x), torch.ones(())
        )

    outcome = quick(through(lambda x: torch.zeros(())), X[None])
    assert "overwrites `scratch`" in outcome.findings[0].message
    right = through(lambda x: torch.zeros(0))
    assert assert_passes(quick(right, X)).results[0].rules["refused_fake"]
    assert failing(right, X, modes="fake") == {"fake"}


def test_a_catalogue_operator_takes_the_transforms():
    for name in ("layer_norm", "set_item"):
        outcome = check_operator(
            find_operator(name), dtypes="float64", profile="quick", modes=EAGER[:2]
        )
        assert list(assert_passes(outcome).results[0].modes) == EAGER[:2]


@pytest.mark.parametrize(("most", "verdict"), [(2**30, "pass"), (64, "fail")])
def test_order_zero_checks_the_forward_alone(most, verdict):
    def softmax(x):
        return x.detach().softmax(-1) * (1 + (x.shape[-1] > most))

    assert quick(softmax, X, reference=lambda x: x.softmax(-1), order=0).verdict == verdict


def test_order_zero_needs_a_reference_and_sees_a_reused_buffer():
    buffers = {}

    def reusing(x):
        return torch.sin(x, out=buffers.setdefault((x.shape, x.dtype), torch.zeros(x.shape)))

    assert failing(reusing, X, reference=torch.sin, order=0) == {"state"}
    with pytest.raises(conformance.UsageError, match="reference"):
        quick(torch.sin, X, order=0)


def scaled_to_fp8(x):
    scale = x.abs().amax().clamp(min=1e-12) / 448 if x.numel() else 1
    return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


def truncated_to_fp8(x):
    mantissa, exponent = x.frexp()
    return ((16 * mantissa).trunc() / 16).ldexp(exponent)


def fp8_product(fp8, factor=1):
    product = kernel(
        lambda x, w: fp8(x).mm(fp8(w).T),
        lambda g, x, w: (fp8(g) @ fp8(w) * factor, fp8(g).T @ fp8(x)),
    )
    options = {"reference": lambda x, w: x.mm(w.T), "approximate": torch.float8_e4m3fn}
    return quick(product, randn(50, 16), randn(70, 16, seed=1), **options)


def test_a_product_may_round_to_float8_but_not_lean(monkeypatch):
    assert_passes(fp8_product(scaled_to_fp8))
    assert_passes(fp8_product(truncated_to_fp8))
    assert [each.target for each in fp8_product(scaled_to_fp8, 0.8).findings] == ["x"]
    monkeypatch.setattr(allowance_terms, "FLOAT8_BIAS_FLOOR", 0)
    assert fp8_product(truncated_to_fp8).verdict == "fail"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_a_float8_operand_is_never_widened(factor, verdict, run_script):  # noqa: F811
    def forward(x, w):
        assert w.dtype == torch.float8_e4m3fn
        return x.mm(w.to(x.dtype).T)

    product = kernel(forward, lambda g, x, w: (g @ w.to(g.dtype) * factor, None))
    outcome = quick(product, X, Y.to(torch.float8_e4m3fn))
    assert outcome.verdict == verdict and (outcome.findings or outcome.results[0].resolution < 1e-4)
    assert all("AssertionError: The grad" in run_script(e.reproducer) for e in outcome.findings)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_sparse_input_is_checked_by_its_stored_values(layout, factor, run_script):  # noqa: F811
    def backward(g, a, x):
        return (factor * g @ x.T).sparse_mask(a), a.to_dense().T @ g

    matrix = X.relu().to_sparse(layout=layout)
    outcome = quick(kernel(lambda a, x: a.to_dense().mm(x), backward), matrix, randn(5, 4))
    assert [each.target for each in outcome.findings] == ["arg0.values"] * (factor != 1), str(
        outcome
    )
    assert outcome.findings or outcome.verdict == "pass"
    assert all("AssertionError: The grad" in run_script(e.reproducer) for e in outcome.findings)


@pytest.mark.parametrize("name", ["attention", "linear_cross_entropy"])
def test_a_catalogue_operator_that_recomputes_does_so_in_its_forwards_precision(name):
    operator = find_operator(name)
    assert_passes(check_operator(operator, dtypes="float32", profile="quick", modes="autocast"))


def test_modes_given_as_an_iterator_reach_every_dtype():
    outcome = quick(torch.sin, X, dtypes=["float32", "float64"], modes=iter(["checkpoint"]))
    assert [list(each.modes) for each in outcome.results] == [["checkpoint"]] * 2
