"""What an audit's checks of the step itself cost. It needs `tox -e audit`'s packages.

pytest benchmarks/test_step_cost.py -s
"""

from statistics import median

import pytest
import torch

import conformance
from benchmarks.measuring import peak_bytes, seconds

pytest.importorskip("transformers")
import transformers

from cases.audited_models import gpt2


def train(model, optimizer, loss_of):
    for _ in range(2):
        loss_of(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def test_time_in_steps_of_distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2.NAME, use_cache=False).train()
    optimizer, (tokens, _) = torch.optim.AdamW(model.parameters(), 1e-5), gpt2.batch(4, 128)
    recordings = []

    def plain():
        train(model, optimizer, lambda model: model(tokens, labels=tokens).loss)

    def recorded():
        with conformance.record(model) as recording:
            plain()
        recordings[:] = [recording]

    recorded()
    # One round varies by a tenth, which is as much as is to be measured.
    pairs = [(seconds(plain), seconds(recorded)) for _ in range(7)]
    step, with_recording = map(min, zip(*pairs, strict=True))
    ratios = [round(second / first, 2) for first, second in pairs]
    judging = seconds(lambda: print(recordings[0].check())) / step
    print(f"\nTwo steps take {step:.1f} s, and {with_recording / step:.3f} times that if recorded.")
    print(f"In single rounds: {ratios}, with a median of {median(ratios)}.")
    print(f"Judging them, with a second forward for the modules, adds {judging:.2f} times that.")
    assert with_recording <= 1.15 * step


def added_peak_bytes(width):
    """What a recording adds to the peak of two steps of one square layer."""
    model = torch.nn.Linear(width, width)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(2, width)

    def plain():
        train(model, optimizer, lambda model: model(x).square().mean())

    def recorded():
        with conformance.record(model):
            plain()

    return peak_bytes(recorded) - peak_bytes(plain)


def test_memory_does_not_grow_with_a_parameter():
    added = {width: added_peak_bytes(width) / 2**20 for width in (1024, 4096, 8192)}
    for width, mebibytes in added.items():
        print(f"\nA weight of {width**2 * 4 // 2**20} MiB adds {mebibytes:.1f} MiB to the peak.")
    assert added[8192] <= 1.25 * added[1024] + 1
