"""Sharing buffers by rule, and the property that sharing must keep."""

import copy
from collections import Counter, defaultdict
from typing import TypeVar

import torch
from torch import Tensor, nn

from reference_impls.layers.base import Layer
from reference_impls.models.containers import Branches, DenseLayer
from reference_impls.models.scratch import Scratch, buffered_layers

Module = TypeVar("Module", bound=nn.Module)


def tagged(module: Module, tag: str) -> Module:
    """Keep the module's buffer apart from those of its type that lack this tag."""
    vars(module)["sharing_tag"] = tag
    return module


def sharing_key(module: nn.Module) -> str:
    name, tag = type(module).__name__, getattr(module, "sharing_tag", None)
    return name if tag is None else f"{name}:{tag}"


def share_grad_input(model: nn.Module) -> None:
    """One input-gradient storage per sharing key, or two in alternation for `Branches`.

    Whether that is safe depends on the model: see `buffer_clashes`. Two adjacent convolutions
    clash. So does the layer after a residual block with one of its type inside the block, since
    the shortcut reads the cotangent last. Mark one of the pair with `tagged`, and share again.
    """
    storages: defaultdict[tuple[str, int], Scratch] = defaultdict(Scratch)
    seen: Counter[str] = Counter()
    for layer in buffered_layers(model).values():
        key = sharing_key(layer)
        # A residual block reads the next block's buffer while it fills its own.
        turn = seen[key] % 2 if isinstance(layer, Branches) else 0
        seen[key] += 1
        layer.grad_input = storages[key, turn]


def share_prev_output(model: nn.Module) -> None:
    """One storage for the joined inputs of all dense layers."""
    scratch = Scratch()
    for module in model.modules():
        if isinstance(module, DenseLayer):
            module.joined_input = scratch


def gradient_mismatches(model: Layer, baseline: Layer, sample: Tensor, seed: int = 0) -> list[str]:
    """The names of the gradients that differ between two models, under one random cotangent.

    The gradient of the sample is called "input". Sharing and resuming change no arithmetic, so any
    difference counts, as does NaN. Both models are left as they were.
    """
    got, wanted = _gradients(model, sample, seed), _gradients(baseline, sample, seed)
    return [
        name
        for name in wanted | got
        if name not in got or name not in wanted or not torch.equal(got[name], wanted[name])
    ]


def _gradients(model: Layer, sample: Tensor, seed: int) -> dict[str, Tensor]:
    model = copy.deepcopy(model)
    model.zero_grad()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        output = model(sample)
        cotangent = torch.randn(
            output.shape, generator=torch.Generator().manual_seed(seed), device="cpu"
        )
        grad_input = model.backward(sample, cotangent.to(output))
    held = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"input": grad_input, **held}
