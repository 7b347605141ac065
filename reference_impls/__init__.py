"""The reference catalogue: one module or package per family, each listing its `OPERATORS`."""

from reference_impls import (
    blas,
    convolution,
    couplings,
    indexing,
    layers,
    loss_scaling,
    ordering,
    scans,
    shapes,
    transformer,
)

CATALOGUE = [
    *shapes.OPERATORS,
    *indexing.OPERATORS,
    *ordering.OPERATORS,
    *scans.OPERATORS,
    *blas.OPERATORS,
    *couplings.OPERATORS,
    *convolution.OPERATORS,
    *loss_scaling.OPERATORS,
    *layers.OPERATORS,
    *transformer.OPERATORS,
]
