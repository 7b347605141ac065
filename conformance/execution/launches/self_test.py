"""A small kernel with a known answer and known faults, which shows that the hooks fit Triton."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from conformance.execution.dispatch import modes_set_aside, unobserved
from conformance.execution.launches.interpreter import BoundLaunch, interpret
from conformance.execution.launches.language import as_jit_function
from conformance.execution.launches.launch_log import LaunchLog, launching

_WIDTH, _BLOCK = 3, 4


@triton.jit
def _probe(rows, totals, shared, width, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(rows + row * width + columns)  # the last row's block ends outside
    doubled = tl.where(columns < width, values + values, 0).to(tl.float32)
    tl.atomic_add(totals + row, libdevice.tanh(tl.sum(doubled)))
    tl.store(shared, row)  # the programs race for this


def finds_what_it_should() -> bool:
    """Return whether the interpreter gives the right values, and sees both faults."""
    log = LaunchLog()
    with modes_set_aside(), unobserved(), launching(most_steps=100):
        rows = torch.tensor([[0.5, -0.25, 0.125], [1.0, 0.5, -2.0]], dtype=torch.bfloat16)
        totals, shared = torch.zeros(2, dtype=torch.float32), torch.zeros(1, dtype=torch.int32)
        tensors = [rows, totals, shared]
        bound = BoundLaunch(as_jit_function(_probe), [*tensors, _WIDTH, _BLOCK], {}, (2,))
        interpret(bound, tensors, log)
        is_right = torch.allclose(totals, (2 * rows.float()).sum(1).tanh())
    return is_right and {hazard.kind for hazard in log.hazards} == {"load", "race"}
