"""A small Llama with the Liger kernels that Triton's interpreter can run."""

from cases.triton_kernels.device import DEVICE, IS_INTERPRETED, PROFILE

# isort: split
import pytest
import torch
import transformers
import triton.language as tl
from liger_kernel.ops import rms_norm
from liger_kernel.transformers import apply_liger_kernel_to_llama

import conformance


@pytest.fixture(scope="module")
def results():
    with pytest.MonkeyPatch.context() as patch:
        if IS_INTERPRETED:
            # The interpreter lacks libdevice. Triton's own function has the same meaning.
            patch.setattr(rms_norm, "rsqrt", lambda x: tl.rsqrt(x))
        apply_liger_kernel_to_llama(swiglu=not IS_INTERPRETED)  # it calls a method on a scalar
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 40}
        config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        model = transformers.LlamaForCausalLM(config).to(DEVICE).train()
        tokens = torch.randint(40, (3, 5), device=DEVICE)
        with conformance.record(model) as recording:
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        outcome = recording.check(profile=PROFILE)
    print(outcome)
    return {each.op: each for each in outcome.results}


def faults(result):
    return {(each.check, each.target) for each in result.findings}


def test_the_norm_overwrites_its_cotangent(results):
    norm = results["LigerRMSNormFunction"]
    assert ("mutation", "the cotangent of output") in faults(norm)
    assert any(each.startswith("model.layers.1.input_layernorm ") for each in norm.locations)
