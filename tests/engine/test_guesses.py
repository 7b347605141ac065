"""Ordinary calls and guessed ones, and values that a model could really hold."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
from conformance import Domain, Extent
from tests.engine.kernels import (
    assert_passes,
    checks_failed,
    kernel,
    pasted,
    quick,
    randn,
    sine,
    wrong_if,
)
from tests.engine.unexplained import first_failure, unexplained

X = randn(4, 16)


def raising_if(condition):
    def backward(g, x):
        if condition(x):
            raise RuntimeError("not here")
        return g * x.cos()

    return sine(backward)


GUESSES = {
    "rank": (lambda x: x.ndim != 2, X),
    "empty": (lambda x: not x.numel(), X),
    "apart": (lambda x: x.ndim == 2 and len(x) != x.shape[1], randn(4, 4)),
}


@pytest.mark.parametrize(("condition", "x"), GUESSES.values(), ids=GUESSES)
def test_a_backward_may_refuse_a_guessed_call_but_not_answer_it_wrongly(condition, x):
    (result,) = assert_passes(conformance.check(raising_if(condition), x)).results
    assert result.rules["refused_guess"] and "backward raises" in result.refusals[0].reason
    assert first_failure(raising_if(condition), x, profile="default", strict=True) == "gradient"

    def silent(x):
        return x.sin().sum() + condition(x)

    def reference(x):
        return x.sin().sum()

    assert first_failure(silent, x, profile="default", reference=reference) == "forward"


@pytest.mark.parametrize("x", [X, randn(4, 4)], ids=["unequal", "equal"])
@pytest.mark.parametrize(
    "condition", [lambda x: x.shape[-1] > 32, lambda x: x.shape[-1] == 1], ids=["long", "one"]
)
def test_a_backward_may_not_refuse_an_ordinary_call(condition, x):
    assert checks_failed(unexplained(raising_if(condition), x, profile="default")) == {"gradient"}


def test_a_stated_domain_promises_its_empty_tensors():
    fn = raising_if(lambda x: not x.numel())
    assert first_failure(fn, X, profile="default", domain=Domain(arg0="n d")) == "gradient"
    assert_passes(quick(fn, X, domain=Domain(arg0="n d", n=Extent(low=1), d=Extent(low=1))))


def test_an_invented_tensor_needs_no_gradient_but_must_not_get_a_wrong_one():
    def loss(treat):
        def weighted(x, weight: torch.Tensor | None = None):
            return (x.square() * (1 if weight is None else treat(weight))).sum()

        return weighted

    (result,) = assert_passes(quick(loss(torch.detach), X)).results
    assert any("the gradient of `weight`" in each for each in result.unreached)
    (finding,) = quick(loss(lambda weight: wrong_if(True, weight)), X).findings
    assert finding.target == "weight"


def test_nothing_is_invented_beside_stated_shapes():
    def scan(x, state: torch.Tensor | None = None):
        assert state is None
        return x.cumsum(1)

    (result,) = assert_passes(quick(scan, X, domain=Domain(x="t d"))).results
    assert not result.refusals
    assert "calls with `state`, which the domain does not state" in result.unreached


class Scale(nn.Module):
    """It cuts its weight to fit, as a kernel that trusts the input's width in effect does."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.widths = nn.Parameter(randn(width)), set()

    def forward(self, x):
        product = kernel(
            lambda x, w: x * w[: x.shape[-1]],
            lambda g, x, w: (g * w, (g * x).sum_to_size(x.shape[-1])),
        )
        return product(x, self.weight)


@pytest.mark.parametrize("width", [8, 48])
def test_a_module_gets_no_axis_that_disagrees_with_its_parameters(width):
    assert_passes(conformance.check(Scale(width), randn(4, width)))


def test_an_axis_that_equals_a_parameter_by_chance_is_still_varied():
    class Mixer(nn.Linear):
        def forward(self, x):
            return super().forward(wrong_if(x.ndim == 3 and x.shape[1] > 32, x))

    assert checks_failed(unexplained(Mixer(4, 6), randn(2, 6, 4))) == {"gradient"}


def shapes_given_to_raw_code(log, **options):
    def product(a, b):
        with log.open("a") as file:
            print([tuple(a.shape), tuple(b.shape)], file=file)
        copy = torch.empty(a.shape, dtype=a.dtype)
        ctypes.memmove(copy.data_ptr(), (held := a.detach().contiguous()).data_ptr(), held.nbytes)
        return (a + (copy - a.detach())) * b

    (result,) = assert_passes(
        conformance.check(product, X, randn(4, 16, seed=1), **options)
    ).results
    return result, [eval(line) for line in set(log.read_text().splitlines())]


