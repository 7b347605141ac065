"""Getting the tracer into each Python process of a command, whichever launcher starts them."""

import json
import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "GRADCONFORM_COMPARE"
STARTED = "started"  # a file that any tracer makes in its folder
# Python imports the first module of this name at its start. Any other one gets its turn here.
_SITECUSTOMIZE = """\
import os, sys
ours = sys.modules.pop(__name__)
sys.path.remove(os.path.dirname(__file__))
try:
    import sitecustomize
except ModuleNotFoundError:
    sys.modules[__name__] = ours
from conformance.after_import import after_import
def trace():
    from conformance.compare.tracer import start_tracing
    start_tracing()
after_import("torch", trace)
"""


class TraceOptions(NamedTuple):
    """What the tracer is to do in one run."""

    folder: str  # for the traces
    supervisor: int  # the id of the process that waits for them
    seed: int
    emulates_cuda: bool
    compiles: bool = True  # where the script asks for that; likewise the next
    checkpoints: bool = True
    perturbation: float = 0.0  # the unit roundoff of the errors that it adds


def environment_for(options: TraceOptions, environment: dict[str, str]) -> dict[str, str]:
    """Return the environment in which Python traces a run once it has imported torch."""
    Path(options.folder, "sitecustomize.py").write_text(_SITECUSTOMIZE, encoding="utf-8")
    path = os.pathsep.join(filter(None, [options.folder, environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": path, VARIABLE: json.dumps(options)}
