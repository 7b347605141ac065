"""The arguments of `check` become an `Operator`, like any in the catalogue."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from conformance.boundary import our_code
from conformance.catalogue import find_operator
from conformance.declaration.discovered import Discovered, Recorded
from conformance.declaration.domain import Domain, DomainFunction
from conformance.declaration.draw import Draw
from conformance.declaration.operator import Operator
from conformance.errors import UsageError
from conformance.execution.collectives import NEEDS_RANKS
from conformance.execution.isolation import SavedState, isolated
from conformance.execution.on_device import on_device
from conformance.frameworks.adapter import adapter_of
from conformance.inference.callables import (
    argument_names,
    captured_tensors,
    default_axes,
    holders_of,
    modules_of,
    name_of,
)
from conformance.inference.example import ExampleDomain
from conformance.inference.example_run import ExampleRun, with_lazy_modules_initialised
from conformance.inference.example_tensors import ExampleTensors, marks_gradients
from conformance.inference.probes import refine_specs
from conformance.inference.references import NamedReference, sharing_parameters
from conformance.inference.shapes import sharded_from_front
from conformance.subclasses import is_wrapper


@our_code()
def declare(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    reference: Callable[..., Any] | str | None = None,
    domain: Domain | DomainFunction | None = None,
    name: str | None = None,
    order: int = 1,
    tf32: bool = False,
    surrogate: Iterable[str] | bool = (),
    approximate: float | torch.dtype | None = None,
    recorded: Recorded | None = None,
) -> Operator:
    """Return the operator for the example `fn(*args, **kwargs)`.

    `recorded` is given if a training step made that call. The rest are arguments of `check`.
    """
    _validate(fn, kwargs, reference, domain, order, approximate)
    declared: dict[str, Any] = {
        "order": order,
        "tf32": tf32,
        "surrogate": _surrogate_names(surrogate),
        "approximate": approximate,
    }
    fn = with_lazy_modules_initialised(fn, args, kwargs)
    if callable(reference):
        reference = with_lazy_modules_initialised(reference, args, kwargs)

    if isinstance(reference, str):
        named = NamedReference(find_operator(reference), args, kwargs, fn)
        positional, defaults = named.positional, {}
    else:
        named, defaults = None, default_axes(fn, reference)
        positional = argument_names(len(args), [*kwargs], fn, reference)
    arguments = dict(zip(positional, args, strict=True)) | dict(kwargs)
    arguments |= {option: axis for option, axis in defaults.items() if option not in arguments}

    modules = modules_of(fn)
    stated = domain if isinstance(domain, Domain) else Domain()
    domain_function = None if isinstance(domain, Domain) else domain
    with isolated("cpu"):
        example = _read_example(arguments, modules, stated, is_recorded=recorded is not None)
        inferred = ExampleDomain(example, stated, sharded_from_front(fn, args, example.tensors))
    if domain_function is None:
        inferred.vary_options(fn, named.operator.implementation if named else reference)
    run = ExampleRun(fn, args, kwargs, needs_parameters=not example.floating)
    if run.largest_group > 1:
        raise UsageError(NEEDS_RANKS)
    dtype, device = example.dtype_and_device(run.parameters)

    keywords = {"domain": domain, "name": name, "recorded": recorded, **declared}
    discovered = Discovered(
        redeclare=partial(declare, fn, args, kwargs, reference, **keywords),
        recorded=recorded,
        named_reference=named.operator if named else None,
        other_modules=(*example.modules, *modules_of(reference).values()),
        captured=(*captured_tensors(fn), *captured_tensors(reference)),
        adapters=run.adapters,
        calls_collectives=run.largest_group > 0,
        parameter_specs=inferred.stated.parameter_specs,
        unvaried=tuple(inferred.options.unvaried),
        opaque={key: tensor for key, tensor in example.opaque.items() if not is_wrapper(tensor)},
        wraps=example.wraps,
    )
    operator = Operator(
        name or name_of(fn),
        fn,
        domain=inferred,
        dtypes=(dtype,),
        positional=positional,
        promised=inferred.stated.is_complete,
        example=(dtype, device),
        modules=modules,
        discovered=discovered,
        **declared,
    )
    if named:
        operator = replace(operator, **named.operator_fields())
    elif callable(reference) and reference != fn:
        operator = replace(operator, framework=sharing_parameters(reference, modules))

    with (
        isolated(device, operator.held_modules),
        on_device(device),
        SavedState(holders=holders_of(fn, reference)),
    ):
        if named:
            named.share_constants(example)
        refine_specs(example, operator)
    operator = replace(operator, notes=(*inferred.notes(), *(named.notes() if named else ())))
    if domain_function is not None:
        return replace(operator, domain=_with_example(domain_function, inferred), promised=True)
    return replace(operator, domain=named.domain(inferred)) if named else operator


def _read_example(
    arguments: dict[str, Any],
    modules: Mapping[str, torch.nn.Module],
    stated: Domain,
    is_recorded: bool,
) -> ExampleTensors:
    """Return the example's tensors. A recorded call is taken more literally than a written one."""
    if is_recorded:
        # A training step shows exactly which inputs take a gradient, and which signs they have.
        example = ExampleTensors(arguments, modules, is_marked=True)
        example.pin_positive_constants()
    else:
        example = ExampleTensors(arguments, modules, is_marked=marks_gradients(arguments))
        example.allow_other_signs_and_gradients(stated)
    return example


def _with_example(stated: DomainFunction, inferred: ExampleDomain) -> DomainFunction:
    """Return the user's domain function, extended so that it can also give the example."""

    def domain(draw: Draw) -> dict[str, Any]:
        return inferred(draw) if draw.wants_example else stated(draw)

    return domain


def _surrogate_names(given: Any) -> tuple[str, ...] | Literal[True]:
    if isinstance(given, bool):
        return True if given else ()
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"surrogate must be True or names of tensors, not {given!r:.60}")
    return names


def _validate(
    fn: Any, kwargs: Any, reference: Any, domain: Any, order: int, approximate: Any
) -> None:
    for role, given in (("kernel", fn), ("reference", reference)):
        if isinstance(given, type) and issubclass(given, torch.autograd.Function | torch.nn.Module):
            instead = "()" if issubclass(given, torch.nn.Module) else ".apply"
            raise UsageError(f"the {role} is a class; pass {given.__name__}{instead}")
    if not callable(fn):
        raise UsageError(f"the kernel must be callable, not {type(fn).__name__}")
    if not (reference is None or isinstance(reference, str) or callable(reference)):
        raise UsageError(f"reference must be a function or a name, not {type(reference).__name__}")
    if not isinstance(kwargs, Mapping):
        raise UsageError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    if not (domain is None or callable(domain)):
        raise UsageError(f"domain must be a Domain, not {type(domain).__name__}")
    if order == 0 and reference is None:
        raise UsageError("order=0 checks the forward against a reference, so give `reference=`")
    adapter = adapter_of(fn)
    if order == 2 and adapter and not adapter.has_double_backward:
        raise UsageError("order=2 cannot be checked through from_pair or on_ranks")
    is_fraction = isinstance(approximate, float) and 0 < approximate < 1
    is_dtype = isinstance(approximate, torch.dtype) and approximate.is_floating_point
    if not (approximate is None or is_fraction or is_dtype):
        raise UsageError(
            f"approximate must be between 0 and 1, or a floating dtype, not {approximate!r:.60}"
        )
