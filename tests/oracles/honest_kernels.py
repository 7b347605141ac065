"""Right kernels, each at a point where one term of the allowance is needed.

Where the margin is narrow they keep to basic arithmetic and to NumPy's ordered sums, which round
alike on every processor.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F


@dataclass
class Subject:
    kernel: Callable
    reference: Callable | None
    inputs: list[torch.Tensor]
    cotangent: torch.Tensor | None = None  # without one, only the output is judged
    by_gradcheck: bool = False  # which draws its own cotangent


def uniform(low, high, *shape, dtype=torch.float32, seed=0):
    return torch.from_numpy(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


def compiled(forward, backward=None):
    """NumPy hides a kernel's intermediates from torch, as Triton or C++ would."""

    class Compiled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(forward(x.detach().numpy()))

        @staticmethod
        def backward(ctx, cotangent):
            (x,) = ctx.saved_tensors
            return torch.from_numpy(backward(x.detach().numpy(), cotangent.numpy()))

    return Compiled.apply


def running_total(rows):
    """Term after term, where `sum` would add in pairs."""
    return rows.cumsum(-1)[..., -1:].copy()


def sign_by_normalising():
    return Subject(lambda x: x * (x * x).rsqrt(), torch.sign, [uniform(0.5, 2, 64)])


def scale_rounded_to_bfloat16():
    x, cotangent = uniform(-1, 1, 2, 4096, dtype=torch.bfloat16)
    scale = 1 / (1 - 0.05)
    return Subject(lambda x: x * x.new_tensor(scale), lambda x: x * scale, [x], cotangent)


def square_flushed_to_zero():
    def kernel(x):
        return (x * x).where(x * x >= torch.finfo(x.dtype).smallest_normal, 0)

    return Subject(kernel, torch.square, [uniform(1e-20, 5e-20, 16)])


def one_minus_sigmoid():
    return Subject(lambda x: 1 - x.sigmoid(), lambda x: (-x).sigmoid(), [uniform(20, 24, 16)])


def gradient_of_sign_by_normalising():
    return replace(sign_by_normalising(), cotangent=uniform(0.5, 2, 64, seed=1))


def compiled_centring_of_constant_rows():
    kernel = compiled(lambda x: x - running_total(x) / x.shape[-1])
    return Subject(kernel, None, [uniform(1, 2, 16, 1).repeat(1, 7)])


def compiled_decay_in_many_steps():
    def decay(x):
        for _ in range(400):
            x = x * 0.9998
        return x

    return Subject(compiled(decay), None, [uniform(-1, 1, 16)])


def compiled_long_sum():
    return Subject(compiled(running_total), None, [torch.full((1, 2**14), 0.1)])


def compiled_rms_norm_of_one_feature():
    def backward(x, cotangent):
        scale = 1 / np.sqrt(x * x + 1e-5)
        return scale * (cotangent - cotangent * (x * scale) ** 2)

    x, cotangent = uniform(0.5, 2, 2, 16)
    return Subject(compiled(lambda x: x / np.sqrt(x * x + 1e-5), backward), None, [x], cotangent)


def expanded_square(x, y):
    """As `cdist` computes it. Like the one-pass variance, it squares the condition number."""
    return Subject(lambda x, y: x * x - 2 * x * y + y * y, lambda x, y: (x - y) * (x - y), [x, y])


def expanded_square_with_one_outlier():
    x, y = uniform(-1, 1, 2, 64)
    x[0], y[0] = 60.3, 60.1
    return expanded_square(x, y)


def expanded_square_of_one_pair():
    return expanded_square(torch.tensor([9.3]), torch.tensor([8.1]))


def expanded_square_far_from_zero():
    return expanded_square(uniform(100.5, 101, 256), uniform(99, 99.5, 256, seed=1))


def difference_scaled_by_fused_multiply_add():
    def kernel(x, mean):
        return (x.double() * scale - (mean * scale).double()).float()

    scale, mean = uniform(1, 2, 64, seed=1), uniform(100, 101, 64)
    x = mean + uniform(-1, 1, 64, seed=2)
    x[::8] = mean[::8]  # no sample moves these from zero
    return Subject(kernel, lambda x, mean: (x - mean) * scale, [x, mean])


def long_sum_of_one_sign():
    x = torch.full((1, 4096), 0.1)
    return Subject(compiled(running_total), lambda x: x.sum(-1, keepdim=True), [x])


def argmax_of_rounded_scores():
    def best(x, bias):
        return (x + bias).argmax(-1)

    x, bias = uniform(0, 1, 2, 64, 16, dtype=torch.bfloat16)
    return Subject(best, best, [x, bias + 16])


def scan_by_matrix_product():
    def kernel(x):
        return (x.exp()[:, None] * x.new_ones(len(x), len(x)).triu()).sum(0)

    x = uniform(-1, 1, 8, dtype=torch.float16)
    x[-1] = 12  # its infinity, times the matrix's zeros, reaches the entries before it
    return Subject(kernel, lambda x: x.exp().cumsum(0), [x])


def bin_by_two_rounded_constants():
    def kernel(x):
        return (x * x.new_tensor(gain) * x.new_tensor(width).reciprocal()).long()

    gain, width, x = 1.02, 0.35, uniform(0, 32, 4096, dtype=torch.float16)
    return Subject(kernel, lambda x: (x * (gain / width)).long(), [x])


