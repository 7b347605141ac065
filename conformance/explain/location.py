"""Finding where in the user's code to look: the backward at fault, or the line that raised."""

import inspect
import sys
import traceback
from contextlib import suppress
from types import CodeType
from typing import Any

from conformance.boundary import Raised, Stage
from conformance.checks.case_result import Failure, Symptom
from conformance.checks.evaluation import Evaluation
from conformance.execution.function import Pullback
from conformance.execution.graph import nodes_behind, registered_with
from conformance.execution.torch_function import TorchFunction
from conformance.inference.source import line_in, package_of
from conformance.oracles.mismatch import Part
from conformance.results import in_words

_MOST_PLACES = 3
_MOST_FRAMES = 8
_KERNEL_CALLERS = (Pullback.__call__.__code__, TorchFunction._forward.__code__)


def place_of(function: Any) -> str:
    """Return the place at which a function is defined, or "" if it has no Python code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return line_in(code, code.co_firstlineno) if code else ""


def running_line() -> str:
    """Return the innermost line of the kernel that is running now, or "" in a stock backward."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if frame.f_code in _KERNEL_CALLERS:
            break
        if package_of(frame.f_globals):
            return line_in(frame.f_code, number)
    return ""


def raising_line(error: BaseException) -> str:
    """Return the innermost line of the user's code in an exception's traceback, or ""."""
    frames = _users_frames(error)
    return line_in(*frames[-1]) if frames else ""


def exception_text(error: BaseException) -> str:
    """Return the user's frames, the innermost last, and all that the exception says."""
    frames = _users_frames(error)[-_MOST_FRAMES:]
    lines = [f"{line_in(code, number)} in {code.co_name}" for code, number in frames]
    return "\n".join([*lines, "".join(traceback.format_exception_only(error)).strip()])


def _users_frames(error: BaseException) -> list[tuple[CodeType, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame.f_code, number) for frame, number in frames if package_of(frame.f_globals)]


def code_of(evaluation: Evaluation, failure: Failure) -> str:
    """Return the names and places of the hand-written functions that may cause a failure."""
    if hazard := evaluation.seen.triton.hazard_of(failure.target):
        return f"{hazard.kernel} at {hazard.line}"
    method, places = _method_at_fault(failure), []
    for node in _nodes_to(failure.target, evaluation):
        function = inspect.unwrap(_users_function(node, method))
        if package_of(getattr(function, "__globals__", {})):
            name = function.__qualname__.rpartition("<locals>.")[2]
            places.append(f"{name} at {place_of(function)}")
    return in_words(places, _MOST_PLACES)


def _method_at_fault(failure: Failure) -> str:
    """Return "forward", "jvp" or "backward"."""
    mismatch, raised = failure.mismatch, failure.raised
    if (
        failure.check == "forward"
        or failure.symptom is Symptom.IN_FORWARD
        or (mismatch is not None and mismatch.part is Part.OUTPUT)
        or (raised is not None and raised.stage is Stage.FORWARD)
    ):
        return "forward"
    return "jvp" if failure.check == "jvp" else "backward"


def _nodes_to(target: str, evaluation: Evaluation) -> list[Any]:
    """Return the autograd nodes on the way to an input, or failing that the whole graph."""
    kernel, case = evaluation.context.kernel(evaluation.case), evaluation.case
    # If only the target requires a gradient, the graph holds no node that misses it.
    attempts = [(target,), case.wrt] if target in case.wrt and len(case.wrt) > 1 else [case.wrt]
    for wrt in attempts:
        with suppress(Raised):
            outputs, _ = kernel.vjp(kernel.copies(case.inputs), wrt)
            return list(nodes_behind(outputs.values()))
    return []


def _users_function(node: Any, method: str) -> Any:
    """Return the function behind a method of an autograd node, or None if the node is stock."""
    if backward := getattr(node, "users_backward", None):  # of a kernel outside autograd
        return backward if method == "backward" else None
    if (function := getattr(type(node), "_forward_cls", None)) is None:
        return None
    if registered := registered_with(function):
        return registered.backward if method == "backward" else None
    if method == "backward" and "vjp" in vars(function):
        return function.vjp
    return getattr(function, method)
