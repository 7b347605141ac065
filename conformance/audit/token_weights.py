"""The weight that a step gives each token of its cross entropies, over micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from conformance.audit.step_records import BackwardRecord

_UNEQUAL = 1.1  # the ratio of two weights
_NEARLY = 0.02  # relative; bfloat16 rounds a cotangent by a fifth of this

Parts = list[tuple[int, BackwardRecord]]  # the backwards of one step, each with its rank


class _MicroBatch(NamedTuple):
    rank: int
    total: float  # of the weights of its tokens
    tokens: float
    is_mean: bool

    @property
    def weight(self) -> float:
        return abs(self.total) / self.tokens


def _by_loss(parts: Parts) -> dict[tuple[str, int], list[_MicroBatch]]:
    """Return the micro-batches of each call, apart from those that weigh each token on its own."""
    losses = defaultdict(list)
    for rank, backward in parts:
        own: dict[tuple[str, int], _MicroBatch] = {}
        for line, classes, is_mean, (total, tokens, largest) in backward.entropies:
            if tokens > 0 and abs(total) >= (1 - _NEARLY) * largest * tokens > 0:
                earlier = own.get((line, classes), _MicroBatch(rank, 0, 0, is_mean))
                own[line, classes] = earlier._replace(
                    total=earlier.total + total, tokens=earlier.tokens + tokens
                )
        for key, batch in own.items():
            losses[key].append(batch)
    return losses


def unequal_weights(parts: Parts, ranks: int) -> Iterator[tuple[str, str]]:
    """Yield the line of each cross entropy whose tokens weigh unequally, and a message."""
    for (line, _), batches in _by_loss(parts).items():
        batches.sort(key=lambda batch: batch.weight)
        light, heavy = batches[0], batches[-1]
        # A sum is as good as a mean if the script has divided it by its own count.
        is_mean = heavy.is_mean or abs(heavy.total / light.total - 1) < _NEARLY
        if is_mean and heavy.weight > _UNEQUAL * light.weight:
            on = [f" on rank {batch.rank}" if ranks > 1 else "" for batch in (heavy, light)]
            yield (
                line,
                f"In the cross entropy at {line}, a token weighs "
                f"{heavy.weight / light.weight:.3g} times as much in a micro-batch of "
                f"{heavy.tokens:.0f}{on[0]} as in one of {light.tokens:.0f}{on[1]}. For equal "
                "weights, sum the losses and divide by the tokens of the whole step.",
            )


def total_weight(parts: Parts, factor: float) -> list[str]:
    """Return a remark if the step has one cross entropy, and is not its mean over all tokens."""
    losses = _by_loss(parts)
    if len(losses) != 1:
        return []
    [((line, _), batches)] = losses.items()
    total = factor * sum(batch.total for batch in batches)
    if abs(total - 1) < _NEARLY:
        return []
    return [
        f"The weights of the tokens in the cross entropy at {line} add up to {total:.3g}, not 1."
    ]
