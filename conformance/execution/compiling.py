"""Compiling a kernel without a word, and without the user's caches."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from conformance.execution.dispatch import compiled_or_refused


@contextmanager
def compiling_apart() -> Iterator[None]:
    """No graph is taken from disk, where it would outlive the repair of a backward.

    Built code is named by its content, so it is kept, beside torch's default folder.
    """
    from torch._functorch import config  # these take seconds to import
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folder = {"TORCHINDUCTOR_CACHE_DIR": f"{default_cache_dir()}_gradconform"}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, folder))
        stack.enter_context(config.patch(enable_autograd_cache=False))
        stack.enter_context(compiled_or_refused())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield
