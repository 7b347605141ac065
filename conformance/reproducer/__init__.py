"""Writing a script that shows one failure, and is silent once the kernel is repaired.

A wrong value or an exception gets a script that needs only torch and the user's code. Any other
failure gets one that hands the same inputs to `conformance.replay.replay`.
"""

import hashlib
import io

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import dtype_name
from conformance.execution.isolation import training_as
from conformance.execution.launches.emulation import is_emulating
from conformance.reproducer.script import Script, Unwritable, comment
from conformance.reproducer.steps import can_show, write_call_and_assertion, write_replay
from conformance.results import Finding

_PROMISE = "# This script fails while the fault is there, and is silent once it is repaired."


def write_reproducer(evaluation: Evaluation, failure: Failure, finding: Finding) -> str:
    """Return the text of a script. The finding gets its allowed error and the tensors it loads."""
    context, operator, call = evaluation.context, evaluation.context.operator, evaluation.case.call
    script = Script(has_tensor_file=bool(operator.discovered.recorded))
    title = f"{operator.name}  {context.device} {dtype_name(context.dtype)}  {finding.check}"
    # Python looks for an encoding in the first two lines, so users' words start on the third.
    header = ["#", *comment(title), *comment(finding.message), *comment(f"Case: {finding.case}")]
    try:
        if operator.discovered.opaque or operator.discovered.wraps or call.wraps:
            raise Unwritable("the call holds a tensor subclass")
        # Only gradconform interprets a launch, or pins an autotuner's config.
        triton = evaluation.seen.triton
        is_plain = can_show(failure) and not (triton.is_interpreted or triton.config_count > 1)
        write_steps = write_call_and_assertion if is_plain else write_replay
        if is_emulating():
            script.imports.append(f"{script.library('conformance')}.emulate_cuda()")
        with training_as(call.training_flags):
            write_steps(script, evaluation, failure)
    except (Unwritable, Raised) as error:  # a finding without a script is still a finding
        reason = f"No script could be written ({error}). The case is {finding.case_id}."
        return "\n".join(["#", *header, f"raise SystemExit({reason!r})", ""])
    if finding.entry and script.allowed is not None:
        finding.entry.allowed = script.allowed
    if script.tensors:  # the large ones go into a file that the finding carries
        file = io.BytesIO()
        torch.save(script.tensors, file)
        finding.tensor_bytes = file.getvalue()
        finding.tensor_file = f"recorded-{hashlib.sha256(finding.tensor_bytes).hexdigest()[:12]}.pt"
        path = f"{script.library('pathlib')}.Path(__file__).with_name({finding.tensor_file!r})"
        script.definitions.insert(0, f"recorded = torch.load({path})")
    return script.text([_PROMISE, *header])
