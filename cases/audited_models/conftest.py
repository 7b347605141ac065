"""These need released packages and a pretrained model: `tox -e audit`."""

from importlib import import_module
from importlib.util import find_spec

if find_spec("transformers") and find_spec("triton"):
    import_module("cases.triton_kernels.device")  # before transformers imports Triton
else:
    collect_ignore_glob = ["test_*.py"]
