"""What is kept from an example, and what a user can state instead."""

import copy
import math
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance import Domain, Extent, Floats, Indices, UsageError
from tests.engine.kernels import assert_passes, checks_failed, kernel, quick, randn, sine, spy

X, W = randn(3, 5), randn(5, seed=1)


def calls_of(fn, *args, **options):
    """The arguments of the kernel's own calls, with the same function as its reference."""
    watched, calls = spy(fn)
    assert_passes(quick(watched, *args, reference=lambda *a, **k: fn(*a, **k), **options))
    return calls


def test_equal_extents_are_linked_and_others_vary():
    shapes = {(x.shape[-1], w.shape[-1]) for x, w in calls_of(lambda x, w: x @ w, X, W)}
    assert all(a == b for a, b in shapes) and {33, 129} <= {a for a, _ in shapes}


def test_extents_in_a_ratio_move_together():
    def gated(x, half):
        first, second = x.chunk(2, -1)
        return first * second @ half

    assert (33,) in {tuple(half.shape) for _, half in calls_of(gated, randn(3, 10), W)}


def test_an_option_that_repeats_an_extent_follows_it():
    calls = calls_of(lambda x, shape: F.layer_norm(x, shape), X, (5,))
    assert all(x.shape[-1:] == shape for x, shape in calls) and len({c[1] for c in calls}) > 2


