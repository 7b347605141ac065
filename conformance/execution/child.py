"""Running a function in a child process, which reports to its parent until it ends or dies."""

import faulthandler
import inspect
import io
import linecache
import marshal
import os
import pickle
import queue
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from pickle import PicklingError
from typing import IO, Any, NamedTuple, NoReturn

import cloudpickle
import torch

from conformance import boundary
from conformance.errors import one_line
from conformance.execution.launches.emulation import emulate_cuda, is_emulating
from conformance.execution.torch_settings import TorchSettings
from conformance.profiles import SHARING_A_GPU

Send = Callable[[Any], None]
Work = Callable[[Send], Any]

# Not `multiprocessing`, which would run the user's script again. The standard output carries the
# messages, so whatever is printed, even by an import, goes to the standard error.
_MAIN = f"""
import os, sys
to_parent = os.dup(1)
os.dup2(2, 1)
sys.path[:] = sys.argv[1:]
from {__name__} import main
main(to_parent)
"""
_STACK = 2**26  # bytes, for the thread that does the work
_SECONDS_TO_ABORT = 5
is_child = False  # whether this process is one


class CannotStart(Exception):
    """This kind of child cannot do the work, or has done it with another kernel."""


class Ended(NamedTuple):
    """A child's last message. Without a `value`, the child has died."""

    value: Any = None  # what the work has returned or raised
    exit_code: int = 0


