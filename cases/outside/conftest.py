"""These checks take long, and run only where the packages are installed: `tox -e outside`."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("pytorch_tabnet") else ["test_*.py"]
