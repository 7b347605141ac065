"""Turning a Triton function's source into Python that means what the compiler takes it to mean."""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

_PREFIX = "_gradconform_"


def _helper(name: str, *arguments: ast.expr) -> ast.expr:
    call = ast.Call(ast.Name(_PREFIX + name, ast.Load()), list(arguments), [])
    return ast.copy_location(call, arguments[-1])


def _deferred(expression: ast.expr) -> ast.expr:
    no_arguments = ast.arguments([], [], None, [], [], None, [])
    return ast.copy_location(ast.Lambda(no_arguments, expression), expression)


class _AsCompiled(ast.NodeTransformer):
    """Sends what Python would do otherwise than Triton through the helpers of `language.py`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _helper("callee", node.func)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _helper("assigned", node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        if node.value and "constexpr" not in ast.unparse(node.annotation):
            node.value = _helper("assigned", node.value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        is_and = ast.Constant(isinstance(node.op, ast.And))
        return _helper("logical", is_and, *map(_deferred, node.values))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        sides = [node.left, *node.comparators]
        if len(node.ops) > 1:
            pairs = [
                ast.copy_location(ast.Compare(left, [operator], [right]), node)
                for left, operator, right in zip(sides, node.ops, sides[1:], strict=False)
            ]
            return self.visit(ast.BoolOp(ast.And(), [*pairs]))
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot):  # it sees through a `constexpr`
            node.left = _helper("callee", node.left)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _helper("decided", node.test)
        return node

    visit_IfExp = visit_While = visit_If

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)  # it is compiled only for debugging


def rewritten(kernel: Any, helpers: Sequence[Callable[..., Any]]) -> FunctionType:
    """Return the function of a `JITFunction`, with the lines and the globals that it has."""
    function, (definition,) = kernel.fn, ast.parse(kernel.src).body
    assert isinstance(definition, ast.FunctionDef)
    decorators = next(n for n, line in enumerate(kernel.raw_src) if re.match(r"\s*def\s", line))
    ast.increment_lineno(definition, kernel.starting_line_number + decorators - 1)
    # Defaults and annotations have been evaluated already, perhaps in a scope that is gone.
    parameters = definition.args
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    for parameter in ast.walk(parameters):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    definition.returns, definition.name = None, _PREFIX + "kernel"
    # An outer function supplies the helpers, so that the user's module stays as it is.
    enclosed = dict(inspect.getclosurevars(function).nonlocals) if function.__closure__ else {}
    enclosed |= {_PREFIX + helper.__name__: helper for helper in helpers}
    module = ast.parse(f"def outer({', '.join(enclosed)}): return {definition.name}")
    module.body[0].body.insert(0, _AsCompiled().visit(definition))  # type: ignore[attr-defined]
    scope: dict[str, Any] = {}
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
    exec(code, function.__globals__, scope)
    result: FunctionType = scope["outer"](**enclosed)
    result.__defaults__, result.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    result.__code__ = result.__code__.replace(co_name=function.__name__)
    return result
