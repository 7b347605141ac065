"""These need released packages and a pretrained model: `tox -e audit`."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("transformers") and find_spec("triton") else ["test_*.py"]
