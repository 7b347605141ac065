"""A case: the tensors of one call, built from its recipe."""

import torch

from conformance.declaration.draw import Label
from conformance.declaration.operator import Operator
from conformance.declaration.specs import EXTREMES, Floats
from conformance.dtypes import is_inexact
from conformance.generator import axes
from conformance.generator.floats import (
    EXAMPLE_RANGE,
    EXAMPLE_ROWS,
    NORMAL,
    ZERO_PATTERNS,
    Source,
    holds_zero,
    make_floats,
)
from conformance.generator.integers import make_integers
from conformance.generator.layouts import (
    CONTIGUOUS,
    EXACT,
    SELF_OVERLAPPING,
    Layout,
    find_layout,
    fit_values,
    layout_of,
)
from conformance.generator.outline import Outline, Slot, outline_call
from conformance.generator.recipe import Recipe, derive_seed
from conformance.trees import Tensors


class Case:
    """Raises OutsideDomain if no values satisfy the outline's specs."""

    def __init__(self, outline: Outline) -> None:
        draw, contract = outline.draw, outline.operator.contract
        self.outline = outline
        self.inputs: Tensors = {}  # contiguous, and never handed to a kernel
        self.layouts: dict[str, Layout] = {}  # the cotangents' too, once they are drawn
        # The choices that changed something: not every shape can have every layout.
        self.effective: dict[str, Label] = {
            name: label for name, label in draw.taken.items() if label != draw.axes[name].plain
        }
        self.is_guess = draw.is_guess
        self.is_extreme = False
        for slot in outline.slots.values():
            self._add(slot, EXACT if contract and contract.frees_input else CONTIGUOUS)
        if self._chosen(axes.values_axis(axes.EVERY_INPUT)) == axes.EQUAL:
            self._equalise()
        self.wrt = self.differentiable  # the inputs that require a gradient
        if axes.SUBSET in self.recipe.choices:
            self.wrt = axes.subsets(self.wrt).get(self._chosen(axes.SUBSET), self.wrt)
            if self.wrt != self.differentiable:
                self._took(axes.SUBSET)

    @property
    def recipe(self) -> Recipe:
        return self.outline.recipe

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.outline.slots.values() if slot.is_differentiable)

    def cotangents(self, outputs: Tensors) -> Tensors:
        """A cotangent for each of these outputs that the recipe uses. Always the same ones."""
        names = list(outputs)
        used = axes.subsets(names[:6]).get(str(self.recipe.choices.get(axes.USED)), names)
        if len(used) < len(names):
            self._took(axes.USED)
        pattern = self._chosen(axes.values_axis(axes.EVERY_COTANGENT)) or NORMAL
        self._took(axes.values_axis(axes.EVERY_COTANGENT))
        self.is_extreme |= pattern in EXTREMES
        cotangents = {}
        for name in used:
            output, tensor = outputs[name], axes.cotangent_of(name)
            source = Source(output.shape, derive_seed(self.recipe.seed, tensor), str(output.device))
            values = make_floats(Floats(), pattern, output.dtype, source).to(output.device)
            axis = self._first_chosen(*map(axes.layout_axis, (tensor, axes.EVERY_COTANGENT)))
            cotangents[name] = self._lay_out(tensor, values, axis, self._chosen(axis))
        return cotangents

    def describe(self) -> str:
        words = []
        for name, slot in self.outline.slots.items():
            if slot.role == "argument":
                tensor = self.inputs[name]
                is_shown = not is_inexact(slot.dtype) and 0 < tensor.numel() <= 8
                values = f" = {tensor.tolist()}" if is_shown else ""
                words.append(f"{name} {slot.shape}{self._strides(name)}{values}")
        words += [
            f"{name}{self._strides(name)}"
            for name in self.layouts
            if name not in self.inputs and self._strides(name)
        ]
        for name, value in self.outline.template.items():
            if isinstance(value, int | float | complex | str | torch.dtype):
                words.append(f"{name}={value!r}")
            elif name in self.outline.draw.axes:
                words.append(f"{name}: {self.outline.draw.taken[name]}")
        return "; ".join(words)

    def _strides(self, name: str) -> str:
        layout = self.layouts[name]
        if layout.name in (CONTIGUOUS, EXACT):
            return ""
        offset = f" offset {layout.offset}" if layout.offset else ""
        return f" strides {layout.strides}{offset}{' conjugated' if layout.conjugate else ''}"

    def _chosen(self, axis: str) -> str:
        return str(self.recipe.choices.get(axis, ""))

    def _first_chosen(self, own: str, shared: str) -> str:
        return own if own in self.recipe.choices else shared

    def _took(self, axis: str) -> None:
        if axis in self.recipe.choices:
            self.effective[axis] = self.recipe.choices[axis]

    def _lay_out(self, name: str, values: torch.Tensor, axis: str, wanted: str) -> torch.Tensor:
        self.layouts[name] = layout = find_layout(wanted, values.shape, values.dtype)
        if layout.name == self._chosen(axis):
            self._took(axis)
        return fit_values(values, layout)

    def _add(self, slot: Slot, plain_layout: str) -> None:
        draw, example = self.outline.draw, slot.spec.example
        device = "cpu" if self._stays_on_cpu(slot) else draw.device
        if draw.wants_example and example is not None and example.shape == slot.shape:
            values = example.detach().to(device, slot.dtype)
            self.inputs[slot.name] = values.resolve_conj().resolve_neg().contiguous()
            self.layouts[slot.name] = layout_of(example)
            return
        pattern, seed = self._pattern(slot)
        source = Source(slot.shape, seed, device)
        if isinstance(slot.spec, Floats):
            values = make_floats(slot.spec, pattern, slot.dtype, source)
            self.is_extreme |= pattern in EXTREMES
            if pattern in ZERO_PATTERNS and example is not None and not holds_zero(slot.spec):
                self.is_guess = True
        else:
            values = make_integers(slot.spec, pattern, source)
        axis = self._first_chosen(*map(axes.layout_axis, (slot.name, axes.EVERY_INPUT)))
        wanted = self._chosen(axis)
        allowed = axes.layouts_of(self.outline, slot)
        if wanted not in allowed or (pattern == EXAMPLE_ROWS and wanted in SELF_OVERLAPPING):
            wanted = plain_layout if CONTIGUOUS in allowed or not allowed else allowed[0]
        self.inputs[slot.name] = self._lay_out(slot.name, values.to(device), axis, wanted)

    def _stays_on_cpu(self, slot: Slot) -> bool:
        """An example on an accelerator may have some tensors on the CPU, such as lengths."""
        example, call = slot.spec.example, self.outline.operator.example
        return example is not None and example.is_cpu and call is not None and call[1] != "cpu"

    def _pattern(self, slot: Slot) -> tuple[str, int]:
        seed = derive_seed(self.recipe.seed, slot.name)
        own, shared = map(axes.values_axis, (slot.name, axes.EVERY_INPUT))
        axis = self._first_chosen(own, shared) if isinstance(slot.spec, Floats) else own
        pattern = self._chosen(axis)
        if pattern == axes.EQUAL:
            self._took(axis)
            return NORMAL, derive_seed(self.recipe.seed)
        borrowed = slot.spec.example is not None and pattern in (EXAMPLE_RANGE, EXAMPLE_ROWS)
        if borrowed or pattern in axes.patterns_of(slot):
            self._took(axis)
            return pattern, seed
        return NORMAL, seed

    def _equalise(self) -> None:
        """Tensors drawn alike still differ where they resemble different examples."""
        slots = [slot for slot in self.outline.slots.values() if slot.is_differentiable]
        for first, slot in zip(slots, slots[1:], strict=False):
            overlapping = self.layouts[slot.name].name in SELF_OVERLAPPING
            alike = (first.shape, first.dtype) == (slot.shape, slot.dtype) and all(
                getattr(first.spec, limit) == getattr(slot.spec, limit)
                for limit in ("low", "high", "transform", "pinned")
            )
            if alike and not overlapping and axes.values_axis(slot.name) not in self.effective:
                self.inputs[slot.name] = self.inputs[first.name]


def build_case(operator: Operator, recipe: Recipe, dtype: torch.dtype, device: str) -> Case:
    return Case(outline_call(operator, recipe, dtype, device))
