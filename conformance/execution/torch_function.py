"""A torch callable, with its options and modules, as a `Function`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from conformance.boundary import Stage, users_code
from conformance.declaration.sparse import Sparse, assembled
from conformance.devices import autocast_to
from conformance.execution.dispatch import as_plain, swap_contents
from conformance.execution.function import Function, Pullback
from conformance.execution.isolation import in_mode, reseed, seed_generators
from conformance.execution.margins import Margins
from conformance.execution.on_device import native_unless_wide, placed_for
from conformance.generator.call import CallSpec
from conformance.generator.sampling import Constraint, project
from conformance.subclasses import values_of
from conformance.trees import Tensors, output_tensors


@dataclass(frozen=True)
class Style:
    """How a kernel has to be driven."""

    leaves: bool = False  # in-place kernels refuse leaves, so by default arguments are not
    backward: bool = False  # `.backward()`, for kernels that refuse `autograd.grad`
    writes_grad: bool = True  # whether to look in its arguments' `.grad`, which is slow
    needs_graph: bool = False  # its forward raises, or differs, unless inputs require a gradient


STYLES = (Style(), Style(backward=True), Style(leaves=True), Style(leaves=True, backward=True))


class NonLeaf(torch.autograd.Function):
    """The identity. Unlike `clone` it keeps the very memory, and unlike a view it is writable."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return cotangents

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0]


