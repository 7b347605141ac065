"""The reference catalogue: one module or package per family, each listing its `OPERATORS`."""

from importlib import import_module
from importlib.util import find_spec

FAMILIES = (
    "shapes",
    "indexing",
    "ordering",
    "scans",
    "blas",
    "couplings",
    "convolution",
    "loss_scaling",
    "layers",
    "transformer",
)
CATALOGUE = [
    operator
    for family in FAMILIES
    if find_spec(f"reference_impls.{family}")
    for operator in import_module(f"reference_impls.{family}").OPERATORS
]
