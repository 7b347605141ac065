"""Whether a reference is the same function at another rank or broadcast than the example's.

`F.rms_norm` treats an added axis as a batch, so it says what a kernel should give there.
`F.cross_entropy` moves its class axis instead, and says nothing. The experiment asks the reference
alone: it gets the same values at the example's rank, and must give the same outputs.
"""

from collections.abc import Iterator
from contextlib import suppress

import torch

from conformance.boundary import Raised
from conformance.checks.context import Context
from conformance.declaration.draw import EXAMPLE, Kind, OutsideDomain
from conformance.dtypes import roundoff
from conformance.generator.call import specify_call
from conformance.generator.case import Case
from conformance.generator.recipe import Recipe
from conformance.oracles.samples import as_wide_float
from conformance.trees import Tensors


def is_other_function(context: Context, case: Case) -> bool:
    """Return whether no call at the example's rank explains what the reference gives here."""
    if not context.operator.framework:
        return False
    reference = context.reference(case)
    with suppress(Raised, OutsideDomain):
        whole = reference.outputs(case.inputs)
        for inputs, index in _ordinary_calls(context, case):
            with suppress(Raised):
                if _agree(whole, index, reference.outputs(inputs), reference.precision):
                    return False
    return True


def _ordinary_calls(context: Context, case: Case) -> Iterator[tuple[Tensors, tuple[int, ...]]]:
    """Yield inputs of the example's ranks, each with the index of the outputs they should give."""
    axes = case.call.draw.axes
    unbroadcast = case.recipe.without(*(k for k, v in axes.items() if v.kind == Kind.BROADCAST))
    full, example = (
        specify_call(context.operator, recipe, context.dtype, context.device).slots
        for recipe in (unbroadcast, Recipe(0, EXAMPLE))
    )
    inputs = dict(case.inputs)
    for name in inputs.keys() & full.keys():
        with suppress(RuntimeError):  # a catalogue's domain may draw other extents then
            inputs[name] = inputs[name].expand(full[name].shape).contiguous()
    added = {k: v.ndim - len(example[k].shape) if k in example else 0 for k, v in inputs.items()}
    # The added axes join the first one, which also suits a loss that averages over its batch.
    yield (
        {
            k: v.flatten(0, added[k]) if added[k] > 0 else v[(None,) * -added[k]]
            for k, v in inputs.items()
        },
        (),
    )
    # The first axis need not be a batch, as in a product of two batches of matrices.
    if all(0 not in each.shape[: max(added[name], 0)] for name, each in inputs.items()):
        yield {k: v[(-1,) * added[k]] for k, v in inputs.items()}, (-1,) * max(added.values())


def _agree(whole: Tensors, index: tuple[int, ...], part: Tensors, precision: torch.dtype) -> bool:
    """Return whether the outputs, at that index, hold the same values in the same order."""
    if whole.keys() != part.keys():
        return False
    for name, expected in part.items():
        if whole[name].ndim < len(index) or 0 in whole[name].shape[: len(index)]:
            return False
        got, expected = (as_wide_float(each).flatten() for each in (whole[name][index], expected))
        if got.shape != expected.shape:
            return False
        # A reference may compute in float32 whatever it is given.
        allowed = roundoff(precision) ** (1 / 4) * expected.nan_to_num(0, 0, 0).norm()
        if (got - expected).nan_to_num(0, 0, 0).norm() > allowed:
            return False
    return True
