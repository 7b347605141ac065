"""Writing a script that shows one failure with only torch and the user's own code."""

import hashlib
import io

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import dtype_name
from conformance.execution.isolation import in_mode
from conformance.reproducer.scenarios import write_scenario
from conformance.reproducer.script import Script, Unwritable, comment
from conformance.results import Finding


def write_reproducer(evaluation: Evaluation, failure: Failure, finding: Finding) -> str:
    context, script = (
        evaluation.context,
        Script(bool(evaluation.context.operator.discovered.recorded)),
    )
    where = f"{context.device} {dtype_name(context.dtype)}"
    # Python looks for an encoding in the first two lines, so users' words start on the third.
    words = ["#", *comment(f"{context.operator.name}  {where}  {finding.check}")]
    words += comment(finding.message)
    try:
        if (
            context.operator.discovered.opaque
            or context.operator.discovered.wraps
            or evaluation.case.call.wraps
        ):
            raise Unwritable("the call holds a tensor subclass")
        with in_mode(context.operator.held_modules, evaluation.case.call.training):
            write_scenario(script, evaluation, failure)
    except (Unwritable, Raised) as error:  # a finding without a script is still a finding
        reason = f"No script could be written ({error}). The case is {finding.case_id}."
        return "\n".join(["#", *words, f"raise SystemExit({reason!r})", ""])
    if script.tensors:
        _attach_tensors(script, finding)
    promise = "# This script fails while the fault is there, and is silent once it is repaired."
    return script.text([promise, *words])


def _attach_tensors(script: Script, finding: Finding) -> None:
    file = io.BytesIO()
    torch.save(script.tensors, file)
    finding.tensor_bytes = file.getvalue()
    finding.tensor_file = f"recorded-{hashlib.sha256(finding.tensor_bytes).hexdigest()[:12]}.pt"
    beside = f"{script.library('pathlib')}.Path(__file__).with_name({finding.tensor_file!r})"
    script.definitions.insert(0, f"recorded = torch.load({beside})")
