"""Functions whose backward is altered in one way."""

import torch


def altered(function, alter):
    """Return `function` of one tensor, with `alter(gradient, x, cotangent)` as its gradient."""

    class Altered(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return function(x)

        @staticmethod
        def backward(ctx, cotangent):
            (x,) = ctx.saved_tensors
            keeps_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                source = x if keeps_graph else x.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(
                    function(source), source, cotangent, create_graph=keeps_graph
                )
            return alter(gradient, x, cotangent)

    return Altered.apply


def scaled(function, factor):
    return altered(function, lambda gradient, *_: gradient * factor)


def one_entry_scaled(function, index, factor):
    def alter(gradient, *_):
        gradient = gradient.clone()
        gradient[index] *= factor
        return gradient

    return altered(function, alter)


def normal(*shape, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_()


def layer_norm(x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:])