def test_a_large_example_is_run_once_and_the_rest_are_small():
    sizes = [x.numel() for (x,) in calls_of(torch.sin, randn(300, 700))]
    assert 210000 in sizes and sorted(sizes)[len(sizes) * 2 // 3] < 1000


def test_indices_stay_in_range_and_get_duplicates():
    calls = calls_of(lambda table, index: table[index], randn(7, 4), torch.tensor([1, 5, 2]))
    assert all(((index >= 0) & (index < len(table))).all() for table, index in calls)
    assert any(len(index.unique()) < len(index) for _, index in calls)
    assert max(int(index.max()) for _, index in calls if index.numel()) > 6


def test_without_a_reference_indices_never_exceed_the_examples():
    watched, calls = spy(lambda table, index: table[index])
    assert_passes(quick(watched, randn(7, 4), torch.tensor([1, 5, 2])))
    assert all((index < min(len(table), 6)).all() for table, index in calls if table.ndim == 2)


def test_offsets_keep_their_order():
    bag = torch.nn.EmbeddingBag(10, 5)
    assert_passes(quick(bag, torch.tensor([1, 2, 4, 5, 4, 3, 2, 9]), torch.tensor([0, 3, 4])))


def test_segments_grow_with_their_sequence():
    def running(x, offsets):
        return torch.cat([part.cumsum(0) for part in x.tensor_split(offsets[1:-1].tolist())])

    calls = calls_of(running, randn(9, 5), torch.tensor([0, 2, 6, 9]))
    assert all(cuts[0] == 0 and cuts[-1] == len(x) for x, cuts in calls)
    assert min(cuts.diff().min() for _, cuts in calls) == 0
    assert max(cuts.diff().max() for _, cuts in calls) > 32


def test_an_axis_left_at_its_default_is_counted_from_both_ends():
    def negative_is_wrong(x, dim=1):
        return sine(lambda g, x: g * x.cos() * dim)(x)

    assert "dim is -1" in quick(negative_is_wrong, X).findings[0].message


def test_a_weight_of_ones_takes_both_signs():
    unsigned = kernel(torch.mul, lambda g, x, w: (g * w.abs(), (g * x).sum_to_size(w.shape)))
    assert checks_failed(quick(unsigned, X, torch.ones(5), reference=torch.mul)) == {"gradient"}


def test_a_normalised_example_stays_so():
    calls = calls_of(lambda x, p: x * p, X.clone().requires_grad_(), X.softmax(-1))
    assert all((p.sum(-1) - 1).abs().lt(1e-5).all() for _, p in calls if p.numel() and p.ndim)


def test_a_definite_matrix_stays_so_and_is_differentiated_as_symmetric():
    outcome = assert_passes(quick(torch.linalg.cholesky, X.double() @ X.double().T))
    assert not any("positive-definite" in each.reason for each in outcome.results[0].refusals)


def test_rotation_tables_stay_on_the_circle():
    angle = randn(3, 5, seed=2)
    rotate = kernel(
        lambda x, cos, sin: x * (cos * cos + sin * sin), lambda g, x, cos, sin: (g, None, None)
    )
    outcome = quick(rotate, X, angle.cos(), angle.sin())
    assert "constant table" in assert_passes(outcome).results[0].unreached[0]


def test_a_gradient_that_is_wrong_at_odd_widths_is_not_excused():
    def swap(x):
        half = x.shape[-1] // 2
        return torch.cat([x[..., half:], x[..., :half]], -1)

    outcome = quick(kernel(swap, lambda g, x: swap(g)), randn(3, 8), reference=swap)
    assert (checks_failed(outcome), outcome.declaration) == ({"gradient"}, "")

    def in_pairs(g, x):
        gradient = g * x.cos()
        gradient[..., x.shape[-1] // 2 * 2 :] = 0
        return gradient

    assert checks_failed(quick(sine(in_pairs), randn(3, 8), reference=torch.sin)) == {"gradient"}


def test_a_stated_domain():
    domain = Domain(
        x=Floats("... d", low=1, high=2),
        w=Floats("d", constant=True),
        d=Extent(low=1, high=40, multiple_of=5),
        power=[2, 3],
    )
    calls = calls_of(lambda x, w, power: x**power * w, X.abs() / 9 + 1, W, domain=domain)
    assert {power for *_, power in calls} == {2, 3}
    assert {len(w) for _, w, _ in calls} <= set(range(5, 41, 5))
    assert all(((x > 1) & (x < 2)).all() for x, *_ in calls)


def test_nested_arguments_and_outputs():
    Pair = namedtuple("Pair", "total count")

    def fn(parts, *, options):
        return {"pair": Pair(parts[0] * parts[1] * options["by"], 3), "none": None}

    assert_passes(quick(fn, [X, W], kwargs={"options": {"by": 2.0}}))


def test_a_library_operator():
    @torch.library.custom_op("gradconform_test::twice", mutates_args=())
    def twice(source: torch.Tensor) -> torch.Tensor:
        return source * 2

    twice.register_autograd(lambda ctx, g: g * 3)
    for fn in (twice, torch.ops.gradconform_test.twice):
        assert quick(fn, X).findings[0].target == "source"


class Scale(torch.nn.Module):
    def __init__(self, factor=1):
        super().__init__()
        self.gain, self.factor = torch.nn.Parameter(torch.ones(5)), factor

    def forward(self, x):
        return x * (self.gain * self.factor - self.gain.detach() * (self.factor - 1))


def test_parameters_are_checked_with_any_kind_of_reference():
    wrong = Scale(2)
    for reference in (None, Scale(), lambda x: x * wrong.gain):
        assert [each.target for each in quick(wrong, X, reference=reference).findings] == [
            "self.gain"
        ]
    assert quick(lambda x: wrong(x), X).findings[0].target == "wrong.gain"


def test_a_catalogue_operator_lends_its_oracles_and_domain():
    half = X.half(), torch.tensor([1, 0, 4])
    assert_passes(
        quick(lambda x, t: F.cross_entropy(x.float(), t), *half, reference="cross_entropy")
    )
    outcome = quick(F.softmax, X, -1, reference="softmax")
    assert assert_passes(outcome).results[0].oracles["analytic"].agreed
    assert_passes(quick(torch.nn.RMSNorm(5, eps=1e-4), X, reference="rms_norm"))

    def last_axis_only(x, dim):
        y = x.softmax(dim).detach()
        return y + (
            y * (x - (y * x).sum(-1, keepdim=True))
            - (y * (x - (y * x).sum(-1, keepdim=True))).detach()
        )

    assert (
        "dim is"
        in conformance.check(last_axis_only, X, -1, reference="softmax").findings[0].message
    )


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        ((3, X), {}, "must be callable"),
        ((torch.nn.ReLU, X), {}, r"pass ReLU\(\)"),
        ((torch.sin, torch.arange(3)), {}, "no floating-point tensor"),
        ((torch.sin, X.to("meta")), {}, "not a dense tensor"),
        ((torch.sin, X), {"reference": "softmx"}, "did you mean 'softmax'"),
        ((torch.sin, X), {"reference": "addmm"}, "does not fit addmm"),
        ((torch.nn.RMSNorm(5), X), {"reference": "rms_norm"}, "`eps` is None"),
        ((torch.sin, X[:0]), {}, "example is empty"),
        ((torch.nn.LazyConv3d(2, 3), X), {}, "lazy module raises"),
        ((torch.sin, X), {"reference": lambda x: x[9]}, "reference raises on the example"),
        ((torch.sin, X), {"dtypes": ["int8"]}, "unknown dtype 'int8'"),
        ((torch.sin, X), {"dtypes": []}, "dtypes is empty"),
        ((torch.sin, X), {"devices": "gpu"}, "unknown device 'gpu'"),
        ((torch.sin, X), {"allow": ["mutate"]}, "no check 'mutate'"),
        ((torch.sin, X), {"profile": "fast"}, "unknown profile"),
        ((torch.sin, X), {"order": 3}, "1 or 2"),
        ((torch.sin, X), {"domain": Domain(y="a")}, "describes a tensor `y`"),
        ((torch.sin, X), {"domain": Domain(input="a a")}, "which is not 'a a'"),
        ((torch.sin, X), {"domain": Domain(input=Indices(high=2))}, "with Floats"),
        ((torch.sin, X), {"domain": Domain(input="a b", b=[1, 2])}, "both an option and an extent"),
        ((torch.sin, X), {"domain": Domain(input=Floats(layouts=["odd"]))}, "unknown layout 'odd'"),
        ((Scale(), X), {"reference": torch.nn.Linear(5, 5)}, "parameters have shapes"),
    ],
)
def test_bad_usage_names_its_cause(args, options, cause):
    with pytest.raises(UsageError, match=cause):
        conformance.check(*args, **options)


