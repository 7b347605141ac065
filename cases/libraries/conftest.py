"""These need the libraries, and a GPU or `--emulate-cuda`: `tox -e libraries`."""

from importlib.util import find_spec

import torch

_CAN_RUN = torch.cuda.is_available() and find_spec("liger_kernel") and find_spec("fla")
collect_ignore_glob = [] if _CAN_RUN else ["test_*.py"]
