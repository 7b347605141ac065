"""A case, which holds the tensors of one call, and how it is built from its recipe."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

import torch

from conformance.declaration.draw import TRAINING, Label
from conformance.declaration.operator import Operator
from conformance.declaration.specs import EXTREMES, Floats
from conformance.dtypes import is_inexact
from conformance.generator import axes
from conformance.generator.call import CallSpec, Slot, specify_call
from conformance.generator.floats import (
    EXAMPLE_RANGE,
    EXAMPLE_ROWS,
    LOSS_SCALED,
    NORMAL,
    ZERO_PATTERNS,
    Source,
    bound_of,
    holds_zero,
)
from conformance.generator.layouts import (
    CONTIGUOUS,
    EXACT,
    SELF_OVERLAPPING,
    Layout,
    find_layout,
    fit_values,
    layout_of,
)
from conformance.generator.recipe import Recipe, derive_seed
from conformance.generator.sampling import leaves_range, patterns_of, sample
from conformance.trees import Tensors

_MOST_SHOWN = 8  # a description lists the values of integer tensors up to this size
_MOST_BACK_OFF = 2.0**9
_COTANGENT = Floats()
_ALWAYS_IN_EFFECT = (*axes.MODE_AXES, axes.CONFIG)
_LAYOUT_OF_INPUTS = axes.layout_axis(axes.EVERY_INPUT)
_VALUES_OF_INPUTS = axes.values_axis(axes.EVERY_INPUT)
_LAYOUT_OF_COTANGENTS = axes.layout_axis(axes.EVERY_COTANGENT)
_VALUES_OF_COTANGENTS = axes.values_axis(axes.EVERY_COTANGENT)


class Origin(Enum):
    """How far a case is from the user's example."""

    EXAMPLE = auto()
    GENERATED = auto()
    GUESSED = auto()  # with another rank, broadcast or option than the example, or values it lacks


@dataclass
class Case:
    """The inputs of one call, and the layouts in which the kernel is to get them.

    Only `_Builder` changes a case.
    """

    call: CallSpec
    effective: dict[str, Label]  # the choices that changed something; not all suit every shape
    inputs: Tensors = field(default_factory=dict)  # contiguous, and never handed to a kernel
    wrt: tuple[str, ...] = ()  # the inputs that require a gradient
    layouts: dict[str, Layout] = field(default_factory=dict)  # of the inputs and the cotangents
    is_extreme: bool = False  # some tensor follows one of `EXTREMES`
    has_unseen_zeros: bool = False  # in an input that is one-signed in the example
    # The inputs with a sign, or a size past 1, that the example does not show.
    leaves_range: frozenset[str] = frozenset()
    cotangents: Tensors = field(default_factory=dict)  # drawn once the outputs are known

    @property
    def origin(self) -> Origin:
        draw = self.call.draw
        if draw.wants_example:
            return Origin.EXAMPLE
        has_other_values = self.has_unseen_zeros or self.leaves_range
        is_guessed = draw.has_other_rank or draw.guessed_options or has_other_values
        return Origin.GUESSED if is_guessed else Origin.GENERATED

    @property
    def recipe(self) -> Recipe:
        return self.call.recipe

    @property
    def differentiable(self) -> tuple[str, ...]:
        return self.call.differentiable

    @property
    def unmarked(self) -> list[str]:
        """Return the inputs with a gradient here that are unmarked or absent in the example."""
        roles = {name: self.effective.get(axes.role_axis(name)) for name in self.wrt}
        marked = [name for name, role in roles.items() if role == axes.VARIABLE]
        return marked + [name for name in self.wrt if name in self.call.draw.guessed_options]

    @property
    def mode(self) -> str:
        return str(self.recipe.choices.get(axes.MODE, ""))

    @property
    def is_contiguous(self) -> bool:
        return all(layout.name in (CONTIGUOUS, EXACT) for layout in self.layouts.values())

    def with_cotangents(self, outputs: Tensors) -> "Case":
        """Return the case with a cotangent for each of these outputs that the recipe uses.

        The same outputs always get the same cotangents.
        """
        case = replace(self, layouts=dict(self.layouts), effective=dict(self.effective))
        case.cotangents = _Builder(case).cotangents(outputs)
        return case

    def describe(self) -> str:
        """Return one line with the case's shapes, unusual strides and options."""
        words = []
        for name, slot in self.call.slots.items():
            if slot.role == "argument":
                tensor = self.inputs[name]
                is_shown = not is_inexact(slot.dtype) and 0 < tensor.numel() <= _MOST_SHOWN
                values = f" = {tensor.tolist()}" if is_shown else ""
                words.append(f"{name} {slot.shape}{self._strides(name)}{values}")
        words += [
            f"{name}{self._strides(name)}"
            for name in self.layouts
            if name not in self.inputs and self._strides(name)
        ]
        for name, value in self.call.template.items():
            if isinstance(value, int | float | complex | str | torch.dtype):
                words.append(f"{name}={value!r}")
            elif name in self.call.draw.axes:
                words.append(f"{name}: {self.call.draw.taken[name]}")
        if self.call.training is not None:
            words.append(f"{TRAINING}={self.call.training}")
        return "; ".join(words)

    def _strides(self, name: str) -> str:
        layout = self.layouts[name]
        if layout.name in (CONTIGUOUS, EXACT):
            return ""
        offset = f" offset {layout.offset}" if layout.offset else ""
        return f" strides {layout.strides}{offset}{' conjugated' if layout.conjugate else ''}"


