"""The steps of a script: a call and an assertion that need only torch, or else a replay."""

import dataclasses
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from conformance.catalogue import load_operators
from conformance.checks.case_result import Failure, Symptom
from conformance.checks.evaluation import Evaluation
from conformance.checks.other_derivatives import outer_cotangents
from conformance.declaration.draw import EXAMPLE, Kind
from conformance.declaration.operator import Operator
from conformance.devices import has_tf32, kind_of
from conformance.execution.isolation import generator_state, seed_generators
from conformance.execution.transforms import gradient_of
from conformance.execution.wide_run import promoted
from conformance.generator.axes import axis_kind, cotangent_of
from conformance.generator.recipe import Recipe
from conformance.modes import MODES
from conformance.oracles.mismatch import Mismatch, Part
from conformance.reproducer import helpers
from conformance.reproducer.case_variables import CaseVariables, define_settings
from conformance.reproducer.expressions import Expression, ExpressionWriter
from conformance.reproducer.imports import catalogue_modules
from conformance.reproducer.literals import number
from conformance.reproducer.script import INDENT, Script, Unwritable

_REPEATS = 20  # of a call that is right at other times
# The choices that the inputs do not show.
_KEPT_KINDS = (Kind.COTANGENT, Kind.COTANGENT_LAYOUT, Kind.SUBSET, Kind.MODE, Kind.CONFIG)
# The fields of an `Operator` that are also arguments of `check`, and those that no replay needs.
_DECLARED_FIELDS = ("order", "tf32", "surrogate", "approximate")
_UNNEEDED_FIELDS = ("formula", "family", "notes", "discovered")


def can_show(failure: Failure) -> bool:
    """Return whether one plain call shows the failure, by raising or in a single entry."""
    if failure.check in (*MODES, "replicas", "memory"):
        return False
    if failure.symptom is Symptom.RAISES:
        return True
    mismatch = failure.mismatch
    if mismatch is None or failure.symptom not in (Symptom.VALUE, Symptom.SECOND_DERIVATIVE):
        return False
    is_only_biased = mismatch.bias is not None and mismatch.truth is not None
    return not (is_only_biased or mismatch.is_shared)


def write_call_and_assertion(script: Script, evaluation: Evaluation, failure: Failure) -> None:
    """Write the forward, the backwards that the failure needs, and a test of any wrong entry."""
    mismatch = failure.mismatch
    call = _CallWriter(script, evaluation, failure)
    is_in_forward = mismatch.part is Part.OUTPUT if mismatch else failure.check == "forward"
    if failure.check == "second_order":
        tensors = call.double_backward()
    elif is_in_forward:
        tensors = {mismatch.name: call.output(mismatch.name)} if mismatch else {}
    else:
        tensors = call.backward(call.define_cotangents())
    if mismatch:
        _assert_entry(script, failure.claim, mismatch, tensors[mismatch.name])


