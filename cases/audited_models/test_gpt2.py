"""Right kernels raise no alarm, and each planted fault is traced to its kernel and its module."""

import pytest
import torch

import conformance
from cases.audited_models import gpt2, kernels

RIGHT = {"LayerNorm", "Gelu", "Affine", "Attention", "CrossEntropy"}


def then_overwritten(x):
    y = kernels.Gelu.apply(x)
    x.data.copy_(y)  # as a later kernel would that takes it for a free buffer
    return y


def gate_detached(x):
    return x * torch.special.ndtr(x.detach().float()).to(x.dtype)


# By the name of the result: the module, and what it calls in place of its kernel.
FAULTS = {
    "NormWithoutVariance": ("transformer.h.2.ln_1", kernels.NormWithoutVariance.apply),
    "NormOfFirstSequence": ("transformer.h.4.ln_2", kernels.NormOfFirstSequence.apply),
    "GeluWithoutSlope": ("transformer.h.1.mlp.act", kernels.GeluWithoutSlope.apply),
    "GeluSaturating": ("transformer.h.5.mlp.act", kernels.GeluSaturating.apply),
    "AffineMeanBias": ("transformer.h.1.mlp.c_fc", kernels.AffineMeanBias.apply),
    "AffineLosingTail": ("transformer.h.3.attn.c_proj", kernels.AffineLosingTail.apply),
    "AffineUsingCotangentAsScratch": (
        "transformer.h.4.mlp.c_proj",
        kernels.AffineUsingCotangentAsScratch.apply,
    ),
    "AttentionUnscaledKey": ("transformer.h.3.attn", kernels.AttentionUnscaledKey.apply),
    "EntropyCountingPadding": ("criterion", kernels.EntropyCountingPadding.apply),
    "Gelu": ("transformer.h.3.mlp.act", then_overwritten),
    "Fused": ("transformer.h.2.mlp.act", gate_detached),
}
pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def audited(model, profile):
    torch.manual_seed(0)
    with conformance.record(model) as recording:
        gpt2.step(model, *gpt2.batch(2, 32))
    return recording.check(profile=profile)


def test_right_kernels_raise_no_alarm(dtype):
    outcome = audited(gpt2.patched(dtype), "default")
    assert {e.op for e in outcome.results if e.verdict == "pass"} >= RIGHT, str(outcome)
    assert outcome.verdict == "pass", str(outcome)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_traced(name, dtype):
    model, (path, kernel) = gpt2.patched(dtype), FAULTS[name]
    model.get_submodule(path).kernel = kernel
    outcome = audited(model, "quick")
    failed = [each for each in outcome.results if each.verdict == "fail"]
    assert [each.op for each in failed] == [name], str(outcome)
    assert failed[0].findings[0].in_step and failed[0].locations[0].split()[0] == path