def case_of(call: CallSpec) -> Case:
    """Return the case of a call, or raise `OutsideDomain` if no values satisfy its specs."""
    draw = call.draw
    effective = {
        axis: label for axis, label in draw.taken.items() if label != draw.axes[axis].plain
    }
    choices = call.recipe.choices
    effective |= {axis: label for axis, label in choices.items() if axis in _ALWAYS_IN_EFFECT}
    case = Case(call, effective)
    builder = _Builder(case)
    case.inputs, case.wrt = builder.inputs(), builder.wrt()
    return case


def build_case(operator: Operator, recipe: Recipe, dtype: torch.dtype, device: str) -> Case:
    """Return the case of a recipe, or raise `OutsideDomain` if it makes no valid call."""
    return case_of(specify_call(operator, recipe, dtype, device))


class _Builder:
    """The drawing of a new case's tensors, which also notes the choices that take effect."""

    def __init__(self, case: Case) -> None:
        self.case, self.call = case, case.call

    def inputs(self) -> Tensors:
        inputs = {name: self._input(slot) for name, slot in self.call.slots.items()}
        if self._chosen(_VALUES_OF_INPUTS) == axes.EQUAL:
            self._equalise(inputs)
        return inputs

    def wrt(self) -> tuple[str, ...]:
        """Return the names of the inputs that are to require a gradient."""
        everything = self.call.differentiable
        label = self._chosen(axes.SUBSET)
        subsets = axes.subsets(everything) if label else {}
        if label not in subsets:
            return everything
        self._note_effect(axes.SUBSET)
        return subsets[label]

    def cotangents(self, outputs: Tensors) -> Tensors:
        if recorded := self._recorded_cotangents(outputs):
            return recorded
        names = list(outputs)
        used = axes.subsets(names[: axes.MOST_VARIED_OUTPUTS]).get(self._chosen(axes.USED), names)
        if len(used) < len(names):
            self._note_effect(axes.USED)
        pattern = self._chosen(_VALUES_OF_COTANGENTS) or NORMAL
        self._note_effect(_VALUES_OF_COTANGENTS)
        self.case.is_extreme |= pattern in EXTREMES
        cotangents = {}
        for name in used:
            output, tensor = outputs[name], axes.cotangent_of(name)
            seed = derive_seed(self.call.recipe.seed, tensor)
            source = Source(output.shape, seed, str(output.device))
            values = sample(_COTANGENT, pattern, output.dtype, source).to(output.device)
            if pattern == LOSS_SCALED and output.dtype == torch.float16:
                values = values / _back_off(self.case.inputs)
            axis = self._own_or_shared(axes.layout_axis(tensor), _LAYOUT_OF_COTANGENTS)
            cotangents[name] = self._lay_out(tensor, values, axis, self._chosen(axis))
        return cotangents

    def _recorded_cotangents(self, outputs: Tensors) -> Tensors:
        """Return the cotangents that a training step gave this very call, if there are any."""
        recorded, cotangents = self.call.operator.discovered.recorded, {}
        if not (recorded and self.call.draw.wants_example):
            return {}
        for name, cotangent in recorded.cotangents.items():
            if name in outputs:
                if cotangent.shape != outputs[name].shape:  # a random kernel may return another
                    return {}
                self.case.layouts[axes.cotangent_of(name)] = layout_of(cotangent)
                cotangents[name] = cotangent.to(outputs[name]).resolve_conj().contiguous()
        return cotangents

    def _chosen(self, axis: str) -> str:
        """Return the recipe's label for this axis, or an empty string if it has none."""
        return str(self.call.recipe.choices.get(axis, ""))

    def _own_or_shared(self, own: str, shared: str) -> str:
        """Return a tensor's own axis if the recipe sets it, and else the one that all share."""
        return own if own in self.call.recipe.choices else shared

    def _note_effect(self, axis: str) -> None:
        """Note that the recipe's choice on this axis, if it has one, has taken effect."""
        if axis in self.call.recipe.choices:
            self.case.effective[axis] = self.call.recipe.choices[axis]

    def _lay_out(self, name: str, values: torch.Tensor, axis: str, wanted: str) -> torch.Tensor:
        """Record a tensor's layout, and return its values fitted to that layout."""
        self.case.layouts[name] = layout = find_layout(wanted, values.shape, values.dtype)
        if layout.name == self._chosen(axis):
            self._note_effect(axis)
        return fit_values(values, layout)

    def _input(self, slot: Slot) -> torch.Tensor:
        draw, example, contract = self.call.draw, slot.spec.example, self.call.operator.contract
        device = self.call.device_of(slot.name)
        if draw.wants_example and example is not None and example.shape == slot.shape:
            self.case.layouts[slot.name] = layout_of(example)
            return example.detach().to(device, slot.dtype).resolve_conj().resolve_neg().contiguous()
        pattern, seed = self._pattern(slot)
        values = sample(slot.spec, pattern, slot.dtype, Source(slot.shape, seed, device))
        self.case.is_extreme |= pattern in EXTREMES
        if leaves_range(slot.spec, pattern):
            self.case.leaves_range |= {slot.name}
        if isinstance(slot.spec, Floats) and pattern in ZERO_PATTERNS:
            self.case.has_unseen_zeros |= example is not None and not holds_zero(slot.spec)
        axis = self._own_or_shared(axes.layout_axis(slot.name), _LAYOUT_OF_INPUTS)
        wanted = self._chosen(axis)
        allowed = axes.layouts_of(self.call, slot)
        if wanted not in allowed or (pattern == EXAMPLE_ROWS and wanted in SELF_OVERLAPPING):
            plain = EXACT if contract and contract.frees_input else CONTIGUOUS
            wanted = plain if CONTIGUOUS in allowed or not allowed else allowed[0]
        return self._lay_out(slot.name, values.to(device), axis, wanted)

    def _pattern(self, slot: Slot) -> tuple[str, int]:
        """Return the pattern of a slot's values, and their seed."""
        seed = derive_seed(self.call.recipe.seed, slot.name)
        own = axes.values_axis(slot.name)
        axis = self._own_or_shared(own, _VALUES_OF_INPUTS) if isinstance(slot.spec, Floats) else own
        pattern = self._chosen(axis)
        if not pattern:
            return NORMAL, seed
        if pattern == axes.EQUAL:
            self._note_effect(axis)
            return NORMAL, derive_seed(self.call.recipe.seed)
        is_of_example = slot.spec.example is not None and pattern in (EXAMPLE_RANGE, EXAMPLE_ROWS)
        is_free = isinstance(slot.spec, Floats) and not slot.spec.pinned
        if is_of_example or pattern in patterns_of(slot.spec) or (is_free and bound_of(pattern)):
            self._note_effect(axis)
            return pattern, seed
        return NORMAL, seed

    def _equalise(self, inputs: Tensors) -> None:
        """Give neighbouring inputs that are alike the very same values.

        One seed is not enough, since each resembles its own example.
        """
        slots = [slot for slot in self.call.slots.values() if slot.is_differentiable]
        for first, slot in zip(slots, slots[1:], strict=False):
            overlapping = self.case.layouts[slot.name].name in SELF_OVERLAPPING
            alike = (first.shape, first.dtype) == (slot.shape, slot.dtype) and all(
                getattr(first.spec, limit) == getattr(slot.spec, limit)
                for limit in ("low", "high", "transform", "pinned")
            )
            if alike and not overlapping and axes.values_axis(slot.name) not in self.case.effective:
                inputs[slot.name] = inputs[first.name]


def _back_off(inputs: Tensors) -> float:
    """Return the divisor that leaves float16 room for a cotangent times two of the inputs.

    A gradient scaler backs off in the same way.
    """
    sized = [tensor for tensor in inputs.values() if tensor.is_floating_point() and tensor.numel()]
    peak = max((tensor.abs().nan_to_num(0, 0, 0).max().item() for tensor in sized), default=0.0)
    return min(max(peak / 2, 1.0) ** 2, _MOST_BACK_OFF)
