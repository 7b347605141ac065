"""The definitions with which a script rebuilds one case: its settings, kernel and tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance.checks.evaluation import Evaluation
from conformance.declaration.specs import Floats, Sparse, assembled
from conformance.devices import autocast_dtype, has_float64, has_tf32, kind_of
from conformance.dtypes import ALL, is_inexact, roundoff, with_precision
from conformance.generator.axes import cotangent_of
from conformance.generator.layouts import CONTIGUOUS, EXACT, FAR
from conformance.generator.recipe import derive_seed
from conformance.reproducer import helpers
from conformance.reproducer.expressions import Expression, ExpressionWriter
from conformance.reproducer.literals import tensor_source
from conformance.reproducer.script import Script


def define_settings(script: Script, device: str) -> None:
    """Repeat those of torch's global settings that the user has changed."""
    lines, kind = script.definitions, kind_of(device)
    if torch.get_default_dtype() != torch.float32:
        lines.append(f"torch.set_default_dtype({torch.get_default_dtype()})")
    if torch.get_default_device().type != "cpu":
        lines.append(f"torch.set_default_device({str(torch.get_default_device())!r})")
    if has_tf32(kind) and torch.backends.cuda.matmul.fp32_precision == "tf32":
        lines.append("torch.backends.cuda.matmul.fp32_precision = 'tf32'")
    if dtype := autocast_dtype(kind):
        lines.append(f"torch.autocast({kind!r}, {dtype}).__enter__()")


@dataclass
class CaseVariables:
    """A case in a script. Making one defines the variables of the kernel and of its inputs."""

    script: Script
    evaluation: Evaluation
    wrt: Collection[str]  # the inputs that require a gradient
    is_wide: bool = False  # the tensors get the kernel's widest dtype, as for finite differences
    is_contiguous: bool = False  # the case's layouts are ignored
    has_margins: bool = False  # even a contiguous tensor lies in a buffer of NaN

    def __post_init__(self) -> None:
        self._context, self._case = self.evaluation.context, self.evaluation.case
        self.expressions = ExpressionWriter(self.script)
        self.inputs: dict[str, str] = {}  # the variable of each
        define_settings(self.script, self._context.device)
        self._define_parameters_and_buffers()
        self.kernel = self.expressions.source(self._context.operator.implementation, "kernel")
        self.argument_names = [name for name in self._case.inputs if name not in self.inputs]
        for name in self.argument_names:
            tensor = self._laid_out(name, self._case.inputs[name])
            if name in self.wrt:
                tensor += ".requires_grad_()"
            self.inputs[name] = self.script.define(name, tensor)

    def _define_parameters_and_buffers(self) -> None:
        """Define the case's own, which every copy of a module then holds in place of the user's."""
        call = self._case.call
        of_modules = [(name, table[key]) for table, key, name in call.homes]
        for name, users_tensor in [*of_modules, *call.operator.discovered.free_tensors.items()]:
            if name not in self.inputs:
                tensor = self._laid_out(name, self._case.inputs[name])
                if call.slots[name].role == "parameter":
                    frozen = "" if name in self.wrt else ", requires_grad=False"
                    tensor = f"torch.nn.Parameter({tensor}{frozen})"
                self.inputs[name] = self.script.define(name.removeprefix("self."), tensor)
            self.expressions.remember(users_tensor, self.inputs[name])

    def define_cotangents(self) -> dict[str, str]:
        """Define the cotangents, and return their variables by the names of the outputs."""
        return {
            name: self.script.define(f"grad_{name}", self._laid_out(cotangent_of(name), tensor))
            for name, tensor in self._case.cotangents.items()
        }

    def arguments(self, variables: Mapping[str, str]) -> tuple[list[Any], dict[str, Any]]:
        """Return the call's positional and keyword arguments, with variables for its tensors."""
        tensors = {name: Expression(variable) for name, variable in variables.items()}
        keywords = self._case.call.arguments(tensors)
        for name, value in keywords.items():
            if isinstance(value, Sparse):
                parts = value.pattern.indices, value.values, value.pattern.size
                assemble = self.script.helper(assembled)
                keywords[name] = Expression(self.expressions.call(assemble, parts, {}))
        return [keywords.pop(name) for name in self._context.operator.positional], keywords

    def values(self, name: str, tensor: torch.Tensor) -> str:
        """Return an expression for a contiguous copy of one of the case's tensors."""
        slot = self._case.call.slots.get(name)
        spec = slot.spec if slot else Floats()
        drawn_from = None
        if isinstance(spec, Floats) and is_inexact(tensor.dtype):
            drawn_from = derive_seed(self._case.recipe.seed, name), spec
        text = tensor_source(self.script, tensor, drawn_from)
        if self.is_wide:
            precision = self._context.widening.precision
            if precision == torch.float64 and not has_float64(self._context.device):
                text += ".cpu()"
            if tensor.dtype in ALL and roundoff(tensor.dtype) > roundoff(precision):
                text += f".to({with_precision(tensor.dtype, precision)})"
        return text

    def _laid_out(self, name: str, tensor: torch.Tensor) -> str:
        """Return an expression for a tensor with the strides and offset that the kernel got."""
        values, layout = self.values(name, tensor), self._case.layouts.get(name)
        if self.is_contiguous or layout is None or layout.name == EXACT:
            return values
        if layout.name == CONTIGUOUS and not self.has_margins:
            return values
        size = layout.storage_size(tensor.shape)
        if layout.name == FAR:  # filling its gaps would commit gigabytes
            buffer = f"torch.empty({size}, dtype={tensor.dtype}, device={str(tensor.device)!r})"
            return f"{buffer}.as_strided({list(tensor.shape)}, {layout.strides}).copy_({values})"
        conjugate = ".conj()" if layout.conjugate else ""
        offset = f", offset={layout.offset}" if layout.offset else ""
        placement = f"size={size}, strides={layout.strides}{offset}"
        return f"{self.script.helper(helpers.strided)}({values}{conjugate}, {placement}){conjugate}"
