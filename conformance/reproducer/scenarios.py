"""What a script has to do to see each kind of failure."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from conformance.checks.case_result import Failure, Symptom
from conformance.checks.evaluation import Evaluation
from conformance.checks.outputs import eager_outputs
from conformance.checks.second_order import outer_cotangents
from conformance.checks.state import other_case
from conformance.execution.fakes import fake_fault, schema_fault
from conformance.execution.transforms import gradient_of
from conformance.generator.axes import cotangent_of
from conformance.oracles.mismatch import Part
from conformance.reproducer import contracts, helpers
from conformance.reproducer.assertions import require_close, require_right, require_shared
from conformance.reproducer.calls import Variables, Writer
from conformance.reproducer.literals import number, tensor_source
from conformance.reproducer.script import Script, Unwritable

_REPEATS = 20
_IN_WIDE_RUNS = (Symptom.COARSE, Symptom.TANGENT)
_POISON = "torch.set_deterministic_debug_mode('warn')  # makes torch.empty fill with NaN"


def write_scenario(script: Script, evaluation: Evaluation, failure: Failure) -> None:
    mismatch, symptom = failure.mismatch, failure.symptom
    if symptom not in _WRITERS:
        raise Unwritable("this kind of failure")
    is_stray = bool(mismatch and mismatch.got is not None and mismatch.got.isnan().any())
    is_around = failure.check in ("memory", "layout") or symptom is Symptom.VARIANT_WRITES
    writer = Writer(
        script,
        evaluation,
        is_wide=bool(mismatch and mismatch.is_of_wide_run) or symptom in _IN_WIDE_RUNS,
        is_dense=failure.check == "second_order" or symptom is Symptom.TANGENT,
        has_margins=is_stray or is_around,
        wrapping=failure.wrapping,
    )
    _WRITERS[symptom](writer, failure)


def _repeatedly(writer: Writer) -> AbstractContextManager[None]:
    """A buffer may change with each call, and the right answer with it."""
    if any(slot.role == "buffer" for slot in writer.case.call.slots.values()):
        return nullcontext()
    return writer.script.block(f"for _ in range({_REPEATS}):  # such a fault may come and go")


def _once(writer: Writer, failure: Failure) -> None:
    if failure.symptom is Symptom.POISONED:
        writer.script.step(_POISON)
    if failure.check != "state":
        _judge_one_call(writer, failure)
        return
    writer.share()
    other = _other_values(writer)
    with _repeatedly(writer):
        _judge_one_call(writer, failure)
        writer.script.step("")
        between = writer.forward(writer.inputs(other))
        writer.cotangents(between)
        writer.backward(between)


def _judge_one_call(writer: Writer, failure: Failure) -> None:
    mismatch = failure.mismatch
    assert mismatch
    if mismatch.part is Part.OUTPUT:
        output = writer.output(writer.forward(writer.inputs()), mismatch.name)
        require_right(writer.script, failure, output)
        return
    call, gradients = writer.run()
    if not (mismatch.is_shared and require_shared(writer, failure, call, gradients)):
        require_right(writer.script, failure, gradients[mismatch.name])


def _double_backward(writer: Writer) -> dict[str, str]:
    outer = outer_cotangents(writer.case)
    call = writer.forward(writer.inputs())
    writer.cotangents(call, ".requires_grad_()")
    first = writer.backward(call, "create_graph=True")
    seeds = [
        writer.script.assign(f"weight_of_{first[name]}", writer.literal(gradient_of(name), tensor))
        for name, tensor in outer.items()
    ]
    sources = {name: call.inputs[name] for name in writer.wrt}
    sources |= {cotangent_of(name): variable for name, variable in call.cotangents.items()}
    return writer.differentiate([first[name] for name in outer], sources, seeds, "second")


def _second_order(writer: Writer, failure: Failure) -> None:
    assert failure.mismatch
    require_right(writer.script, failure, _double_backward(writer)[failure.mismatch.name])


def _raises(writer: Writer, failure: Failure) -> None:
    if failure.check == "second_order":
        _double_backward(writer)
    elif failure.check in ("forward", "jvp"):
        writer.forward(writer.inputs())
    else:
        writer.run()


def _structure(writer: Writer, failure: Failure) -> None:
    case, script, got = writer.case, writer.script, writer.seen.answer.outputs
    wide = writer.evaluation.problem.oracle.answer(case.inputs, {}, ()).outputs
    eager = eager_outputs(writer.context, case)
    aspects = [
        ("tuple(tensor.shape)", wide),
        ("tensor.dtype", eager),
        ("tensor.device.type", eager),
        ("tensor.is_floating_point()", wide),
        ("tensor.is_complex()", wide),
    ]
    for aspect, outputs in aspects:
        ours, theirs = (
            {k: eval(aspect, {"tensor": v}) for k, v in t.items()} for t in (got, outputs)
        )
        if ours != theirs and (outputs or outputs is wide):
            break
    call = writer.forward(writer.inputs())
    tensors = f"{script.helper(helpers.named)}({call.result}).items()"
    seen = script.assign("got", f"{{name: {aspect} for name, tensor in {tensors}}}")
    expected = script.assign("expected", writer.values.source(theirs))
    script.require(f"{seen} == {expected}", failure.claim, f'f"got {{{seen}}}"')


def _writes(writer: Writer, failure: Failure) -> None:
    """Look at one tensor, or at the memory around it, before and after the step that writes."""
    script, target = writer.script, failure.target
    look = script.helper(helpers.around) + "({})" if failure.symptom is Symptom.MARGIN else "{}"
    is_forward = failure.symptom is Symptom.FORWARD_WRITES
    is_early = target in writer.case.inputs and (is_forward or failure.symptom is Symptom.MARGIN)

    def snapshot(variable: str) -> tuple[str, str]:
        now = look.format(variable)
        return now, script.assign("before", now if now != variable else f"{now}.detach().clone()")

    call = writer.inputs()
    if is_early:
        now, before = snapshot(call.arguments[target])
    writer.forward(call)
    if not is_forward:
        writer.cotangents(call)
        known = call.arguments | {cotangent_of(k): v for k, v in call.cotangents.items()}
        if not is_early:
            now, before = snapshot(known.get(target) or writer.output(call, target))
        writer.backward(call)
    count = script.assign("count", f"{script.helper(helpers.changed)}({now}, {before})")
    unit = "bytes" if failure.symptom is Symptom.MARGIN else "entries"
    script.require(f"not {count}", failure.claim, f'f"{{{count}}} {unit} changed"')


def _other_values(writer: Writer) -> dict[str, str]:
    theirs, texts = other_case(writer.case).inputs, {}
    for name, ours in writer.case.inputs.items():
        if name not in writer.state and name in theirs and theirs[name].shape == ours.shape:
            values = writer.script.assign(
                f"other_{name}", tensor_source(writer.script, theirs[name])
            )
            texts[name] = f"{values}.clone()"
    writer.script.step("")
    return texts


def _disturbed(writer: Writer, failure: Failure) -> None:
    assert failure.mismatch
    writer.share()
    if failure.mismatch.part is Part.OUTPUT and failure.symptom is Symptom.TWICE:
        _second_forward(writer, failure)
        return
    other = _other_values(writer)
    with _repeatedly(writer):
        require_right(writer.script, failure, _interleave(writer, other, failure))


def _second_forward(writer: Writer, failure: Failure) -> None:
    assert failure.mismatch
    name, index = failure.mismatch.name, list(failure.mismatch.index)
    first = writer.forward(writer.inputs())
    earlier = writer.script.assign("earlier", f"{writer.output(first, name)}{index or ''}.item()")
    writer.cotangents(first)
    writer.backward(first)
    with _repeatedly(writer):
        output = writer.output(writer.forward(writer.inputs()), name)
        require_right(writer.script, failure, output, earlier)


def _interleave(writer: Writer, other: dict[str, str], failure: Failure) -> str:
    """Forward A, forward B, backward A, backward B, backward A, as far as the failure needs."""
    assert failure.mismatch
    name = failure.mismatch.name
    first = writer.forward(writer.inputs())
    writer.script.step("", "# Another call comes in between.")
    second = writer.forward(writer.inputs(other), seeds=False)
    if failure.mismatch.part is Part.OUTPUT:
        return writer.output(first, name)

    def backward(call: Variables, suffix: str = "") -> str:
        writer.script.step("")
        writer.cotangents(call, suffix)
        return writer.backward(call, "retain_graph=True")[name]

    gradient = backward(first)
    if failure.symptom is not Symptom.INTERLEAVED:
        backward(second, " * -2")
    return backward(first) if failure.symptom is Symptom.TWICE else gradient


def _coarse(writer: Writer, failure: Failure) -> None:
    script, names = writer.script, list(writer.case.cotangents)
    writer.share()
    kept = {k: script.assign(f"{v}_values", f"{v}.data") for k, v in writer.state.items()}
    moved = script.fresh("moved")
    step = script.fresh("step")
    with script.block(f"def {moved}({step}):"):
        script.step("torch.manual_seed(0)")
        texts = {}
        for name in writer.wrt:
            values = kept.get(name) or writer.literal(name, writer.case.inputs[name])
            values = values.removesuffix(".clone()")
            texts[name] = f"({values} * (1 + {step} * torch.randn_like({values})))"
            if name in kept:
                script.step(f"{writer.state[name]}.data = {texts[name]}")
        call = writer.forward(writer.inputs(texts))
        outputs = ", ".join(f"{writer.output(call, name)}.flatten()" for name in names)
        script.step(f"return torch.cat([{outputs}]).detach()")
    script.step("", "# Only float64 arithmetic gives the same slopes for both steps.")
    fine, coarse = (
        script.assign(hint, f"({moved}(2**{power}) - {moved}(-(2**{power}))) / 2**{power}")
        for hint, power in (("fine", -28), ("coarse", -13))
    )
    lost = script.assign("lost", f"({fine} / {coarse} - 1)[{coarse} != 0].abs().nanmedian().item()")
    script.require(f"{lost} < 1e-3", failure.claim, f'f"the slopes differ by {{{lost}:.1%}}"')


def _tangent(writer: Writer, failure: Failure) -> None:
    """Along one entry of an input, the slope is that entry of the gradient."""
    mismatch, call = failure.mismatch, writer.forward(writer.inputs())
    assert mismatch and mismatch.got is not None
    writer.cotangents(call)
    terms = [f"({writer.output(call, k)} * {v}.conj()).sum()" for k, v in call.cotangents.items()]
    got, expected = (
        complex(mismatch.got[mismatch.index].item()),
        complex(*mismatch.expected.values()),
    )
    part = "real" if got.imag == expected.imag else "imag"
    wanted = getattr(expected, part)
    gap = abs(getattr(got, part) - wanted)
    slope, allowed = (
        f"({' + '.join(terms)}).real.item()",
        gap / 2 if gap < math.inf else mismatch.allowed,
    )
    require_close(
        writer.script,
        failure.claim,
        slope,
        f"{number(wanted)}  # by the backward",
        allowed,
        "the slope",
    )


def _fake(writer: Writer, failure: Failure) -> None:
    script = writer.script
    faults = ", ".join(map(script.helper, (schema_fault, fake_fault)))
    script.step(f"{script.helper(helpers.check_from_here_on)}({failure.target!r}, {faults})")
    writer.run()


_WRITERS: dict[Symptom, Callable[[Writer, Failure], None]] = {
    Symptom.VALUE: _once,
    Symptom.POISONED: _once,
    Symptom.SECOND_DERIVATIVE: _second_order,
    Symptom.RAISES: _raises,
    Symptom.STRUCTURE: _structure,
    Symptom.FORWARD_WRITES: _writes,
    Symptom.BACKWARD_WRITES: _writes,
    Symptom.MARGIN: _writes,
    Symptom.TWICE: _disturbed,
    Symptom.INTERLEAVED: _disturbed,
    Symptom.OVERWRITTEN: _disturbed,
    Symptom.COARSE: _coarse,
    Symptom.TANGENT: _tangent,
    Symptom.FAKE: _fake,
    **contracts.WRITERS,
}
