"""Seeing whether what stock operators save is still the same when their backward reads it.

Global hooks on saved tensors would switch off autograd's own check of versions, and drop the
tensors' attributes. So the samples are taken from each new node, and kept in its `metadata`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from conformance.audit.callers import users_line
from conformance.audit.recorded_calls import RecordingErrors
from conformance.audit.samples import LateComparisons, differ, is_readable, sample
from conformance.execution import graph
from conformance.execution.dispatch import is_tracing, never_compiled
from conformance.trees import tensors_among

_KEY = "gradconform"
_SAVED = "_raw_saved_"
# An operator's by-products may be partly unwritten, and a real difference shows in its inputs too.
_BY_PRODUCT = re.compile(r"result\d|running_|philox|rng_|unused|sumexp|cum_seq")


class SavedChange(NamedTuple):
    """A saved tensor that its backward did not get as the forward had left it."""

    cause: str  # "overwrite", "checkpoint" or "hooks"
    line: str
    what: str


class _NodeNote(NamedTuple):
    line: str  # that has made the node; empty for a stock one that has saved nothing
    samples: dict[str, list[torch.Tensor | None]]  # by the name of what it has saved


@dataclass
class _Packed:
    """What a pack hook has made of a tensor, with a sample of the tensor itself."""

    packed: Any
    sample: torch.Tensor | None = None
    line: str = ""
    is_compared: bool = False


class SavedTensors:
    """The watcher of saved tensors, and the changes that it has seen."""

    def __init__(self, errors: RecordingErrors, late: LateComparisons) -> None:
        self.changes: dict[SavedChange, None] = {}
        self._errors, self._late = errors, late

    def note_nodes(self, node: Any, line: str) -> None:
        """Take samples for this node, and for those behind it that have none yet."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node is None or _KEY in _metadata(node):
                continue
            saved = _saved_by(node)
            samples = {name: [_noted(name, each) for each in saved[name]] for name in saved}
            has_saved = bool(saved) or graph.function_of(node) is not None
            _metadata(node)[_KEY] = _NodeNote(line if has_saved else "", samples)
            pending += [successor for successor, _ in node.next_functions]

    def note_function(self, forward: graph.Forward, result: Any) -> None:
        """Note the line of a Function's call, and the outputs of a reentrant checkpoint."""
        is_checkpoint = issubclass(forward.function, CheckpointFunction)
        outputs = filter(is_readable, tensors_among(result)) if is_checkpoint else ()
        line = users_line()
        for tensor in tensors_among(forward.arguments):
            self.note_nodes(graph.node_of(tensor), line)
        _metadata(forward.node)[_KEY] = _NodeNote(line, {})
        _metadata(forward.node)[_KEY, "outputs"] = [(each.shape, sample(each)) for each in outputs]

    def compare_recomputed(self, roots: list[torch.Tensor]) -> None:
        """If a reentrant checkpoint starts this backward, hold the roots against its outputs."""
        metadata = _metadata(graph.running_node())
        outputs = metadata.pop((_KEY, "outputs"), [])
        for root in filter(is_readable, roots) if outputs else ():
            if alike := [earlier for shape, earlier in outputs if shape == root.shape]:
                change = SavedChange("checkpoint", metadata[_KEY].line, "an output")
                self._late.if_true(partial(_is_none_of, alike, sample(root)), self._adder(change))

    def watch(self, node: Any, hooks: ExitStack) -> None:
        """Compare a node's samples before it runs, until `hooks` is closed."""
        note: _NodeNote | None = _metadata(node).get(_KEY)
        if note and note.samples:
            hooks.enter_context(node.register_prehook(partial(self._compare, note)))

    def line_of(self, node: Any) -> str:
        """Return the line that has made a node, if that has saved anything."""
        note: _NodeNote | None = _metadata(node).get(_KEY)
        return note.line if note else ""

    @never_compiled
    def _compare(self, note: _NodeNote, _: Any) -> None:
        with self._errors.caught():
            node = graph.running_node()
            for name, saved in _saved_by(node).items():
                for before, each in zip(note.samples.pop(name, ()), saved, strict=False):
                    if before is not None and (now := _sample_of(each)) is not None:
                        what = f"`{name}` of `{graph.node_name(node)}`"
                        change = SavedChange("overwrite", note.line, what)
                        self._late.if_different(before, now, self._adder(change))

    def _adder(self, change: SavedChange) -> Callable[[], None]:
        return partial(self.changes.setdefault, change, None)

    @contextmanager
    def through_hooks(self, is_watching: Callable[[], bool]) -> Iterator[None]:
        """Watch also what the script's own hooks pack, as those of a checkpoint do."""
        enter = saved_tensors_hooks.__enter__

        @never_compiled
        def watched_enter(hooks: saved_tensors_hooks) -> None:
            if not is_watching() or is_tracing() or graph.running_node():
                return enter(hooks)
            is_checkpoint = type(hooks).__module__ == CheckpointFunction.__module__
            pack, unpack = hooks.pack_hook, hooks.unpack_hook
            watched = partial(self._pack, pack), partial(self._unpack, unpack, is_checkpoint)
            return enter(saved_tensors_hooks(*watched))

        with mock.patch.object(saved_tensors_hooks, "__enter__", watched_enter):
            yield

    @never_compiled
    def _pack(self, pack: Callable[..., Any], tensor: torch.Tensor) -> _Packed:
        result = _Packed(None)
        with self._errors.caught():
            if is_readable(tensor):
                # Any other tensor may be a by-product, until its node shows that it is none.
                is_compared = tensor.requires_grad or tensor.dtype == torch.bool
                result = _Packed(None, sample(tensor), users_line(), is_compared)
        result.packed = pack(tensor)
        return result

    def _unpack(self, unpack: Callable[..., Any], is_checkpoint: bool, saved: _Packed) -> Any:
        tensor = unpack(saved.packed)
        with self._errors.caught():
            if saved.is_compared and saved.sample is not None and is_readable(tensor):
                cause = "checkpoint" if is_checkpoint else "hooks"
                add = self._adder(SavedChange(cause, saved.line, "a tensor"))
                dtype = None if is_checkpoint else torch.bfloat16  # hooks may narrow what they keep
                self._late.if_different(saved.sample, sample(tensor), add, dtype)
        return tensor


