"""Where in the user's code to look: the backward at fault, or the line that raised."""

import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from conformance.boundary import Raised, Stage
from conformance.checks.case_result import Failure, Symptom
from conformance.checks.evaluation import Evaluation
from conformance.execution.function import Pullback
from conformance.execution.graph import nodes_behind
from conformance.execution.torch_function import TorchFunction
from conformance.inference.source import package_of
from conformance.oracles.mismatch import Part

_MOST_PLACES = 3
_MOST_FRAMES = 8
_CALLERS = (Pullback.__call__.__code__, TorchFunction._forward.__code__)
_IN_FORWARD = (Symptom.FORWARD_WRITES, Symptom.FORWARD_OVERRUN, Symptom.STRUCTURE, Symptom.COARSE)


def place_of(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return line_in(code, code.co_firstlineno) if code else ""


def running_line() -> str:
    """The innermost of the kernel's own, inside a call of it. Nothing in a stock backward."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if frame.f_code in _CALLERS:
            break
        if package_of(frame.f_globals):
            return line_in(frame.f_code, number)
    return ""


def raising_line(error: BaseException) -> str:
    return next((line_in(f.f_code, n) for f, n in reversed(_frames(error))), "")


def exception_text(error: BaseException) -> str:
    """The user's frames, the innermost last, and all that the exception says."""
    last = _frames(error)[-_MOST_FRAMES:]
    frames = [f"{line_in(f.f_code, n)} in {f.f_code.co_name}" for f, n in last]
    return "\n".join([*frames, "".join(traceback.format_exception_only(error)).strip()])


def code_of(evaluation: Evaluation, failure: Failure) -> str:
    """The hand-written backwards on the way to the target, or the forwards if those are wrong."""
    mismatch, raised = failure.mismatch, failure.raised
    is_forward = (
        failure.check == "forward"
        or failure.symptom in _IN_FORWARD
        or (mismatch is not None and mismatch.part is Part.OUTPUT)
        or (raised is not None and raised.stage is Stage.FORWARD)
    )
    method = "forward" if is_forward else "jvp" if failure.check == "jvp" else "backward"
    functions = (_method_of(node, method) for node in _nodes(evaluation, failure.target))
    places = dict.fromkeys(
        f"{each.__qualname__.rpartition('<locals>.')[2]} at {place_of(each)}"
        for each in map(inspect.unwrap, filter(None, functions))
        if package_of(getattr(each, "__globals__", {}))
    )
    rest = len(places) - _MOST_PLACES
    return ", ".join(list(places)[:_MOST_PLACES]) + f" and {rest} more" * (rest > 0)


def _nodes(evaluation: Evaluation, target: str) -> Iterator[Any]:
    """With only the target requiring a gradient, the graph holds no node that misses it."""
    kernel, case = evaluation.context.kernel(evaluation.case), evaluation.case
    for wrt in [(target,)] * (target in case.wrt and len(case.wrt) > 1) + [case.wrt]:
        with suppress(Raised):
            yield from nodes_behind(kernel.vjp(kernel.copies(case.inputs), wrt)[0].values())
            return


def _method_of(node: Any, method: str) -> Any:
    if own := getattr(node, "users_backward", None):  # of a kernel outside autograd
        return own if method == "backward" else None
    if (function := getattr(type(node), "_forward_cls", None)) is None:
        return None
    if function.__name__.startswith("GeneratedBackwardFor_"):
        return registered_with(function)["info"]._backward_fn if method == "backward" else None
    return (
        function.vjp
        if method == "backward" and "vjp" in vars(function)
        else getattr(function, method)
    )


def registered_with(function: Any) -> dict[str, Any]:
    """The `op` and the `info` behind a Function that `torch.library` has generated."""
    scope = inspect.getclosurevars(function.backward).nonlocals
    if "orig_backward" in scope:  # it takes lists of tensors
        scope = inspect.getclosurevars(scope["orig_backward"]).nonlocals
    return dict(scope)


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return [
        each for each in traceback.walk_tb(error.__traceback__) if package_of(each[0].f_globals)
    ]


def line_in(code: CodeType, number: int) -> str:
    return f"{Path(code.co_filename).name}:{number}"
