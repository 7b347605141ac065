"""What an audit of distilgpt2 costs, in steps of that model. It needs `tox -e audit`'s packages.

pytest benchmarks/test_audit_cost.py -s
"""

from statistics import median

import pytest
import torch

import conformance
from benchmarks.measuring import seconds
from conformance.profiles import DEFAULT_MEMORY_BUDGET

pytest.importorskip("transformers")
from cases.audited_models import gpt2


def costs(model, batch, rounds):
    """Of a step, of a recorded step and of its check; and the bytes that the recording holds."""
    recordings = []

    def plain():
        gpt2.step(model, *batch)

    def recorded():
        recordings.clear()
        with conformance.record(model) as recording:
            plain()
        recordings.append(recording)

    def check():
        outcome = recordings[0].check()
        print({each.op: round(each.seconds, 1) for each in outcome.results})
        assert outcome.verdict == "pass", str(outcome)

    plain()
    steps, with_recording = zip(
        *[(seconds(plain), seconds(recorded)) for _ in range(rounds)], strict=True
    )
    return median(steps), median(with_recording), seconds(check), recordings[0].memory


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cost_in_steps(dtype):
    step, recorded, check, held = costs(gpt2.patched(dtype), gpt2.batch(4, 128), rounds=5)
    print(f"\n{dtype}: a step takes {step:.2f} s, a recorded one {recorded / step:.2f} steps,")
    print(f"the whole audit {(recorded + check) / step:.1f} steps; it holds {held / 2**20:.0f} MiB")
    assert recorded <= 1.3 * step and held <= DEFAULT_MEMORY_BUDGET
    assert recorded + check <= 60 * step


def test_ten_times_the_layers():
    batch = gpt2.batch(2, 64)
    few, many = (costs(gpt2.patched(torch.float32, each), batch, rounds=1) for each in (1, 10))
    ratio = sum(many[1:3]) / sum(few[1:3])
    print(f"\n60 layers cost {ratio:.2f} times as much as 6, and hold {many[3] / few[3]:.2f} times")
    assert ratio <= 10
