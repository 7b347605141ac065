"""This module reads the kernel's source, for its functions and the constants that they use."""

import ast
import inspect
import linecache
import operator
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from conformance.frameworks.adapter import adapter_of
from conformance.inference.callables import custom_operator, function_class, referred_to

_FRAMEWORKS = ("conformance", "cupy", "jax", "jaxlib", "numpy", "torch", "triton")
_LIBRARIES = frozenset([*_FRAMEWORKS, *sys.stdlib_module_names])
_MOST_FUNCTIONS = 64
_ARITHMETIC = {ast.Pow: operator.pow, ast.LShift: operator.lshift, ast.Mult: operator.mul}
_LARGEST_EXPONENT = 64  # of a power or a shift that is worked out
_CLAMPING = re.compile("clamp|clip|minimum|maximum")
_SIZE_WORDS = re.compile("shape|size|numel|len|dim")
_LIKELY_SIZE = 16  # from here on, a whole number is taken for a size under any name


class SourceComparison(NamedTuple):
    """A place where the source compares something with a constant."""

    names: frozenset[str]  # the variables and attributes that appear in it
    constant: int | float | str
    is_equality: bool

    @property
    def may_be_of_a_size(self) -> bool:
        """Return whether the constant may be an extent. Those often have names such as `n`."""
        is_named_so = any(_SIZE_WORDS.search(name.lower()) for name in self.names)
        return type(self.constant) is int and (is_named_so or self.constant >= _LIKELY_SIZE)


def package_of(scope: Mapping[str, Any]) -> str:
    """Return the package of a module's globals, or "" for a library that every kernel uses."""
    package = str(scope.get("__name__", "")).partition(".")[0]
    return "" if package in _LIBRARIES else package


def functions_of(fn: Any) -> list[FunctionType]:
    """Return the Python functions that a kernel is made of, as far as names lead to them."""
    functions: list[FunctionType] = []
    pending, seen = [fn], {id(fn): fn}  # the values are held, so that their ids stay unique
    while pending and len(functions) < _MOST_FUNCTIONS:
        current = pending.pop(0)
        if isinstance(current, FunctionType) and package_of(current.__globals__):
            functions.append(current)
        for part in _parts(current):
            if callable(part) and id(part) not in seen:
                seen[id(part)] = part
                pending.append(part)
    return functions


def names_triton_kernel(fn: Any) -> bool:
    """Return whether some function of a kernel names one of Triton's, itself or in a module."""
    kind = getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", None)
    for function in functions_of(fn) if kind else ():
        named = list(referred_to(function).values())
        for module in filter(inspect.ismodule, named[:]):
            if package_of(vars(module)):
                named += map(vars(module).get, function.__code__.co_names)
        if any(kind in type(value).__mro__ for value in named):
            return True
    return False


def _parts(fn: Any) -> list[Any]:
    """Return the objects that a callable directly wraps, holds or names."""
    if isinstance(fn, partial):
        return [fn.func]
    if inspect.ismethod(fn) or function_class(fn):
        return [fn.__self__]
    if isinstance(fn, type):
        if not issubclass(fn, torch.autograd.Function | torch.nn.Module):
            return []
        members = [member for base in fn.__mro__ for member in vars(base).values()]
        members = [
            member.__func__ if type(member) is staticmethod else member for member in members
        ]
        return list(filter(inspect.isfunction, members))
    if isinstance(fn, torch.nn.Module):
        return [type(module) for module in fn.modules()]
    if adapter := adapter_of(fn):
        return [adapter.kernel, adapter.backward]
    if isinstance(fn, FunctionType):
        named = referred_to(fn).values() if package_of(fn.__globals__) else ()
        return [vars(fn).get("__wrapped__"), *named]
    definition = custom_operator(fn)
    return [definition._init_fn, definition._backward_fn] if definition else []