def test_signs_mostly_stay_signs():
    calls = calls_of(torch.mul, X.clone().requires_grad_(), torch.tensor([1.0, -1, -1, 1, 1]))
    assert sum(bool((signs.abs() == 1).all()) for _, signs in calls) > 0.8 * len(calls)


@pytest.mark.parametrize("is_constant", [True, False])
def test_only_a_constant_stays_sorted(is_constant):
    fn, calls = spy(lambda x, times: x * times)
    quick(fn, randn(6).requires_grad_(), torch.linspace(-1, 2, 6).requires_grad_(not is_constant))
    assert all(times.ndim == 0 or (times.diff() > 0).all() for _, times in calls) == is_constant


def per_group(backward_sizes):
    """A grouped product, which leaves rows unwritten if its sizes do not add up."""

    def multiply(x, weights, sizes):
        y, start = x.new_empty(len(x), weights.shape[2]), 0
        for weight, size in zip(weights, sizes.tolist(), strict=True):
            y[start : start + size] = x[start : start + size] @ weight
            start += size
        return y

    class Grouped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weights, sizes):
            ctx.save_for_backward(weights, sizes)
            return multiply(x, weights, sizes)

        @staticmethod
        def backward(ctx, grad):
            weights, sizes = ctx.saved_tensors
            return multiply(grad, weights.mT, backward_sizes(sizes)), None, None

    return Grouped.apply


def test_sizes_of_groups_keep_their_sum():
    example = randn(12, 5).requires_grad_(), randn(3, 5, 7).detach(), torch.tensor([5, 0, 7])
    outcome = quick(per_group(lambda sizes: sizes), *example)
    assert outcome.verdict == "pass" and "looks like the sizes of groups" in str(outcome)
    assert quick(per_group(lambda sizes: sizes.flip(0)), *example).verdict == "fail"


def test_labels_whose_sum_is_an_extent_by_chance_are_varied():
    def loss(x, weight, labels):
        return torch.nn.functional.cross_entropy(x @ weight.T, labels)

    outcome = quick(loss, randn(3, 5), randn(12, 5), torch.tensor([5, 0, 7]))
    assert outcome.verdict == "pass" and "sizes of groups" not in str(outcome)


