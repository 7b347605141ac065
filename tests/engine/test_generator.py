import math
import weakref
from collections import defaultdict

import pytest
import torch

from conformance import Domain, Extent, Floats, Indices, Mask, Operator, UsageError
from conformance.bench.scaling import case_of_size
from conformance.declaration.draw import EXTENTS, Axis
from conformance.declaration.specs import EXTREMES
from conformance.dtypes import ALL
from conformance.execution.isolation import isolated
from conformance.execution.observation import place_cotangents, place_inputs
from conformance.generator import axes, floats, layouts
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe, draw_choices
from conformance.trial import Trial
from tests.engine.kernels import run_and_list_cases

PAIR = Operator("pair", lambda x, y: (x * y, x + y), domain=Domain(x="... d", y="... d"))


def case_with(choices, spec=None, dtype=torch.float32, seed=0):
    spec = spec or Floats((2, 3, 4, 5))
    operator = Operator("one", torch.clone, domain=lambda draw: {"input": spec})
    return build_case(operator, Recipe(seed, choices), dtype, "cpu")


def values(pattern, spec=None, **options):
    return case_with({"values of input": pattern}, spec, **options).inputs["input"]


def test_the_search_reaches_each_value_of_each_axis(monkeypatch):
    from conformance import profiles

    brief = {**vars(profiles.PROFILES["deep"]), "random_cases": 0, "rerun_every": 10**6}
    monkeypatch.setitem(profiles.PROFILES, "deep", profiles.Profile(**brief))

    def domain(draw):
        shape = draw.shape("x", plain_rank=1)
        draw.extreme_cotangents(EXTREMES)
        return {"x": Floats(shape, extremes=EXTREMES), "y": Floats(draw.broadcastable("y", shape))}

    operator = Operator("pair", PAIR.implementation, domain=domain, framework=PAIR.implementation)
    reached = defaultdict(set)
    for case in run_and_list_cases(Trial(operator, "cpu", torch.complex64, "deep"))[1]:
        for name, label in case.effective.items():
            reached[str(axes.axis_kind(case.call.draw.axes, name))].add(str(label))
    layouts_reached = set(layouts.LAYOUTS) - {layouts.CONTIGUOUS}
    assert set(reached["layout"]) == layouts_reached
    assert set(reached["cotangent layout"]) == layouts_reached - {layouts.EXACT}
    assert set(reached["values"]) == {*floats.PATTERNS[1:], *EXTREMES, axes.EQUAL}
    used = {"only output[0]", "only output[1]"}
    assert set(reached["cotangent"]) == {*floats.COTANGENT_PATTERNS[1:], *EXTREMES, *used}
    assert set(reached["subset"]) == {"only x", "only y"}
    assert set(reached["rank"]) == {"0", "2", "3", "4"}
    assert {"a scalar", "one element"} <= set(reached["broadcast"])
    assert {str(extent) for extent in EXTENTS if extent != 3} <= set(reached["extent"])


STRIDES = {
    "contiguous": (60, 20, 5, 1),
    "transposed": (60, 20, 1, 4),
    "permuted": (20, 40, 5, 1),
    "channels-last": (60, 1, 15, 3),
    "stepped": (120, 40, 10, 2),
    "padded": (156, 52, 13, 1),
    "offset": (60, 20, 5, 1),
    "expanded": (0, 0, 0, 0),
    "expanded over rows": (0, 20, 5, 1),
    "expanded over columns": (12, 4, 1, 0),
    "overlapping": (24, 8, 1, 1),
    "a conjugate view": (60, 20, 5, 1),
    "alone in its storage": (60, 20, 5, 1),
}


@pytest.mark.parametrize("name", layouts.LAYOUTS)
def test_tensors_have_the_strides_of_their_recipe(name):
    case = case_with({"layout of input": name, "layout of the cotangent": name}, None, ALL[-1])
    case = case.with_cotangents({"output": case.inputs["input"]})
    cotangents = case.cotangents
    pairs = [
        (place_inputs(case)["input"], case.inputs["input"]),
        (place_cotangents(case, cotangents)["output"], cotangents["output"]),
    ]
    for placed, expected in pairs:
        assert placed.stride() == STRIDES[name]
        assert torch.equal(placed, expected)
        assert placed.is_conj() == (name == "a conjugate view")
        assert (placed.storage_offset() > 0) == (name == "offset")


def test_gaps_hold_nan_and_a_write_to_them_is_noticed():
    case = case_with({"layout of input": "stepped"})
    placed = layouts.Placed(case.inputs["input"], case.layouts["input"])
    gap = placed.tensor.as_strided((1,), (1,), 1)
    assert gap.isnan().all() and placed.changes() == (False, False)
    gap.fill_(0)
    assert placed.changes() == (False, True)
    placed.tensor[0, 0, 0, 0] = 9
    assert placed.changes() == (True, False)


