"""What a comparison costs, in runs of the script. It needs `tox -e training`'s packages.

pytest benchmarks/test_compare_cost.py -s
"""

import shlex
import subprocess
import sys
import time

import pytest

from benchmarks.measuring import seconds
from cases.commands import results_of

pytest.importorskip("transformers")

SCRIPT = """
import os, sys, torch, transformers

sequences, length, attention = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
model = transformers.AutoModelForCausalLM.from_pretrained(
    "distilbert/distilgpt2", attn_implementation=attention, use_cache=False
).eval()
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
for _ in range(2):
    tokens = torch.randint(50000, (sequences, length))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
os._exit(0)
"""


@pytest.mark.parametrize("batch", ["1 16", "8 128"])
def test_time_in_runs_of_the_script(tmp_path, batch):
    (tmp_path / "train.py").write_text(SCRIPT)
    eager, fused = (
        f"{shlex.quote(sys.executable)} train.py {batch} {each}" for each in ("eager", "sdpa")
    )

    def plain():
        subprocess.run(shlex.split(eager), cwd=tmp_path, check=True, capture_output=True)

    def compared():
        (result,), _ = results_of(tmp_path, "compare", eager, fused)
        assert result.verdict == "pass"

    plain()  # fills the caches
    one, whole = (seconds(run, clock=time.perf_counter) for run in (plain, compared))
    print(
        f"\nOn {batch} tokens a run takes {one:.1f} s, and the comparison {whole / one:.2f} runs."
    )
    assert whole <= 4 * one
