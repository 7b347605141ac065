"""Reading a declaration, as a finding offers it, without running it as code."""

import ast
from collections.abc import Mapping
from typing import Any

import torch

from conformance.declaration.domain import Domain, Extent
from conformance.declaration.specs import Floats, Indices, Mask, Offsets
from conformance.errors import UsageError, one_line
from conformance.settings import Settings, one_of

_KEYWORDS = ("surrogate", "approximate", "tf32", "domain", "allow", "unchecked")
_CONSTRUCTORS = {kind.__name__: kind for kind in (Domain, Extent, Floats, Indices, Mask, Offsets)}

GivenDeclarations = Mapping[str, str | Mapping[str, Any]]  # texts or arguments, by kernel name


def read_declarations(settings: Settings, given: GivenDeclarations) -> dict[str, dict[str, Any]]:
    """Return the arguments that are declared for each kernel. `given` overrides the project's."""
    try:
        stored = {name: parse_declaration(name, text) for name, text in settings.declarations}
    except UsageError as error:
        raise settings.error_in("declarations", error) from None
    return stored | {name: parse_declaration(name, value) for name, value in given.items()}


def parse_declaration(name: str, given: str | Mapping[str, Any]) -> dict[str, Any]:
    try:
        arguments = _arguments(given) if isinstance(given, str) else dict(given)
        return {one_of(key, _KEYWORDS, "argument"): value for key, value in arguments.items()}
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        cause = error if isinstance(error, UsageError) else one_line(error)
        raise UsageError(f"the declaration of {name}: {cause}") from None


def _arguments(text: str) -> dict[str, Any]:
    match call := ast.parse(f"check({text}\n)", mode="eval").body:
        case ast.Call(ast.Name("check"), []):
            return _keywords(call)
    raise UsageError('it should be keyword arguments, such as surrogate=["x"]')


def _keywords(call: ast.Call) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for keyword in call.keywords:
        value = _value(keyword.value)
        arguments |= {keyword.arg: value} if keyword.arg else dict(value)  # the latter for `**`
    return arguments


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
