"""Reversible couplings, after MemCNN. They take real dtypes only.

A coupling splits axis 1 into halves, and changes each by a module of the other. An affine module
returns `(s, t)` with s nonzero, and an additive one returns `t`. The backward rebuilds the input
from the output.

Modes. In the backward, "staged" calls each module once. "whole" calls each twice: it rebuilds the
input, and then reruns the block under autograd.

Freeing. Unless `keep_input` is set, the input's storage shrinks to 0 bytes, also under `no_grad`.
Do not read the input or an alias of it until the backward has refilled it. An input is kept if it
covers only part of its storage, or if that is borrowed from NumPy, shared between processes or
held by a parameter of the block.

Replay. The backward calls each module with the random state, buffers, training flags and autocast
setting of its forward call, and then restores the present ones. So dropout draws the same mask,
and batch norm counts the step once.

Limits:
- A coupling is differentiable once, in its input and its modules' parameters. A tensor that a
  module merely closes over gets no gradient.
- Rebuilding divides by s, so a small s amplifies rounding, most of all in half precision.
- Without `g_net`, the functions use a frozen copy of F for that one call. `ReversibleBlock` keeps
  its copy and trains it.
"""

from reference_impls.couplings import adapters, declarations
from reference_impls.couplings.adapters import Adapted, affine_adapter_naive, affine_adapter_sigmoid
from reference_impls.couplings.block import ReversibleBlock
from reference_impls.couplings.functions import (
    additive_coupling,
    additive_coupling_inverse,
    affine_coupling,
    affine_coupling_inverse,
)

OPERATORS = [*declarations.OPERATORS, *adapters.OPERATORS]

__all__ = [
    "OPERATORS",
    "Adapted",
    "ReversibleBlock",
    "additive_coupling",
    "additive_coupling_inverse",
    "affine_adapter_naive",
    "affine_adapter_sigmoid",
    "affine_coupling",
    "affine_coupling_inverse",
]
