"""The fault corpus: pairs of a faulty and a repaired kernel, and right kernels that look wrong."""

from cases.faults.behind_options import BEHIND_OPTIONS
from cases.faults.further import FURTHER
from cases.faults.reported import REPORTED
from cases.faults.right import RIGHT_KERNELS

PAIRS = [*REPORTED, *BEHIND_OPTIONS, *FURTHER]

__all__ = ["PAIRS", "RIGHT_KERNELS"]