class TorchFunction(Function):
    def __init__(self, fn: Callable[..., Any], call: CallSpec, style: Style = STYLES[0]) -> None:
        self.fn, self.call, self.style = fn, call, style
        self.device, self.seed = call.draw.device, call.recipe.seed
        self._has_margins = call.operator.discovered.has_margins and (
            fn is not call.operator.framework or call.operator.discovered.has_raw_reference
        )
        self.opaque_outputs: list[str] = []  # of the latest call, which leaves them out
        self._state: list[Any] = []  # the modules' tensors, as the latest call left them
        # Each call starts from the same buffers, so it must from the flags that describe them.
        self._flags: list[dict[str, Any]] = []
        self._free: list[tuple[torch.Tensor, torch.Tensor]] = []  # the user's, with its stand-in

    def __call__(self, inputs: Tensors) -> Tensors:
        if self.style.needs_graph:
            outputs = self.vjp(inputs, ())[0]
        else:
            outputs = self._forward(placed_for(self.call, inputs), None)
        return {name: each.detach() for name, each in outputs.items()}

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        wrt = self.call.differentiable if self.style.needs_graph and not wrt else wrt
        pullback = self.prepare(placed_for(self.call, inputs), wrt)
        pullback.outputs = self._forward(pullback.arguments, seed)
        # Some kernels read their parameters again in the backward.
        if self._state or self._free or self.call.training is not None:
            pullback.scopes = (self._swapped,)
        if self._has_margins:
            pullback.scopes += (self._margins,)
        return pullback.outputs, pullback

    def project(self, tensors: Tensors) -> Tensors:
        slots = self.call.slots
        return {k: project(slots[k].spec, v) if k in slots else v for k, v in tensors.items()}

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        transforms = {name: slot.spec.transform for name, slot in self.call.slots.items()}
        return {name: each for name, each in transforms.items() if isinstance(each, Constraint)}

    def prepare(self, inputs: Tensors, wrt: Sequence[str]) -> Pullback:
        """A pullback that has its arguments, and awaits its outputs."""
        sources = {name: inputs[name].requires_grad_() for name in wrt}
        pullback = Pullback(sources, {}, dict(inputs), self.device, self.style.backward)
        pullback.holders += sources.items()
        for name, source in sources.items():
            is_argument = not self.style.leaves and self.call.slots[name].role == "argument"
            if is_argument or name in self.call.operator.discovered.free_tensors:
                pullback.arguments[name] = NonLeaf.apply(source)
                if self.style.writes_grad:
                    pullback.holders.append((name, pullback.arguments[name]))
        return pullback

    def bind(self, tensors: Tensors, seed: int | None = None) -> Callable[[], Any]:
        for name, attributes in self.call.attributes.items():
            vars(tensors[name]).update({k: _copied(v) for k, v in attributes.items()})
        wrapped = self.call.operator.discovered.wraps.keys() & tensors.keys()
        tensors = tensors | {name: self.call.wrapped(name, tensors[name]) for name in wrapped}
        keywords = self.call.arguments(tensors, seed)
        for name, each in keywords.items():
            if isinstance(each, Sparse):
                with users_code(Stage.FORWARD):  # generated values may not fit the pattern
                    keywords[name] = assembled(each.pattern.indices, each.values, each.pattern.size)
        positional = [keywords.pop(name) for name in self.call.operator.positional]
        return partial(self.fn, *positional, **keywords)

    @contextmanager
    def installed(self, tensors: Tensors, seed: int | None = None) -> Iterator[None]:
        """Put these tensors in place of the user's parameters, and seed the generators."""
        self._state = [self.call.wrapped(name, tensors[name]) for _, _, name in self.call.homes]
        self._flags = [dict(vars(each)) for each in self.call.buffered]
        self._free = [
            (v, tensors[k]) for k, v in self.call.operator.discovered.free_tensors.items()
        ]
        seed = self.seed if seed is None else seed
        seed_generators(seed, self.device)
        for place, (table, key) in enumerate(self.call.operator.discovered.generators):
            reseed(table[key], (seed + 1 + place) % 2**32)
        with self._swapped():
            yield

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        originals = self._exchange(self._state)
        try:
            with in_mode(self.call.operator.held_modules, self.call.training):
                yield
        finally:
            self._state = self._exchange(originals)

    def _exchange(self, tensors: list[Any]) -> list[Any]:
        before = [table.get(key) for table, key, _ in self.call.homes]
        for (table, key, _), tensor in zip(self.call.homes, tensors, strict=True):
            table[key] = tensor
        for attributes, flags in zip(map(vars, self.call.buffered), self._flags, strict=True):
            others = dict(attributes)
            attributes.clear()
            attributes.update(flags)
            flags.clear()
            flags.update(others)
        for pair in self._free:
            swap_contents(*pair)
        return before

    def _margins(self) -> AbstractContextManager[object]:
        return Margins(self.on_allocation).active() if self._has_margins else nullcontext()

    def _autocast(self) -> AbstractContextManager[object]:
        recorded = self.call.operator.discovered.recorded
        return autocast_to(recorded.autocast if recorded else None, self.device)

    def _forward(self, tensors: Tensors, seed: int | None) -> Tensors:
        bound = self.bind(tensors, seed)
        histories = {
            k: tensors[k].grad_fn for k in self.call.operator.discovered.updated if k in tensors
        }
        with self.installed(tensors, seed), users_code(Stage.FORWARD, self.device):
            with native_unless_wide(tensors), self._autocast(), self._margins():
                result = bound()
            values = {name: values_of(each) for name, each in output_tensors(result).items()}
            outputs = {name: as_plain(each) for name, each in values.items() if each is not None}
        self.opaque_outputs = [name for name in values if name not in outputs]
        stand_ins = {id(own): stand_in for own, stand_in in self._free}
        outputs = {name: stand_ins.get(id(each), each) for name, each in outputs.items()}
        return outputs | self._updates(tensors, histories) if histories else outputs

    def _updates(self, tensors: Tensors, histories: dict[str, Any]) -> Tensors:
        """Return what the call has left in these inputs. A module may have replaced a buffer."""
        names = [name for _, _, name in self.call.homes]
        state = zip(names, self._state, strict=True)
        latest = tensors | {k: as_plain(v) for k, v in state if v is not None}
        updates = {}
        for name, history in histories.items():
            is_recorded = name not in names and latest[name].grad_fn is not history
            updates[name] = (latest[name] if is_recorded else latest[name].detach()).clone()
        return updates


def _copied(value: Any) -> Any:
    """A backward may add to an attribute such as `main_grad`, which is the user's."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
