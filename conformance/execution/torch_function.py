"""A torch callable, with its options and modules, as a `Function`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from conformance.boundary import Stage, users_code
from conformance.declaration.specs import Sparse, assembled
from conformance.devices import autocast_to
from conformance.execution.dispatch import as_plain
from conformance.execution.function import Function, Pullback, VjpResult
from conformance.execution.isolation import reseed, seed_generators, set_training
from conformance.execution.launches.launch_log import launching
from conformance.execution.on_device import native_unless_wide, placed_for
from conformance.execution.raw_access import Margins
from conformance.generator.axes import config_of
from conformance.generator.call import CallSpec
from conformance.subclasses import values_of
from conformance.trees import Tensors, output_tensors


@dataclass(frozen=True)
class Style:
    """How a kernel has to be called and differentiated."""

    leaves: bool = False  # in-place kernels refuse leaves, so by default arguments are not
    backward: bool = False  # use `.backward()`, for kernels that refuse `autograd.grad`
    writes_grad: bool = True  # look in its arguments' `.grad`, which is slow
    needs_graph: bool = False  # its forward raises, or differs, unless inputs require a gradient


STYLES = (Style(), Style(backward=True), Style(leaves=True), Style(leaves=True, backward=True))
_FORWARD_SHARE = 1 / 3  # of the cost of one forward and backward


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


class StandIns:
    """A context in which a case's tensors replace the user's parameters and buffers.

    It is entered for a forward and again for its backward, which finds what the forward left.
    """

    def __init__(self, call: CallSpec, tensors: Tensors) -> None:
        self._call = call
        # These two hold whichever side is not installed at the moment.
        self._tensors: list[Any] = [call.wrapped(name, tensors[name]) for _, _, name in call.homes]
        # Each call starts from the same buffers, so it must from the attributes that describe them.
        self._attributes = [dict(vars(module)) for module in call.buffered]
        self._training: dict[torch.nn.Module, bool] = {}
        # Each tensor that belongs to no module is paired with its stand-in.
        free_tensors = call.operator.discovered.free_tensors
        self.free_pairs = [(own, tensors[name]) for name, own in free_tensors.items()]

    def __enter__(self) -> None:
        self._exchange()
        self._training = set_training(self._call.training_flags)

    def __exit__(self, *error: object) -> None:
        set_training(self._training)
        self._exchange()

    def _exchange(self) -> None:
        installed = [table.get(key) for table, key, _ in self._call.homes]
        for (table, key, _), tensor in zip(self._call.homes, self._tensors, strict=True):
            table[key] = tensor
        self._tensors = installed
        for position, module in enumerate(self._call.buffered):
            attributes = vars(module)
            waiting, self._attributes[position] = self._attributes[position], dict(attributes)
            attributes.clear()
            attributes.update(waiting)
        for own, stand_in in self.free_pairs:
            # Each object then stands for the other's tensor, wherever it is referred to.
            # `torch.utils.swap_tensors` does this too, but refuses a tensor that is in a graph.
            torch._C._swap_tensor_impl(own, stand_in)

    def module_tensors(self) -> dict[str, torch.Tensor | None]:
        """Return the modules' tensors as the call left them. It may have replaced a buffer."""
        names = [name for _, _, name in self._call.homes]
        return dict(zip(names, self._tensors, strict=True))


@dataclass
class CallMeter:
    """Counts the calls into the user's code, in passes of one forward and one backward."""

    passes: float = 0.0
    kernel_calls: int = 0  # with or without a backward, and not of the reference


