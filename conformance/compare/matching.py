"""Putting two runs into the same terms: the same names, and whole tensors in place of shards."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from conformance.compare.traces import Trace

Rename = Callable[[str], str]
_ARRAYS = ("unclipped", "received", "weights", "gradient", "update", "sample")


def with_whole_tensors(traces: list[Trace]) -> list[Trace]:
    """Return the traces with each distributed parameter put together.

    A rank that lacks a parameter, as a stage of a pipeline does, takes it from one that has it.
    """

    def whole(table: str, key: Any, own: Any) -> Any:
        pieces = [getattr(traces[rank], table).get(key) for rank in own.ranks]
        sums = {
            name: sum(getattr(piece, name) for piece in pieces)
            for name in _ARRAYS
            if pieces and all(getattr(piece, name, None) is not None for piece in pieces)
        }
        return replace(own, **sums)

    def joined(trace: Trace, table: str) -> dict[Any, Any]:
        entries = {key: own for each in traces for key, own in getattr(each, table).items()}
        entries |= getattr(trace, table)
        return {key: whole(table, key, own) for key, own in entries.items()}

    held = set().union(*(trace.held for trace in traces))
    return [
        replace(
            trace,
            held=held,
            parameters=joined(trace, "parameters"),
            initial=joined(trace, "initial"),
        )
        for trace in traces
    ]


def _models(trace: Trace) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in trace.initial))


def _prefix(names: Iterable[str]) -> list[str]:
    """Return the modules that lie around all of these parameters."""
    return list(commonprefix([name.split(".")[:-1] for name in names]))


def renamings(baseline: Trace, candidate: Trace) -> tuple[Rename, Rename]:
    """Return for each run the function that gives a module or a parameter its common name.

    A single model is left out of the names, and so are the wrappers that only one run has.
    """
    ours, theirs = _models(baseline), _models(candidate)
    if len(ours) > 1 or len(theirs) > 1:
        models = dict(zip(theirs, ours, strict=True)) if len(ours) == len(theirs) else {}
        return str, lambda name: ".".join(
            [models.get(first := name.split(".")[0], first), *name.split(".")[1:]]
        )
    first, second = _prefix(baseline.initial), _prefix(candidate.initial)
    shared = len(commonprefix([first[:0:-1], second[:0:-1]]))
    return _without(first[: len(first) - shared]), _without(second[: len(second) - shared])


def _without(prefix: list[str]) -> Rename:
    def rename(name: str) -> str:
        parts = name.split(".")
        is_inside_or_around = all(a == b for a, b in zip(parts, prefix, strict=False))
        return ".".join(parts[len(prefix) :]) if is_inside_or_around else name

    return rename


def renamed(trace: Trace, rename: Rename) -> Trace:
    events = [
        replace(
            event,
            key=event.key._replace(module=rename(event.key.module)),
            callers=tuple((rename(name), call) for name, call in event.callers),
        )
        for event in trace.events
    ]
    parameters = {(rename(name), step): each for (name, step), each in trace.parameters.items()}
    initial = {rename(name): weights for name, weights in trace.initial.items()}
    held = set(map(rename, trace.held))
    return replace(trace, events=events, parameters=parameters, initial=initial, held=held)
