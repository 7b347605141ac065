"""From the arguments of `check` to a declaration like any in the catalogue."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from conformance.boundary import our_code
from conformance.catalogue import find_operator
from conformance.declaration.domain import Domain, DomainFunction
from conformance.declaration.draw import Draw
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats
from conformance.dtypes import ALL, dtype_name, is_inexact, roundoff
from conformance.errors import UsageError
from conformance.execution.isolation import isolated
from conformance.inference.callables import (
    argument_names,
    captured_tensors,
    default_axes,
    mirror,
    modules_of,
    name_of,
)
from conformance.inference.example import ExampleDomain
from conformance.inference.named_reference import NamedReference
from conformance.inference.probes import refine_domain

_DESCRIPTION = ("formula", "family", "framework_caveat")


@our_code()
def declare(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    reference: Callable[..., Any] | str | None,
    stated: Domain | DomainFunction | None,
    name: str | None,
    order: int,
    tf32: bool,
) -> Operator:
    _validate(fn, kwargs, reference, stated)
    modules, captured = modules_of(fn), captured_tensors(fn)
    named = (
        NamedReference(find_operator(reference), args, kwargs, fn)
        if isinstance(reference, str)
        else None
    )
    positional = named.positional if named else argument_names(len(args), [*kwargs], fn, reference)
    arguments = dict(zip(positional, args, strict=True)) | dict(kwargs)
    if not named:
        arguments |= {k: v for k, v in default_axes(fn, reference).items() if k not in arguments}
    with isolated("cpu"):
        inferred = ExampleDomain(
            arguments, modules, stated if isinstance(stated, Domain) else Domain()
        )
    dtype, device = _whereabouts(inferred)
    operator = Operator(
        name or name_of(fn),
        fn,
        domain=inferred,
        dtypes=(dtype,),
        order=order,
        positional=positional,
        promised=inferred.stated.is_complete,
        example=(dtype, device),
        modules=modules,
        bystanders=(*inferred.held, *modules_of(reference).values()),
        captured=(*captured.values(), *captured_tensors(reference).values()),
        tf32=tf32,
    )
    if named:
        described = {key: getattr(named.operator, key) for key in _DESCRIPTION}
        operator = replace(operator, lender=named.operator, **described, **named.oracles())
    elif callable(reference) and reference != fn:
        operator = replace(operator, framework=mirror(reference, modules))
    with isolated("cpu", operator.held_modules):
        if named:
            named.share_constants(inferred)
        refine_domain(inferred, operator)
    notes = [*_notes(inferred), named.note if named else ""]
    notes += [
        f"`{name}` is captured, not passed, so its gradient is not checked." for name in captured
    ]
    operator = replace(operator, notes=tuple(filter(None, notes)))
    if stated is not None and not isinstance(stated, Domain):
        return replace(operator, domain=_after_example(inferred, stated), promised=True)
    return replace(operator, domain=named.domain(inferred)) if named else operator


def _validate(fn: Any, kwargs: Any, reference: Any, stated: Any) -> None:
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
    if not (stated is None or callable(stated)):
        raise UsageError(f"domain must be a Domain, not {type(stated).__name__}")


def _after_example(inferred: ExampleDomain, stated: DomainFunction) -> DomainFunction:
    def domain(draw: Draw) -> dict[str, Any]:
        return inferred(draw) if draw.wants_example else stated(draw)

    return domain


def _whereabouts(domain: ExampleDomain) -> tuple[torch.dtype, str]:
    """The example's dtype, which is that of its coarsest variable, and its device."""
    tensors = [
        each for each in (*domain.tensors.values(), *domain.parameters) if is_inexact(each.dtype)
    ]
    if not tensors:
        raise UsageError(
            "the example has no floating-point tensor, so there is no gradient to check"
        )
    if not any(each.numel() for each in tensors):
        raise UsageError("the example is empty; give one with values in it")
    if odd := [each.dtype for each in tensors if each.dtype not in ALL]:
        raise UsageError(f"the example holds {dtype_name(odd[0])}, which cannot be checked")
    variables = [each for each in tensors if each.requires_grad or not domain.is_marked]
    leading = max(variables, key=lambda each: (roundoff(each.dtype), each.is_complex()))
    return leading.dtype, next((str(t.device) for t in tensors if not t.is_cpu), "cpu")


def _notes(domain: ExampleDomain) -> tuple[str, ...]:
    """What a better example would have had checked."""
    notes = []
    for name, tensor in domain.tensors.items():
        if name in domain.stated.domain.arguments:
            continue
        extents, spec = [extent for extent in tensor.shape if extent > 1], domain.specs.get(name)
        if len(set(extents)) < len(extents):
            notes.append(f"Equal extents of `{name}` {tuple(tensor.shape)} were varied together.")
        if isinstance(spec, Floats) and spec.low == 0 and not (spec.transform or spec.constant):
            notes.append(f"`{name}` has no negative entry in the example, so it was given none.")
        if name in domain.integers and domain.integers[name].fixes:
            notes.append(f"`{name}` looks like offsets, so it kept the example's values.")
        if name in domain.integers and domain.integers[name].is_permutation:
            notes.append(f"`{name}` is a permutation in the example, so no index was repeated.")
    return tuple(notes)