class Child:
    """A process that does some work, and sends messages to its parent.

    A fork takes any kernel along. A new interpreter gets the work pickled, and imports `script`.
    """

    def __init__(self, work: Work, device: str, is_forked: bool, script: str = "") -> None:
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._exit_code: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        settings = TorchSettings(device)
        try:
            payload = b"" if is_forked else pickled(work)
        except PicklingError as error:
            raise CannotStart(f"it cannot be pickled: {error}") from error
        self._stack = ExitStack()
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="gradconform-"))
        self._last_words = Path(folder, "traceback")
        self._last_words.touch()
        if is_forked:
            reader = self._fork(work, settings)
        else:
            reader = self._spawn((settings, self._last_words, is_emulating(), script, payload))
        threading.Thread(target=self._read, args=(reader,), daemon=True).start()

    def _fork(self, work: Work, settings: TorchSettings) -> IO[bytes]:
        (from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
        _flush()  # or both processes would write what is buffered
        with warnings.catch_warnings(action="ignore"):  # of other threads, which it does not use
            self._pid = os.fork()
        if not self._pid:
            os.close(from_child)
            os.close(to_child)
            streams = os.fdopen(from_parent, "rb"), os.fdopen(to_parent, "wb")
            _serve(lambda: _if_autograd_works(work), settings, self._last_words, *streams)
        os.close(to_parent)
        os.close(from_parent)
        self._stack.callback(os.close, to_child)
        return os.fdopen(from_child, "rb")

    def _spawn(self, setup: tuple[Any, ...]) -> IO[bytes]:
        command = [sys.executable, "-c", _MAIN, *map(str, sys.path)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=SHARING_A_GPU | os.environ
        )
        self._pid, stdin, stdout = self._process.pid, self._process.stdin, self._process.stdout
        assert stdin and stdout
        self._stack.enter_context(suppress(BrokenPipeError))
        self._stack.callback(stdin.close)
        with suppress(BrokenPipeError):  # then its exit status says why
            pickle.dump(setup, stdin)
            stdin.flush()
        return stdout

    def _read(self, reader: IO[bytes]) -> None:
        """Queue each message from the child, and then None when the pipe closes."""
        with reader, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._messages.put(pickle.load(reader))
        self._messages.put(None)

    def receive(self, seconds: float) -> Any:
        """Return the next message, of which the last is an `Ended`, or raise `queue.Empty`."""
        try:
            message = self._messages.get(timeout=seconds)
        except queue.Empty:
            # A process that it has forked itself may keep the pipe open after its death.
            if self._exit_code is not None:
                return Ended(exit_code=self._exit_code)
            self._wait(blocks=False)
            raise
        return Ended(exit_code=self._wait()) if message is None else pickle.loads(message)

    def _wait(self, blocks: bool = True) -> int:
        """Record the child's exit status, and return it. It is 0 while the child still runs."""
        if self._process:
            self._exit_code = self._process.wait() if blocks else self._process.poll()
        elif self._exit_code is None:
            pid, status = os.waitpid(self._pid, 0 if blocks else os.WNOHANG)
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return self._exit_code or 0

    def last_words(self) -> str:
        """Return the traceback of its death. If it lives, it is aborted in order to leave one."""
        if self._exit_code is None:
            os.kill(self._pid, signal.SIGABRT)
            with suppress(queue.Empty):
                self._messages.get(timeout=_SECONDS_TO_ABORT)
        return self._last_words.read_text("utf-8", "replace")

    def close(self) -> None:
        """Kill the child if it still runs, and release its files."""
        if self._exit_code is None:
            os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            self._wait()
        self._stack.close()


def guarded_script() -> str:
    """Return the path of the running script, if importing it would not run its main part."""
    path = getattr(sys.modules["__main__"], "__file__", "")
    is_guarded = os.path.isfile(path) and b"__main__" in Path(path).read_bytes()
    return path if is_guarded else ""


def main(to_parent: int) -> None:
    """Serve as a new interpreter."""
    settings, last_words, emulates_cuda, script, payload = pickle.load(sys.stdin.buffer)

    def load() -> Work:
        if emulates_cuda:
            emulate_cuda()
        if script:  # for what no pickle holds, such as the operators that it registers
            runpy.run_path(script, run_name="__mp_main__")
        return pickle.loads(payload)

    _serve(load, settings, last_words, sys.stdin.buffer, os.fdopen(to_parent, "wb"))


def _if_autograd_works(work: Work) -> Work:
    """Return the work, unless a backward raises, as it does in a fork once a GPU ran one."""
    with torch.enable_grad():
        leaf = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        torch.autograd.grad(-leaf, leaf)
    return work


def _serve(
    load: Callable[[], Work],
    settings: TorchSettings,
    last_words: Path,
    reader: IO[bytes],
    writer: IO[bytes],
) -> NoReturn:
    """Do the work in this process, report its outcome, and exit. Exit too if the parent does."""

    def send(message: Any) -> None:
        pickle.dump(cloudpickle.dumps(message), writer)
        writer.flush()

    def run() -> None:
        try:
            send(Ended(_outcome(load, settings, send)))
            _flush()
        finally:
            os._exit(0)

    global is_child
    is_child = True
    try:
        boundary.listeners.clear()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.enable(os.open(last_words, os.O_WRONLY))
        # OpenMP's threads do not survive a fork, but each new thread gets a pool of its own.
        threading.stack_size(_STACK)
        threading.Thread(target=run, daemon=True).start()
        os.read(reader.fileno(), 1)  # it returns when the parent has gone
    finally:
        os._exit(1)


def _outcome(load: Callable[[], Work], settings: TorchSettings, send: Send) -> Any:
    """Return what the work returns, or the exception that the parent is to raise."""
    try:
        work = load()
        settings.apply()
    except (Exception, SystemExit) as error:
        return CannotStart(f"a child process raises {one_line(error)}")
    try:
        return work(send)
    except Exception as error:
        error.add_note(traceback.format_exc())
        return error


def _flush() -> None:
    for stream in filter(None, [sys.stdout, sys.stderr]):
        stream.flush()


def pickled(value: Any) -> bytes:
    """Return the bytes of a value, or raise `PicklingError`, whatever stood in the way."""
    file = io.BytesIO()
    with ExitStack() as undo:
        try:
            _Pickler(file, undo).dump(value)
        except Exception as error:  # pickling runs the user's code
            raise PicklingError(one_line(error)) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """A pickler that copies any module that was loaded by its path, as pytest may load a test."""

    def __init__(self, file: io.BytesIO, undo: ExitStack) -> None:
        super().__init__(file)
        self._undo = undo

    def reducer_override(self, value: Any) -> Any:
        if inspect.iscode(value):  # cloudpickle may drop the name of its file
            return marshal.loads, (marshal.dumps(value),)
        triton = sys.modules.get("triton")
        if triton and isinstance(value, triton.JITFunction):
            return _jit_recipe(triton, value)
        if inspect.isfunction(value) or inspect.isclass(value):
            name = value.__module__ or ""
            module, package = sys.modules.get(name), name.partition(".")[0]
            is_copied = name in cloudpickle.list_registry_pickle_by_value()
            if getattr(module, "__file__", None) and not is_copied and not _can_import(package):
                cloudpickle.register_pickle_by_value(module)
                self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(value)


def _can_import(package: str) -> bool:
    """Return whether a new interpreter would find this package by its name."""
    if package == "__main__":
        return True  # cloudpickle copies what a script defines anyway
    # pytest's own finder would answer for any test file.
    finders: list[Any] = [finder for finder in sys.meta_path if isinstance(finder, type)]
    return any(finder.find_spec(package, None) for finder in (PathFinder, *finders))


def _jit_recipe(triton: Any, kernel: Any) -> tuple[Any, ...]:
    """Return how to make a Triton kernel anew, since it holds a lock and compiled code."""
    function = kernel.fn
    if function.__module__ != "__main__" and _can_import(function.__module__.partition(".")[0]):
        module = sys.modules[function.__module__]
        if getattr(module, function.__name__, None) is kernel:
            return getattr, (module, function.__name__)
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    options = {name: getattr(kernel, name) for name in names}
    lines = linecache.getlines(function.__code__.co_filename)
    return _jit, (triton.JITFunction, function, lines, options)


def _jit(kind: Any, function: Any, lines: list[str], options: dict[str, Any]) -> Any:
    """Return a new Triton kernel. It is compiled from `lines`, since a notebook has no file."""
    file = function.__code__.co_filename
    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    return kind(function, **options)
