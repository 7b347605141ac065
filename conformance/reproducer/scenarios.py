"""What a script has to do to see each kind of defect."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from conformance.checks.defects import Defect
from conformance.checks.examination import Examination
from conformance.checks.rig import Rig
from conformance.checks.state import other_case
from conformance.checks.witnesses import eager_outputs
from conformance.execution.program import floating, gradient_of
from conformance.generator.axes import cotangent_of
from conformance.reproducer import helpers
from conformance.reproducer.assertions import require_right, require_shared
from conformance.reproducer.calls import Call, Stage
from conformance.reproducer.contracts import write_breach
from conformance.reproducer.literals import tensor_source
from conformance.reproducer.script import Script
from conformance.trees import Tensors

_REPEATS = 20
_POISON = "torch.set_deterministic_debug_mode('warn')  # makes torch.empty fill with NaN"


def write_scenario(script: Script, rig: Rig, found: Examination, defect: Defect) -> None:
    mismatch = defect.mismatch
    is_stray = bool(mismatch and mismatch.got is not None and mismatch.got.isnan().any())
    stage = Stage(
        script,
        rig,
        found,
        is_wide=bool(mismatch and mismatch.is_of_wide_run) or defect.scenario == "coarse",
        is_dense=defect.second_cotangents is not None,
        has_margins=is_stray or defect.check in ("memory", "layout") or "around" in defect.claim,
    )
    _WRITERS[defect.scenario](stage, found, defect)


def _seen_cotangents(found: Examination) -> Tensors:
    assert found.seen
    return found.seen.cotangents


def _repeatedly(stage: Stage) -> AbstractContextManager[None]:
    """A buffer may change with each call, and the right answer with it."""
    if any(slot.role == "buffer" for slot in stage.case.outline.slots.values()):
        return nullcontext()
    return stage.script.block(f"for _ in range({_REPEATS}):  # such a fault may come and go")


def _once(stage: Stage, found: Examination, defect: Defect) -> None:
    if defect.scenario == "poisoned":
        stage.script.step(_POISON)
    if defect.check != "state":
        _judge_one_call(stage, found, defect)
        return
    stage.share(_seen_cotangents(found))
    other = _other_values(stage)
    with _repeatedly(stage):
        _judge_one_call(stage, found, defect)
        stage.script.step("")
        between = stage.forward(stage.inputs(other))
        stage.cotangents(between, _seen_cotangents(found))
        stage.backward(between)


def _judge_one_call(stage: Stage, found: Examination, defect: Defect) -> None:
    mismatch, problem = defect.mismatch, found.problem
    assert mismatch and found.seen
    if mismatch.part == "output":
        output = stage.output(stage.forward(stage.inputs()), mismatch.name)
        require_right(stage.script, defect, output)
        return
    call, gradients = stage.run(found.seen.cotangents)
    if mismatch.is_shared and problem:
        answer = problem.truth if mismatch.is_of_wide_run else found.seen.answer
        if require_shared(stage, defect, problem, answer, call, gradients):
            return
    require_right(stage.script, defect, gradients[mismatch.name])


def _double_backward(stage: Stage, defect: Defect) -> dict[str, str]:
    assert defect.second_cotangents
    inner, outer = defect.second_cotangents
    call = stage.forward(stage.inputs())
    stage.cotangents(call, inner, ".requires_grad_()")
    first = stage.backward(call, "create_graph=True")
    seeds = [
        stage.script.assign(f"weight_of_{first[name]}", stage.literal(gradient_of(name), tensor))
        for name, tensor in outer.items()
    ]
    sources = {name: call.inputs[name] for name in stage.wrt}
    sources |= {cotangent_of(name): variable for name, variable in call.cotangents.items()}
    return stage.differentiate([first[name] for name in outer], sources, seeds, "second")


def _second_order(stage: Stage, found: Examination, defect: Defect) -> None:
    assert defect.mismatch
    require_right(stage.script, defect, _double_backward(stage, defect)[defect.mismatch.name])


def _raises(stage: Stage, found: Examination, defect: Defect) -> None:
    case = found.case
    if defect.second_cotangents:
        _double_backward(stage, defect)
    elif defect.check == "forward":
        stage.forward(stage.inputs())
    else:
        outputs = floating(stage.rig.kernel(case).outputs(case.inputs))
        used = {k: v for k, v in outputs.items() if cotangent_of(k) in case.layouts}
        stage.run(case.cotangents(used or outputs))


def _structure(stage: Stage, found: Examination, defect: Defect) -> None:
    rig, case, script = stage.rig, found.case, stage.script
    assert found.seen
    got = found.seen.answer.outputs
    wide = rig.problem(case, {}, 0).oracle.answer(case.inputs, {}, ()).outputs
    aspects = [
        ("tuple(tensor.shape)", wide),
        ("tensor.dtype", eager_outputs(rig, case)),
        ("tensor.device.type", eager_outputs(rig, case)),
        ("tensor.is_floating_point()", wide),
        ("tensor.is_complex()", wide),
    ]
    for aspect, outputs in aspects:
        ours, theirs = (
            {k: eval(aspect, {"tensor": v}) for k, v in t.items()} for t in (got, outputs)
        )
        if ours != theirs and (outputs or outputs is wide):
            break
    call = stage.forward(stage.inputs())
    tensors = f"{script.helper(helpers.named)}({call.result}).items()"
    seen = script.assign("got", f"{{name: {aspect} for name, tensor in {tensors}}}")
    expected = script.assign("expected", stage.values.source(theirs))
    script.require(f"{seen} == {expected}", defect.claim, f'f"got {{{seen}}}"')


def _writes(stage: Stage, found: Examination, defect: Defect) -> None:
    """Look at one tensor, or at the memory around it, before and after the step that writes."""
    script, target, cotangents = stage.script, defect.target, _seen_cotangents(found)
    look = script.helper(helpers.around) + "({})" if defect.scenario == "margin" else "{}"
    is_forward = defect.claim.startswith("The forward")
    is_early = target in found.case.inputs and (is_forward or defect.scenario == "margin")

    def snapshot(variable: str) -> tuple[str, str]:
        now = look.format(variable)
        return now, script.assign("before", now if now != variable else f"{now}.detach().clone()")

    call = stage.inputs()
    if is_early:
        now, before = snapshot(call.arguments[target])
    stage.forward(call)
    if not is_forward:
        stage.cotangents(call, cotangents)
        known = call.arguments | {cotangent_of(k): v for k, v in call.cotangents.items()}
        if not is_early:
            now, before = snapshot(known.get(target) or stage.output(call, target))
        stage.backward(call)
    count = script.assign("count", f"{script.helper(helpers.changed)}({now}, {before})")
    unit = "bytes" if defect.scenario == "margin" else "entries"
    script.require(f"not {count}", defect.claim, f'f"{{{count}}} {unit} changed"')


def _other_values(stage: Stage) -> dict[str, str]:
    theirs, texts = other_case(stage.case).inputs, {}
    for name, ours in stage.case.inputs.items():
        if name not in stage.state and name in theirs and theirs[name].shape == ours.shape:
            values = stage.script.assign(f"other_{name}", tensor_source(stage.script, theirs[name]))
            texts[name] = f"{values}.clone()"
    stage.script.step("")
    return texts


def _disturbed(stage: Stage, found: Examination, defect: Defect) -> None:
    assert defect.mismatch
    cotangents = _seen_cotangents(found)
    stage.share(cotangents)
    if defect.mismatch.part == "output" and defect.scenario == "twice":
        _second_forward(stage, cotangents, defect)
        return
    other = _other_values(stage)
    with _repeatedly(stage):
        require_right(stage.script, defect, _interleave(stage, cotangents, other, defect))


def _second_forward(stage: Stage, cotangents: Tensors, defect: Defect) -> None:
    assert defect.mismatch
    name, index = defect.mismatch.name, list(defect.mismatch.index)
    first = stage.forward(stage.inputs())
    earlier = stage.script.assign("earlier", f"{stage.output(first, name)}{index or ''}.item()")
    stage.cotangents(first, cotangents)
    stage.backward(first)
    with _repeatedly(stage):
        output = stage.output(stage.forward(stage.inputs()), name)
        require_right(stage.script, defect, output, earlier)


def _interleave(stage: Stage, cotangents: Tensors, other: dict[str, str], defect: Defect) -> str:
    """Forward A, forward B, backward A, backward B, backward A, as far as the defect needs."""
    assert defect.mismatch
    name = defect.mismatch.name
    first = stage.forward(stage.inputs())
    stage.script.step("", "# Another call comes in between.")
    second = stage.forward(stage.inputs(other), seeds=False)
    if defect.mismatch.part == "output":
        return stage.output(first, name)

    def backward(call: Call, suffix: str = "") -> str:
        stage.script.step("")
        stage.cotangents(call, cotangents, suffix)
        return stage.backward(call, "retain_graph=True")[name]

    gradient = backward(first)
    if defect.scenario != "interleaved":
        backward(second, " * -2")
    return backward(first) if defect.scenario == "twice" else gradient


def _coarse(stage: Stage, found: Examination, defect: Defect) -> None:
    script, names = stage.script, list(_seen_cotangents(found))
    stage.share({})
    kept = {k: script.assign(f"{v}_values", f"{v}.data") for k, v in stage.state.items()}
    moved = script.fresh("moved")
    step = script.fresh("step")
    with script.block(f"def {moved}({step}):"):
        script.step("torch.manual_seed(0)")
        texts = {}
        for name in stage.wrt:
            values = kept.get(name) or stage.literal(name, stage.case.inputs[name])
            values = values.removesuffix(".clone()")
            texts[name] = f"({values} * (1 + {step} * torch.randn_like({values})))"
            if name in kept:
                script.step(f"{stage.state[name]}.data = {texts[name]}")
        call = stage.forward(stage.inputs(texts))
        outputs = ", ".join(f"{stage.output(call, name)}.flatten()" for name in names)
        script.step(f"return torch.cat([{outputs}]).detach()")
    script.step("", "# Only float64 arithmetic gives the same slopes for both steps.")
    fine, coarse = (
        script.assign(hint, f"({moved}(2**{power}) - {moved}(-(2**{power}))) / 2**{power}")
        for hint, power in (("fine", -28), ("coarse", -13))
    )
    lost = script.assign("lost", f"({fine} / {coarse} - 1)[{coarse} != 0].abs().nanmedian().item()")
    script.require(f"{lost} < 1e-3", defect.claim, f'f"the slopes differ by {{{lost}:.1%}}"')


_WRITERS: dict[str, Callable[[Stage, Examination, Defect], None]] = {
    "once": _once,
    "poisoned": _once,
    "second_order": _second_order,
    "raises": _raises,
    "structure": _structure,
    "changed": _writes,
    "margin": _writes,
    "twice": _disturbed,
    "interleaved": _disturbed,
    "overwritten": _disturbed,
    "coarse": _coarse,
    "contract": write_breach,
}