def _is_none_of(samples: list[torch.Tensor], other: torch.Tensor) -> bool:
    return all(differ(earlier, other) for earlier in samples)


def _metadata(node: Any) -> dict[Any, Any]:
    """Return a node's own dict. It asks the class, since the user may have set `ctx.metadata`."""
    return type(node).metadata.__get__(node)


@cache
def _saved_names(kind: Any) -> list[str]:
    """Return what a kind of stock node saves. A kernel's own are watched with its calls."""
    if hasattr(kind, "_forward_cls"):
        return []
    return [name.removeprefix(_SAVED) for name in dir(kind) if name.startswith(_SAVED)]


def _saved_by(node: Any) -> dict[str, Any]:
    """Return by name the tensors that a stock node holds, and that its backward reads."""
    saved = {}
    for name in _saved_names(node.__class__):
        if not (name.startswith("running_") and getattr(node, "_saved_training", True)):
            try:
                held = getattr(node, _SAVED + name)
            except RuntimeError:  # an earlier backward has freed it
                continue
            saved[name] = held if isinstance(held, tuple) else [held]
    return saved


def _noted(name: str, saved: Any) -> torch.Tensor | None:
    """Return a sample of a saved tensor. One that hooks have packed has its own."""
    if saved.unpack_hook is not None and isinstance(saved.data, _Packed):
        saved.data.is_compared |= not _BY_PRODUCT.search(name)
    return _sample_of(saved)


def _sample_of(saved: Any) -> torch.Tensor | None:
    tensor = saved.data if saved.unpack_hook is None else None
    return sample(tensor) if tensor is not None and is_readable(tensor) else None
