"""A rank answers requests: each is a forward, or the backward of an earlier one."""

import linecache
import os
import pickle
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from conformance.boundary import Raised, Stage, our_code, users_code
from conformance.devices import autocast_to
from conformance.errors import DeviceLost, UsageError, one_line
from conformance.execution.dispatch import as_plain, storage_of
from conformance.execution.function import same_values
from conformance.execution.graph import leaves_behind
from conformance.execution.isolation import seed_generators
from conformance.execution.on_device import assertions_on_cpu
from conformance.frameworks.adapter import with_tensors_replaced
from conformance.frameworks.ranks.messages import Ending, Reply, Request, packed
from conformance.frameworks.ranks.on_gpus import (
    blocking_collectives,
    send_through_cpu,
    wait_in_collective,
)
from conformance.trees import tensors_among

REPORT_INTERVAL = 0.1  # seconds between a busy rank's reports to its pool
_IDLE = 0.005  # processor seconds in one such interval, under which a rank does nothing
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])
_HOLDS_WEIGHTS = (
    "the function on the ranks holds a tensor of shape {} that requires a gradient, which could "
    "not be checked; pass it as an argument (for a module, by torch.func.functional_call), or "
    "freeze it"
)


class _KeptForward(NamedTuple):
    """What a rank keeps of a forward until its backward can no longer come."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    gradients: dict[int, torch.Tensor]  # by position among the inputs, of the running backward


class _KeepGradient(torch.autograd.Function):
    """The identity, which keeps the very gradient that reaches it. `.grad` would take a copy."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, gradients: Any, position: int) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.position = gradients, position
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (gradient,) = cotangents
        if gradient is not None:
            earlier = ctx.gradients.get(ctx.position)  # a reentrant checkpoint comes again
            ctx.gradients[ctx.position] = gradient if earlier is None else earlier + gradient
        return None, None, None


class Rank:
    """One rank's copy of the kernel, with the forwards whose backward may still come."""

    def __init__(self, fn: Callable[..., Any], device: str) -> None:
        self._fn, self._device = fn, device
        self._forwards: dict[int, _KeptForward] = {}

    def serve(self, message: bytes) -> tuple[bytes, Ending]:
        """Return the packed reply to a packed request, and how the call has ended."""
        reply = Reply()
        try:
            with our_code():
                self._answer(message, reply)
                return packed(reply), Ending.RAISED if reply.error else Ending.RETURNED
        except Exception as error:  # it is raised again in the driver
            ending = Ending.LOST_DEVICE if isinstance(error, DeviceLost) else Ending.RAISED
            return packed(Reply(interceptors=reply.interceptors, fatal_error=error)), ending

    def _answer(self, message: bytes, reply: Reply) -> None:
        try:
            with users_code(Stage.DECLARATION):  # an option may be any object
                request: Request = pickle.loads(message)
        except Raised as raised:
            cause = one_line(raised.error)
            raise UsageError(f"an argument cannot be sent to the ranks: {cause}") from None
        reply.interceptors = request.interceptors
        for number in request.released:
            self._forwards.pop(number, None)
        try:
            if request.needed is None:
                self._backward(request, reply)
            else:
                self._forward(request, request.needed, reply)
        except Raised as raised:
            error = raised.error
            place = _users_place(traceback.extract_tb(error.__traceback__))
            reply.error = "\n".join([one_line(error) + place, *str(error).strip().splitlines()[1:]])

    def _forward(self, request: Request, needed: tuple[bool, ...], reply: Reply) -> None:
        inputs = tensors_among(request.values)
        before = [tensor.clone() for tensor in inputs]
        gradients: dict[int, torch.Tensor] = {}
        with self._as_in_driver(request, reply), torch.enable_grad():
            given = list(inputs)
            for position, tensor in enumerate(inputs):
                if needed[position]:
                    given[position] = _KeepGradient.apply(
                        tensor.requires_grad_(), gradients, position
                    )
            args, kwargs = with_tensors_replaced(request.values, given)
            with users_code(Stage.FORWARD, request.device):
                output = self._fn(*args, **kwargs)
        outputs = tensors_among(output)
        for leaf in leaves_behind(outputs):
            if id(leaf) not in map(id, inputs):
                raise UsageError(_HOLDS_WEIGHTS.format(tuple(leaf.shape)))
        if any(needed):
            self._forwards[request.number] = _KeptForward(inputs, outputs, gradients)
        reply.values = with_tensors_replaced(output, map(_sendable, outputs))
        reply.tracked = [tensor.requires_grad for tensor in outputs]
        returned = {storage_of(tensor) for tensor in outputs if type(tensor) is torch.Tensor}
        for position, tensor in _overwritten(inputs, before).items():
            if storage_of(tensor) not in returned:
                reply.written[position] = tensor

    def _backward(self, request: Request, reply: Reply) -> None:
        if request.number not in self._forwards:
            reply.error = "RuntimeError: the ranks were restarted after this backward's forward"
            return
        inputs, outputs, gradients = self._forwards[request.number]
        gradients.clear()
        given = [*inputs, *request.values]
        before = [None if tensor is None else tensor.detach().clone() for tensor in given]
        used = [
            (output, cotangent)
            for output, cotangent in zip(outputs, request.values, strict=True)
            if cotangent is not None and output.requires_grad
        ]
        if used:
            roots, cotangents = zip(*used, strict=True)
            with self._as_in_driver(request, reply), users_code(Stage.BACKWARD, request.device):
                torch.autograd.backward(roots, cotangents, retain_graph=True)
        reply.values = [None] * len(inputs)
        for position, gradient in gradients.items():
            reply.values[position] = _sendable(gradient)
        reply.written = _overwritten(given, before)

    @contextmanager
    def _as_in_driver(self, request: Request, reply: Reply) -> Iterator[None]:
        """Take on the driver's random state, settings and interceptors."""
        seed_generators(request.seed % 2**32, self._device)
        torch.set_rng_state(torch.frombuffer(request.random_state, dtype=torch.uint8))
        torch.set_default_dtype(request.default_dtype)
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(autocast_to(request.autocast, request.device))
            stack.enter_context(assertions_on_cpu(request.device))
            for interceptor in request.interceptors:
                stack.enter_context(interceptor.active())
            yield
        state = torch.get_rng_state()
        if state.numpy().tobytes() != request.random_state:
            reply.random_state = state


