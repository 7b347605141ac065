"""What can be learnt of a kernel without calling it: its name, parameters and modules."""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from conformance.errors import UsageError
from conformance.frameworks.adapter import users_function
from conformance.lambdas import LAMBDA

AXIS_OPTIONS = ("dim", "axis")


def function_class(fn: Any) -> Any:
    owner = getattr(fn, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def name_of(fn: Any) -> str:
    fn = users_function(fn)
    if isinstance(fn, partial):
        return name_of(fn.func)
    name = getattr(function_class(fn) or fn, "__name__", None) or getattr(fn, "_name", None)
    if name == "<lambda>" and inspect.isfunction(fn):
        # The user's own code says more than the `torch.cat` around it.
        callees = sorted(_callees(fn), key=lambda each: each[1])
        return f"{callees[0][0]}{LAMBDA}" if callees else name
    return name if isinstance(name, str) else type(fn).__name__


def _callees(fn: FunctionType) -> Iterator[tuple[str, int]]:
    """What a lambda calls, each with its rank: the user's own, a library's, or a method."""
    scope, value = referred_to(fn), None
    for each in dis.get_instructions(fn):
        is_attribute = each.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            value = scope.get(each.argval)
        elif is_attribute and isinstance(value, ModuleType):
            value = getattr(value, each.argval, None)
        else:
            if each.opname == "LOAD_METHOD" or (is_attribute and "NULL" in each.argrepr):
                yield each.argval, 2
            value = None
        if callable(value) and not isinstance(value, ModuleType):
            is_anonymous = getattr(value, "__name__", "") == "<lambda>"
            package = str(getattr(function_class(value) or value, "__module__", "")).split(".")[0]
            is_stock = package == "torch" and not custom_operator(value)
            yield each.argval if is_anonymous else name_of(value), int(is_stock)


def _positional_parameters(fn: Any) -> list[str]:
    fn = users_function(fn)
    operator = getattr(fn, "_opoverload", None) or getattr(fn, "default", fn)
    if schema := getattr(operator, "_schema", None):
        return [argument.name for argument in schema.arguments]
    skipped = 0
    if function := function_class(fn):
        fn = function.forward
        skipped = function.setup_context is torch.autograd.Function.setup_context
    elif isinstance(fn, torch.nn.Module):
        fn = fn.forward
    elif inspect.isbuiltin(fn) or inspect.ismethoddescriptor(fn):
        fn = torch.overrides.get_testing_overrides().get(fn, fn)  # stand-ins that have signatures
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # compiled functions have no signature
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][skipped:]


