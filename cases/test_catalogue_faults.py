"""The suite can fail: faults planted in the gradient of every catalogue operator are caught."""

from dataclasses import replace

import pytest
import torch

from conformance import check_operator
from conformance.generator.call import specify_call
from conformance.generator.recipe import Recipe
from conformance.trees import leaves, map_leaves
from reference_impls import CATALOGUE

DTYPE = torch.float32


@pytest.fixture(autouse=True)
def stop_at_the_first_finding(monkeypatch):
    """Shrinking it, and looking for other faults, would take most of the time."""
    monkeypatch.setattr("conformance.explain.failure_log._MOST_FINDINGS", 1)
    monkeypatch.setattr("conformance.explain.shrink._MOST_ATTEMPTS", 0)


def one_entry(gradient):
    """The last entry is off by a hundredth of the largest."""
    if not gradient.numel():
        return gradient
    wrong = gradient.clone(memory_format=torch.contiguous_format)
    wrong.view(-1)[-1] += gradient.detach().abs().max() / 100
    return wrong


FAULTS = {
    "sign": torch.neg,
    "scale": lambda gradient: gradient * 1.001,
    "one entry": one_entry,
}


def has_gradient(operator):
    return operator.contract is None or operator.contract.differentiable is not False


def differentiable_arguments(operator):
    slots = specify_call(operator, Recipe(0), DTYPE, "cpu").slots.values()
    return [slot.name for slot in slots if slot.is_differentiable and slot.role == "argument"]


def with_implementation(operator, implementation):
    contract = operator.contract
    if contract and contract.in_place is operator.implementation:
        contract = replace(contract, in_place=implementation)
    return replace(operator, implementation=implementation, contract=contract)


def with_fault(operator, target, fault):
    """The same forward, but `fault` alters the gradient on its way to one argument."""

    def faulty(*positional, **keywords):
        call = dict(zip(operator.positional, positional, strict=True)) | keywords
        tensor = dict(leaves(call)).get(target)
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
            tensor.register_hook(lambda gradient: None if gradient is None else fault(gradient))
        return operator.implementation(*positional, **keywords)

    return with_implementation(operator, faulty)


def check(operator):
    return check_operator(operator, dtypes=[DTYPE], devices=["cpu"], profile="quick")


def planted_faults():
    """Every kind of fault for each operator, and at least one in each of its arguments."""
    kinds = list(FAULTS)
    for operator in filter(has_gradient, CATALOGUE):
        targets = differentiable_arguments(operator)
        for turn in range(max(len(kinds), len(targets))):
            kind, target = kinds[turn % len(kinds)], targets[turn % len(targets)]
            name = f"{operator.name}-{target}-{kind}"
            marks = [] if kind == "scale" else [pytest.mark.slow]
            yield pytest.param(operator, target, kind, id=name, marks=marks)


@pytest.mark.parametrize(("operator", "target", "kind"), list(planted_faults()))
def test_a_planted_fault_is_caught_and_its_argument_named(operator, target, kind):
    outcome = check(with_fault(operator, target, FAULTS[kind]))
    assert outcome.verdict == "fail", outcome
    found = {(finding.check, finding.target) for finding in outcome.findings}
    assert found & {("gradient", target), ("precision", target)}, outcome


# The first of each family stands for the rest.
@pytest.mark.parametrize(
    "operator",
    list({each.family: each for each in filter(has_gradient, CATALOGUE[::-1])}.values()),
    ids=lambda operator: operator.name,
)
def test_the_planting_alone_fails_nothing(operator):
    outcome = check(with_fault(operator, differentiable_arguments(operator)[0], torch.clone))
    assert outcome.verdict == "pass", outcome


class Leak(torch.autograd.Function):
    """Returns `y`, but passes its cotangent straight through to `x`."""

    @staticmethod
    def forward(ctx, y, x):
        return y.detach()

    @staticmethod
    def backward(ctx, g):
        return None, g


@pytest.mark.parametrize(
    "operator",
    [operator for operator in CATALOGUE if not has_gradient(operator)],
    ids=lambda operator: operator.name,
)
def test_a_gradient_leaking_from_a_non_differentiable_operator_is_caught(operator):
    source = differentiable_arguments(operator)[0]

    def leaking(**call):
        output = operator.implementation(**call)
        return map_leaves(lambda _, y: Leak.apply(y, dict(leaves(call))[source]), output)

    outcome = check(with_implementation(operator, leaking))
    assert "contract" in {finding.check for finding in outcome.findings}, outcome
