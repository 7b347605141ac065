"""Reductions over ranks: by DDP, by FSDP2, by DTensor and by hand."""

import json

from tests.audit import on_two_ranks
from tests.audit.forking import start


def test_each_reduction_gets_its_verdict(tmp_path):
    ranks = [start(on_two_ranks.main, n, folder=tmp_path, GLOO_SOCKET_IFNAME="lo") for n in (0, 1)]
    for process in ranks:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    right = ["ddp", "compressed", "same data", "by hand", "in hooks", "fsdp", "tensors"]
    assert json.loads((tmp_path / "0.json").read_text()) == dict.fromkeys(right, ["pass"]) | {
        "no reduction": ["fail", "replicas 0.weight"],
        "one left out": ["fail", "replicas 2.bias"],
        "one summed": ["fail", "accumulation 2.bias"],
        "one broadcast": ["fail", "accumulation 2.bias"],
        "fsdp with two factors": ["fail", "accumulation 0.weight"],
        "uneven ranks": ["fail", "token_weights cross entropy"],
    }
