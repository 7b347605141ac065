"""A pretrained distilgpt2 with the kernels of kernels.py patched in."""

import copy

import torch
import transformers
from torch import nn

from cases.audited_models import kernels

NAME = "distilbert/distilgpt2"
TEXT = (
    "The river rose all night, and by morning the lower fields were under water. The farmers "
    "moved their animals up the hill, counted what they had lost, and began to plan for spring. "
)


class Fused(nn.Module):
    def __init__(self, kernel, original=None, *options):
        super().__init__()
        self.kernel, self.options = kernel, options
        self.weights = nn.ParameterList(original.parameters() if original else [])

    def forward(self, *inputs):
        return self.kernel(*inputs, *self.weights, *self.options)


def attend(module, query, key, value, *_, **__):
    return module.kernel(query, key, value).transpose(1, 2), None


transformers.AttentionInterface.register("fused", attend)


def patched(dtype, repeats=1):
    """`repeats` stacks its six layers so many times."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=dtype, attn_implementation="fused", use_cache=False, resid_pdrop=0.0
    )
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.LayerNorm):
                setattr(parent, name, Fused(kernels.LayerNorm.apply, child, child.eps))
            elif isinstance(child, transformers.Conv1D):
                setattr(parent, name, Fused(kernels.Affine.apply, child))
    blocks = model.transformer.h
    for block in blocks:
        block.mlp.act, block.attn.kernel = Fused(kernels.Gelu.apply), kernels.Attention.apply
    # The copies share their weights, so that sixty layers fit in memory.
    for block in list(blocks) * (repeats - 1):
        blocks.append(copy.deepcopy(block, {id(each): each for each in block.parameters()}))
    model.config.n_layer = len(blocks)
    model.criterion = Fused(kernels.CrossEntropy.apply)
    return model.train()


def batch(sequences, length):
    """The last sequence is half padding."""
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT).input_ids
    stream = torch.tensor(tokens).repeat(sequences * length)[: sequences * (length + 1)]
    windows = stream.view(sequences, length + 1)
    labels = windows[:, 1:].clone()
    labels[-1, length // 2 :] = -100
    return windows[:, :-1], labels


def step(model, tokens, labels):
    model.zero_grad()
    model.criterion(model(tokens).logits.flatten(0, 1), labels.flatten()).backward()
