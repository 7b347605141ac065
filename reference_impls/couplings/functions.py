"""Reversible couplings, whose backward rebuilds the input from the output."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from reference_impls.couplings.replay import Replay
from reference_impls.couplings.steps import InverseStep, Scale, Step
from reference_impls.couplings.storage import Vacancy, can_free, is_freed

Mode = Literal["staged", "whole"]
Halves = list[Tensor]
Gradients = list[Tensor | None]


class _Stage:
    """A step during backward, with its recorded call and a leaf for each of its parameters."""

    def __init__(self, step: Step, replay: Replay, leaves: dict[str, Tensor]) -> None:
        self.step, self.replay, self.leaves = step, replay, leaves
        self.trains = any(leaf.requires_grad for leaf in leaves.values())

    def coefficients(self, other: Tensor) -> tuple[Scale, Tensor]:
        return self.step.coefficients(self.replay.again(other, self.leaves), other)


def _vjp(outputs: Sequence[Scale], cotangents: Sequence[Scale], leaves: Halves) -> Gradients:
    """None for a leaf that is frozen, or on which no output depends."""
    live = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents, strict=True)
        if output is not None and cotangent is not None and output.requires_grad
    ]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not live or not wanted:
        return [None] * len(leaves)
    roots, seeds = zip(*live, strict=True)
    found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


def _whole(
    stages: list[_Stage], halves: Halves, grads: Halves, needs_input: bool
) -> tuple[Halves, Halves, list[Gradients]]:
    """Rebuild the input without a graph, rerun the block with one, and differentiate once."""
    for stage in reversed(stages):
        index = stage.step.half
        s, t = stage.coefficients(halves[1 - index])
        halves[index] = stage.step.undo(halves[index], s, t)
    inputs = [half.detach().requires_grad_(needs_input) for half in halves]
    outputs = list(inputs)
    with torch.enable_grad():
        for stage in stages:
            index = stage.step.half
            outputs[index] = stage.step.do(outputs[index], *stage.coefficients(outputs[1 - index]))
    leaves = [leaf for stage in stages for leaf in stage.leaves.values()]
    found: list[Any] = _vjp(outputs, grads, inputs + leaves)
    middle = 2 + len(stages[0].leaves)
    return halves, found[:2], [found[2:middle], found[middle:]]


def _staged(
    stages: list[_Stage], halves: Halves, grads: Halves, needs_input: bool
) -> tuple[Halves, Halves, list[Gradients]]:
    """Call each module once, and use that graph both to undo its step and to differentiate it."""
    first, second = stages
    by_stage: list[Gradients] = []
    for stage, needs_other in ((second, needs_input or first.trains), (first, needs_input)):
        step, index = stage.step, stage.step.half
        other, new = halves[1 - index].detach().requires_grad_(needs_other), halves[index]
        with torch.enable_grad():
            s, t = stage.coefficients(other)
        halves[index] = step.undo(new, s, t)
        grads[index], *seeds = step.pullback(grads[index], halves[index], new, s)
        through, *by_parameter = _vjp((s, t), seeds, [other, *stage.leaves.values()])
        if through is not None:
            grads[1 - index] = grads[1 - index] + through
        by_stage.insert(0, by_parameter)
    return halves, grads, by_stage


_BACKWARDS = {"staged": _staged, "whole": _whole}


def _in_parameter_order(steps: Sequence[Step]) -> list[int]:
    """F's step, then G's, whichever of them runs first."""
    return sorted(range(len(steps)), key=lambda position: steps[position].half)


class Coupling(Function):
    """Takes the input, F's parameters and G's, and saves only them and its output."""

    @staticmethod
    def forward(
        ctx: Any, steps: Sequence[Step], mode: Mode, free: bool, input: Tensor, *parameters: Tensor
    ) -> Tensor:
        halves, ctx.replays = list(input.tensor_split(2, 1)), []
        for step in steps:
            ctx.replays.append(replay := Replay(step.module, input.device))
            other = halves[1 - step.half]
            s, t = step.coefficients(replay.first(other), other)
            halves[step.half] = step.do(halves[step.half], s, t)
        output = torch.cat(halves, 1)
        ctx.save_for_backward(output, *parameters)
        ctx.steps, ctx.mode = steps, mode
        ctx.names = [[name for name, _ in step.module.named_parameters()] for step in steps]
        ctx.vacancy = Vacancy(input) if free else None
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output, *parameters = ctx.saved_tensors
        if is_freed(output):
            raise RuntimeError(
                "the output of this coupling was freed by a later one that takes no part in this "
                "backward, so nothing has refilled it; give the later one keep_input=True"
            )
        needs_input, *needs = ctx.needs_input_grad[3:]
        leaves = (
            parameter.detach().requires_grad_(need)
            for parameter, need in zip(parameters, needs, strict=True)
        )
        order = _in_parameter_order(ctx.steps)
        named = {at: {name: next(leaves) for name in ctx.names[at]} for at in order}
        stages = [_Stage(ctx.steps[at], ctx.replays[at], named[at]) for at in (0, 1)]
        halves, grads, by_stage = _BACKWARDS[ctx.mode](
            stages, list(output.tensor_split(2, 1)), list(grad.tensor_split(2, 1)), needs_input
        )
        if ctx.vacancy:
            ctx.vacancy.refill(*halves)
        grad_input = torch.cat(grads, 1) if needs_input else None
        return None, None, None, grad_input, *(each for at in order for each in by_stage[at])


def couple(input: Tensor, steps: Sequence[Step], mode: Mode, keep_input: bool) -> Tensor:
    """Run two steps as one reversible block."""
    if mode not in _BACKWARDS:
        raise ValueError(f"mode must be 'staged' or 'whole', got {mode!r}")
    if not input.is_floating_point():
        raise TypeError(f"a coupling takes a real floating input, got {input.dtype}")
    if input.ndim < 2:
        raise ValueError(f"a coupling splits axis 1, which shape {tuple(input.shape)} lacks")
    if input.shape[1] % 2:
        raise ValueError(f"cannot split an odd channel count, {input.shape[1]}, into equal halves")
    if is_freed(input):
        raise RuntimeError("the input was freed by an earlier call; give that one keep_input=True")
    parameters = [
        parameter
        for at in _in_parameter_order(steps)
        for parameter in steps[at].module.parameters()
    ]
    storage = input.untyped_storage()
    free = not keep_input and can_free(input)
    free = free and all(parameter.untyped_storage() is not storage for parameter in parameters)
    output = Coupling.apply(steps, mode, free, input, *parameters)
    if free:
        storage.resize_(0)
    return output


def _frozen_copy(module: nn.Module) -> nn.Module:
    """Nobody could read the gradients of a copy that lives for one call."""
    memo = {id(each): nn.Parameter(each.detach().clone(), False) for each in module.parameters()}
    return copy.deepcopy(module, memo)


def make_steps(f: nn.Module, g_net: nn.Module | None, affine: bool, inverse: bool) -> list[Step]:
    for name, module in (("f", f), ("g_net", f if g_net is None else g_net)):
        if not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be an nn.Module, got {type(module).__name__}")
    g_net = _frozen_copy(f) if g_net is None else g_net
    if inverse:
        return [InverseStep("g_net", g_net, 1, affine), InverseStep("f", f, 0, affine)]
    return [Step("f", f, 0, affine), Step("g_net", g_net, 1, affine)]


def additive_coupling(
    input: Tensor,
    f: nn.Module,
    g_net: nn.Module | None = None,
    *,
    mode: Mode = "staged",
    keep_input: bool = False,
) -> Tensor:
    """y1 = x1 + F(x2); y2 = x2 + G(y1). The input is freed until backward, unless kept."""
    return couple(input, make_steps(f, g_net, affine=False, inverse=False), mode, keep_input)


def additive_coupling_inverse(
    input: Tensor,
    f: nn.Module,
    g_net: nn.Module | None = None,
    *,
    mode: Mode = "staged",
    keep_input: bool = False,
) -> Tensor:
    """x2 = y2 - G(y1); x1 = y1 - F(x2). The input is freed until backward, unless kept."""
    return couple(input, make_steps(f, g_net, affine=False, inverse=True), mode, keep_input)


def affine_coupling(
    input: Tensor,
    f: nn.Module,
    g_net: nn.Module | None = None,
    *,
    mode: Mode = "staged",
    keep_input: bool = False,
) -> Tensor:
    """y1 = sF*x1 + tF; y2 = sG*x2 + tG, where (sF, tF) = F(x2) and (sG, tG) = G(y1)."""
    return couple(input, make_steps(f, g_net, affine=True, inverse=False), mode, keep_input)


def affine_coupling_inverse(
    input: Tensor,
    f: nn.Module,
    g_net: nn.Module | None = None,
    *,
    mode: Mode = "staged",
    keep_input: bool = False,
) -> Tensor:
    """x2 = (y2 - tG)/sG; x1 = (y1 - tF)/sF, where (sG, tG) = G(y1) and (sF, tF) = F(x2)."""
    return couple(input, make_steps(f, g_net, affine=True, inverse=True), mode, keep_input)
