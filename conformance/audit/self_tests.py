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


def require_tracing_interfaces() -> None:
    """Test what a comparison relies on. This does not import the compiler, which takes long."""
    require_graph_interfaces()
    require({"the clipping of gradients": _sees_clipping})


@cache
def require_audit_interfaces() -> None:
    """Test, once, what an audit relies on."""
    require_tracing_interfaces()
    require(
        {
            "the recomputation of a checkpoint": _sees_recomputation,
            "a gradient that two branches share": _sees_sharing,
            "what stock operators save": _sees_saved,
            "the steps of an optimizer": _sees_steps,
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


def _sees_clipping() -> bool:
    leaf, seen = probe_leaf(), list[object]()
    leaf.grad = leaf.detach().clone()
    with around_clipping(lambda tensors, _: seen.extend(tensors)):
        torch.nn.utils.clip_grad_norm_(leaf, 1.0)
        torch.nn.utils.clip_grad_value_(leaf, 1.0)
    return len(seen) == 2


def _sees_steps() -> bool:
    seen: list[object] = []
    with around_steps(seen.append, seen.append):
        torch.optim.SGD([probe_leaf()]).step()
    return len(seen) == 2
