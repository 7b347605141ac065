"""From the arguments of `check` to a declaration like any in the catalogue."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from conformance.boundary import our_code
from conformance.catalogue import find_operator
from conformance.declaration.discovered import Discovered, Recorded
from conformance.declaration.domain import Domain, DomainFunction
from conformance.declaration.draw import TRAINING, Draw
from conformance.declaration.operator import Operator
from conformance.declaration.sparse import LAYOUTS, Sparse
from conformance.declaration.specs import Floats, Offsets
from conformance.devices import device_among
from conformance.dtypes import ALL, dtype_name, is_float8, is_inexact, roundoff
from conformance.errors import UsageError
from conformance.execution.collectives import NEEDS_RANKS, largest_group
from conformance.execution.isolation import bindings_kept, isolated
from conformance.execution.on_device import on_device
from conformance.execution.touched import Touched
from conformance.frameworks.adapter import adapter_of
from conformance.frameworks.arrays import TORCH, libraries_among
from conformance.inference.adapters import adapters_of, placed_tensors
from conformance.inference.callables import (
    argument_names,
    captured_tensors,
    default_axes,
    holders_of,
    mirror,
    modules_of,
    name_of,
)
from conformance.inference.example import ExampleDomain
from conformance.inference.named_reference import NamedReference
from conformance.inference.options import Options, guess_options, reads_training
from conformance.inference.probes import refine_domain
from conformance.inference.trial_call import both_ways_once, forward_once, initialised
from conformance.subclasses import is_opaque, is_wrapper
from conformance.trees import tensors_among

_DESCRIPTION = ("formula", "family", "framework_caveat")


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
    _validate(fn, kwargs, reference, domain)
    if order == 0 and reference is None:
        raise UsageError("order=0 checks the forward against a reference, so give `reference=`")
    if order == 2 and (adapter := adapter_of(fn)) and not adapter.has_double_backward:
        raise UsageError("order=2 cannot be checked through from_pair or on_ranks")
    surrogates = _surrogates(surrogate)
    options: dict[str, Any] = {
        "order": order,
        "tf32": tf32,
        "surrogate": surrogates,
        "approximate": _accuracy(approximate),
    }
    fn = initialised(fn, args, kwargs)
    reference = initialised(reference, args, kwargs) if callable(reference) else reference
    modules, named = modules_of(fn), None
    if isinstance(reference, str):
        named = NamedReference(find_operator(reference), args, kwargs, fn)
    positional = named.positional if named else argument_names(len(args), [*kwargs], fn, reference)
    arguments = dict(zip(positional, args, strict=True)) | dict(kwargs)
    arguments = _with_sparse_values(arguments, bool(recorded))
    if not named:
        arguments |= {k: v for k, v in default_axes(fn, reference).items() if k not in arguments}
    with isolated("cpu"):
        stated = domain if isinstance(domain, Domain) else Domain()
        inferred = ExampleDomain(arguments, modules, stated, bool(recorded))
    inferred.placed |= placed_tensors(fn, args, inferred.tensors)
    if domain is None or isinstance(domain, Domain):
        other = named.operator.implementation if named else reference
        inferred.options = _options(fn, other, inferred)
    dtype, device = _whereabouts(inferred, partial(forward_once, fn, args, kwargs))
    ranks = largest_group(partial(both_ways_once, fn, args, kwargs))
    if ranks > 1:
        raise UsageError(NEEDS_RANKS)
    discovered = Discovered(
        recorded=recorded,
        named_reference=named.operator if named else None,
        opaque={k: v for k, v in inferred.opaque.items() if not is_wrapper(v)},
        wraps=inferred.wraps,
        calls_collectives=bool(ranks),
        other_modules=(*inferred.held, *modules_of(reference).values()),
        captured=(*captured_tensors(fn).values(), *captured_tensors(reference).values()),
        unvaried=tuple(inferred.options.unvaried),
        parameter_specs=inferred.stated.parameter_specs,
        adapters=adapters_of(fn, partial(forward_once, fn, args, kwargs)),
        redeclare=partial(
            declare,
            fn,
            args,
            kwargs,
            reference,
            domain=domain,
            name=name,
            recorded=recorded,
            **options,
        ),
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
        **options,
    )
    if named:
        described = {key: getattr(named.operator, key) for key in _DESCRIPTION}
        operator = replace(operator, **described, **named.oracles())
    elif callable(reference) and reference != fn:
        operator = replace(operator, framework=mirror(reference, modules))
    with (
        isolated(device, operator.held_modules),
        on_device(device),
        bindings_kept(holders_of(fn, reference)),
    ):
        if named:
            named.share_constants(inferred)
        refine_domain(inferred, operator)
    notes = [*_notes(inferred), named.note if named else ""]
    operator = replace(operator, notes=tuple(filter(None, notes)))
    if domain is not None and not isinstance(domain, Domain):
        return replace(operator, domain=_after_example(inferred, domain), promised=True)
    return replace(operator, domain=named.domain(inferred)) if named else operator


def _with_sparse_values(arguments: dict[str, Any], is_recorded: bool) -> dict[str, Any]:
    """A sparse constant is passed on as it is."""
    tensors = [each for each in tensors_among(arguments) if not is_opaque(each)]
    is_marked = is_recorded or any(each.requires_grad for each in tensors)
    return {
        name: Sparse.of(each)
        if torch.is_tensor(each)
        and not is_opaque(each)
        and each.layout in LAYOUTS
        and (each.requires_grad or not is_marked)
        else each
        for name, each in arguments.items()
    }


def _options(fn: Any, reference: Any, domain: ExampleDomain) -> Options:
    stated, arguments = domain.stated.domain.arguments, domain.arguments
    sizes = [name for name, value in arguments.items() if domain.repeats_extents(name, value)]
    specs = [*domain.offsets.values(), *(e for e in stated.values() if isinstance(e, Offsets))]
    lengths = [name for each in specs for name in each.longest_names]
    options = guess_options(fn, reference, arguments, {*stated, *sizes, *lengths})
    # A reference that is a plain function has one mode written into it.
    follows = reference is None or isinstance(reference, torch.nn.Module)
    if follows and TRAINING not in stated and reads_training(domain.held):
        options.values[TRAINING] = [domain.held[0].training, not domain.held[0].training]
    return options


def _surrogates(given: Any) -> tuple[str, ...] | Literal[True]:
    if isinstance(given, bool):
        return True if given else ()
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(each, str) for each in names):
        raise UsageError(f"surrogate must be True or names of tensors, not {given!r:.60}")
    return names


def _accuracy(given: Any) -> float | torch.dtype | None:
    is_share = isinstance(given, float) and 0 < given < 1
    if not (
        given is None or is_share or (isinstance(given, torch.dtype) and given.is_floating_point)
    ):
        raise UsageError(
            f"approximate must be between 0 and 1, or a floating dtype, not {given!r:.60}"
        )
    return given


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


def _whereabouts(domain: ExampleDomain, run: Callable[[], Touched]) -> tuple[torch.dtype, str]:
    """The example's dtype, which is that of its coarsest variable, and its device."""
    given = (*domain.tensors.values(), *domain.parameters)
    tensors = [each for each in given if is_inexact(each.dtype) and not is_float8(each.dtype)]
    # With only indices for arguments, the parameters may still be reached some other way.
    tensors = tensors or [each for each in run().tensors.values() if each.requires_grad]
    if not tensors and (foreign := libraries_among(domain.arguments) - {TORCH}):
        raise UsageError(
            f"the example holds arrays of {min(foreign)}, which has no autograd; "
            "give check the very function that conformance.from_pair returns"
        )
    if not tensors and domain.opaque:
        name, tensor = next(iter(domain.opaque.items()))
        raise UsageError(
            f"`{name}` is a {type(tensor).__name__}, whose values cannot be varied, and there is "
            "no other tensor; check a function that makes it from a plain one"
        )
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
    return leading.dtype, device_among(tensors)


def _notes(domain: ExampleDomain) -> tuple[str, ...]:
    """What a better example would have had checked."""
    notes = []
    for name in domain.tensors:
        if name in domain.stated.domain.arguments:
            continue
        spec = domain.specs.get(name)
        if type(spec) is Floats and spec.low == 0 and not (spec.transform or spec.constant):
            notes.append(f"`{name}` has no negative entry in the example, so it was given none.")
        if name in domain.integers and domain.integers[name].fixes and name not in domain.offsets:
            notes.append(f"`{name}` looks like offsets, so it kept the example's values.")
        if name in domain.integers and domain.integers[name].is_permutation:
            notes.append(f"`{name}` is a permutation in the example, so no index was repeated.")
    return tuple(notes)
