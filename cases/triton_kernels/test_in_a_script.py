"""A Triton kernel that a script defines reaches a new interpreter, as a GPU's child must be."""

import subprocess
import sys

import pytest

SCRIPT = """
import subprocess, sys, types
import torch, triton, triton.language as tl
import conformance
from conformance.execution.child import pickled
from conformance.search import child_process

@triton.jit
def square(x):
    return x * x

@triton.jit
def unmasked(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, square(tl.load(X + at, mask=at < n)))

def forward(x):
    x = x.contiguous()
    unmasked[(triton.cdiv(x.numel(), 256),)](x, y := torch.empty_like(x), x.numel(), 256)
    return y

load = "import pickle, sys; print(pickle.load(sys.stdin.buffer).cache_key)"
done = subprocess.run([sys.executable, "-c", load], input=pickled(unmasked), capture_output=True)
assert done.stdout.decode().strip() == unmasked.cache_key, done.stderr

child_process.sys = types.SimpleNamespace(platform="win32")
options = {"order": 0, "reference": torch.square, "isolate": True, "profile": "quick"}
(finding,) = conformance.check(forward, torch.randn(4, 64), **options).findings
assert "`unmasked` stores outside `Y` at script.py:15" in finding.message, finding.message
"""


@pytest.mark.slow
def test_it_is_pickled_with_its_source_and_its_lines(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
