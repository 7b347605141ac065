"""Released GPU kernels, each with one ordinary example and no reference.

The examples are made on the CPU, and moved.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cases.outside.calls import Call

BFLOAT16 = torch.bfloat16


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def integers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def torchvision(name, example, **kwargs):
    def build():
        from torchvision import ops

        return getattr(ops, name), *example()

    return Call(f"torchvision.{name}", "torchvision", build, kwargs)


def torchaudio(name, example, **kwargs):
    def build():
        from torchaudio import functional

        return getattr(functional, name), *example()

    return Call(f"torchaudio.{name}", "torchaudio", build, kwargs)


def stock(name, build, **kwargs):
    return Call(f"stock.{name}", "torch", build, kwargs)


def attention(backend, dtype):
    def attend(query, key, value, is_causal=False):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)

    return lambda: (attend, *(normal(2, 3, 10, 16, dtype=dtype) for _ in range(3)))


def regions():
    return normal(1, 4, 9, 9), torch.tensor([[0, 0.7, 1.2, 6.3, 7.1], [0, 2.2, 0.4, 7.6, 5.3]])


def transducer_call():
    counts = (integers(each, torch.int32) for each in ([[1, 2, 3], [2, 1, 0]], [6, 5], [3, 2]))
    return normal(2, 6, 4, 5), *counts


def filter_call():
    taps = (torch.tensor(each).requires_grad_() for each in ([1, -0.4, 0.1], [0.3, 0.2, 0.1]))
    return normal(2, 20), *taps


def ctc_call():
    scores = normal(12, 2, 5).detach().log_softmax(-1).requires_grad_()
    return (
        F.ctc_loss,
        scores,
        integers([[1, 2, 3], [4, 1, 1]]),
        integers([12, 10]),
        integers([3, 2]),
    )


CALLS = [
    torchvision("roi_align", regions, output_size=2),
    torchvision("roi_pool", regions, output_size=2),
    torchvision(
        "deform_conv2d", lambda: (normal(1, 2, 6, 6), normal(1, 18, 4, 4), normal(5, 2, 3, 3))
    ),
    torchaudio("rnnt_loss", transducer_call),
    torchaudio("lfilter", filter_call, clamp=False),
    stock("flash_attention", attention(SDPBackend.FLASH_ATTENTION, BFLOAT16)),
    stock("efficient_attention", attention(SDPBackend.EFFICIENT_ATTENTION, torch.float32)),
    stock("conv2d", lambda: (nn.Conv2d(32, 32, 3), normal(2, 32, 8, 8))),
    stock("lstm", lambda: (nn.LSTM(8, 6), normal(5, 3, 8))),
    stock("batch_norm", lambda: (nn.BatchNorm2d(3), normal(4, 3, 5, 6))),
    stock("rms_norm", lambda: (nn.RMSNorm(16).to(BFLOAT16), normal(4, 16, dtype=BFLOAT16))),
    stock("linear", lambda: (nn.Linear(16, 8).half(), normal(4, 16, dtype=torch.float16))),
    stock("ctc_loss", ctc_call),
    stock("encoder_layer", lambda: (nn.TransformerEncoderLayer(8, 2, 16), normal(5, 3, 8))),
]
