"""What one rank does with a request: a forward, or the backward of an earlier one."""

import pickle
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from conformance.boundary import Raised, Stage, our_code, users_code
from conformance.devices import autocast_to
from conformance.errors import UsageError, one_line
from conformance.execution.dispatch import as_plain, storage_of
from conformance.execution.graph import leaves_behind
from conformance.execution.isolation import seed_generators
from conformance.execution.observation import same_values
from conformance.frameworks.adapter import filled
from conformance.frameworks.ranks.messages import Reply, Request, packed
from conformance.trees import tensors_among

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])
_HOLDS_WEIGHTS = (
    "the function on the ranks holds a tensor of shape {} that requires a gradient, which could "
    "not be checked; pass it as an argument (for a module, by torch.func.functional_call), or "
    "freeze it"
)


class _Graph(NamedTuple):
    sources: list[torch.Tensor]
    outputs: list[torch.Tensor]
    gradients: dict[int, torch.Tensor]  # by source, of the backward that is running


class _Source(torch.autograd.Function):
    """The identity, which keeps the gradient that reaches it. `.grad` would take a copy."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, gradients: Any, position: int) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.position = gradients, position
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if (gradient := cotangents[0]) is not None:
            earlier = ctx.gradients.get(ctx.position)  # a reentrant checkpoint comes again
            ctx.gradients[ctx.position] = gradient if earlier is None else earlier + gradient
        return None, None, None


class Rank:
    def __init__(self, fn: Callable[..., Any], device: str) -> None:
        self._fn, self._device = fn, device
        self._graphs: dict[int, _Graph] = {}

    def serve(self, message: bytes) -> tuple[bytes, bool]:
        """The packed reply, and whether it is an error."""
        reply = Reply()
        try:
            with our_code():
                self._answer(message, reply)
                return packed(reply), bool(reply.error)
        except Exception as error:  # it is raised again in the driver
            return packed(Reply(interceptors=reply.interceptors, stopper=error)), True

    def _answer(self, message: bytes, reply: Reply) -> None:
        try:
            with users_code(Stage.DECLARATION):  # an option may be any object
                request: Request = pickle.loads(message)
            reply.interceptors = request.interceptors
            for number in request.released:
                self._graphs.pop(number, None)
            (self._backward if request.needed is None else self._forward)(request, reply)
        except Raised as raised:
            error = raised.error
            place = users_place(traceback.extract_tb(error.__traceback__))
            reply.error = "\n".join([one_line(error) + place, *str(error).strip().splitlines()[1:]])

    def _forward(self, request: Request, reply: Reply) -> None:
        sources = tensors_among(request.values)
        before = [each.clone() for each in sources]
        needed, gradients = request.needed or (), dict[int, torch.Tensor]()
        with self._as_in_driver(request, reply), torch.enable_grad():
            given = [
                _Source.apply(each.requires_grad_(), gradients, at) if needed[at] else each
                for at, each in enumerate(sources)
            ]
            args, kwargs = filled(request.values, given)
            with users_code(Stage.FORWARD):
                output = self._fn(*args, **kwargs)
        outputs = tensors_among(output)
        if held := [e for e in leaves_behind(outputs) if all(e is not own for own in sources)]:
            raise UsageError(_HOLDS_WEIGHTS.format(tuple(held[0].shape)))
        if any(needed):
            self._graphs[request.number] = _Graph(sources, outputs, gradients)
        reply.values = filled(output, map(_values, outputs))
        reply.tracked = [each.requires_grad for each in outputs]
        returned = {storage_of(each) for each in outputs if type(each) is torch.Tensor}
        written = _written(sources, before).items()
        reply.written = {at: each for at, each in written if storage_of(each) not in returned}

    def _backward(self, request: Request, reply: Reply) -> None:
        if request.number not in self._graphs:
            reply.error = "RuntimeError: the ranks were restarted after this backward's forward"
            return
        sources, outputs, gradients = self._graphs[request.number]
        gradients.clear()
        given = [*sources, *request.values]
        before = [each if each is None else each.detach().clone() for each in given]
        pairs = zip(outputs, request.values, strict=True)
        live = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
        if live:
            ends, cotangents = zip(*live, strict=True)
            with self._as_in_driver(request, reply), users_code(Stage.BACKWARD):
                torch.autograd.backward(ends, cotangents, retain_graph=True)
        reply.values = [
            _values(gradients[at]) if at in gradients else None for at in range(len(sources))
        ]
        reply.written = _written(given, before)

    @contextmanager
    def _as_in_driver(self, request: Request, reply: Reply) -> Iterator[None]:
        """With its random numbers, and with whatever watches or disturbs its primitives."""
        seed_generators(request.seed % 2**32, self._device)
        torch.set_rng_state(torch.frombuffer(request.random_state, dtype=torch.uint8))
        torch.set_default_dtype(request.default_dtype)
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(autocast_to(*request.autocast))
            for each in request.interceptors:
                stack.enter_context(each.active())
            yield
        if (state := torch.get_rng_state()).numpy().tobytes() != request.random_state:
            reply.random_state = state


def _values(tensor: torch.Tensor) -> torch.Tensor:
    """Copying a functional collective's result waits for it."""
    return as_plain(tensor) if type(tensor) is torch.Tensor else tensor.detach().clone()


def _written(tensors: list[Any], before: list[Any]) -> dict[int, torch.Tensor]:
    return {
        at: now
        for at, (now, old) in enumerate(zip(tensors, before, strict=True))
        if now is not None and now.untyped_storage().nbytes() and not same_values(now.detach(), old)
    }


def users_place(stack: traceback.StackSummary) -> str:
    """The innermost frame that is neither torch's nor ours, and the collective that it calls."""
    inner: list[traceback.FrameSummary] = []
    for frame in reversed(stack):
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES)):
            called = [each.name for each in inner if each.filename.endswith("distributed_c10d.py")]
            within = f" in `{called[-1]}`" if called else ""
            return f"{within} at {Path(frame.filename).name}:{frame.lineno}"
        if Path(frame.filename) == Path(__file__):
            break
        inner.append(frame)
    return ""
