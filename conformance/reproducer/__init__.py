"""Writing a script that shows one defect with only torch and the user's own code."""

from conformance.checks.defects import Defect
from conformance.checks.examination import Examination
from conformance.checks.rig import Rig
from conformance.results import Finding


def write_reproducer(rig: Rig, found: Examination, defect: Defect, finding: Finding) -> str:
    return ""
