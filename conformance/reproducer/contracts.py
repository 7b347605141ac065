"""Scripts for breaches of a contract. A breach is known by the words of its claim."""

import re

from conformance.checks.defects import Defect
from conformance.checks.examination import Examination
from conformance.generator.axes import cotangent_of
from conformance.reproducer import helpers
from conformance.reproducer.calls import Call, Stage
from conformance.reproducer.script import Unwritable


def write_breach(stage: Stage, found: Examination, defect: Defect) -> None:
    for words, writer in _WRITERS.items():
        if words in defect.claim:
            return writer(stage, found, defect)
    raise Unwritable("this breach of a contract")


def _accepted(stage: Stage, found: Examination, defect: Defect) -> None:
    call, script = stage.inputs(), stage.script
    with script.block("try:"):
        stage.forward(call)
    script.step("except Exception:", "    pass", "else:")
    script.step(f"    raise AssertionError({defect.claim!r})")


def _returned(stage: Stage, found: Examination, defect: Defect) -> None:
    assert found.seen
    node, position = re.findall(r"^(.+) returns for its argument (\d+)", defect.claim)[0]
    script, call = stage.script, stage.forward(stage.inputs())
    returned = script.assign("returned", "[]")
    nodes = ", ".join(f"{stage.output(call, name)}.grad_fn" for name in found.seen.cotangents)
    script.step(f"{script.helper(helpers.spy)}([{nodes}], {node!r}, {returned})")
    stage.cotangents(call, found.seen.cotangents)
    stage.backward(call)
    results, given = script.fresh("results"), script.fresh("cotangents")
    with script.block(f"for {results}, {given} in {returned}:"):
        got = script.assign("got", f"{results}[{position}]")
        if wrong := re.findall(r"of shape (\(.*?\)) in (\S+),", defect.claim):
            is_right = f"({got}.shape, {got}.dtype) != ({wrong[0][0]}, {wrong[0][1]})"
        else:
            is_right = f"any({got} is each for each in {given})"
        script.require(f"{got} is None or {is_right}", defect.claim)


def _tracked(stage: Stage, found: Examination, defect: Defect) -> None:
    output = stage.output(stage.forward(stage.inputs()), defect.target)
    stage.script.require(f"not {output}.requires_grad", defect.claim)


def _view(stage: Stage, found: Examination, defect: Defect) -> None:
    call = stage.forward(stage.inputs())
    output, first = stage.output(call, defect.target), call.arguments[next(iter(found.case.inputs))]
    relation = "is not" if "should not" in defect.claim else "is"
    condition = f"{output}.untyped_storage() {relation} {first}.untyped_storage()"
    stage.script.require(condition, defect.claim)


def _variant(stage: Stage, call: Call) -> Call:
    assert stage.rig.operator.contract
    return stage.forward(call, stage.rig.operator.contract.in_place)


def _variant_returns(stage: Stage, found: Examination, defect: Defect) -> None:
    script, call = stage.script, stage.inputs(writable=True)
    first = call.arguments[defect.target]
    version = script.assign("version", f"{first}._version")
    outputs = f"{script.helper(helpers.named)}({_variant(stage, call).result}).values()"
    is_returned = f"any(each is {first} for each in {outputs})"
    script.require(f"{is_returned} and {first}._version > {version}", defect.claim)


def _variant_writes(stage: Stage, found: Examination, defect: Defect) -> None:
    assert found.seen
    script, call = stage.script, stage.inputs(writable=True)
    stage.cotangents(call, found.seen.cotangents)
    known = call.arguments | {cotangent_of(k): v for k, v in call.cotangents.items()}
    views = [f"{script.helper(helpers.around)}({known[defect.target]})"]
    if defect.target != next(iter(found.case.inputs)):
        views.append(f"{known[defect.target]}.detach().clone()")
    before = [script.assign("before", each) for each in views]
    stage.backward(_variant(stage, call))
    for now, earlier in zip(views, before, strict=True):
        script.require(f"not {script.helper(helpers.changed)}({now}, {earlier})", defect.claim)


def _variant_answers(stage: Stage, found: Examination, defect: Defect) -> None:
    """It raises, or differs from the plain one."""
    assert found.seen
    script, cotangents = stage.script, found.seen.cotangents
    stage.share(cotangents)
    answers = []
    for hint in ("got", "expected"):
        call = stage.inputs(writable=hint == "got")
        call = _variant(stage, call) if hint == "got" else stage.forward(call)
        stage.cotangents(call, cotangents)
        gradients = ", ".join(stage.backward(call).values())
        outputs = f"{script.helper(helpers.named)}({call.result}).values()"
        answers.append(script.assign(hint, f"[*{outputs}, {gradients}]"))
        script.step("")
    message = f"msg=lambda text: {defect.claim + '. '!r} + text"
    script.step(f"torch.testing.assert_close({', '.join(answers)}, equal_nan=True, {message})")


def _freed(stage: Stage, found: Examination, defect: Defect) -> None:
    call = stage.forward(stage.inputs(writable=True))
    size = f"{call.arguments[defect.target]}.untyped_storage().nbytes()"
    stage.script.require(size if "should not" in defect.claim else f"not {size}", defect.claim)


def _refilled(stage: Stage, found: Examination, defect: Defect) -> None:
    assert found.seen
    script, original = stage.script, found.case.inputs[defect.target]
    stage.share(found.seen.cotangents)
    first = stage.run(found.seen.cotangents)[0].arguments[defect.target]
    script.require(f"{first}.untyped_storage().nbytes()", defect.claim)
    if "other values" in defect.claim:
        gap = (found.seen.arguments[defect.target].detach() - original).abs().max().item()
        error = f"({first} - {stage.literal(defect.target, original)}).abs().max()"
        script.require(f"{error} < {min(gap, 1e300) / 2:.3g}", defect.claim)


def _column_major(stage: Stage, found: Examination, defect: Defect) -> None:
    assert found.seen
    gradient = stage.run(found.seen.cotangents)[1][defect.target]
    stage.script.require(f"{gradient}.stride() == (1, len({gradient}))", defect.claim)


_WRITERS = {
    "in-place variant must return": _variant_returns,
    "in-place variant writes": _variant_writes,
    "in-place variant": _variant_answers,
    "contract refuses it": _accepted,
    "returns for its argument": _returned,
    "takes a gradient": _tracked,
    "share the storage": _view,
    "be freed": _freed,
    "refill": _refilled,
    "column-major": _column_major,
}
