"""These functions learn a kernel's name, parameters and modules without calling it."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from conformance.errors import UsageError
from conformance.frameworks.adapter import Adapter, adapter_of, users_function
from conformance.results import LAMBDA
from conformance.trees import leaves

AXIS_OPTIONS = ("dim", "axis")
# A lambda is named after its first callee of the lowest of these kinds.
_OWN_FUNCTION, _TORCH_FUNCTION, _METHOD = range(3)


def function_class(fn: Any) -> Any:
    """Return the `autograd.Function` whose `apply` this is, or None."""
    owner = getattr(fn, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def custom_operator(fn: Any) -> Any:
    """Return the definition behind a `torch.library.custom_op`, or None."""
    if isinstance(fn, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return torch._library.custom_ops.OPDEFS.get("::".join(str(fn).split(".")[:2]))
    return fn if isinstance(fn, torch.library.CustomOpDef) else None


def name_of(fn: Any) -> str:
    """Return what results call a kernel. A lambda is named after what it calls."""
    fn = users_function(fn)
    if isinstance(fn, partial):
        return name_of(fn.func)
    name = getattr(function_class(fn) or fn, "__name__", None) or getattr(fn, "_name", None)
    if name == "<lambda>" and inspect.isfunction(fn):
        callees = sorted(_callees(fn), key=lambda callee: callee[1])
        return f"{callees[0][0]}{LAMBDA}" if callees else name
    return name if isinstance(name, str) else type(fn).__name__


def _callees(fn: FunctionType) -> Iterator[tuple[str, int]]:
    """Yield the name and the kind of each callable that a function's bytecode loads."""
    scope, loaded = referred_to(fn), None
    for instruction in dis.get_instructions(fn):
        opcode, name = instruction.opname, instruction.argval
        if opcode in ("LOAD_GLOBAL", "LOAD_DEREF"):
            loaded = scope.get(name)
        elif opcode in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(loaded, ModuleType):
            loaded = getattr(loaded, name, None)
        else:
            # From Python 3.12 on, LOAD_ATTR loads methods too.
            if opcode == "LOAD_METHOD" or (opcode == "LOAD_ATTR" and "NULL" in instruction.argrepr):
                yield name, _METHOD
            loaded = None
        if callable(loaded) and not isinstance(loaded, ModuleType):
            is_anonymous = getattr(loaded, "__name__", "") == "<lambda>"
            package = str(getattr(function_class(loaded) or loaded, "__module__", "")).split(".")[0]
            is_stock = package == "torch" and not custom_operator(loaded)
            kind = _TORCH_FUNCTION if is_stock else _OWN_FUNCTION
            yield name if is_anonymous else name_of(loaded), kind


def _positional_parameters(fn: Any) -> list[str]:
    fn = users_function(fn)
    overload = getattr(fn, "_opoverload", None) or getattr(fn, "default", fn)
    if schema := getattr(overload, "_schema", None):
        return [argument.name for argument in schema.arguments]
    takes_ctx = False
    if function := function_class(fn):
        fn = function.forward
        takes_ctx = function.setup_context is torch.autograd.Function.setup_context
    elif isinstance(fn, torch.nn.Module):
        fn = fn.forward
    elif inspect.isbuiltin(fn) or inspect.ismethoddescriptor(fn):
        fn = torch.overrides.get_testing_overrides().get(fn, fn)  # stand-ins that have signatures
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # compiled functions have no signature
        return []
    last_kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [parameter.name for parameter in parameters if parameter.kind <= last_kind]
    return names[1:] if takes_ctx else names


def signed_function(fn: Any) -> Any:
    """Return the Python function whose signature a kernel has, or None."""
    if isinstance(fn, partial):
        return signed_function(fn.func)
    if owner := function_class(fn):
        return owner.forward
    if definition := custom_operator(fn):
        return definition._init_fn
    fn = fn.forward if isinstance(fn, torch.nn.Module) else fn
    return fn if inspect.isfunction(getattr(fn, "__func__", fn)) else None


def keyword_parameters(fn: Any) -> dict[str, inspect.Parameter]:
    """Return the parameters that can be given by name. `Function.apply` has none."""
    if signed_function(fn) is None or function_class(getattr(fn, "func", fn)):
        return {}
    try:
        signature = inspect.signature(fn if isinstance(fn, partial) else signed_function(fn))
    except (TypeError, ValueError):  # it wraps a compiled function
        return {}
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    parameters = signature.parameters.values()
    return {parameter.name: parameter for parameter in parameters if parameter.kind in kinds}