def comparisons(code: CodeType, scope: Mapping[str, Any]) -> Iterator[SourceComparison]:
    """Yield each comparison with a constant, which may have a name in the code or in `scope`."""
    scope = _with_local_constants(code, scope)
    for node in _nodes(code, ast.Compare | ast.Match):
        if isinstance(node, ast.Match):
            values = [part.value for part in ast.walk(node) if isinstance(part, ast.MatchValue)]
            sides, is_equality = [node.subject, *values], True
        else:
            sides = [node.left, *node.comparators]
            is_equality = isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn)
        names = frozenset(_name_in(part) for side in sides for part in ast.walk(side))
        for side in sides:
            for constant in _constants(side, scope):
                yield SourceComparison(names, constant, is_equality)


def bounds(code: CodeType, scope: Mapping[str, Any]) -> list[float]:
    """Return the numbers that values are clamped to, and the real ones they are compared with."""
    compared = [comparison.constant for comparison in comparisons(code, scope)]
    numbers = [constant for constant in compared if type(constant) is float]
    scope = _with_local_constants(code, scope)
    for call in _nodes(code, ast.Call):
        if _CLAMPING.search(_name_in(call.func)):
            for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
                numbers += _numbers(argument, scope)
    return numbers


def powers_of_two(code: CodeType, scope: Mapping[str, Any]) -> list[int]:
    """Return the powers of two that the code names anywhere. They may be its block sizes."""
    values = [*code.co_consts, *map(scope.get, code.co_names)]
    return [
        value for value in values if type(value) is int and value > 0 and value.bit_count() == 1
    ]


def refusing_lines(code: CodeType) -> set[int]:
    """Return the numbers of the lines that belong to `raise` and `assert` statements."""
    nodes = _nodes(code, ast.Raise | ast.Assert)
    return {line for node in nodes for line in range(node.lineno, node.end_lineno + 1)}


def _name_in(node: ast.AST) -> str:
    """Return the name of a variable or an attribute, or "" for any other node."""
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _with_local_constants(code: CodeType, scope: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the scope, with the numbers that the code assigns to its own variables."""
    assigned = {}
    for node in _nodes(code, ast.Assign):
        match node.targets, _constants(node.value, scope):
            case [ast.Name(name)], [int(value) | float(value)]:
                assigned[name] = value
    return ChainMap(assigned, scope)  # type: ignore[arg-type]


def _value_of(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """Return what a literal, a name or an attribute stands for, without running any code."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope.get(name)
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_value_of(owner, scope), name, None)
    return None


def _constants(node: ast.expr, scope: Mapping[str, Any]) -> list[Any]:
    """Return the number or string that an expression is, or those in it if it is a container."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return [constant for item in node.elts for constant in _constants(item, scope)]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return [-number for number in _numbers(node.operand, scope)]
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        match _constants(node.left, scope), _constants(node.right, scope):
            case [int(left)], [int(right)]:
                if isinstance(node.op, ast.Mult) or 0 <= right <= _LARGEST_EXPONENT:
                    return [_ARITHMETIC[type(node.op)](left, right)]
    value = _value_of(node, scope)
    items = sorted(value, key=repr) if type(value) in (tuple, list, set, dict) else [value]
    return [item for item in items if type(item) in (int, float, str)]


def _numbers(node: ast.expr, scope: Mapping[str, Any]) -> list[float]:
    return [constant for constant in _constants(node, scope) if not isinstance(constant, str)]


def _nodes(code: CodeType, kinds: Any) -> list[Any]:
    """Return the syntax nodes of some kinds that begin on a line of this code."""
    lines = {line for _, _, line in code.co_lines()}
    nodes = _parsed("".join(linecache.getlines(code.co_filename)))
    return [node for node in nodes if node.lineno in lines and isinstance(node, kinds)]


@lru_cache(maxsize=64)
def _parsed(text: str) -> list[Any]:
    """Return those syntax nodes of a file that this module looks at."""
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:  # the file has changed since it was imported
        return []
    kinds = ast.Compare | ast.Match | ast.Raise | ast.Assert | ast.Call | ast.Assign
    return [node for node in nodes if isinstance(node, kinds)]


def line_in(code: CodeType, number: int) -> str:
    """Return a place such as "kernels.py:12"."""
    return f"{Path(code.co_filename).name}:{number}"
