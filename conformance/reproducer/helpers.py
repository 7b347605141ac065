# mypy: ignore-errors
"""Functions whose source is copied into the scripts that need them, so they have no annotations."""

import base64
import io
import pickle
import zlib

import torch


def strided(values, size, strides, offset=0):
    """Return the values at these strides, in a buffer that holds NaN elsewhere, or 0 for ints."""
    is_inexact = values.is_floating_point() or values.is_complex()
    buffer = values.new_full([size], torch.nan if is_inexact else 0)
    tensor = buffer.as_strided(values.shape, strides, offset)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    tensor[distinct] = values[distinct]
    return tensor.detach()


def unpacked(text, dtype, shape):
    """Return the tensor whose compressed bytes the text holds."""
    data = bytearray(zlib.decompress(base64.b64decode(text)))
    return torch.frombuffer(data, dtype=dtype).reshape(shape).clone()


def unpickled(text, *variables):
    """Return a packed copy, which refers to these variables of the script."""
    unpickler = pickle.Unpickler(io.BytesIO(zlib.decompress(base64.b64decode(text))))
    unpickler.persistent_load = variables.__getitem__
    return unpickler.load()


def named(tree, name="output"):
    """Return the tensors of a nested output, by name."""
    if isinstance(tree, torch.Tensor):
        return {name: tree}
    if isinstance(tree, (list, tuple)):
        items = [(f"{name}[{index}]", item) for index, item in enumerate(tree)]
    else:
        fields = {key: getattr(tree, key) for key in getattr(tree, "__dataclass_fields__", ())}
        pairs = tree.items() if hasattr(tree, "items") else fields.items()
        items = [(f"{name}.{key}", item) for key, item in pairs]
    return {key: tensor for path, item in items for key, tensor in named(item, path).items()}


def gradients(outputs, inputs, cotangents, accumulate=False, **options):
    """Return torch.autograd.grad, plus what is put in `.grad`, with zeros for missing gradients."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    grads = [None] * len(inputs)
    if pairs and accumulate:
        torch.autograd.backward(*zip(*pairs, strict=True), **options)
    elif pairs:
        outputs, cotangents = zip(*pairs, strict=True)
        grads = list(torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True, **options))
    for index, source in enumerate(inputs):
        if source.grad is not None:
            grads[index] = source.grad if grads[index] is None else grads[index] + source.grad
        elif grads[index] is None:
            grads[index] = torch.zeros_like(source)
        source.grad = None
    return grads


class Writable(torch.autograd.Function):
    """The identity. Its output has the input's memory, but may be overwritten as no leaf may."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.detach()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent


def fill_in(what):
    raise SystemExit(f"Replace the call of fill_in in this script by {what}.")


def promote_from_here_on(promoted):
    """Pass the arguments of every later torch operation through `promoted`."""

    class Promoting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, primitive, _, args=(), kwargs=None):
            return primitive(*promoted(primitive, args), **kwargs or {})

    Promoting().__enter__()
