"""A small Llama with Liger's kernels."""

import pytest
import torch
import transformers
from liger_kernel.transformers import apply_liger_kernel_to_llama

import conformance
from cases.triton_kernels.device import DEVICE, PROFILE


@pytest.fixture
def model():
    apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 40}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).to(DEVICE).train()


def audited(model):
    tokens = torch.randint(40, (1, 3), device=DEVICE)
    with conformance.record(model) as recording:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {e.op: e for e in recording.check(profile=PROFILE, time_budget=30).results}


def faults(result):
    return {(each.check, each.target, each.in_step) for each in (*result.findings, *result.waived)}


def test_the_known_faults_are_found_and_do_not_harm_a_plain_step(model):
    results = audited(model)
    assert {result.verdict for result in results.values()} == {"pass"}
    norm = results["LigerRMSNormFunction"]
    assert faults(norm) == {("mutation", "the cotangent of output", False)}
    assert any(each.startswith("model.layers.1.input_layernorm ") for each in norm.locations)
    assert ("mutation", "the cotangent of output[0]", False) in faults(results["LigerRopeFunction"])
    assert ("state", "weight", False) in faults(results["LigerFusedLinearCrossEntropyFunction"])


def test_a_head_that_is_trained_alone_gets_no_gradient(model):
    model.model.requires_grad_(False)
    loss = audited(model)["LigerFusedLinearCrossEntropyFunction"]
    assert model.lm_head.weight.grad is None
    assert ("gradient", "weight", True) in faults(loss), str(loss)
