"""Running sums and products."""

from reference_impls.scans.operators import OPERATORS, cumprod, cumsum, reverse_cumsum

__all__ = ["OPERATORS", "cumprod", "cumsum", "reverse_cumsum"]