def test_running_sums_of_sizes_keep_their_end():
    def by_ends(x, weights, ends):
        return per_group(lambda sizes: sizes)(x, weights, ends.diff(prepend=ends.new_zeros(1)))

    example = randn(12, 5).requires_grad_(), randn(3, 5, 7).detach(), torch.tensor([5, 5, 12])
    assert quick(by_ends, *example).verdict == "pass"


def test_a_tensor_of_a_dtype_with_no_arithmetic_is_taken():
    index = torch.tensor([1, 2, 0], dtype=torch.uint16)
    assert_passes(quick(lambda x, index: x[index.long()], X, index))
    marked = X.to(torch.float8_e4m3fn).requires_grad_()
    assert not quick(lambda x, scale: x.float() * scale, marked, W).findings


@pytest.mark.parametrize("form", ["two modules", "one for both", "beside an activation"])
def test_a_reference_may_hold_copies_of_the_kernels_layers_in_any_form(form):
    first, last = torch.nn.Linear(5, 5), torch.nn.Linear(5, 5)
    z, a, tanh = copy.deepcopy(first), copy.deepcopy(last), torch.nn.Tanh()
    reference = {
        "two modules": lambda x: a(z(x).tanh()),
        "one for both": torch.nn.Sequential(z, tanh, a),
        "beside an activation": lambda x: a(tanh(z(x))),
    }[form]
    assert_passes(quick(lambda x: last(first(x).tanh()), X, reference=reference))


@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_reference_may_hold_clones_of_the_parameters(factor):
    layer = torch.nn.Linear(5, 3)
    weight, bias = (parameter.detach().clone() for parameter in layer.parameters())
    scaled = kernel(torch.clone, lambda g, _: factor * g)
    outcome = quick(
        lambda x: x @ scaled(layer.weight).T + layer.bias,
        X,
        reference=lambda x: x @ weight.T + bias,
    )
    assert [each.target for each in outcome.findings] == ([] if factor == 1 else ["layer.weight"])


def test_a_lazy_module_that_is_never_called_is_left_alone():
    layer = torch.nn.Linear(5, 3)
    layer.unused = torch.nn.LazyLinear(2)
    assert_passes(quick(layer, X))


def test_a_declared_operator_may_have_an_infinite_bound():
    domain = Domain(input=Floats("rows columns", low=0, high=math.inf))
    operator = conformance.Operator("log", torch.log, domain=domain)
    assert_passes(conformance.check_operator(operator, dtypes="float32", profile="quick"))


def test_a_parameter_that_the_reference_ignores_is_named():
    (result,) = quick(Scale(), X, reference=torch.clone).results
    assert any("does not read `self.gain`" in note for note in result.notes)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, math.inf, torch.float32), (1e-10, 1e-8, torch.float32), (0.99, 1, torch.bfloat16)],
)
def test_values_keep_to_stated_bounds_that_are_infinite_or_close(low, high, dtype):
    def scaled(x):
        assert ((x >= low) & (x <= high)).all()
        return 3 * x

    x = (low + (min(high, 1) - low) * (X.sigmoid() + 1) / 3).to(dtype)
    assert_passes(quick(scaled, x, domain=Domain(x=Floats("n d", low=low, high=high))))


def test_a_stated_shape_leaves_float8_as_it_is():
    def scaled(x, weight):
        assert weight.itemsize == 1
        return x * weight.to(x.dtype)

    domain = Domain(x="n d", weight="d")
    assert_passes(quick(scaled, X, W.to(torch.float8_e4m3fn), domain=domain))


def test_a_pass_says_which_tensors_kept_their_values():
    mask, limit = torch.ones(5, dtype=torch.long), torch.tensor([math.inf, 1, 1, 1, 1])
    text = str(assert_passes(quick(lambda x, mask, limit: x.minimum(limit) * mask, X, mask, limit)))
    assert "`mask` holds one value" in text and "`limit` is not finite" in text