def test_raw_code_gets_no_guess_without_a_reference(tmp_path):
    result, shapes = shapes_given_to_raw_code(tmp_path / "log")
    assert all(a == b and len(a) == 2 and all(a) for a, b in shapes) and len(shapes) > 10
    assert any(each.startswith("other ranks, broadcasts") for each in result.unreached)


def test_raw_code_gets_what_the_reference_takes_except_broadcasts(tmp_path):
    _, shapes = shapes_given_to_raw_code(tmp_path / "log", reference=torch.mul)
    assert all(a == b for a, b in shapes)
    assert {len(a) for a, _ in shapes} == {1, 2, 3, 4} and any(not a[0] for a, _ in shapes)


def test_an_audit_makes_no_guessed_call():
    shapes = set()
    fn = sine(lambda g, x: shapes.add(tuple(x.shape)) or g * x.cos())
    with conformance.record() as recording:
        fn(randn(4, 4).requires_grad_()).sum().backward()
    assert_passes(recording.check())
    assert len(shapes) > 5 and all(len(each) == 2 and each[0] == each[1] > 0 for each in shapes)


def test_fused_attention_gets_keys_and_values_of_one_length():
    lengths = set()

    def attention(q, k, v):
        output = F.scaled_dot_product_attention(q, k, v)
        lengths.add(tuple(each.shape[-2] for each in (q, k, v)))
        return output

    assert_passes(quick(attention, *(randn(2, 3, 5, 8, seed=seed) for seed in range(3))))
    assert all(k == v for _, k, v in lengths) and any(q != k for q, k, _ in lengths)


# Options of our choosing


def saving_in(store, backward=lambda g, x: 2 * g * x):
    def square(x, compress=False):
        if not compress:
            return x * x
        return kernel(torch.square, lambda g, x: backward(g, store(x)))(x)

    return square


def as_int8(x):
    scale = x.abs().max().clamp_min(1e-30) / 127 if x.numel() else 1
    return (x / scale).round().to(torch.int8).to(x.dtype) * scale


