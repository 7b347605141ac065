"""How the corpus describes a kernel on trial."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import conformance
from cases.moving import moved
from conformance.results import Outcome

Kernel = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Subject:
    name: str
    kind: str
    reference: Kernel | None
    example: Callable[[], tuple[Any, ...]]  # an ordinary call, which aims at no fault
    options: dict[str, Any] = field(default_factory=dict)  # for `check`
    consumes_input: bool = False  # by design, so a peer's user would pass a copy

    def arguments(self, seed: int = 0) -> tuple[Any, ...]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return self.example()

    def run(self, kernel: Kernel, seed: int = 0, on: str = "cpu", **overrides: Any) -> Outcome:
        options = {"reference": self.reference, "seed": seed, **self.options, **overrides}
        kernel, example, options = moved((kernel, self.arguments(seed), options), on)
        return conformance.check(kernel, *example, **options)


@dataclass(frozen=True, kw_only=True)
class Pair(Subject):
    faulty: Kernel
    repaired: Kernel
    check: str  # the one that must catch the faulty twin
    report: str = ""  # the public report that it models, on github.com


@dataclass(frozen=True, kw_only=True)
class RightKernel(Subject):
    kernel: Kernel
    note: str = ""  # words that the outcome must hold
    is_surrogate: bool = False  # only its reference says that its gradient is meant
    fails_alone: str = ""  # the check that it truly fails at inputs that only its reference refuses


# The check that answers for each kind of fault, where that is not `gradient`.
_CHECK_OF_KIND = {
    "cotangent layout": "layout",
    "input layout": "layout",
    "precision": "precision",
    "mutation": "mutation",
    "subset": "subset",
    "uninitialised": "memory",
    "second order": "second_order",
    "state": "state",
}


def twins(
    kind: str,
    faulty: type[torch.autograd.Function],
    reference: Kernel,
    example: Callable[[], tuple[Any, ...]],
    report: str = "",
    check: str = "",
    **options: Any,
) -> Pair:
    """The pair of a faulty Function and the right one that it inherits from."""
    return Pair(
        name=re.sub("(?<=[a-z])(?=[A-Z])", "_", faulty.__name__).lower(),
        kind=kind,
        faulty=faulty.apply,
        repaired=faulty.__mro__[1].apply,  # type: ignore[attr-defined]
        reference=reference,
        example=example,
        options=options,
        check=check or _CHECK_OF_KIND.get(kind, "gradient"),
        report=report,
    )


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def uniform(*shape: int, low: float = 0.0) -> torch.Tensor:
    return (torch.rand(shape) + low).requires_grad_()


def matrix() -> tuple[torch.Tensor]:
    return (normal(4, 16),)


def two_matrices() -> tuple[torch.Tensor, ...]:
    return normal(4, 16), normal(4, 16)


def rms_norm_call(dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
    return normal(4, 16, dtype=dtype), normal(16, dtype=dtype)


def layer_norm_call() -> tuple[torch.Tensor, ...]:
    return normal(4, 16), normal(16), normal(16)


def linear_call(dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
    return normal(4, 16, dtype=dtype), normal(8, 16, dtype=dtype), normal(8, dtype=dtype)


def loss_call() -> tuple[torch.Tensor, ...]:
    return normal(6, 10), torch.randint(10, (6,))


def attention_call() -> tuple[torch.Tensor, ...]:
    return normal(2, 6, 8), normal(2, 6, 8), normal(2, 6, 8)
