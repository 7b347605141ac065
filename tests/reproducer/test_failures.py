"""Each kind of defect gets a script that fails by it, and is silent once it is repaired."""

import functools

import pytest
import torch

import conformance
from conformance import Contract, Domain, Floats, Operator
from conformance.generator.recipe import Recipe
from conformance.replay import replay
from tests.reproducer import switchable
from tests.reproducer.finding import first_finding, reproducer
from tests.reproducer.switchable import Gated

REPAIR = """\
import sys
sys.path.insert(0, ".")
from tests.reproducer import switchable
switchable.REPAIRED = True
"""


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture
def shows_its_fault(run_script):
    def verify(source, error="AssertionError", *, is_replay=False):
        assert ("from conformance.replay import replay" in source) == is_replay, source
        absent = () if is_replay else ("conformance", "pytest")
        failure = run_script(source, absent)
        assert f"\n{error}: " in failure, failure + source
        repaired = run_script(REPAIR + source, absent)
        assert repaired == "", repaired + source
        return failure

    return verify


@pytest.mark.parametrize(
    ("name", "check", "reference"),
    [
        ("doubled", "gradient", None),
        ("detached", "gradient", torch.sin),
        ("wrong_forward", "forward", torch.sin),
        ("steep_at_zero", "gradient", None),
        ("dropped", "gradient", None),
        ("in_place", "gradient", None),
        ("reads_a_global_in_a_helper", "gradient", None),
    ],
)
def test_a_wrong_value_needs_only_torch(name, check, reference, shows_its_fault):
    kernel = getattr(switchable, name)
    shows_its_fault(reproducer(kernel, normal(2, 3), check=check, reference=reference))


def test_the_failing_call_comes_before_its_helpers_and_its_inputs():
    source = reproducer(switchable.doubled, normal(2, 3))
    landmarks = ["output = doubled(x)", "assert ", "def gradients(", "x = torch.tensor("]
    assert sorted(landmarks, key=source.index) == landmarks


@pytest.mark.parametrize(
    ("name", "check", "words", "reference"),
    [
        ("wrong_shape", "forward", "shape", torch.sin),
        ("wrong_dtype", "forward", "dtype", torch.sin),
        ("wrong_count", "forward", "returns", torch.sin),
        ("writes_past_the_end", "memory", "overwritten", torch.sin),
        ("reads_past_the_end", "memory", "past the end", torch.sin),
        ("reuses_its_output", "state", "overwritten", torch.clone),
    ],
)
def test_other_failures_are_replayed(name, check, words, reference, shows_its_fault):
    kernel = getattr(switchable, name)
    source = reproducer(kernel, normal(2, 3), check=check, words=words, reference=reference)
    assert words in shows_its_fault(source, is_replay=True).partition("AssertionError: ")[2]


@pytest.mark.parametrize("name", ["wrong_now_and_then", "wrong_at_first", "wrong_at_new_shapes"])
def test_a_fault_that_comes_and_goes(name, shows_its_fault):
    kernel = getattr(switchable, name)
    source = reproducer(kernel, normal(2, 3), check="state", reference=torch.clone)
    shows_its_fault(source, is_replay="replay(" in source)


@pytest.mark.parametrize("trigger", ["fused", "frozen", "strided"])
def test_a_replay_keeps_the_option_the_subset_and_the_cotangent(trigger, shows_its_fault):
    kernel = getattr(switchable, f"overwrites_if_{trigger}")
    source = reproducer(kernel, normal(2, 3), normal(2, 3), check="mutation")
    shows_its_fault(source, is_replay=True)


def test_no_replay_is_written_that_would_lose_its_trigger(run_script):
    def overwrites_at_an_offset(x):
        x.detach().add_(x.storage_offset() % 2)
        return x.sin()

    source = reproducer(overwrites_at_an_offset, normal(2, 3), check="mutation")
    assert "would lose the storage offset" in run_script(source)


def test_a_replay_keeps_what_the_check_was_told(shows_its_fault):
    options = {"surrogate": ["x"], "allow": ["mutation", "precision"], "profile": "quick"}
    outcome = conformance.check(switchable.rounds_and_overwrites, normal(2, 3), **options)
    (finding,) = outcome.results[0].waived
    shows_its_fault(finding.reproducer, is_replay=True)


