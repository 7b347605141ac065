"""The one step of a script that replays a case through gradconform."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

from conformance.catalogue import load_operators
from conformance.checks.case_result import Failure
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import EXAMPLE, Kind
from conformance.declaration.operator import Operator
from conformance.devices import has_tf32
from conformance.generator.axes import axis_kind
from conformance.generator.case import Case
from conformance.generator.recipe import Recipe
from conformance.reproducer.case_variables import CaseVariables, define_settings
from conformance.reproducer.expressions import Expression, ExpressionWriter
from conformance.reproducer.imports import catalogue_modules
from conformance.reproducer.script import Script, Unwritable

# The choices that the inputs do not show.
_KEPT_KINDS = (Kind.COTANGENT, Kind.COTANGENT_LAYOUT, Kind.SUBSET, Kind.MODE)
# The fields of an `Operator` that are also arguments of `check`, and those that no replay needs.
_DECLARED_FIELDS = ("order", "tf32", "surrogate", "approximate")
_UNNEEDED_FIELDS = ("formula", "family", "notes", "discovered")


def write_replay(script: Script, evaluation: Evaluation, failure: Failure) -> None:
    """Write a call of `conformance.replay.replay` that judges the case again."""
    context, case, operator = evaluation.context, evaluation.case, evaluation.context.operator
    script.imports.append("from conformance.replay import replay")
    options: dict[str, Any] = {"check": failure.check}
    if operator.discovered.redeclare:
        if any(case.layouts[name].offset for name in case.inputs):
            raise Unwritable("a replay would lose the storage offset of an input")
        variables = CaseVariables(script, evaluation, case.differentiable)
        expressions = variables.expressions
        positional, keywords = variables.arguments(variables.inputs)
        arguments = [Expression(variables.kernel), *positional]
        if keywords:
            options["kwargs"] = keywords
        options |= {**_declaration(variables), "case": _as_example(case).id}
    else:  # its own domain rebuilds the inputs from the case id
        define_settings(script, context.device)
        expressions = ExpressionWriter(script)
        arguments = [Expression(_operator_source(expressions, operator))]
        options |= {"device": context.device, "dtype": context.dtype, "case": case.recipe.id}
    if waived := [check for check in context.allow if check != failure.check]:
        options["allow"] = waived
    if context.strict:
        options["strict"] = True
    if context.asked_modes is not None:
        options["modes"] = context.asked_modes
    script.step(expressions.call("replay", arguments, options))


def _as_example(case: Case) -> Recipe:
    """Return the recipe that gives this case again, once its inputs are the example."""
    kept = {
        name: label
        for name, label in case.recipe.choices.items()
        if axis_kind(case.call.draw.axes, name) in _KEPT_KINDS
    }
    return Recipe(case.recipe.seed, kept).choosing(EXAMPLE)


def _declaration(variables: CaseVariables) -> dict[str, Any]:
    """Return the arguments of `replay` that say what the kernel is compared with, and how."""
    context = variables.evaluation.context
    operator, discovered = context.operator, context.operator.discovered
    assert discovered.redeclare
    _, _, _, reference = discovered.redeclare.args
    may_use_tf32 = operator.tf32 or (context.is_widened and has_tf32(context.device))
    declaration = _departures(dataclasses.replace(operator, tf32=may_use_tf32), _DECLARED_FIELDS)
    if reference is not None:
        declaration["reference"] = reference
    if discovered.recorded:
        cotangents = variables.define_cotangents()
        declaration["cotangents"] = {name: Expression(text) for name, text in cotangents.items()}
        declaration["autocast"] = discovered.recorded.autocast
    return declaration


def _operator_source(expressions: ExpressionWriter, operator: Operator) -> str:
    """Return an expression that finds a declared operator in its catalogue, or else rebuilds it."""
    script = expressions.script
    loaded = [name for name, module in catalogue_modules().items() if module in sys.modules]
    for catalogue in loaded:
        listed = load_operators([catalogue]).get(operator.name)
        if listed and dataclasses.replace(listed, discovered=operator.discovered) == operator:
            script.imports.append("from conformance.catalogue import find_operator")
            return expressions.call("find_operator", [operator.name, [catalogue]], {})
    names = [field.name for field in dataclasses.fields(operator)]
    given = _departures(operator, [name for name in names if name not in _UNNEEDED_FIELDS])
    return expressions.call(f"{script.library('conformance')}.Operator", [], given)


def _departures(operator: Operator, fields: Iterable[str]) -> dict[str, Any]:
    """Return the values of those fields that are not at their defaults."""
    values = {name: getattr(operator, name) for name in fields}
    blank = Operator("", print, domain=lambda _: {})
    return {name: value for name, value in values.items() if value != getattr(blank, name)}
