"""Self-tests of the private interfaces of torch that only audits and comparisons rely on."""

from functools import cache

import torch
from torch.utils.checkpoint import checkpoint

from conformance.audit.callers import Callers
from conformance.audit.optimizers import around_clipping, around_steps
from conformance.audit.overwrites import SHARING_NODE
from conformance.audit.recorded_calls import RecordingErrors
from conformance.audit.samples import LateComparisons
from conformance.audit.saved_tensors import SavedTensors
from conformance.execution.private_interfaces import probe_leaf, require, require_graph_interfaces


@cache
def require_audit_interfaces() -> None:
    require_graph_interfaces()
    require(
        {
            "the recomputation of a checkpoint": _sees_recomputation,
            "a gradient that two branches share": _sees_sharing,
            "what stock operators save": _sees_saved,
            "the clipping of gradients, and the steps of an optimizer": _sees_updates,
        }
    )


def _sees_recomputation() -> bool:
    callers, are_repeats = Callers(None), []

    def layer(tensor: torch.Tensor) -> torch.Tensor:
        are_repeats.append(callers.current() is None)
        return tensor.sin()

    output = checkpoint(layer, probe_leaf(), use_reentrant=False, preserve_rng_state=False)
    return output.grad_fn._saved_self is not None and are_repeats == [False, True]


def _sees_sharing() -> bool:
    return type((probe_leaf() + probe_leaf()).grad_fn).__name__ == SHARING_NODE


def _sees_saved() -> bool:
    node, saved = probe_leaf().sin().grad_fn, SavedTensors(RecordingErrors(), LateComparisons())
    saved.note_nodes(node, "here")
    return saved.line_of(node) == "here"


def _sees_updates() -> bool:
    leaf, seen = probe_leaf(), list[object]()
    leaf.grad = leaf.detach().clone()
    with around_clipping(lambda tensors, _: seen.extend(tensors)):
        torch.nn.utils.clip_grad_norm_(leaf, 1.0)
        torch.nn.utils.clip_grad_value_(leaf, 1.0)
    with around_steps(seen.append, seen.append):
        torch.optim.SGD([leaf]).step()
    return len(seen) == 4
