"""Reversible couplings, after MemCNN."""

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
