"""Quantisers and straight-through estimators."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


@call("brevitas.round_ste", "brevitas", is_handwritten=True)
def brevitas_round_ste():
    from brevitas.function.ops_ste import round_ste

    return round_ste, (3 * torch.randn(8, 16)).requires_grad_()


@call("brevitas.binary_sign_ste", "brevitas", is_handwritten=True)
def brevitas_binary_sign_ste():
    from brevitas.function.ops_ste import binary_sign_ste

    return binary_sign_ste, torch.randn(8, 16, requires_grad=True)


@call("brevitas.tensor_clamp_ste", "brevitas", is_handwritten=True)
def brevitas_tensor_clamp_ste():
    from brevitas.function.ops_ste import tensor_clamp_ste

    return (
        tensor_clamp_ste,
        torch.randn(8, 16, requires_grad=True),
        torch.tensor(-1.0),
        torch.tensor(1.0),
    )


@call("brevitas.abs_binary_sign_grad", "brevitas", is_handwritten=True)
def brevitas_abs_binary_sign_grad():
    from brevitas.function.ops_ste import abs_binary_sign_grad

    return abs_binary_sign_grad, torch.randn(8, 16, requires_grad=True)


@call("brevitas.QuantLinear", "brevitas", is_handwritten=True)
def brevitas_quant_linear():
    from brevitas.nn import QuantLinear

    return QuantLinear(12, 6, bias=True, weight_bit_width=4), torch.randn(8, 12, requires_grad=True)


@call("brevitas.QuantConv2d", "brevitas", is_handwritten=True)
def brevitas_quant_conv2d():
    from brevitas.nn import QuantConv2d

    return QuantConv2d(3, 4, 3, weight_bit_width=4), torch.randn(2, 3, 6, 6, requires_grad=True)


@call("brevitas.QuantReLU", "brevitas", is_handwritten=True)
def brevitas_quant_relu():
    from brevitas.nn import QuantReLU

    return QuantReLU(bit_width=4), torch.randn(8, 16, requires_grad=True)


@call("vector_quantize_pytorch.VectorQuantize", "vector-quantize-pytorch")
def vector_quantize_pytorch_vector_quantize():
    from vector_quantize_pytorch import VectorQuantize

    return VectorQuantize(dim=8, codebook_size=16, decay=0.8, commitment_weight=1.0), torch.randn(
        1, 24, 8, requires_grad=True
    )


@call("vector_quantize_pytorch.FSQ", "vector-quantize-pytorch")
def vector_quantize_pytorch_fsq():
    from vector_quantize_pytorch import FSQ

    return FSQ(levels=[8, 5, 5, 5]), torch.randn(1, 32, 4, requires_grad=True)


@call("vector_quantize_pytorch.LFQ", "vector-quantize-pytorch")
def vector_quantize_pytorch_lfq():
    from vector_quantize_pytorch import LFQ

    return LFQ(codebook_size=16, dim=4, entropy_loss_weight=0.1), torch.randn(
        1, 32, 4, requires_grad=True
    )
