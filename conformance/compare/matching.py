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
    held = set().union(*(trace.held for trace in traces))
    parameters = _joined([trace.parameters for trace in traces])
    initial = _joined([trace.initial for trace in traces])
    return [
        replace(trace, held=held, parameters=parameters[rank], initial=initial[rank])
        for rank, trace in enumerate(traces)
    ]


def _joined(by_rank: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
    """Return each rank's records of parameters, with the arrays of their pieces added up."""

    def whole(key: Any, own: Any) -> Any:
        pieces = [by_rank[rank].get(key) for rank in own.ranks]
        sums = {
            name: sum(getattr(piece, name) for piece in pieces)
            for name in _ARRAYS
            if pieces and all(getattr(piece, name, None) is not None for piece in pieces)
        }
        return replace(own, **sums)

    of_any_rank = {key: own for records in by_rank for key, own in records.items()}
    return [
        {key: whole(key, own) for key, own in (of_any_rank | records).items()}
        for records in by_rank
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

        def as_in_baseline(name: str) -> str:
            model, dot, path = name.partition(".")
            return models.get(model, model) + dot + path

        return str, as_in_baseline
    first, second = _prefix(baseline.initial), _prefix(candidate.initial)
    # The innermost of those modules stay in the names, as far as both runs have them.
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