class _CallWriter(CaseVariables):
    """A writer of one call's steps. Making one writes the forward."""

    def __init__(self, script: Script, evaluation: Evaluation, failure: Failure) -> None:
        case, seen = evaluation.case, evaluation.seen
        mismatch, is_second_order = failure.mismatch, failure.check == "second_order"
        is_wide = bool(mismatch and mismatch.is_of_wide_run)
        # Finite differences judge a run in which every input requires a gradient.
        wrt = case.differentiable if is_wide and not is_second_order else case.wrt
        has_nan = bool(mismatch and mismatch.got is not None and mismatch.got.isnan().any())
        is_contiguous = is_wide or is_second_order
        has_margins = has_nan or failure.check == "layout"
        super().__init__(script, evaluation, wrt, is_wide, is_contiguous, has_margins)
        if is_wide and self._context.widening.promotes:
            begin = f"{script.helper(helpers.promote_from_here_on)}({script.helper(promoted)})"
            script.step(f"{begin}  # the kernel holds float32 tensors of its own")
        self._overwritten = {*seen.written_in_forward, *seen.returned, *seen.freed}
        self._arguments = {name: self._argument(name) for name in self.inputs}
        self._seed_generators()
        call = self.expressions.call(self.kernel, *self.arguments(self._arguments))
        self._result = script.fresh("output")
        statement = f"{self._result} = {call}"
        recorded = self._context.operator.discovered.recorded
        if recorded and recorded.autocast:
            autocast = f"torch.autocast({kind_of(self._context.device)!r}, {recorded.autocast})"
            statement = f"with {autocast}:\n{textwrap.indent(statement, INDENT)}"
        script.step(statement)
        has_buffers = any(slot.role == "buffer" for slot in case.call.slots.values())
        changes_its_inputs = has_buffers or self._overwritten or seen.written_in_backward
        if failure.check == "state" and not changes_its_inputs:
            script.repeats = _REPEATS

    def _argument(self, name: str) -> str:
        """Return the variable that the kernel gets for an input: no leaf, if it may write there."""
        variable = self.inputs[name]
        is_leaf = name in self.wrt and name in self.argument_names
        may_write = self.evaluation.seen.raised or name in self._overwritten
        if not (is_leaf and may_write) or self._context.style.leaves:
            return variable
        writable = f"{self.script.helper(helpers.Writable)}.apply({variable})"
        return self.script.assign(f"{name}_writable", writable)

    def _seed_generators(self) -> None:
        """Seed each global generator from which the kernel may draw."""
        context, seed = self._context, self._case.recipe.seed
        # Draws are watched for only with the example's options, no contract and no exception.
        is_unwatched = context.operator.contract or not context.is_calibrated
        if context.traits.is_random or is_unwatched or self._case.call.draw.guessed_options:
            self.script.step(f"torch.manual_seed({seed})")
        if not context.traits.is_random or self.evaluation.seen.raised:
            return
        seed_generators(seed, "cpu")
        before = generator_state("cpu")
        context.kernel(self._case).outputs(self._case.inputs)
        after = generator_state("cpu")
        for library, old, new in zip(("random", "numpy.random"), before, after, strict=False):
            if old != new:
                self.script.step(f"{self.script.library(library)}.seed({seed})")

    def output(self, name: str) -> str:
        """Return an expression for one output, or for an input as the call has left it."""
        operator = self._context.operator
        if name in operator.discovered.updated:
            prefix, _, path = name.partition(".")
            module = operator.modules.get("" if prefix == "self" else prefix)
            if module is None or name in operator.discovered.free_tensors:
                return self._arguments[name]
            # The module may have replaced its buffer by another tensor.
            return f"{self.expressions.source(module, 'module')}.get_buffer({path!r})"
        subscripts = name.removeprefix("output")
        if "." not in subscripts:
            return self._result + subscripts
        return f"{self.script.helper(helpers.named)}({self._result})[{name!r}]"

    def backward(self, cotangents: Mapping[str, str], *options: str) -> dict[str, str]:
        """Write the backward, and return the variable of each input's gradient."""
        outputs = {name: self.output(name) for name in cotangents}
        if self.is_wide:  # an output need not be as wide as the inputs
            cotangents = {name: f"{cotangents[name]}.to({outputs[name]}.dtype)" for name in outputs}
        sources = {name: self.inputs[name] for name in self.wrt}
        return self._differentiate(outputs.values(), sources, cotangents.values(), "grad", *options)

    def double_backward(self) -> dict[str, str]:
        """Write the backward of the backward, and return the variable of each of its gradients."""
        cotangents = self.define_cotangents()
        self.script.step(*(f"{variable}.requires_grad_()" for variable in cotangents.values()))
        gradients = self.backward(cotangents, "create_graph=True")
        weights = {
            gradients[name]: self.script.define(
                f"weight_of_{gradients[name]}", self.values(gradient_of(name), tensor)
            )
            for name, tensor in outer_cotangents(self._case).items()
        }
        sources = {name: self.inputs[name] for name in self.wrt}
        sources |= {cotangent_of(name): variable for name, variable in cotangents.items()}
        return self._differentiate(weights.keys(), sources, weights.values(), "second")

    def _differentiate(
        self,
        outputs: Iterable[str],
        sources: Mapping[str, str],
        cotangents: Iterable[str],
        prefix: str,
        *options: str,
    ) -> dict[str, str]:
        """Write one backward pass, and return the variable of each source's gradient."""
        if self._context.style.backward:
            options += ("accumulate=True",)
        lists = [f"[{', '.join(texts)}]" for texts in (outputs, sources.values(), cotangents)]
        gradients = {name: self.script.fresh(f"{prefix}_{sources[name]}") for name in sources}
        call = f"{self.script.helper(helpers.gradients)}({', '.join([*lists, *options])})"
        self.script.step(f"[{', '.join(gradients.values())}] = {call}")
        return gradients


def _assert_entry(script: Script, claim: str, mismatch: Mismatch, tensor: str) -> None:
    """Write an assertion that the worst entry of `tensor` is within its allowance of the oracle."""
    oracle, expected = next(iter(mismatch.expected.items()))
    index = list(mismatch.index)
    got = 0.0 if mismatch.got is None else mismatch.got[mismatch.index].item()
    entry = f"{tensor}{index or ''}.item()"
    if isinstance(expected, complex):
        # Differences examine one part. The other is copied from the kernel, and may be wrong too.
        if mismatch.truth is None and (part := _examined_part(got, expected)):
            entry, got, expected = f"{entry}.{part}", getattr(got, part), getattr(expected, part)
    if expected != expected:  # only that the slope is not zero is known
        script.step(f"assert {tensor}.any(), {claim!r}")
        return
    seen = script.assign("got", entry)
    value = f"{number(expected)}  # {oracle}"
    if mismatch.sides and mismatch.truth is not None and not isinstance(expected, complex):
        low, high = mismatch.sides
        expected = min(high, max(low, got))
        value = f"min({number(high)}, max({number(low)}, {seen}))  # any slope between the sides"
    script.allowed, error = float(f"{mismatch.allowed:.3g}"), abs(got - expected)
    if mismatch.bias is not None or script.allowed >= error:  # it is not clearly wrong alone
        script.allowed = float(f"{error / 2:.3g}")
    wanted = script.assign("expected", value)
    limit = script.assign("allowed", number(script.allowed))
    opening = f"{claim}: {f'entry {index}' if index else 'it'} is "
    script.step(
        f"assert {seen} == {wanted} or abs({seen} - {wanted}) <= {limit}, (",
        f"{INDENT}{opening!r}",
        f'{INDENT}f"{{{seen}}}, and should be within {{{limit}}} of {{{wanted}}}"',
        ")",
    )


def _examined_part(got: complex, expected: complex) -> str:
    """Return "real" or "imag" if the other part of the two numbers is the same, else nothing."""
    if repr(got.imag) == repr(expected.imag):  # as text, so that NaN equals NaN
        return "real"
    return "imag" if repr(got.real) == repr(expected.real) else ""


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
        kept = {
            name: label
            for name, label in case.recipe.choices.items()
            if axis_kind(case.call.draw.axes, name) in _KEPT_KINDS
        }
        as_example = Recipe(case.recipe.seed, kept).choosing(EXAMPLE)  # its inputs are the example
        options |= {**_declaration(variables), "case": as_example.id}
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
