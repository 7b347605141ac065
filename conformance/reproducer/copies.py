"""Lambdas, closures and local classes, rebuilt from their source and what they refer to."""

import ast
import copy
import dis
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, Protocol

from conformance.reproducer.homes import parsed
from conformance.reproducer.script import Unwritable, is_name

_Definition = ast.FunctionDef | ast.Lambda
_DECORATORS = {staticmethod: "@staticmethod\n", classmethod: "@classmethod\n"}
_MADE_BY_METACLASSES = ("_backward_cls", "_abc_impl")


class Values(Protocol):
    def source(self, value: Any, hint: str = "") -> str: ...

    def bind(self, name: str, value: Any, avoided: set[str]) -> str: ...

    def operator(self, namespace: str, name: str) -> str: ...


def references(function: FunctionType) -> dict[str, Any]:
    """The globals and closure variables that a function reads, by name."""
    found = {
        name: function.__globals__[name]
        for name in _global_names(function.__code__)
        if name in function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    found.pop("__class__", None)
    return found


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (
        each.argval
        for each in dis.get_instructions(code)
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _definition(function: FunctionType) -> _Definition:
    code = function.__code__
    try:
        tree = parsed("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        raise Unwritable(f"the function {function.__qualname__}, whose source is lost") from None
    spots = [(line, start) for line, _, start, end in code.co_positions() if line and end]
    best, most = None, -1
    # Outer definitions come first, so among lambdas on one line the innermost that fits wins.
    for node in ast.walk(tree):
        if not isinstance(node, _Definition) or getattr(node, "name", "<lambda>") != code.co_name:
            continue
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        body = node.body if isinstance(node, ast.Lambda) else node
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        inside = sum(start <= spot < end for spot in spots)
        if first == code.co_firstlineno and inside >= most:
            best, most = node, inside
    if best is None:
        raise Unwritable(f"the function {function.__qualname__}, whose source has changed")
    return copy.deepcopy(best)


def function_source(values: Values, function: FunctionType, name: str) -> str:
    """A statement that binds `name` to a function like this one."""
    node = _definition(function)
    taken = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    taken |= {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    renamed = {k: values.bind(k, v, taken - {k}) for k, v in references(function).items()}
    own = set(function.__code__.co_freevars)
    for inner in list(ast.walk(node)):
        if isinstance(inner, ast.Name):
            inner.id = renamed.get(inner.id, inner.id)
        elif isinstance(inner, ast.arg):
            inner.arg, inner.annotation = renamed.get(inner.arg, inner.arg), None
        elif isinstance(inner, ast.Global | ast.Nonlocal):
            if own >= set(inner.names):
                inner.__class__ = ast.Global  # what was enclosed is global in the script
            inner.names = [renamed.get(each, each) for each in inner.names]
        elif isinstance(inner, ast.Attribute) and len(path := ast.unparse(inner).split(".")) == 4:
            if path[:2] == ["torch", "ops"] and all(map(is_name, path)):
                values.operator(*path[2:])

    def default(value: Any) -> ast.expr:
        return ast.parse(values.source(value), mode="eval").body

    node.args.defaults = [default(each) for each in function.__defaults__ or ()]
    keywords = function.__kwdefaults__ or {}
    node.args.kw_defaults = [
        default(keywords[each.arg]) if each.arg in keywords else None
        for each in node.args.kwonlyargs
    ]
    if isinstance(node, ast.Lambda):
        return f"{name} = {ast.unparse(node)}"
    # The object in hand is what the decorators were given, or what they made.
    node.name, node.decorator_list, node.returns = name, [], None
    _drop_docstrings(node)
    return ast.unparse(node)


def _drop_docstrings(definition: ast.FunctionDef) -> None:
    """They are the only strings that span lines, which indenting would alter."""
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]


def class_source(values: Values, kind: type, name: str) -> str:
    bases = ", ".join(values.source(each) for each in kind.__bases__ if each is not object)
    members = []
    for key, member in vars(kind).items():
        function = member.__func__ if type(member) in _DECORATORS else member
        decorator = _DECORATORS.get(type(member), "")
        if isinstance(member, property):
            function, decorator = member.fget, "@property\n"
        if isinstance(function, FunctionType) and function.__code__.co_name == key:
            members.append(decorator + function_source(values, function, key))
        elif isinstance(function, FunctionType):
            members.append(f"{key} = {decorator.strip()[1:]}({values.source(function, key)})")
        elif is_name(key) and not key.startswith("__") and key not in _MADE_BY_METACLASSES:
            members.append(f"{key} = {values.source(member, key)}")
    body = textwrap.indent("\n\n".join(members) or "pass", "    ")
    return f"class {name}({bases}):\n{body}" if bases else f"class {name}:\n{body}"
