"""The arguments of `check` become an `Operator`, like any in the catalogue."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from conformance.boundary import Raised, Stage, our_code, users_code
from conformance.catalogue import find_operator
from conformance.declaration.domain import Domain, DomainFunction
from conformance.declaration.draw import Draw
from conformance.declaration.operator import Discovered, Operator, Recorded
from conformance.devices import device_among
from conformance.dtypes import is_inexact
from conformance.errors import UsageError, one_line
from conformance.execution.collectives import NEEDS_RANKS, has_ranks, largest_group
from conformance.execution.function import Pullback, snapshot
from conformance.execution.graph import leaves_behind
from conformance.execution.isolation import SavedState, isolated, seed_generators
from conformance.execution.on_device import on_device
from conformance.execution.touched import state_of, touched_by
from conformance.frameworks.adapter import Arguments, adapter_of
from conformance.frameworks.ranks.whole import open_blocks
from conformance.inference.callables import (
    adapters_named_by,
    argument_names,
    captured_tensors,
    default_axes,
    holders_of,
    modules_of,
    name_of,
)
from conformance.inference.example import ExampleDomain
from conformance.inference.example_tensors import ExampleTensors, marks_gradients
from conformance.inference.references import NamedReference, refine_specs, sharing_parameters
from conformance.inference.shapes import sharded_from_front
from conformance.subclasses import is_opaque, is_wrapper
from conformance.trees import Tensors, leaves, map_leaves, output_tensors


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
    call = args, dict(kwargs)
    fn = _with_lazy_modules_initialised(fn, call)
    if callable(reference):
        reference = _with_lazy_modules_initialised(reference, call)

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
        example = ExampleTensors(arguments, modules, stated, is_recorded=recorded is not None)
        inferred = ExampleDomain(example, stated, sharded_from_front(fn, args, example.tensors))
    if domain_function is None:
        inferred.vary_options(fn, named.operator.implementation if named else reference)
    run = _ExampleRun(fn, call, needs_parameters=not example.floating)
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
    notes = [*(() if domain_function else inferred.notes()), *(named.notes() if named else ())]
    operator = replace(operator, notes=tuple(notes))
    if domain_function is None:
        return replace(operator, domain=named.domain(inferred)) if named else operator

    def stated_or_example(draw: Draw) -> dict[str, Any]:
        return inferred(draw) if draw.wants_example else domain_function(draw)

    return replace(operator, domain=stated_or_example, promised=True)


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


class _ExampleRun:
    """What only a call of the kernel can show. One call is made, if any of this is in doubt."""

    def __init__(self, fn: Any, call: Arguments, needs_parameters: bool) -> None:
        self.parameters: list[torch.Tensor] = []  # those that the call reached, by whatever way
        self.largest_group = 0  # the most ranks in one of its collectives
        named = adapters_named_by(fn)
        # The kernel may reach an open `on_ranks` block by a way that no name shows.
        calls_before = {block: block.calls for block in open_blocks if block not in named}
        if has_ranks():  # a collective may be in the backward alone
            self.largest_group = largest_group(lambda: self._run(fn, call, True))
        elif needs_parameters or calls_before:
            self._run(fn, call, False)
        called = [block for block, calls in calls_before.items() if block.calls > calls]
        self.adapters = (*named, *called)

    def _run(self, fn: Any, call: Arguments, with_backward: bool) -> None:
        def run() -> Tensors:
            outputs = _call_on_copies(fn, call, is_tracked=with_backward)
            if with_backward:
                sources = {str(id(leaf)): leaf for leaf in leaves_behind(outputs.values())}
                with suppress(Raised):
                    Pullback(sources, outputs)(snapshot(outputs))
            return outputs

        with isolated(_device_of(fn, call)):
            touched = touched_by(run, {}, ())
        self.parameters = [tensor for tensor in touched.tensors.values() if tensor.requires_grad]


def _with_lazy_modules_initialised(fn: Any, call: Arguments) -> Any:
    """Return `fn` with its lazy modules shaped by the example. A module is copied first."""
    passed = [leaf for _, leaf in leaves(call) if isinstance(leaf, torch.nn.Module)]
    state = [tensor for root in (*modules_of(fn).values(), *passed) for tensor in state_of(root)]
    if not any(map(torch.nn.parameter.is_lazy, state)):
        return fn
    if isinstance(getattr(fn, "__self__", fn), torch.nn.Module):
        fn = copy.deepcopy(fn)
    device = _device_of(fn, call)
    try:
        with isolated(device):
            seed_generators(0, device)
            _call_on_copies(fn, call, is_tracked=False)
    except Raised as raised:
        error = one_line(raised.error)
        raise UsageError(f"the lazy module raises on the example: {error}") from raised.error
    return fn


def _device_of(fn: Any, call: Arguments) -> str:
    given = [leaf for _, leaf in leaves((call, modules_of(fn)))]
    given = [leaf for leaf in given if not (torch.is_tensor(leaf) and is_wrapper(leaf))]
    modules = [leaf for leaf in given if isinstance(leaf, torch.nn.Module)]
    given += [tensor for module in modules for tensor in state_of(module)]
    return device_among(leaf for leaf in given if not getattr(leaf, "is_meta", False))


def _call_on_copies(fn: Any, call: Arguments, is_tracked: bool) -> Tensors:
    is_marked = marks_gradients(call)

    def copied(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or is_opaque(leaf):
            return leaf
        is_variable = leaf.requires_grad if is_marked else is_inexact(leaf.dtype)
        return leaf.detach().requires_grad_(is_tracked and is_variable).clone()

    args, kwargs = map_leaves(copied, call)
    with users_code(Stage.FORWARD):
        return output_tensors(fn(*args, **kwargs))
