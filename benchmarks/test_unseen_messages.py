"""The messages for faults that their wording was not tuned on, each followed by its cause.

pytest benchmarks/test_unseen_messages.py -s
"""

import pytest
import torch

import conformance
from cases.faults.fresh_messages import FAULTS


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught(fault):
    torch.manual_seed(0)
    outcome = conformance.check(fault.kernel, *fault.example(), reference=fault.reference)
    print(f"\n{outcome}\nThe cause: {fault.cause}")
    assert outcome.verdict == "fail"
