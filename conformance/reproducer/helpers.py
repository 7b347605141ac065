# mypy: ignore-errors
"""Functions whose text is copied into the scripts that need them. Hence no annotations."""

import __future__

import ast
import base64
import contextlib
import sys
import types
import zlib

import torch


def strided(values, size, strides, offset=0):
    """The values at these strides, in a buffer whose other entries hold NaN, or 0 for integers."""
    is_inexact = values.is_floating_point() or values.is_complex()
    buffer = values.new_full([size], torch.nan if is_inexact else 0)
    tensor = buffer.as_strided(values.shape, strides, offset)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    tensor[distinct] = values[distinct]
    return tensor.detach()


def unpacked(text, dtype, shape):
    data = bytearray(zlib.decompress(base64.b64decode(text)))
    return torch.frombuffer(data, dtype=dtype).reshape(shape).clone()


def around(tensor):
    """The bytes of a tensor's storage, without those of its own entries."""
    storage = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    storage = storage.set_(tensor.untyped_storage()).clone()
    storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(0)
    return storage.view(torch.uint8)


def changed(tensor, before):
    """How many entries differ."""
    return int((~((tensor == before) | (tensor.isnan() & before.isnan()))).sum())


def named(tree, name="output"):
    """The tensors of a nested output, by name."""
    if isinstance(tree, torch.Tensor):
        return {name: tree}
    if isinstance(tree, (list, tuple)):
        items = [(f"{name}[{index}]", item) for index, item in enumerate(tree)]
    else:
        fields = {key: getattr(tree, key) for key in getattr(tree, "__dataclass_fields__", ())}
        pairs = tree.items() if hasattr(tree, "items") else fields.items()
        items = [(f"{name}.{key}", item) for key, item in pairs]
    return {key: tensor for path, item in items for key, tensor in named(item, path).items()}


def gradients(outputs, inputs, cotangents, **options):
    """Like torch.autograd.grad, with zeros for missing gradients and with those put in `.grad`."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    found = [None] * len(inputs)
    if pairs:
        outputs, cotangents = zip(*pairs, strict=True)
        found = list(torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True, **options))
    for index, source in enumerate(inputs):
        if source.grad is not None:
            found[index] = source.grad if found[index] is None else found[index] + source.grad
        elif found[index] is None:
            found[index] = torch.zeros_like(source)
        source.grad = None
    return found


def accumulated(outputs, inputs, cotangents, **options):
    """The gradients that `.backward()` leaves, with zeros for missing ones."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True), **options)
    found = [torch.zeros_like(each) if each.grad is None else each.grad for each in inputs]
    for source in inputs:
        source.grad = None
    return found


class NonLeaf(torch.autograd.Function):
    """The same memory as a tensor that may be overwritten, which a leaf may not."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.detach()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent


def spy(nodes, name, returned):
    """Append what each backward of this name returns, before autograd repairs it."""
    for node in filter(None, nodes):
        if node.name() == name:

            def apply(*cotangents, node=node):
                result = type(node).apply(node, *cotangents)
                returned.append((result if isinstance(result, tuple) else (result,), cotangents))
                return result

            vars(node)["apply"] = apply
        spy([successor for successor, _ in node.next_functions], name, returned)


def blank(kind):
    """A module whose constructor has not run."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    return module


def record(kind, /, **fields):
    """A dataclass with these fields, whose constructor has not run."""
    instance = kind.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def load(path, name, *openings):
    """Run a file's imports, definitions and statements with these openings, but not its checks."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = path, name.rpartition(".")[0]
    with open(path, "rb") as file:
        nodes = ast.parse(file.read()).body
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            sources = [getattr(node, "module", None) or each.name for each in node.names]
            kept = [each.partition(".")[0] not in ("conformance", "pytest") for each in sources]
            node.names = [each for each, is_kept in zip(node.names, kept, strict=True) if is_kept]
        text = ast.unparse(node)
        if getattr(node, "names", None) or hasattr(node, "name") or text.startswith(openings):
            flags = __future__.annotations.compiler_flag
            with contextlib.suppress(NameError, ImportError):  # it needs what was left out
                exec(compile(ast.Module([node], []), path, "exec", flags), vars(module))
    return module


def fill_in(what):
    raise SystemExit(f"Replace the call of fill_in in this script by {what}.")
