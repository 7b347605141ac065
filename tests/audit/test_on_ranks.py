"""Reductions over ranks: by DDP, by FSDP2, by DTensor and by hand."""

import json
import subprocess
import sys
from pathlib import Path


def test_each_reduction_gets_its_verdict(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launcher.split(), Path(__file__).with_name("on_two_ranks.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    right = ["ddp", "compressed", "same data", "by hand", "in hooks", "fsdp", "tensors"]
    assert json.loads(done.stdout) == dict.fromkeys(right, ["pass"]) | {
        "no reduction": ["fail", "replicas 0.weight"],
        "one left out": ["fail", "replicas 2.bias"],
        "one summed": ["fail", "accumulation 2.bias"],
        "one broadcast": ["fail", "accumulation 2.bias"],
        "fsdp with two factors": ["fail", "accumulation 0.weight"],
        "uneven ranks": ["fail", "token_weights cross entropy"],
    }
