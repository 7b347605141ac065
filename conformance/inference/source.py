"""Reading the kernel's own source: its functions, and the constants that they compare with."""

import ast
import inspect
import linecache
import operator
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from conformance.frameworks.adapter import adapter_of
from conformance.inference.callables import custom_operator, function_class, referred_to

_FRAMEWORKS = ("conformance", "cupy", "jax", "jaxlib", "numpy", "torch", "triton")
_LIBRARIES = frozenset([*_FRAMEWORKS, *sys.stdlib_module_names])
_MOST_FUNCTIONS = 64
_ARITHMETIC = {ast.Pow: operator.pow, ast.LShift: operator.lshift, ast.Mult: operator.mul}
_LIMITING = re.compile("clamp|clip|minimum|maximum")
_SIZE_WORDS = ("shape", "size", "numel", "len", "dim")


class Comparison(NamedTuple):
    names: frozenset[str]  # the variables and attributes on the other side
    constant: int | float | str
    is_equality: bool

    @property
    def may_be_of_a_size(self) -> bool:
        """A size is often unpacked into a short name, such as `n` or `d`."""
        is_named = any(w in name.lower() for name in self.names for w in _SIZE_WORDS)
        return type(self.constant) is int and (is_named or self.constant >= 16)


def package_of(scope: Mapping[str, Any]) -> str:
    """That of a module's globals, or nothing if it is a library that every kernel uses."""
    package = str(scope.get("__name__", "")).partition(".")[0]
    return "" if package in _LIBRARIES else package


def functions_of(fn: Any) -> list[FunctionType]:
    """The Python functions that a kernel is made of, as far as names lead to them."""
    found: list[FunctionType] = []
    pending, seen = [fn], {id(fn): fn}
    while pending and len(found) < _MOST_FUNCTIONS:
        part = pending.pop(0)
        if isinstance(part, FunctionType) and package_of(part.__globals__):
            found.append(part)
        new = {id(each): each for each in _parts(part) if callable(each) and id(each) not in seen}
        seen |= new
        pending += new.values()
    return found


def _parts(part: Any) -> list[Any]:
    if isinstance(part, partial):
        return [part.func]
    if inspect.ismethod(part) or function_class(part):
        return [part.__self__]
    if isinstance(part, type):
        is_kernel = issubclass(part, torch.autograd.Function | torch.nn.Module)
        members = [each for kind in part.__mro__ if is_kernel for each in vars(kind).values()]
        functions = [each.__func__ if type(each) is staticmethod else each for each in members]
        return [each for each in functions if isinstance(each, FunctionType)]
    if isinstance(part, torch.nn.Module):
        return [type(each) for each in part.modules()]
    if adapter := adapter_of(part):
        return [adapter.kernel, adapter.backward]
    if isinstance(part, FunctionType):
        inner = referred_to(part).values() if package_of(part.__globals__) else ()
        return [vars(part).get("__wrapped__"), *inner]
    definition = custom_operator(part)
    return [definition._init_fn, definition._backward_fn] if definition else []


def comparisons(code: CodeType, scope: Mapping[str, Any]) -> Iterator[Comparison]:
    """Yield each comparison with a constant, which may have a name in the code or in `scope`."""
    scope = _with_local_constants(code, scope)
    for node in _nodes(code, ast.Compare | ast.Match):
        if isinstance(node, ast.Match):
            values = (e.value for e in ast.walk(node) if isinstance(e, ast.MatchValue))
            sides, is_equality = [node.subject, *values], True
        else:
            sides = [node.left, *node.comparators]
            is_equality = isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn)
        parts = [each for side in sides for each in ast.walk(side)]
        names = frozenset(getattr(each, "id", "") or getattr(each, "attr", "") for each in parts)
        for side in sides:
            yield from (Comparison(names, each, is_equality) for each in _constants(side, scope))


def bounds(code: CodeType, scope: Mapping[str, Any]) -> list[float]:
    """Return the numbers that values are clamped to, and the real ones they are compared with."""
    found = [each.constant for each in comparisons(code, scope) if type(each.constant) is float]
    scope = _with_local_constants(code, scope)
    for call in _nodes(code, ast.Call):
        if _LIMITING.search(getattr(call.func, "attr", "") or getattr(call.func, "id", "")):
            given = [*call.args, *(each.value for each in call.keywords)]
            found += [each for node in given for each in _constants(node, scope)]
    return [each for each in found if not isinstance(each, str)]


def powers_of_two(code: CodeType, scope: Mapping[str, Any]) -> list[int]:
    """Return those that the code names anywhere. They may be the sizes of its blocks."""
    values = [*code.co_consts, *map(scope.get, code.co_names)]
    return [each for each in values if type(each) is int and each > 0 and each.bit_count() == 1]


def refusing_lines(code: CodeType) -> set[int]:
    """Those of `raise` and `assert` statements."""
    nodes = _nodes(code, ast.Raise | ast.Assert)
    return {line for each in nodes for line in range(each.lineno, each.end_lineno + 1)}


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
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return [each for item in node.elts for each in _constants(item, scope)]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return [-each for each in _constants(node.operand, scope) if not isinstance(each, str)]
    if isinstance(node, ast.BinOp) and (fold := _ARITHMETIC.get(type(node.op))):
        match _constants(node.left, scope), _constants(node.right, scope):
            case [int(left)], [int(right)] if fold is operator.mul or 0 <= right <= 64:
                return [fold(left, right)]
    value = _value_of(node, scope)
    values = sorted(value, key=repr) if type(value) in (tuple, list, set, dict) else [value]
    return [each for each in values if type(each) in (int, float, str)]


def _nodes(code: CodeType, kinds: Any) -> list[Any]:
    lines = {line for _, _, line in code.co_lines()}
    nodes = _parsed("".join(linecache.getlines(code.co_filename)))
    return [each for each in nodes if isinstance(each, kinds) and each.lineno in lines]


@lru_cache(maxsize=64)
def _parsed(text: str) -> list[Any]:
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:  # the file has changed since it was imported
        return []
    kinds = ast.Compare | ast.Match | ast.Raise | ast.Assert | ast.Call | ast.Assign
    return [each for each in nodes if isinstance(each, kinds)]
