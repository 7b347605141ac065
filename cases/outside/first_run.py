"""The verdicts on a set of outside callables, each in a process of its own.

python -m cases.outside.first_run cases.outside.held_out.set_1

CUDA is emulated for the sets of Triton kernels.
"""

import os
import resource
import signal
import sys
from importlib import import_module
from subprocess import run

import torch

import conformance

PATIENCE = 240  # seconds of processor time, so that a busy machine changes no count
MEMORY = 8 * 2**30


def processor_time():
    """Of this process and its children, in which a raw kernel is checked."""
    return sum(os.times()[:4])


def check_one(module, name):
    if "triton" in module:
        conformance.emulate_cuda()
    (call,) = [each for each in import_module(module).CALLS if each.name == name]
    resource.setrlimit(resource.RLIMIT_CPU, (PATIENCE, PATIENCE + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    example, started = call.build(), processor_time()
    outcome = conformance.check(*example, kwargs=call.kwargs)
    print(f"{outcome.verdict} in {processor_time() - started:.1f} s {outcome.declaration}")
    if outcome.verdict != "pass":
        print(outcome)


def report(module, name):
    command = [sys.executable, "-m", __spec__.name, module, name]
    done = run(command, capture_output=True, text=True)
    if done.returncode == -signal.SIGXCPU:
        return f"== {name}: no verdict in {PATIENCE} s"
    return f"== {name}: {done.stderr[-800:] if done.returncode else done.stdout}".rstrip()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        check_one(*sys.argv[1:])
    else:
        for each in import_module(sys.argv[1]).CALLS:
            print(report(sys.argv[1], each.name), flush=True)