def test_a_replay_of_an_audit_has_the_recorded_cotangent(shows_its_fault):
    with conformance.record() as recording:
        (switchable.OverwritesSevens.apply(normal(2, 3).requires_grad_()) * 7).sum().backward()
    (finding,) = recording.check(profile="quick", strict=True).findings
    shows_its_fault(finding.reproducer, is_replay=True)


def test_a_replay_that_cannot_run_its_case_does_not_pass():
    operator = Operator("sine", torch.sin, domain=Domain(input=Floats("n")))
    with pytest.raises(AssertionError, match="could not be run"):
        replay(operator, check="mutation", case=Recipe(0, {"n": 2**40}).id)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("forward_raises", "forward"),
        ("backward_raises", "gradient"),
        ("double_backward_raises", "second_order"),
    ],
)
def test_a_kernel_that_raises_fails_by_its_own_exception(name, check, shows_its_fault):
    source = reproducer(getattr(switchable, name), normal(3), check=check, order=2)
    shows_its_fault(source, "ZeroDivisionError")


def test_float32_arithmetic_in_float64(shows_its_fault):
    source = reproducer(switchable.narrow, normal(8, dtype=torch.float64), check="precision")
    assert "narrower dtype" in shows_its_fault(source, is_replay=True)


def test_a_bias_that_no_entry_shows(shows_its_fault):
    source = reproducer(switchable.biased, normal(4, 16), reference=lambda x: x.softmax(-1))
    assert "The gradient of `x` is wrong" in shows_its_fault(source, is_replay=True)


def test_a_large_case_is_written_compactly(shows_its_fault):
    source = reproducer(switchable.wrong_when_long, normal(5000), reference=torch.clone)
    shows_its_fault(source)
    assert len(source) < 4000


def test_nested_arguments_and_outputs(shows_its_fault):
    options = {"weights": Gated(normal(3), normal(3) + 1), "scale": 0.5}
    pair = [normal(2, 3), normal(2, 3) * 2]
    shows_its_fault(reproducer(switchable.nested, pair, kwargs={"options": options}))


def test_a_module_with_parameters_and_buffers(shows_its_fault):
    torch.manual_seed(0)
    module = switchable.Normalised(3)
    shows_its_fault(reproducer(module, normal(4, 3)))
    shows_its_fault(reproducer(lambda x: module(x).sum(), normal(4, 3)))


@pytest.mark.parametrize(
    "kernel",
    [
        switchable.square,
        torch.ops.gradconform_reproducer.square,
        torch.ops.gradconform_reproducer.square.default,
        lambda x: torch.ops.gradconform_reproducer.square(x),
        functools.partial(switchable.square),
    ],
    ids=["definition", "packet", "overload", "inside a lambda", "partial"],
)
def test_library_operators(kernel, shows_its_fault):
    shows_its_fault(reproducer(kernel, normal(3), reference=torch.square))


def always(**_):
    return True


@pytest.mark.parametrize(
    ("name", "contract", "words"),
    [
        ("should_be_a_view", Contract(view=True), "share the storage"),
        ("should_take_no_gradient", Contract(differentiable=False), "takes a gradient"),
        ("should_refuse", Contract(refuses=always), "refuses"),
        ("returns_a_wider_gradient", Contract(), "autograd turns"),
        ("should_free", Contract(frees_input=always), "freed"),
        ("row_major_gradient", Contract(column_major=("x",)), "column-major"),
        ("cloned", Contract(in_place=switchable.variant_copies), "must return"),
        ("cloned", Contract(in_place=switchable.variant_differs), "answers differently"),
        ("cloned", Contract(in_place=switchable.variant_writes_around), "writes to or around"),
        ("cloned", Contract(in_place=switchable.variant_raises), "raises"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_breaches_of_a_contract(name, contract, words, shows_its_fault):
    kernel = getattr(switchable, name)
    domain = Domain(x=Floats("m n"))
    reference = switchable.cloned if name == "should_free" else kernel
    operator = Operator(name, kernel, domain=domain, framework=reference, contract=contract)
    finding = first_finding(operator, torch.float64, "contract", words)
    assert words in shows_its_fault(finding.reproducer, is_replay=True)