STORES = {
    "float8": lambda x: x.to(torch.float8_e4m3fn).to(x.dtype),
    "bfloat16": lambda x: x.bfloat16().to(x.dtype),
    "int8": as_int8,
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_an_option_that_only_loses_precision_is_offered_fixed(store):
    outcome = quick(saving_in(store), X)
    assert outcome.declaration == "domain=Domain(compress=[False])"
    assert_passes(quick(saving_in(store), X, **pasted(outcome)))


@pytest.mark.parametrize("backward", [lambda g, x: 3 * g * x, lambda g, x: 2 * g * x.abs()])
def test_a_wrong_formula_cannot_hide_behind_such_an_option(backward):
    outcome = quick(saving_in(STORES["float8"], backward), X)
    assert outcome.verdict == "fail" and not outcome.declaration


# Plausible values


def attention(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


WINDOW = torch.ones(6, 6, dtype=torch.bool).tril().triu(-2)
LEFT_PADDED = torch.ones(6, 6, dtype=torch.bool).tril() & (torch.arange(6) > 1)
LEAST = torch.finfo(torch.float32).min
MASKS = {
    "window": torch.where(WINDOW, 0.0, LEAST),
    "infinite": torch.where(WINDOW, 0.0, -torch.inf),
    "with a bias": torch.where(WINDOW, randn(6, 6), LEAST),
    "with closed rows": torch.where(LEFT_PADDED, 0.0, LEAST),
}
QKV = [randn(2, 6, 4, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_an_additive_mask_neither_fails_nor_hides_a_fault(mask):
    assert_passes(quick(attention, *QKV, mask))
    outcome = unexplained(
        lambda q, k, v, mask: attention(wrong_if(True, q), k, v, mask), *QKV, mask
    )
    assert [each.target for each in outcome.findings] == ["q"]


def test_generated_masks_leave_an_entry_of_each_row_open():
    masks = []

    def watched(q, k, v, mask):
        masks.append(mask.detach().clone())
        return attention(q, k, v, mask)

    quick(watched, *QKV, MASKS["with a bias"])
    masks = [each for each in masks if each.numel()]
    assert len({each.shape for each in masks}) > 3
    assert all(((each.abs() < 1e4) | (each < LEAST / 2)).all() for each in masks)
    assert all((each.amax(-1) > -1e4).all() for each in masks)


def test_parameters_stay_near_their_own_scale():
    peaks = []

    class Watched(nn.Linear):
        def forward(self, x):
            peaks.append(self.weight.abs().max().item())
            return super().forward(x)

    torch.manual_seed(0)
    assert_passes(conformance.check(layer := Watched(64, 4), randn(3, 64)))
    own = layer.weight.abs().max().item()
    assert 2 * own < max(peaks) < 6 * own


# What the forward reads, and whose fault it is


def test_a_forward_that_reads_requires_grad_fails_only_if_its_output_changes():
    def cached(shift):
        return lambda x: x.sin() + (0 if x.requires_grad else shift)

    (finding,) = quick(cached(0.01), X).findings
    assert finding.check == "subset" and "no input requires a gradient" in finding.message
    assert not finding.declaration
    assert_passes(quick(cached(0), X))
    assert_passes(quick(cached(0.01), X, reference=cached(0.01)))


def test_a_path_without_gradients_may_be_undefined_for_our_mask_but_not_wrong_for_our_bias():
    def inference(x):
        return x if x.requires_grad else x * (1 + 2**-23)  # another formula, as a fused one is

    def attend(x, mask: torch.Tensor | None = None):
        weights = (x if mask is None else x.masked_fill(mask, -torch.inf)).sigmoid()
        total = weights.sum(-1, keepdim=True)
        return inference(weights / (total + (total == 0) if x.requires_grad else total))

    def shifted(x, bias: torch.Tensor | None = None):
        return inference(x.sin() + bias if x.requires_grad and bias is not None else x.sin())

    (result,) = assert_passes(conformance.check(attend, X[:, :2].clone())).results
    assert "not_finite" in result.rules, str(result)
    assert "subset" in checks_failed(unexplained(shifted, X, profile="default"))


def test_a_fault_of_an_operator_that_the_reference_uses_too_is_called_torchs():
    x, y = X.clone().requires_grad_(), randn(4, 16, seed=1).sign()
    stock = quick(lambda x, y: 1 * F.soft_margin_loss(x, y), x, y, reference=F.soft_margin_loss)
    assert "torch's fault" in stock.findings[0].message
    assert "`aten.soft_margin_loss`" in stock.findings[0].message


def test_a_formula_that_both_share_and_a_fault_of_the_kernels_own_are_not():
    def softplus(x):
        return (1 + x.exp()).log()

    shared = conformance.check(lambda x: 1 * softplus(x), X, reference=softplus)
    own = quick(lambda x: wrong_if(True, x).sin(), X, reference=torch.sin)
    assert own.findings and "torch's fault" not in f"{shared}{own}"


# What building blocks of large models do


def test_an_axis_that_the_kernel_only_cuts_to_fit_stays_linked():
    def picked(x, index):
        return x.gather(1, index[: len(x), None].expand(len(x), 1))

    def backward(g, x, index):
        rows = torch.arange(len(index[: len(x)]))
        return torch.zeros_like(x).index_put((rows, index[: len(x)]), g[rows, 0]), None

    def wrong(g, x, index):
        return backward(g, x, index)[0] * (2 if len(x) > 32 else 1), None

    example = randn(6, 8), torch.tensor([1, 7, 0, 3, 3, 5])
    assert_passes(conformance.check(kernel(picked, backward), *example))
    assert checks_failed(unexplained(kernel(picked, wrong), *example)) == {"gradient"}


def test_one_output_may_have_less_precision_than_another():
    def router(logits):
        return logits[..., :2].float().sigmoid().to(logits.dtype), 1 * logits

    assert_passes(conformance.check(router, X))
    assert checks_failed(unexplained(lambda x: router(wrong_if(True, x)), X)) == {"gradient"}


def test_a_loss_that_is_attached_to_an_activation_is_offered_a_surrogate():
    def attach(factor):
        return kernel(lambda x, _: x.clone(), lambda g, _, loss: (factor * g, loss.new_ones(())))

    assert quick(attach(1), X, torch.tensor(0.5)).declaration == 'surrogate=["arg1"]'
    assert not quick(attach(2), X, torch.tensor(0.5)).declaration
