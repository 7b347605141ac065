# mypy: ignore-errors
"""Functions whose text is copied into the scripts that need them. Hence no annotations."""

import __future__

import ast
import base64
import contextlib
import io
import pickle
import re
import symtable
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


def record(kind, /, **fields):
    """A dataclass with these fields, whose constructor has not run."""
    instance = kind.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def unpickled(text, *variables):
    unpickler = pickle.Unpickler(io.BytesIO(zlib.decompress(base64.b64decode(text))))
    unpickler.persistent_load = variables.__getitem__
    return unpickler.load()


def without_checks(path, checks, only=None):
    """A file's statements that need no checker, and the names that they bind.

    `checks` is None for a module. For a script, it has other names that start a check.
    With the name `only`, other definitions go too: in a training script they may do the training.
    """

    def reads(table):
        names = {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
        return names.union(*map(reads, table.get_children()))

    def is_unwanted(node):
        imports = [each for each in ast.walk(node) if type(each) in (ast.Import, ast.ImportFrom)]
        sources = [getattr(each, "module", None) or each.names[0].name for each in imports]
        unwanted = ["conformance", "pytest", *["argparse"] * (checks is not None)]
        is_main = isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test)
        is_work = isinstance(node, (ast.For, ast.While, ast.With, ast.Expr))  # it may train or save
        setup = (
            r"sys\.path|os\.environ|torch\.(library|set_|ops\.load)|\.(register\w*|define|impl)\("
        )
        if is_work and not re.search(setup, ast.unparse(node)):
            return True
        return is_main or any(each.partition(".")[0] in unwanted for each in sources)

    def bound(nodes):
        symbols = [each for node in nodes for each in tables[node].get_symbols()]
        return {each.get_name() for each in symbols if each.is_local()}

    body = []
    with open(path, "rb") as file:
        for node in ast.parse(file.read()).body:
            is_import = isinstance(node, ast.Import)
            body += [ast.Import([each]) for each in node.names] if is_import else [node]
    tables = {node: symtable.symtable(ast.unparse(node), str(path), "exec") for node in body}
    kept, before = [node for node in body if not is_unwanted(node)], None
    while kept != before:
        missing = bound(body) - bound(kept) | set(checks or ())
        kept, before = [node for node in kept if not reads(tables[node]) & missing], kept
    while checks is not None and len(kept) < len(body) and kept[-1:] == body[-1:]:
        del kept[-1], body[-1]  # no check can have needed what follows the last one
    if only:
        needed, before = {only}, None
        while needed != before:
            wanted = [node for node in kept if not bound([node]) or bound([node]) & needed]
            needed, before = needed.union(*(reads(tables[node]) for node in wanted)), needed
        kept = wanted
    return kept, bound(kept)


def load(path, name, checks=None, only=None):
    """Import a file without running its checks."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = path, name.rpartition(".")[0]
    for node in without_checks(path, checks, only)[0]:
        tree = ast.fix_missing_locations(ast.Module([node], []))
        code = compile(tree, path, "exec", __future__.annotations.compiler_flag)
        # The file's other imports may need a checker too, and none may be installed.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(ImportError, NameError):
            exec(code, vars(module))
    return module


def fill_in(what):
    raise SystemExit(f"Replace the call of fill_in in this script by {what}.")


def promote_from_here_on(promoted):
    class Promoting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, primitive, _, args=(), kwargs=None):
            return primitive(*promoted(primitive, args), **kwargs or {})

    Promoting().__enter__()


def check_from_here_on(name, schema_fault, fake_fault):
    class Checking(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            if operator._schema.name != name:
                return operator(*args, **kwargs or {})
            result, fault = schema_fault(operator, operator, args, kwargs or {})
            assert not fault, f"The operator {fault}"
            fault = fake_fault(operator, result, args, kwargs or {})
            assert not fault, f"The fake kernel {fault}"
            return result

    Checking().__enter__()
