"""The checks, in the order in which they run. Importing this does not import torch.

Each is a module of this package with a function `run(evaluation) -> CaseResult`. Beside its name
stand the names that its failures carry, which `allow`, known failures and the reports use.
"""

from conformance.modes import MODES

REGISTRY: dict[str, tuple[str, ...]] = {
    "accepts": ("forward", "gradient", "mutation", "contract"),
    "traits": ("forward", "precision"),
    "writes": ("mutation", "memory"),
    "cost": (),
    "uninitialised": ("memory",),
    "outputs": ("forward",),
    "draws": ("forward",),
    "values": (
        "forward",
        "gradient",
        "precision",
        "layout",
        "subset",
        "memory",
        "state",
        "contract",
    ),
    "other_dtype": ("forward",),
    "leaves": ("gradient",),
    "without_gradients": ("subset",),
    "replicas": ("replicas",),
    "other_oracles": ("gradient",),
    "contract": ("contract",),
    "state": ("state",),
    "second_order": ("second_order",),
    **{mode: (mode,) for mode in MODES},
}
