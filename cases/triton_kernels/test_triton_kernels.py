"""Triton kernels are checked like any other: on CUDA, or in the interpreter if there is none."""

import pytest
import torch

import conformance
from cases.faults import eager
from cases.triton_kernels import kernels
from cases.triton_kernels.device import IS_INTERPRETED, PROFILE, normal

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def check(kernel, **options):
    if issubclass(kernel, kernels.Swiglu):
        example, reference = (normal(4, 16), normal(4, 16).flip(0)), eager.swiglu
    else:
        example, reference = (normal(4, 16), normal(16)), eager.rms_norm
    return conformance.check(
        kernel.apply, *example, reference=reference, profile=PROFILE, **options
    )


@pytest.mark.parametrize("kernel", [kernels.Swiglu, kernels.RmsNorm])
def test_a_right_kernel_passes(kernel):
    outcome = check(kernel, dtypes=DTYPES)
    assert [result.verdict for result in outcome.results] == ["pass"] * len(DTYPES), str(outcome)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (kernels.SwigluRoundsTheGridDown, "memory"),
        (kernels.SwigluTakesAnyCotangent, "layout"),
        (kernels.RmsNormAveragesOverTheBlock, "gradient"),
        (kernels.RmsNormOverwritesCotangent, "mutation"),
    ],
)
def test_a_faulty_kernel_fails(kernel, expected):
    outcome = check(kernel)
    assert expected in {finding.check for finding in outcome.findings}, str(outcome)


# The interpreter also sees the load past an expanded cotangent.
STRIDE_FAULTS = {"layout", "memory"} if IS_INTERPRETED else {"layout"}


@pytest.mark.parametrize(("is_faulty", "expected"), [(False, set()), (True, STRIDE_FAULTS)])
def test_a_raw_pair_of_launchers(is_faulty, expected):
    pair = conformance.from_pair(*kernels.swiglu_launchers(is_faulty))
    example = normal(4, 16), normal(4, 16).flip(0)
    outcome = conformance.check(pair, *example, reference=eager.swiglu, profile=PROFILE)
    assert {finding.check for finding in outcome.findings} == expected, str(outcome)
    assert outcome.verdict == ("fail" if is_faulty else "pass")
