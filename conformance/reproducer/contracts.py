"""Scripts for breaches of a contract."""

from conformance.checks.case_result import Failure, Symptom
from conformance.generator.axes import cotangent_of
from conformance.reproducer import helpers
from conformance.reproducer.calls import Variables, Writer


def _accepted(writer: Writer, failure: Failure) -> None:
    call, script = writer.inputs(), writer.script
    with script.block("try:"):
        writer.forward(call)
    script.step("except Exception:", "    pass", "else:")
    script.step(f"    raise AssertionError({failure.claim!r})")


def _returned(writer: Writer, failure: Failure) -> None:
    bad = [*writer.seen.raw.repaired, *writer.seen.raw.unneeded][0]
    script, call = writer.script, writer.forward(writer.inputs())
    returned = script.assign("returned", "[]")
    nodes = ", ".join(f"{writer.output(call, name)}.grad_fn" for name in writer.case.cotangents)
    script.step(f"{script.helper(helpers.spy)}([{nodes}], {bad.node!r}, {returned})")
    writer.cotangents(call)
    writer.backward(call)
    results, given = script.fresh("results"), script.fresh("cotangents")
    with script.block(f"for {results}, {given} in {returned}:"):
        got = script.assign("got", f"{results}[{bad.position}]")
        if bad.wanted:
            is_right = f"({got}.shape, {got}.dtype) != ({bad.shape}, {bad.dtype})"
        else:
            is_right = f"any({got} is each for each in {given})"
        script.require(f"{got} is None or {is_right}", failure.claim)


def _tracked(writer: Writer, failure: Failure) -> None:
    output = writer.output(writer.forward(writer.inputs()), failure.target)
    writer.script.require(f"not {output}.requires_grad", failure.claim)


def _view(writer: Writer, failure: Failure) -> None:
    call = writer.forward(writer.inputs())
    name = next(iter(writer.case.inputs))
    output, first = writer.output(call, failure.target), call.arguments[name]
    relation = "is not" if failure.target in writer.seen.aliases.get(name, ()) else "is"
    condition = f"{output}.untyped_storage() {relation} {first}.untyped_storage()"
    writer.script.require(condition, failure.claim)


def _variant(writer: Writer, call: Variables) -> Variables:
    assert writer.context.operator.contract
    return writer.forward(call, writer.context.operator.contract.in_place)


def _variant_returns(writer: Writer, failure: Failure) -> None:
    script, call = writer.script, writer.inputs(writable=True)
    first = call.arguments[failure.target]
    version = script.assign("version", f"{first}._version")
    outputs = f"{script.helper(helpers.named)}({_variant(writer, call).result}).values()"
    is_returned = f"any(each is {first} for each in {outputs})"
    script.require(f"{is_returned} and {first}._version > {version}", failure.claim)


def _variant_writes(writer: Writer, failure: Failure) -> None:
    script, call = writer.script, writer.inputs(writable=True)
    writer.cotangents(call)
    known = call.arguments | {cotangent_of(k): v for k, v in call.cotangents.items()}
    views = [f"{script.helper(helpers.around)}({known[failure.target]})"]
    if failure.target != next(iter(writer.case.inputs)):
        views.append(f"{known[failure.target]}.detach().clone()")
    before = [script.assign("before", each) for each in views]
    writer.backward(_variant(writer, call))
    for now, earlier in zip(views, before, strict=True):
        script.require(f"not {script.helper(helpers.changed)}({now}, {earlier})", failure.claim)


def _variant_answers(writer: Writer, failure: Failure) -> None:
    """It raises, or differs from the plain one."""
    script = writer.script
    writer.share()
    answers = []
    for hint in ("got", "expected"):
        call = writer.inputs(writable=hint == "got")
        call = _variant(writer, call) if hint == "got" else writer.forward(call)
        writer.cotangents(call)
        gradients = ", ".join(writer.backward(call).values())
        outputs = f"{script.helper(helpers.named)}({call.result}).values()"
        answers.append(script.assign(hint, f"[*{outputs}, {gradients}]"))
        script.step("")
    message = f"msg=lambda text: {failure.claim + '. '!r} + text"
    script.step(f"torch.testing.assert_close({', '.join(answers)}, equal_nan=True, {message})")


def _freed(writer: Writer, failure: Failure) -> None:
    call = writer.forward(writer.inputs(writable=True))
    size = f"{call.arguments[failure.target]}.untyped_storage().nbytes()"
    writer.script.require(
        size if failure.target in writer.seen.freed else f"not {size}", failure.claim
    )


def _refilled(writer: Writer, failure: Failure) -> None:
    script, original = writer.script, writer.case.inputs[failure.target]
    writer.share()
    first = writer.run()[0].arguments[failure.target]
    script.require(f"{first}.untyped_storage().nbytes()", failure.claim)
    refilled = writer.seen.arguments[failure.target].detach()
    if refilled.untyped_storage().nbytes():
        gap = (refilled - original).abs().max().item()
        error = f"({first} - {writer.literal(failure.target, original)}).abs().max()"
        script.require(f"{error} < {min(gap, 1e300) / 2:.3g}", failure.claim)


def _column_major(writer: Writer, failure: Failure) -> None:
    gradient = writer.run()[1][failure.target]
    writer.script.require(f"{gradient}.stride() == (1, len({gradient}))", failure.claim)


WRITERS = {
    Symptom.VARIANT_RETURN: _variant_returns,
    Symptom.VARIANT_WRITES: _variant_writes,
    Symptom.VARIANT_ANSWER: _variant_answers,
    Symptom.ACCEPTED: _accepted,
    Symptom.BAD_RETURN: _returned,
    Symptom.TRACKED: _tracked,
    Symptom.VIEW: _view,
    Symptom.FREED: _freed,
    Symptom.REFILL: _refilled,
    Symptom.COLUMN_MAJOR: _column_major,
}
