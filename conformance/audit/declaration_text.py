"""Reading a declaration, as a finding offers it, without running it as code."""

import ast
from collections.abc import Mapping
from typing import Any

import torch

from conformance.declaration.domain import Domain, Extent
from conformance.declaration.specs import Floats, Indices, Mask, Offsets
from conformance.errors import UsageError, one_line
from conformance.runner.toml_file import one_of

KEYWORDS = ("surrogate", "approximate", "tf32", "domain", "allow")
_CONSTRUCTORS = {each.__name__: each for each in (Domain, Extent, Floats, Indices, Mask, Offsets)}


def parse_declaration(name: str, given: str | Mapping[str, Any]) -> dict[str, Any]:
    try:
        arguments = _arguments(given) if isinstance(given, str) else dict(given)
        return {one_of(key, KEYWORDS, "argument"): value for key, value in arguments.items()}
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        cause = error if isinstance(error, UsageError) else one_line(error)
        raise UsageError(f"the declaration of {name}: {cause}") from None


def _arguments(text: str) -> dict[str, Any]:
    match call := ast.parse(f"check({text}\n)", mode="eval").body:
        case ast.Call(ast.Name("check"), []):
            return _keywords(call)
    raise UsageError('it should be keyword arguments, such as surrogate=["x"]')


def _keywords(call: ast.Call) -> dict[str, Any]:
    pairs = [(each.arg, _value(each.value)) for each in call.keywords]
    return {
        k: v for name, value in pairs for k, v in ({name: value} if name else dict(value)).items()
    }


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.List(items):
            return list(map(_value, items))
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
        case ast.Attribute(ast.Name("torch"), name):
            if isinstance(value := vars(torch).get(name), torch.dtype | float):
                return value
        case ast.Call(ast.Name(name), args) if name in _CONSTRUCTORS:
            return _CONSTRUCTORS[name](*map(_value, args), **_keywords(node))
    shown = ast.unparse(node) if node else "**"
    raise UsageError(f"`{shown}` is no literal, dtype or part of a Domain")
