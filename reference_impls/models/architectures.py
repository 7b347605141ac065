"""The networks that `setup_model` builds. Both take RGB images of any size."""

from collections.abc import Callable

from torch import nn

from reference_impls.layers.base import Layer
from reference_impls.models.containers import Branches, DenseLayer, Join, Sequential
from reference_impls.models.layers import (
    AveragePool,
    BatchNorm,
    Convolution,
    Identity,
    Linear,
    ReLU,
)
from reference_impls.models.sharing import tagged


def _classifier(norm: BatchNorm, classes: int) -> list[Layer]:
    return [norm, ReLU(), AveragePool(), Linear(len(norm.weight), classes)]


def resnet(depth: int, width: int, classes: int) -> Sequential:
    """`depth` pre-activation residual blocks of `width` channels."""

    def unit() -> list[Layer]:
        return [BatchNorm(width), ReLU(), Convolution(width, width)]

    blocks = [Branches(Sequential(*unit(), *unit()), Identity()) for _ in range(depth)]
    # The last shortcut reads this layer's gradient after the block's own norms have run.
    last_norm = tagged(BatchNorm(width), "last")
    return Sequential(Convolution(3, width), *blocks, *_classifier(last_norm, classes))


def densenet(depth: int, width: int, classes: int) -> Sequential:
    """One dense block of `depth` layers, each adding `width` channels."""
    block = [DenseLayer(width * (position + 1), width) for position in range(depth)]
    head = _classifier(BatchNorm(width * (depth + 1)), classes)
    return Sequential(Convolution(3, width), *block, Join(), *head)


# Each takes depth, width and the number of classes. Add an entry to make a type known by name.
ARCHITECTURES: dict[str, Callable[[int, int, int], nn.Module]] = {
    "resnet": resnet,
    "densenet": densenet,
}
