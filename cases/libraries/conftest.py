"""Each file needs its library, and a GPU or `--emulate-cuda`: `tox -e libraries`."""

from importlib.util import find_spec

import torch

_NEEDS = {"test_liger.py": "liger_kernel", "test_fla.py": "fla"}
collect_ignore = [
    name
    for name, package in _NEEDS.items()
    if not (torch.cuda.is_available() and find_spec(package))
]
