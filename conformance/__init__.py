"""Gradient verification and conformance checks for PyTorch kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformance.api import assert_conforms as assert_conforms
    from conformance.api import check as check
    from conformance.api import check_operator as check_operator
    from conformance.audit.recording import record as record
    from conformance.declaration.domain import Domain as Domain
    from conformance.declaration.domain import Extent as Extent
    from conformance.declaration.draw import Draw as Draw
    from conformance.declaration.operator import Contract as Contract
    from conformance.declaration.operator import Operator as Operator
    from conformance.declaration.specs import Floats as Floats
    from conformance.declaration.specs import Indices as Indices
    from conformance.declaration.specs import Mask as Mask
    from conformance.declaration.specs import Offsets as Offsets
    from conformance.dropin import gradcheck as gradcheck
    from conformance.dropin import gradgradcheck as gradgradcheck
    from conformance.errors import ConformanceError as ConformanceError
    from conformance.errors import InternalError as InternalError
    from conformance.errors import UsageError as UsageError
    from conformance.execution.launches.emulation import emulate_cuda as emulate_cuda
    from conformance.frameworks.pairs import from_pair as from_pair
    from conformance.frameworks.ranks.whole import on_ranks as on_ranks

# Names load on first use, so that reading results or starting pytest does not import torch.
_HOMES = {
    "assert_conforms": "api",
    "check": "api",
    "check_operator": "api",
    "record": "audit.recording",
    "emulate_cuda": "execution.launches.emulation",
    "from_pair": "frameworks.pairs",
    "on_ranks": "frameworks.ranks.whole",
    "Domain": "declaration.domain",
    "Extent": "declaration.domain",
    "Draw": "declaration.draw",
    "Contract": "declaration.operator",
    "Operator": "declaration.operator",
    "Floats": "declaration.specs",
    "Indices": "declaration.specs",
    "Mask": "declaration.specs",
    "Offsets": "declaration.specs",
    "gradcheck": "dropin",
    "gradgradcheck": "dropin",
    "ConformanceError": "errors",
    "InternalError": "errors",
    "UsageError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return import_module("conformance.strategies")
    if name not in _HOMES:
        raise AttributeError(f"module 'conformance' has no attribute {name!r}")
    return getattr(import_module(f"conformance.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