def test_far_offsets_pass_32_bits_though_no_stride_does():
    layout = layouts.find_layout(layouts.FAR, (3, 4), torch.bfloat16)
    assert max(layout.strides) < 2**31 < layout.storage_size((3, 4)) - 1024


def test_patterns_are_what_their_names_say():
    assert (values("zero in one place") == 0).sum() == 1
    assert (values("zero along a row") == 0).all(-1).sum() == 1
    assert (values("zero along a column") == 0).all(-2).sum() == 1
    assert len(values("tied").unique()) == 3 and len(values("all equal").unique()) == 1
    assert values("same-signed").min() > 0 and values("offset").min() > 5
    assert values("small").abs().max() < 0.01 < 100 < values("very large").abs().max()
    extreme = Floats((3, 4), extremes=EXTREMES)
    assert values("infinite", extreme).isinf().any() and values("nan", extreme).isnan().any()
    assert 0 < values("subnormal", extreme).abs().min() < torch.finfo().smallest_normal
    assert values("infinite").isfinite().all()  # not opted in


@pytest.mark.parametrize("dtype", ALL[:4])
def test_values_stay_strictly_inside_their_bounds(dtype):
    for low, high in ((0, None), (0, 1), (-1, 1), (None, -2)):
        spec = Floats((40, 5), low=low, high=high)
        for pattern in floats.patterns_of(spec):
            drawn = values(pattern, spec, dtype=dtype)
            assert drawn.dtype == dtype and drawn.isfinite().all()
            assert drawn.min() > (-math.inf if low is None else low)
            assert drawn.max() < (math.inf if high is None else high)


def test_an_example_is_summarised_once_and_only_for_the_length_of_a_check():
    example = torch.randn(40, 5)
    spec, unremembered = Floats(example=example), values("normal", Floats(example=example))
    with isolated("cpu"):
        assert torch.equal(values("normal", spec), unremembered)
        example.data += 100  # as an optimiser does, without a new version
        assert torch.equal(values("normal", spec), unremembered)
    with isolated("cpu"):
        assert values("normal", spec).mean() > 90
        reference = weakref.ref(example)
        del example, spec
        assert reference() is None


def test_indices_and_masks():
    spec = Indices((6,), low=2, high=9, ignore=-100)
    assert len(values("distinct", spec).unique()) == 6 > len(values("duplicated", spec).unique())
    assert set(values("at the ends of the range", spec).tolist()) <= {2, 8}
    assert -100 in values("partly ignored", spec)
    assert sorted(values("normal", Indices((5,), high=5, unique=True)).tolist()) == [0, 1, 2, 3, 4]
    assert values("all true", Mask((9,))).all() and not values("all false", Mask((9,))).any()


def test_a_domain_links_its_extents():
    domain = Domain(x="... 2*d", w="d 3", i=Indices("n", high="d"), d=Extent(low=2, multiple_of=2))
    operator = Operator("linked", torch.clone, domain=domain)
    recipe = Recipe(0, {"d": 7, "rank of batch": "2"})
    x, w, i = build_case(operator, recipe, torch.float32, "cpu").inputs.values()
    assert (x.ndim, x.shape[-1], w.shape) == (3, 16, (8, 3)) and i.max() < 8


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Domain(x="a-b"), "cannot read 'a-b'"),
        (lambda: Domain(x="... ..."), "more than one"),
        (lambda: Domain(eps=[]), "`eps` is empty"),
        (lambda: Domain(i=Indices("n", high="v")), "named 'v'"),
        (lambda: Floats(low=1, high=0), "low < high"),
        (lambda: Extent(low=3, high=3, multiple_of=2), "no extent satisfies"),
        (lambda: Recipe.from_id(Recipe(1, {"a": 2}).id[:-3]), "not a case id"),
    ],
)
def test_a_bad_declaration_names_its_cause(make, cause):
    with pytest.raises(UsageError, match=cause):
        make()


def test_a_released_case_id_still_opens():
    recipe = Recipe(7, {"layout of x": "stepped", "d": 65})
    stored = "r1-WzcseyJkIjo2NSwibGF5b3V0IG9mIHgiOiJzdGVwcGVkIn1d"
    assert recipe.id == stored and Recipe.from_id(stored) == recipe


def test_sizes_for_timing():
    assert 2**11 <= case_of_size(PAIR, "cpu", torch.float32, 2**12).call.largest <= 2**13


def test_a_seed_fixes_the_random_cases_for_good():
    axes = [Axis(f"a{i}", f"k{i % 3}", 0, tuple(range(1, 300))) for i in range(9)]
    assert draw_choices(axes, 1, seed=5) == [{"a8": 283, "a2": 195}]
    assert draw_choices(axes, 30, seed=5) != draw_choices(axes, 30, seed=6)
    assert draw_choices([], 5, seed=0) == []