def exponential_with_a_folded_constant():
    def kernel(x):
        return (x * (math.log2(math.e) / temperature)).exp2()

    temperature, x = 1.25, uniform(40, 41, 2**16)  # so many that unbiased errors average out
    return Subject(kernel, lambda x: (x / temperature).exp(), [x])


def long_sum_of_a_wave():
    x = torch.linspace(0, 2 * math.pi, 2**14).sin() + uniform(-0.1, 0.1, 4, 2**14)
    return Subject(compiled(running_total), lambda x: x.sum(-1, keepdim=True), [x])


def norm_by_a_long_sum():
    kernel = compiled(lambda x: np.sqrt(running_total(x * x)))
    return Subject(kernel, lambda x: x.norm(dim=-1, keepdim=True), [torch.full((1, 4096), 0.1)])


def least_singular_value_with_a_repeated_row():
    def least(x):
        return torch.linalg.svdvals(x)[:, -1]

    x = uniform(-1, 1, 16, 4, 4)
    x[:, -1] = x[:, 0]
    return Subject(least, least, [x])


def singular_values_by_jacobi_rotations():
    """The cosine of a small angle rounds to 1, so each late rotation lengthens its columns."""

    def singular_values(x):
        columns = list(x.transpose(2, 0, 1))
        for _ in range(8):
            for i, j in itertools.combinations(range(len(columns)), 2):
                p, q = columns[i], columns[j]
                gap, twice = running_total(q * q - p * p), 2 * running_total(p * q)
                tangent = twice / (gap + np.copysign(np.sqrt(gap * gap + twice * twice), gap))
                cosine = 1 / np.sqrt(1 + tangent * tangent)
                sine = cosine * tangent
                columns[i], columns[j] = cosine * p - sine * q, sine * p + cosine * q
        return -np.sort(-np.hstack([np.sqrt(running_total(each * each)) for each in columns]))

    return Subject(compiled(singular_values), torch.linalg.svdvals, [uniform(-1, 1, 4, 22, 22)])


def softmax_from_its_log_sum_exp():
    def kernel(x):
        return (x - x.logsumexp(-1, keepdim=True)).exp()

    return Subject(kernel, lambda x: x.softmax(-1), [uniform(500, 1000, 16, 1).repeat(1, 3)])


def layer_norm_that_cubes_its_scale():
    def kernel(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    x, cotangent = uniform(-1, 1, 2, 4, 16, dtype=torch.float16)
    return Subject(kernel, lambda x: F.layer_norm(x, (16,)), [x / 32], cotangent)


def saturated_tanh():
    def gate(x, weight, bias):
        return (x * weight + bias).tanh()

    *inputs, cotangent = uniform(1.5, 1.65, 4, 4096, dtype=torch.bfloat16)
    return Subject(gate, gate, inputs, cotangent)


def pseudo_huber_loss():
    """Here its rounding errors happen to line up, and so look like a slope."""
    x = torch.tensor([0.2782])
    kernel = compiled(
        lambda x: np.sqrt(1 + x * x) - 1, lambda x, cotangent: cotangent * x / np.sqrt(1 + x * x)
    )
    return Subject(kernel, None, [x], by_gradcheck=True)


def relu_with_slope_one_at_zero(x):
    """As `clamp_min(0)` is up to torch 2.13."""
    return x.where(x >= 0, 0)


def clamp_for_relu_where_all_units_are_at_zero():
    weight = uniform(-1, 1, 64, 4)
    return Subject(
        lambda x: relu_with_slope_one_at_zero(weight @ x),
        lambda x: (weight.to(x) @ x).relu(),
        [torch.zeros(4)],
        weight[:, 0].clone(),
    )


def clamp_for_relu_over_a_row_of_padding():
    x = uniform(1, 2, 20, 256, dtype=torch.bfloat16)
    x[-1] = 0
    return Subject(
        lambda bias: relu_with_slope_one_at_zero(x + bias),
        lambda bias: (x + bias).relu(),
        [x.new_zeros(256)],
        uniform(0.9, 1.1, 20, 256, dtype=torch.bfloat16, seed=1),
    )


def log10_with_eight_digits():
    kernel = compiled(np.log10, lambda x, cotangent: cotangent * 0.43429448 / x)
    return Subject(kernel, None, [uniform(1, 2, 8, dtype=torch.float64)], by_gradcheck=True)


def maxima_that_one_scale_decides():
    x, cotangent = uniform(1, 1.1, 9, 6), uniform(0.5, 1, 9, seed=1)
    x[:, 0] = torch.tensor([0.5, 2.0] * 4 + [0.5])
    cotangent[::2] *= -1
    return Subject(lambda s: (x * s).max(-1).values, None, [torch.zeros(1)], cotangent)


def group_norm_of_thousands_of_pairs():
    """Its backward uses a mean that was saved in bfloat16, and some pairs differ by less."""

    def reference(x):
        centred = x.view(-1, 2) - x.view(-1, 2).mean(-1, keepdim=True)
        return (centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).view(x.shape)

    x = uniform(-2, 2, 4096, 4, dtype=torch.bfloat16)
    cotangent = uniform(-1, 1, 4096, 4, dtype=torch.bfloat16, seed=99)
    return Subject(lambda x: F.group_norm(x, 2), reference, [x], cotangent)
