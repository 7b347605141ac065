"""`gradconform replay --pdb`: stopping just before the kernel sees the replayed case."""

import pdb
import sys
from dataclasses import replace
from functools import wraps
from typing import Any

from conformance.errors import DebuggerQuit
from conformance.trial import FirstCall, Trial

_HINT = (
    "The case is in `inputs` and `options`. `step` enters `kernel`; to stop in its backward, "
    "use `break FILE:LINE` and `continue`."
)


class _Debugger(pdb.Pdb):
    def set_quit(self) -> None:
        super().set_quit()
        raise DebuggerQuit(1)  # the engine would take pdb's own BdbQuit for the kernel's refusal


def stopping_before(trial: Trial) -> Trial:
    """Return the trial with a kernel that enters the debugger on its first call."""
    import torch  # the controller, which imports this file too, does without it

    kernel = trial.operator.implementation
    has_stopped = False

    @wraps(kernel, updated=())
    def before_kernel(*inputs: Any, **options: Any) -> Any:
        nonlocal has_stopped
        if not has_stopped:
            has_stopped = True
            # The debugger sees only this thread, and a device's backward has its own.
            torch.autograd.set_multithreading_enabled(False)
            print(_HINT)
            _Debugger(nosigint=True).set_trace(sys._getframe())
        return kernel(*inputs, **options)

    contract = trial.operator.contract
    if contract and contract.in_place is kernel:
        contract = replace(contract, in_place=before_kernel)
    operator = replace(trial.operator, implementation=before_kernel, contract=contract)
    return replace(trial, operator=operator, isolate=False, first_call=FirstCall())
