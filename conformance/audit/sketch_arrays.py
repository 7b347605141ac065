"""Arithmetic on sketches that have been read back as arrays. Importing this imports no torch."""

from typing import Any

import numpy as np

# A tensor while the step runs, and an array of float64 afterwards. None stands for no gradient.
Sketch = Any


def is_finite(sketch: Sketch) -> bool:
    return sketch is None or bool(np.isfinite(sketch).all())


def slope(got: Sketch, wanted: Sketch) -> float:
    """Return the factor that brings `wanted` nearest to `got`, or 0 if there is none."""
    if got is None or not (np.any(wanted) and is_finite(got) and is_finite(wanted)):
        return 0.0
    direction = wanted / np.abs(wanted).max()  # its own square may underflow
    return float(got @ direction / (wanted @ direction))