def _sendable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's plain values. Copying a functional collective's result waits for it."""
    return as_plain(tensor) if type(tensor) is torch.Tensor else tensor.detach().clone()


def _overwritten(tensors: list[Any], before: list[Any]) -> dict[int, torch.Tensor]:
    """Return by position the tensors that have changed, apart from those whose memory was freed."""
    return {
        position: now
        for position, (now, old) in enumerate(zip(tensors, before, strict=True))
        if now is not None and now.untyped_storage().nbytes() and not same_values(now.detach(), old)
    }


def _users_place(stack: traceback.StackSummary) -> str:
    """Return words for the user's innermost line in a stack, and the collective that it calls."""
    collective = ""
    for frame in reversed(stack):
        path = Path(frame.filename)
        if not any(map(path.is_relative_to, _LIBRARIES)):
            return f"{collective} at {path.name}:{frame.lineno}"
        if path == Path(__file__):
            break
        if path.name == "distributed_c10d.py":
            collective = f" in `{frame.name}`"
    return ""


@dataclass(frozen=True)
class PoolSetup:
    """What a pool needs to start its ranks."""

    fn: bytes
    count: int
    timeout: float
    folder: str
    gpus: int


def run_rank(setup: PoolSetup, rank: int, store: Path, pipe: Connection, inherited: Any) -> None:
    """Be one rank of a pool: close the `inherited` pipes, join the group, and serve requests."""
    for other in inherited:
        other.close()
    reporter, until_exit = _WaitReporter(pipe), ExitStack()
    try:
        with users_code(Stage.DECLARATION):
            device = _join_group(setup, rank, store, until_exit)
            served = Rank(pickle.loads(setup.fn), device)
    except (Raised, UsageError) as error:
        reporter.reply(one_line(getattr(error, "error", error)), Ending.RAISED)
        return
    reporter.reply("", Ending.RETURNED)
    with suppress(EOFError):
        while True:
            request = pipe.recv_bytes()
            reporter.is_busy = True
            reporter.reply(*served.serve(request))


def _join_group(setup: PoolSetup, rank: int, store: Path, until_exit: ExitStack) -> str:
    """Join the default process group, and return this rank's device."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(setup.count))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
    device = f"cuda:{rank % setup.gpus}" if setup.gpus else "cpu"
    if setup.gpus:
        torch.cuda.set_device(device)
    join = partial(dist.init_process_group, init_method=store.as_uri(), world_size=setup.count)
    if setup.gpus >= setup.count:  # NCCL wants a GPU for each rank
        # With its device it connects now. In the first collective, that would look like a deadlock.
        join("cpu:gloo,cuda:nccl", rank=rank, device_id=torch.device(device))
        until_exit.enter_context(
            blocking_collectives(device, lambda: torch.cuda.current_stream().synchronize())
        )
    else:
        join("gloo", rank=rank)
        send_through_cpu()
    return device


class RankStatus(NamedTuple):
    """A busy rank's report to its pool."""

    place: str
    is_waiting: bool


class _WaitReporter:
    """A thread that tells the pool whether its rank sits in a collective, and where."""

    def __init__(self, pipe: Connection) -> None:
        self.is_busy = False
        self._pipe, self._lock = pipe, threading.Lock()
        self._main_thread = threading.get_ident()
        threading.Thread(target=self._report, args=(os.getppid(),), daemon=True).start()

    def reply(self, message: bytes | str, ending: Ending) -> None:
        with self._lock:
            self.is_busy = False
            self._pipe.send((message, ending))

    def _report(self, pool: int) -> None:
        while os.getppid() == pool:
            used = time.process_time()
            time.sleep(REPORT_INTERVAL)
            is_idle = time.process_time() - used < _IDLE
            with self._lock:
                if self.is_busy:
                    frame = sys._current_frames()[self._main_thread]
                    place = _users_place(traceback.extract_stack(frame))
                    self._pipe.send(RankStatus(place, _is_in_collective(frame, is_idle)))
        os._exit(1)  # the pool has gone


def _is_in_collective(frame: FrameType, is_idle: bool) -> bool:
    """Return whether a frame waits for other ranks, and not for a compiler, say."""
    if any(each.f_code is wait_in_collective.__code__ for each, _ in traceback.walk_stack(frame)):
        return True
    if not is_idle:
        return False
    is_torch = frame.f_globals.get("__name__", "").startswith(("torch.distributed", "torch._ops"))
    return is_torch or ".wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
