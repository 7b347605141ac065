"""Writing a script that shows one defect with only torch and the user's own code."""

from conformance.checks.defects import Defect
from conformance.checks.examination import Examination
from conformance.checks.rig import Rig
from conformance.dtypes import dtype_name
from conformance.errors import one_line
from conformance.reproducer.scenarios import write_scenario
from conformance.reproducer.script import Script, comment
from conformance.results import Finding


def write_reproducer(rig: Rig, found: Examination, defect: Defect, finding: Finding) -> str:
    """Never raises: a finding without a script is still a finding."""
    trial = rig.trial
    title = f"{rig.operator.name}  {trial.device} {dtype_name(trial.dtype)}  {finding.check}"
    # Python looks for an encoding in the first two lines, so users' words start on the third.
    header = [
        "# This script fails while the fault is there, and is silent once it is repaired.",
        "#",
    ]
    header += [*comment(title), *comment(finding.message)]
    script = Script()
    try:
        write_scenario(script, rig, found, defect)
        return script.text(header)
    except Exception as error:
        reason = f"No script could be written ({one_line(error)}). The case is {finding.case_id}."
        return "\n".join([*header[1:2] * 2, *header[2:], f"raise SystemExit({reason!r})", ""])
