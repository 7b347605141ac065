"""The calls that users make."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from conformance import policy
from conformance import trial as trials
from conformance.declaration.domain import Domain, DomainFunction
from conformance.declaration.operator import Operator
from conformance.devices import kind_of, parse_device
from conformance.dtypes import parse_dtype
from conformance.errors import ConformanceError, UsageError
from conformance.execution.isolation import ONE_AT_A_TIME
from conformance.execution.launches.emulation import is_emulating
from conformance.frameworks.examples import in_torch
from conformance.frameworks.ranks.whole import driven_by_rank_zero
from conformance.inference.declare import declare
from conformance.modes import parse_modes
from conformance.profiles import DEFAULT_MEMORY_BUDGET, PROFILES
from conformance.results import CHECKS, Outcome
from conformance.search.lost_device import raise_if_lost_earlier
from conformance.search.trials import run_to_the_end

Dtypes = Iterable[torch.dtype | str] | torch.dtype | str | None
Devices = Iterable[torch.device | str] | torch.device | str | None

# Each kernel's name with what its pass did not reach. The pytest plugin takes them for its summary.
unreached_by_passes: set[tuple[str, str]] = set()


@driven_by_rank_zero
def check(
    fn: Callable[..., Any],
    /,
    *example_args: Any,
    reference: Callable[..., Any] | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dtypes: Dtypes = None,
    devices: Devices = None,
    order: int = 1,
    allow: Iterable[str] | str = (),
    profile: str = "default",
    seed: int = 0,
    domain: Domain | DomainFunction | None = None,
    name: str | None = None,
    tf32: bool = False,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    huge_offsets: bool = False,
    surrogate: Iterable[str] | bool = (),
    approximate: float | torch.dtype | None = None,
    strict: bool = False,
    time_budget: float | None = None,
    isolate: bool | None = None,
    modes: Iterable[str] | str | None = None,
) -> Outcome:
    """Check a kernel's gradients on its example call and on calls generated from it.

    Args:
        fn: A function, `Function.apply`, `torch.library` operator or `nn.Module`; what
            `from_pair` or `on_ranks` gives; or a JAX function, if the example holds JAX arrays.
        example_args: An ordinary call. Gradients are checked for the tensors that require one,
            or for all floating tensors if none does.
        reference: The same function in plain torch, or the name of a catalogue operator.
        kwargs: Keyword arguments of the example call.
        dtypes, devices: Where to check. The default is where the example is.
        order: 2 also checks the double backward, and 0 only the forward.
        allow: Checks to waive. What they find is still reported.
        profile: "quick", "default", "deep" or "large".
        seed: Fixes every generated case.
        domain: Shapes, ranges, constant inputs and option values, in place of inferred ones.
        name: What reports call the kernel.
        tf32: The kernel rounds float32 products to TF32 by design.
        memory_budget: Bytes. A case that would need more is never built.
        huge_offsets: Also try inputs whose offsets pass 2**31.
        surrogate: Inputs whose gradient is by design not the derivative, or True for all.
        approximate: The relative accuracy that a solver claims, or the dtype that it rounds to.
        strict: Any refusal fails, and no convention applies.
        time_budget: Seconds after which no further case starts. What was found is kept.
        isolate: Run in a child process, so that a crash costs one case and is named. By default
            that is done on the CPU for a kernel that may corrupt memory.
        modes: "all", or some of jvp, vmap, fake, compile, autocast and checkpoint. By default,
            those for which the kernel has a rule of its own, and a trial of autocast.
    """
    if order not in (0, 1, 2):
        raise UsageError(f"order must be 0, 1 or 2, not {order!r}")

    with ONE_AT_A_TIME:
        kernel, args, keywords, other = in_torch(fn, example_args, kwargs or {}, reference)
        operator = declare(
            kernel, args, keywords, other, domain, name, order, tf32, surrogate, approximate
        )
        assert operator.example is not None
        return check_operator(
            operator,
            dtypes=operator.example[0] if dtypes is None else dtypes,
            devices=operator.example[1] if devices is None else devices,
            allow=allow,
            profile=profile,
            seed=seed,
            memory_budget=memory_budget,
            huge_offsets=huge_offsets,
            strict=strict,
            time_budget=time_budget,
            isolate=isolate,
            modes=modes,
        )


def assert_conforms(fn: Callable[..., Any], /, *example_args: Any, **options: Any) -> Outcome:
    """`check`, which takes the same arguments, but raises ConformanceError unless it passes."""
    __tracebackhide__ = True
    outcome = check(fn, *example_args, **options)
    # No result at all means that the run's `--dtype` or `--device` left this call out.
    if outcome.results and outcome.verdict not in policy.SUCCESSFUL:
        raise ConformanceError(outcome)
    for result in outcome.results:
        unjudged = f"{result.device} {result.dtype}, which is {result.verdict}"
        unreached = result.unreached if result.verdict in policy.SUCCESSFUL else [unjudged]
        unreached_by_passes.update((result.op, text) for text in unreached)
    return outcome


def check_operator(
    operator: Operator,
    *,
    dtypes: Dtypes = None,
    devices: Devices = None,
    allow: Iterable[str] | str = (),
    profile: str = "default",
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    huge_offsets: bool = False,
    strict: bool = False,
    time_budget: float | None = None,
    isolate: bool | None = None,
    modes: Iterable[str] | str | None = None,
) -> Outcome:
    """Check a declared operator: by default in each of its dtypes, on the CPU."""
    waived = tuple(listed(allow))
    validate_options(waived, profile, seed, memory_budget, time_budget)
    places = [parse_device(each) for each in listed("cpu" if devices is None else devices)]
    kinds = [parse_dtype(each) for each in listed(operator.dtypes if dtypes is None else dtypes)]
    if not places or not kinds:
        raise UsageError(f"the list of {'dtypes' if places else 'devices'} is empty")
    if is_emulating() and "cuda" in map(kind_of, places):  # that one itself is skipped
        places.insert(0, "cpu")
    asked_modes = parse_modes(modes)
    planned = [
        trials.Trial(
            operator,
            device,
            dtype,
            profile,
            seed,
            waived,
            memory_budget,
            huge_offsets,
            strict=strict,
            time_budget=time_budget and time_budget / len(set(places)) / len(set(kinds)),
            isolate=isolate,
            modes=asked_modes,
            adds_float32=torch.float32 not in kinds,
        )
        for device in dict.fromkeys(places)
        for dtype in dict.fromkeys(kinds)
    ]
    if trials.supervisor:
        return Outcome(trials.supervisor(planned))
    raise_if_lost_earlier(planned[0])
    return Outcome([run_to_the_end(each) for each in planned])


def validate_options(
    waived: Iterable[str], profile: str, seed: int, memory_budget: int, time_budget: float | None
) -> None:
    if unknown := [name for name in waived if name not in CHECKS]:
        raise UsageError(f"allow names no check {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    if profile not in PROFILES:
        raise UsageError(f"unknown profile {profile!r}; choose from {', '.join(PROFILES)}")
    if not isinstance(seed, int):
        raise UsageError(f"seed must be an integer, not {seed!r}")
    if not isinstance(memory_budget, int | float) or memory_budget <= 0:
        raise UsageError(f"memory_budget must be a positive number of bytes, not {memory_budget!r}")
    if time_budget is not None and not (type(time_budget) in (int, float) and time_budget > 0):
        raise UsageError(f"time_budget must be a positive number of seconds, not {time_budget!r}")


def listed(values: Any) -> list[Any]:
    is_single = isinstance(values, str) or not isinstance(values, Iterable)
    return [values] if is_single else list(values)