def custom_operator(fn: Any) -> Any:
    """The definition behind a `torch.library.custom_op`, or None."""
    if isinstance(fn, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return torch._library.custom_ops.OPDEFS.get("::".join(str(fn).split(".")[:2]))
    return fn if isinstance(fn, torch.library.CustomOpDef) else None


def signed_function(fn: Any) -> Any:
    """The Python function whose signature a kernel has, if there is one."""
    if isinstance(fn, partial):
        return signed_function(fn.func)
    if owner := function_class(fn):
        return owner.forward
    if definition := custom_operator(fn):
        return definition._init_fn
    fn = fn.forward if isinstance(fn, torch.nn.Module) else fn
    return fn if inspect.isfunction(getattr(fn, "__func__", fn)) else None


def keyword_parameters(fn: Any) -> dict[str, inspect.Parameter]:
    """Those that can be given by name. `Function.apply` takes none."""
    if signed_function(fn) is None or function_class(getattr(fn, "func", fn)):
        return {}
    try:
        signature = inspect.signature(fn if isinstance(fn, partial) else signed_function(fn))
    except (TypeError, ValueError):  # it wraps a compiled function
        return {}
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {name: each for name, each in signature.parameters.items() if each.kind in by_name}


def argument_names(count: int, taken: list[str], *functions: Any) -> tuple[str, ...]:
    """Names for the positional arguments, from the first function that names them all."""
    candidates = [_positional_parameters(each)[:count] for each in functions if callable(each)]
    known = max(candidates, key=len, default=[])
    if twice := set(candidates[0]) & set(taken):
        raise UsageError(f"`{twice.pop()}` is given both by position and in kwargs")
    names = [*known, *(f"arg{index}" for index in range(len(known), count))]
    return tuple(f"{name}_" if name in taken else name for name in names)


def default_axes(fn: Any, reference: Any) -> dict[str, int]:
    """Axis options left at their defaults, which are worth counting from the other end too."""
    if not inspect.isfunction(fn) or not (reference is None or inspect.isfunction(reference)):
        return {}
    ours, theirs = (
        inspect.signature(each or fn, follow_wrapped=False).parameters for each in (fn, reference)
    )
    return {
        name: each.default
        for name, each in ours.items()
        if name in AXIS_OPTIONS and name in theirs and type(each.default) is int
        if each.kind is not each.POSITIONAL_ONLY
    }


def modules_of(fn: Any) -> dict[str, torch.nn.Module]:
    """The module that `fn` is, or belongs to, or those that it refers to by name."""
    owner = getattr(fn, "__self__", fn)
    if isinstance(owner, torch.nn.Module):
        return {"": owner}
    return {k: v for k, v in referred_to(fn).items() if isinstance(v, torch.nn.Module)}


def captured_tensors(fn: Any) -> dict[str, torch.Tensor]:
    return {
        name: each
        for name, each in referred_to(fn).items()
        if isinstance(each, torch.Tensor) and each.requires_grad and each.is_leaf
    }


def holders_of(*functions: Any) -> list[object]:
    """The plain objects that these are, belong to, or refer to by name."""
    objects = [e for f in functions for e in (getattr(f, "__self__", f), *referred_to(f).values())]
    others = (type, ModuleType, FunctionType, torch.Tensor, torch.nn.Module)
    return [each for each in objects if hasattr(each, "__dict__") and not isinstance(each, others)]


def known_names(fn: Any) -> dict[int, str]:
    """By id, what the kernel's own code calls the things within its easy reach."""
    scopes = [vars(each) for holder in holders_of(fn) for each in (type(holder), holder)]
    if inspect.isfunction(fn):
        parameters = inspect.signature(fn, follow_wrapped=False).parameters
        scopes.append({name: each.default for name, each in parameters.items()})
    return {
        id(value): name for scope in (*scopes, referred_to(fn)) for name, value in scope.items()
    }


def referred_to(fn: Any) -> dict[str, Any]:
    if isinstance(fn, partial):
        bound = {f"bound{index}": each for index, each in enumerate(fn.args)}
        return modules_of(fn.func) | referred_to(fn.func) | bound | fn.keywords
    if inspect.isfunction(fn):
        with suppress(ValueError):  # a closure cell that is still empty
            variables = inspect.getclosurevars(fn)
            inner = [c for c in fn.__code__.co_consts if inspect.iscode(c)]
            nested = {
                n: fn.__globals__[n] for c in inner for n in c.co_names if n in fn.__globals__
            }
            return {**nested, **variables.globals, **variables.nonlocals}
    return {}


class Mirrored:
    """A reference whose own modules take the kernel's parameters and buffers for each call."""

    def __init__(
        self, reference: Callable[..., Any], pairs: list[tuple[torch.nn.Module, torch.nn.Module]]
    ) -> None:
        self.reference = reference
        self._links = [link for ours, theirs in pairs for link in _links(ours, theirs)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        originals = [table[key] for table, key, _, _ in self._links]
        lent = [source[key] for _, _, source, key in self._links]
        try:
            for (table, key, _, _), given in zip(self._links, lent, strict=True):
                table[key] = given
            result = self.reference(*args, **kwargs)
            for (table, key, source, source_key), given in zip(self._links, lent, strict=True):
                if table[key] is not given:  # it has replaced a buffer, and not written into it
                    source[source_key] = table[key]
            return result
        finally:
            for (table, key, _, _), original in zip(self._links, originals, strict=True):
                table[key] = original


def _places(root: torch.nn.Module, kind: str) -> dict[str, tuple[dict[str, Any], str]]:
    return {
        f"{prefix}.{key}".lstrip("."): (table, key)
        for prefix, module in root.named_modules(remove_duplicate=False)
        for table in (vars(module)[kind],)
        for key, tensor in table.items()
        if tensor is not None
    }


def _links(ours: torch.nn.Module, theirs: torch.nn.Module) -> list[tuple[Any, str, Any, str]]:
    """Pair tensors by name, or failing that by position."""
    links = []
    for kind in ("_parameters", "_buffers"):
        source, target = _places(ours, kind), _places(theirs, kind)
        names = list(target) if target.keys() <= source.keys() else list(source)
        shapes = [
            [tuple(table[key].shape) for table, key in places]
            for places in ([source[name] for name in names], target.values())
        ]
        if shapes[0] == shapes[1]:
            links += [(*place, *source[n]) for place, n in zip(target.values(), names, strict=True)]
        elif kind == "_parameters":
            raise UsageError(
                f"the reference's parameters have shapes {shapes[1]}, but the kernel's {shapes[0]}"
            )
        else:
            for name, (table, key) in target.items():
                own, own_key = source.get(name, ({}, key))
                is_shared = own_key in own and own[own_key].shape == table[key].shape
                links.append(
                    (table, key, own if is_shared else {own_key: table[key].clone()}, own_key)
                )
    return links


def mirror(reference: Callable[..., Any], modules: dict[str, torch.nn.Module]) -> Any:
    """The reference, made to share the kernel's parameters if it has modules of its own."""
    ours = list(modules.values())
    shared = {id(each) for root in ours for each in root.modules()}
    theirs = [each for each in modules_of(reference).values() if id(each) not in shared]
    if not theirs or len(theirs) != len(ours):
        return reference
    return Mirrored(reference, list(zip(ours, theirs, strict=True)))
