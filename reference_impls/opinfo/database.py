"""Reading torch's OpInfo database. It is private to torch, so only this module touches it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import hypothesis
import torch

from conformance.execution.isolation import isolated, seed_generators


@contextmanager
def _settings_kept() -> Iterator[None]:
    """Torch's test package freezes `torch.backends` and loads a Hypothesis profile on import."""
    profile = hypothesis.settings.get_current_profile_name()
    with torch.backends.__allow_nonbracketed_mutation():
        yield
    hypothesis.settings.load_profile(profile)


with _settings_kept():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo import core


@dataclass(frozen=True)
class Sample:
    arguments: dict[str, Any]  # `input`, then `arg1`, `arg2`... by position, then keywords
    # Maps the outputs to what the input determines, such as |U| of an SVD.
    finish: Callable[[Any], Any] | None


class Entry:
    """One operator of the database."""

    def __init__(self, info: Any) -> None:
        self._info = info
        self.name: str = info.full_name.removeprefix("torch.")
        self.is_elementwise = isinstance(info, core.UnaryUfuncInfo)
        self.bounds: tuple[float | None, float | None] = getattr(info, "domain", (None, None))
        self.has_second_order: bool = info.supports_gradgrad
        self.has_forward_mode: bool = info.supports_forward_ad
        # That wrapper would hand the operator a copy, and so hide the input's layout.
        self.takes_symmetric = info.gradcheck_wrapper is core.gradcheck_wrapper_hermitian_input
        names = info.op.__code__.co_names if isinstance(info.op, FunctionType) else ()
        self._hides_its_draws = "wrapper_set_seed" in (*names, info.gradcheck_wrapper.__name__)
        supported = info.supported_backward_dtypes("cpu")
        self.dtypes = tuple(each for each in (torch.float64, torch.float32) if each in supported)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        info = self._info
        if self._hides_its_draws:
            torch.rand((), device="cpu")  # or nobody could tell that the operator is random
        if self.takes_symmetric:
            return info.op(*args, **kwargs)
        return info.gradcheck_wrapper(info.op, *args, **kwargs)

    def samples(self, dtype: torch.dtype, device: str) -> list[Sample]:
        """Always the same ones."""
        with isolated(device, []), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            seed_generators(0, device)
            made = self._info.sample_inputs_func(
                self._info, device, dtype, True, small_inputs_only=True
            )
            return [_sample(each) for each in made]


def _sample(made: Any) -> Sample:
    positional = {f"arg{place}": each for place, each in enumerate(made.args, start=1)}
    finish = made.output_process_fn_grad
    is_identity = finish.__module__ == core.__name__
    return Sample(
        {"input": made.input, **positional, **made.kwargs}, None if is_identity else finish
    )


_DIFFERENTIABLE = [Entry(info) for info in op_db if info.supports_autograd]
ENTRIES = {entry.name: entry for entry in _DIFFERENTIABLE if entry.dtypes}