def argument_names(count: int, keywords: list[str], *functions: Any) -> tuple[str, ...]:
    """Return names for `count` positional arguments, from the function that names the most."""
    candidates = [_positional_parameters(fn)[:count] for fn in functions if callable(fn)]
    known = max(candidates, key=len, default=[])
    if twice := set(candidates[0]) & set(keywords):
        raise UsageError(f"`{twice.pop()}` is given both by position and in kwargs")
    names = [*known, *(f"arg{index}" for index in range(len(known), count))]
    return tuple(f"{name}_" if name in keywords else name for name in names)


def default_axes(fn: Any, reference: Any) -> dict[str, int]:
    """Return the axis options that have one default in both, which then join the example."""
    if not inspect.isfunction(fn) or not (reference is None or inspect.isfunction(reference)):
        return {}
    shared = inspect.signature(reference or fn, follow_wrapped=False).parameters
    return {
        name: parameter.default
        for name, parameter in inspect.signature(fn, follow_wrapped=False).parameters.items()
        if name in AXIS_OPTIONS and name in shared and type(parameter.default) is int
        if shared[name].default in (parameter.default, parameter.empty)
        if parameter.kind is not parameter.POSITIONAL_ONLY
    }


def referred_to(fn: Any) -> dict[str, Any]:
    """Return by name the globals and the closure that a function uses, or what a partial binds."""
    if isinstance(fn, partial):
        bound = {f"bound{index}": argument for index, argument in enumerate(fn.args)}
        return modules_of(fn.func) | referred_to(fn.func) | bound | fn.keywords
    if inspect.isfunction(fn):
        with suppress(ValueError):  # a closure cell that is still empty
            variables = inspect.getclosurevars(fn)
            inner_codes = filter(inspect.iscode, fn.__code__.co_consts)
            inner_names = [name for code in inner_codes for name in names_read(code)]
            inner = {name: fn.__globals__[name] for name in inner_names if name in fn.__globals__}
            return {**inner, **variables.globals, **variables.nonlocals}
    return {}


def names_read(code: CodeType) -> list[str]:
    """Return the globals and attributes that some code, or a function inside it, names."""
    inner = [name for part in filter(inspect.iscode, code.co_consts) for name in names_read(part)]
    return list(dict.fromkeys([*code.co_names, *inner]))


def modules_of(fn: Any) -> dict[str, torch.nn.Module]:
    """Return the module that `fn` is or belongs to, or else those that it refers to by name."""
    owner = getattr(fn, "__self__", fn)
    candidates = {"": owner} if isinstance(owner, torch.nn.Module) else referred_to(fn)
    return {name: value for name, value in candidates.items() if isinstance(value, torch.nn.Module)}


def parameters_behind(arguments: Any) -> set[int]:
    """Return the ids of the parameters of the modules that the arguments are, or call.

    Such a parameter may be an argument too, as for a hand-written checkpoint. A copy in its place
    would make two tensors of one.
    """
    callables = [leaf for _, leaf in leaves(arguments) if callable(leaf)]
    modules = [module for leaf in callables for module in modules_of(leaf).values()]
    return {id(tensor) for module in modules for tensor in torch.nn.Module.parameters(module)}


def captured_tensors(fn: Any) -> list[torch.Tensor]:
    """Return the leaves that require a gradient, among what `fn` refers to by name."""
    tensors = filter(torch.is_tensor, referred_to(fn).values())
    return [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]


def adapters_named_by(fn: Any) -> list[Adapter]:
    adapters = map(adapter_of, [fn, *referred_to(fn).values()])
    return list(dict.fromkeys(filter(None, adapters)))


def holders_of(*functions: Any) -> list[object]:
    """Return the plain objects that these functions are, belong to, or refer to by name."""
    not_plain = (type, ModuleType, FunctionType, torch.Tensor, torch.nn.Module)
    return [
        holder
        for fn in functions
        for holder in (getattr(fn, "__self__", fn), *referred_to(fn).values())
        if hasattr(holder, "__dict__") and not isinstance(holder, not_plain)
    ]


def known_names(fn: Any) -> dict[int, str]:
    """Return by id the names of the kernel's variables, its defaults and its holders' members."""
    scopes = [vars(owner) for holder in holders_of(fn) for owner in (type(holder), holder)]
    if inspect.isfunction(fn):
        parameters = inspect.signature(fn, follow_wrapped=False).parameters
        scopes.append({name: parameter.default for name, parameter in parameters.items()})
    scopes.append(referred_to(fn))
    return {id(value): name for scope in scopes for name, value in scope.items()}
