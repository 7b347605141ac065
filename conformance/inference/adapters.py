"""The kernels outside autograd that a function is or calls, and what they fix of its domain."""

from collections.abc import Callable, Iterable
from typing import Any

from conformance.errors import UsageError
from conformance.frameworks.adapter import Adapter, adapter_of
from conformance.frameworks.ranks.failures import Misplaced
from conformance.frameworks.ranks.whole import OnRanks, running
from conformance.inference.callables import referred_to
from conformance.trees import Tensors, leaves, tensors_among


def adapters_of(fn: Any, run_example: Callable[[], object]) -> tuple[Adapter, ...]:
    """An open `on_ranks` block may be reached by a way that no name shows, but a call does."""
    named = _named(fn)
    before = {each: each.calls for each in running if each not in named}
    if before:
        run_example()
    return (*dict.fromkeys(named), *(each for each in before if each.calls > before[each]))


def _named(fn: Any) -> list[Adapter]:
    return list(filter(None, map(adapter_of, [fn, *referred_to(fn).values()])))


def placed_tensors(fn: Any, args: tuple[Any, ...], tensors: Tensors) -> set[str]:
    """Those that get no further axes, since a placement counts theirs from the front."""
    whole = next((each for each in _named(fn) if isinstance(each, OnRanks)), None)
    if whole is None:
        return set()
    stated = [each for _, each in leaves((whole.inputs, whole.outputs))]
    if whole.function is not fn:
        return set(tensors) if _counts_from_front(stated) else set()
    try:
        pairs = list(zip(tensors_among(args), whole.input_placements((args, {})), strict=True))
    except Misplaced as error:
        raise UsageError(f"on_ranks does not fit the example: {error}") from None
    if _counts_from_front(each for _, each in leaves(whole.outputs)):
        return set(tensors)
    placed = {id(each) for each, placement in pairs if _counts_from_front([placement])}
    return {name for name, each in tensors.items() if id(each) in placed}


def _counts_from_front(placements: Iterable[Any]) -> bool:
    return any(each is not None and each.is_shard() and each.dim >= 0 for each in placements)
