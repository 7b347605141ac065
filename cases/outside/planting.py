"""Faults for planting in someone else's hand-written backward."""

import torch

from conformance.execution.graph import function_calls, nodes_behind
from conformance.trees import output_tensors


def factor(gradient):
    return gradient * 1.05


def lost_tail(gradient):
    """As if it were written in whole blocks of 32 entries, or in one short block."""
    flat = gradient.contiguous().clone().view(-1)
    flat[len(flat) // 32 * 32 or len(flat) :] = 0
    return flat.view(gradient.shape)


def lost_last_entry(gradient):
    flat = gradient.contiguous().clone().view(-1)
    flat[-1:] = 0
    return flat.view(gradient.shape)


FAULTS = (factor, lost_tail, lost_last_entry)


def largest_variable(call):
    return max(each.numel() for each in call.arguments if getattr(each, "requires_grad", False))


def plant(fault, forward, monkeypatch):
    """Spoil the first gradient of the Function that `forward()` gives the largest tensor."""
    with function_calls() as calls:
        forward()
    function = max(calls, key=largest_variable).function
    backward = function.backward

    def spoilt(ctx, *cotangents):
        found = backward(ctx, *cotangents)
        if getattr(ctx, "is_spared", False):
            return found
        gradients = list(found) if isinstance(found, tuple) else [found]
        for position, each in enumerate(gradients):
            if isinstance(each, torch.Tensor) and ctx.needs_input_grad[position]:
                gradients[position] = fault(each)
                break
        return tuple(gradients)

    monkeypatch.setattr(function, "backward", staticmethod(spoilt))


def spared(fn):
    """`fn` as it was before the planting."""

    def reference(*args, **kwargs):
        result = fn(*args, **kwargs)
        for node in nodes_behind(output_tensors(result).values()):
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.is_spared = True
        return result

    return reference
