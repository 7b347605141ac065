from dataclasses import replace

import kernels
import torch

import conformance
from conformance.errors import DeviceLost
from conformance.search.trials import run_trial


def test_right():
    for _ in range(2):
        conformance.assert_conforms(kernels.square, kernels.example())


def test_wrong():
    conformance.assert_conforms(kernels.lopsided, kernels.example())


def test_unasserted():
    conformance.check(kernels.doubled, kernels.example())


def test_hang():
    conformance.assert_conforms(kernels.hangs, kernels.example().half())


def test_lost_device(monkeypatch):
    """A CPU cannot be lost, so the engine is made to say so in its first case."""

    def losing(trial):
        def on_case(case_id, case):
            trial.on_case(case_id, case)
            raise DeviceLost("an illegal memory access was encountered")

        return run_trial(replace(trial, on_case=on_case))

    monkeypatch.setattr("conformance.search.trials.run_trial", losing)
    conformance.assert_conforms(kernels.square, kernels.example(), name="loses_device")


def test_segfault():
    dtypes = [torch.float32, torch.float16, torch.float64]
    conformance.assert_conforms(kernels.segfaults, kernels.example(), dtypes=dtypes)