class TorchFunction(Function):
    """The user's kernel or reference, called with the options and modules of one `CallSpec`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        call: CallSpec,
        style: Style = STYLES[0],
        meter: CallMeter | None = None,
    ) -> None:
        self.fn, self.call, self.style, self._meter = fn, call, style, meter or CallMeter()
        self.device, self.seed, self.slots = call.draw.device, call.recipe.seed, call.slots
        self.opaque_outputs: list[str] = []  # the latest call left these out, as unreadable
        self._stand_ins: StandIns  # every backward sees the modules as the latest forward left them
        self._discovered = discovered = call.operator.discovered
        is_raw = fn is not call.operator.framework or discovered.has_raw_reference
        self._has_margins = discovered.has_margins and is_raw
        self._config = config_of(call.recipe)

    def __call__(self, inputs: Tensors) -> Tensors:
        if self.style.needs_graph:
            return super().__call__(inputs)
        self._meter.passes += _FORWARD_SHARE
        outputs = self._forward(placed_for(self.call, inputs), None)
        return {name: output.detach() for name, output in outputs.items()}

    def vjp(self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None) -> VjpResult:
        if self.style.needs_graph and not wrt:
            wrt = self.call.differentiable
        self._meter.passes += 1 if wrt else _FORWARD_SHARE
        pullback = self.prepare(placed_for(self.call, inputs), wrt)
        pullback.outputs = self._forward(pullback.arguments, seed)
        # Some kernels read their parameters again in the backward.
        if self.call.homes or self._discovered.free_tensors or self.call.training is not None:
            pullback.scopes = (lambda: self._stand_ins,)
        if self._has_margins or self._config:
            pullback.scopes += (self._margins, self._configured)
        return pullback.outputs, pullback

    def prepare(self, inputs: Tensors, wrt: Sequence[str]) -> Pullback:
        """Return a pullback that has its sources and arguments, but no outputs yet."""
        sources = {name: inputs[name].requires_grad_() for name in wrt}
        pullback = Pullback(sources, {}, dict(inputs), self.device, self.style.backward)
        pullback.holders += sources.items()
        for name, source in sources.items():
            is_argument = not self.style.leaves and self.slots[name].role == "argument"
            if is_argument or name in self._discovered.free_tensors:
                pullback.arguments[name] = NonLeaf.apply(source)
                if self.style.writes_grad:
                    pullback.holders.append((name, pullback.arguments[name]))
        return pullback

    def bind(self, tensors: Tensors, seed: int | None = None) -> Callable[[], Any]:
        """Return the callable with all its arguments filled in."""
        for name, attributes in self.call.attributes.items():
            for key, value in attributes.items():
                if isinstance(value, torch.Tensor):  # a backward may add to the user's `main_grad`
                    value = value.detach().clone()
                vars(tensors[name])[key] = value
        if wrapped := self._discovered.wraps.keys() & tensors.keys():
            tensors = tensors | {name: self.call.wrapped(name, tensors[name]) for name in wrapped}
        keywords = self.call.arguments(tensors, seed)
        for name, value in keywords.items():
            if isinstance(value, Sparse):
                pattern = value.pattern
                with users_code(Stage.FORWARD):  # generated values may not fit the pattern
                    keywords[name] = assembled(pattern.indices, value.values, pattern.size)
        positional = [keywords.pop(name) for name in self.call.operator.positional]
        return partial(self.fn, *positional, **keywords)

    def installed(self, tensors: Tensors, seed: int | None = None) -> StandIns:
        """Seed the generators, and return the context that puts these tensors in the modules."""
        self._stand_ins = StandIns(self.call, tensors)
        seed = self.seed if seed is None else seed
        seed_generators(seed, self.device)
        for number, (table, key) in enumerate(self._discovered.generators, start=1):
            reseed(table[key], (seed + number) % 2**32)
        return self._stand_ins

    def _margins(self) -> AbstractContextManager[object]:
        return Margins(self.on_allocation).active() if self._has_margins else nullcontext()

    def _configured(self) -> AbstractContextManager[object]:
        return launching(config=self._config) if self._config else nullcontext()

    def _forward(self, tensors: Tensors, seed: int | None) -> Tensors:
        """Return the outputs, and the inputs that the call updates, as plain tensors."""
        self._meter.kernel_calls += self.fn is self.call.operator.implementation
        bound = self.bind(tensors, seed)
        updated = self._discovered.updated
        histories = {name: tensors[name].grad_fn for name in updated if name in tensors}
        stand_ins, recorded = self.installed(tensors, seed), self._discovered.recorded
        with stand_ins, users_code(Stage.FORWARD, self.device):
            autocast = autocast_to(recorded.autocast if recorded else None, self.device)
            with native_unless_wide(tensors), autocast, self._margins(), self._configured():
                result = bound()
            outputs = self._readable_outputs(result)
        if stand_ins.free_pairs:  # a free tensor that was returned has its own contents again
            by_id = {id(own): stand_in for own, stand_in in stand_ins.free_pairs}
            outputs = {name: by_id.get(id(output), output) for name, output in outputs.items()}
        if histories:
            outputs |= _updates(tensors, stand_ins, histories)
        return outputs

    def _readable_outputs(self, result: Any) -> Tensors:
        outputs, self.opaque_outputs = {}, []
        for name, output in output_tensors(result).items():
            values = values_of(output)
            if values is None or values.is_meta:
                self.opaque_outputs.append(name)
            else:
                outputs[name] = as_plain(values)
        return outputs


def _updates(tensors: Tensors, stand_ins: StandIns, histories: dict[str, Any]) -> Tensors:
    """Return copies of what a call has left in the inputs that it updates.

    `histories` has the `grad_fn` that each had before. Only one that changed keeps its graph.
    """
    in_modules, updates = stand_ins.module_tensors(), {}
    for name, history in histories.items():
        replaced = in_modules.get(name)
        latest = tensors[name] if replaced is None else as_plain(replaced)
        is_recorded = name not in in_modules and latest.grad_fn is not history
        updates[name] = (latest if is_recorded else latest.detach()).clone()
    return updates
