"""The right kernels, each with its reference and an ordinary example."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from cases.faults import eager, sound, unusual
from cases.faults.records import (
    Kernel,
    RightKernel,
    loss_call,
    matrix,
    normal,
    rms_norm_call,
    two_matrices,
    uniform,
)
from conformance import Domain, Floats


def _right(
    name: str,
    kind: str,
    kernel: Kernel,
    reference: Kernel | None,
    example: Callable[[], tuple[Any, ...]],
    **fields: Any,
) -> RightKernel:
    return RightKernel(
        name=name, kind=kind, kernel=kernel, reference=reference, example=example, **fields
    )


def _rope_call(requires_grad: bool = True) -> tuple[torch.Tensor, ...]:
    x = torch.randn(2, 6, 8, requires_grad=requires_grad)
    return x, *unusual.rope_tables(x)


def _kl_call() -> tuple[torch.Tensor, ...]:
    return normal(6, 10), torch.randn(6, 10).softmax(-1)


_BOTH_WIDTHS = {"dtypes": [torch.float32, torch.float64]}

RIGHT_KERNELS = [
    _right("softmax", "nearly zero gradient", sound.Softmax.apply, eager.softmax, matrix),
    _right(
        "norm_of_width_one",
        "nearly zero gradient",
        sound.LayerNorm.apply,
        eager.layer_norm,
        lambda: (normal(4, 1), normal(1), normal(1)),
    ),
    _right(
        "computes_in_float32",
        "no float64",
        unusual.rms_norm_in_float32,
        eager.rms_norm,
        rms_norm_call,
        options=_BOTH_WIDTHS,
        note="is judged at",
    ),
    _right(
        "raises_on_float64",
        "no float64",
        unusual.swiglu_without_float64,
        eager.swiglu,
        two_matrices,
        options=_BOTH_WIDTHS,
    ),
    _right("relu_open_at_zero", "subgradient", unusual.ReluOpenAtZero.apply, F.relu, matrix),
    _right("first_tie_takes_all", "subgradient", sound.RowMax.apply, eager.row_max, matrix),
    _right("atan2", "jump or pole", unusual.Atan2.apply, torch.atan2, two_matrices),
    _right("fraction", "jump or pole", unusual.Fraction.apply, unusual.eager_fraction, matrix),
    _right(
        "labels_that_broadcast",
        "lenient reference",
        sound.TokenLosses.apply,
        unusual.one_hot_losses,
        loss_call,
    ),
    _right(
        "class_indices", "unstated domain", unusual.unchecked_losses, eager.token_losses, loss_call
    ),
    _right(
        "probabilities",
        "unstated domain",
        unusual.BinaryEntropy.apply,
        unusual.eager_binary_entropy,
        lambda: (uniform(4, 16),),
    ),
    _right(
        "positive_values",
        "stated domain",  # its reference takes negative values too
        unusual.CubeRoot.apply,
        unusual.eager_cube_root,
        lambda: (uniform(4, 16, low=0.5),),
        options={"domain": Domain(x=Floats(low=0.0))},
    ),
    _right(
        "even_head_size",
        "unstated domain",
        unusual.rope_by_position,
        unusual.eager_rope_by_position,
        lambda: (normal(2, 6, 8),),
        fails_alone="memory",  # it never writes the last column of an odd width
    ),
    _right(
        "packed_halves",
        "lenient reference",
        unusual.packed_swiglu,
        unusual.eager_packed_swiglu,
        matrix,
    ),
    _right("repeated_table_halves", "unstated domain", unusual.Rope.apply, eager.rope, _rope_call),
    _right(
        "rope_tables",
        "constant input",
        unusual.Rope.apply,
        eager.rope,
        lambda: _rope_call(requires_grad=False),
        note="constant table",
    ),
    _right(
        "kl_target",
        "constant input",
        unusual.KlDivergence.apply,
        unusual.eager_kl_divergence,
        _kl_call,
    ),
    _right(
        "straight_through",
        "surrogate",
        unusual.StraightThroughRound.apply,
        unusual.eager_straight_through_round,
        matrix,
        is_surrogate=True,
    ),
    # No reference would draw the same numbers.
    _right(
        "dropout", "random or stateful", unusual.Dropout.apply, None, lambda: (normal(4, 16), 0.25)
    ),
    _right(
        "batch_norm", "random or stateful", unusual.BatchNorm(16), torch.nn.BatchNorm1d(16), matrix
    ),
    _right(
        "in_place",
        "own conventions",
        unusual.InPlaceSigmoid.apply,
        torch.sigmoid,
        matrix,
        consumes_input=True,
    ),
    _right(
        "frees_its_input",
        "own conventions",
        unusual.AsinhFreesItsInput.apply,
        torch.asinh,
        matrix,
        consumes_input=True,
    ),
    _right(
        "refuses_autograd_grad",
        "own conventions",
        unusual.checkpointed_swiglu,
        eager.swiglu,
        two_matrices,
    ),
    _right(
        "writes_grad_itself",
        "own conventions",
        unusual.LinearAccumulatesItsOwnGradient.apply,
        F.linear,
        lambda: (normal(4, 16), normal(8, 16)),
    ),
    _right("nested_outputs", "odd outputs", unusual.routed, unusual.eager_routed, rms_norm_call),
]
