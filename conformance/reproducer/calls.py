"""The steps that build one case's tensors, and run the kernel forward and backward on them."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from conformance.checks.evaluation import Evaluation
from conformance.declaration.sparse import Sparse, assembled
from conformance.declaration.specs import Floats
from conformance.devices import autocast_dtype, has_float64, has_tf32, kind_of
from conformance.dtypes import ALL, is_inexact, roundoff, with_precision
from conformance.execution.isolation import generator_state, seed_generators
from conformance.execution.wide_run import promoted
from conformance.execution.wrapping import Wrapping, on_tensors
from conformance.generator.axes import cotangent_of
from conformance.generator.layouts import CONTIGUOUS, EXACT, FAR
from conformance.generator.recipe import derive_seed
from conformance.reproducer import helpers
from conformance.reproducer.literals import tensor_source
from conformance.reproducer.script import Script
from conformance.reproducer.values import Code, Values


@dataclass
class Variables:
    """The variables of one call, by the names that the engine has for its tensors."""

    inputs: dict[str, str]  # where gradients are taken
    arguments: dict[str, str]  # what the kernel is handed
    result: str = ""
    cotangents: dict[str, str] = field(default_factory=dict)


class Writer:
    """`is_wide` runs the case as the numerical oracle did: contiguous, and in a wider dtype."""

    def __init__(
        self,
        script: Script,
        evaluation: Evaluation,
        *,
        is_wide: bool = False,
        is_dense: bool = False,
        has_margins: bool = False,
        wrapping: Wrapping | None = None,
    ) -> None:
        self.script, self.evaluation = script, evaluation
        self.context, self.case, self.seen = evaluation.context, evaluation.case, evaluation.seen
        self.values = Values(script)
        self.style = self.context.style
        self._is_wide, self._is_dense, self._has_margins = is_wide, is_dense or is_wide, has_margins
        self.wrt = list(self.case.differentiable if is_wide and not is_dense else self.case.wrt)
        self._shared: dict[str, str] = {}
        self.state: dict[str, str] = {}  # the variables of parameters and buffers
        self._write_settings()
        self._write_state()
        self._kernel = self.values.source(self.context.operator.implementation, "kernel")
        if wrapping:
            self._wrap(wrapping)
        self._seeding = self._seeding_lines()

    def _wrap(self, wrapping: Wrapping) -> None:
        self.script.helper(on_tensors)
        wrapper, options = self.script.helper(wrapping.wrapper), wrapping.options
        text = self.values.call(wrapper, [Code(self._kernel), *options], {})
        self._kernel = self.script.define("wrapped", text)
        self.style = replace(self.style, backward=self.style.backward or wrapping.uses_backward)

    def literal(self, name: str, tensor: torch.Tensor) -> str:
        if name in self._shared:
            return f"{self._shared[name]}.clone()"
        slot = self.case.call.slots.get(name)
        spec = slot.spec if slot else Floats()
        is_drawn = isinstance(spec, Floats) and is_inexact(tensor.dtype)
        origin: Any = (derive_seed(self.case.recipe.seed, name), spec) if is_drawn else None
        text = tensor_source(self.script, tensor, origin)
        precision = self.context.kernel_precision
        if self._is_wide and precision == torch.float64 and not has_float64(self.context.device):
            text += ".cpu()"
        if self._is_wide and tensor.dtype in ALL and roundoff(tensor.dtype) > roundoff(precision):
            text += f".to({with_precision(tensor.dtype, precision)})"
        return text

    def share(self) -> None:
        """Write the values once, for a script with several calls."""
        named = {k: v for k, v in self.case.inputs.items() if k not in self.state}
        named |= {cotangent_of(name): each for name, each in self.case.cotangents.items()}
        for name, tensor in named.items():
            hint = f"{name.replace(cotangent_of(''), 'grad_')}_values"
            self._shared[name] = self.script.assign(hint, self.literal(name, tensor))
        self.script.step("")

    def placed(self, name: str, tensor: torch.Tensor, text: str = "") -> str:
        """An expression for a fresh tensor, laid out as the kernel got it."""
        text, layout = text or self.literal(name, tensor), self.case.layouts.get(name)
        if self._is_dense or layout is None or layout.name == EXACT:
            return text
        if layout.name == CONTIGUOUS and not self._has_margins:
            return text
        size, conjugated = layout.storage_size(tensor.shape), ".conj()" * layout.conjugate
        if layout.name == FAR:  # filling its gaps would commit gigabytes
            buffer = f"torch.empty({size}, dtype={tensor.dtype}, device={str(tensor.device)!r})"
            return f"{buffer}.as_strided({list(tensor.shape)}, {layout.strides}).copy_({text})"
        text = text.removesuffix(".clone()") + conjugated
        offset = f", offset={layout.offset}" if layout.offset else ""
        strided = self.script.helper(helpers.strided)
        return f"{strided}({text}, size={size}, strides={layout.strides}{offset}){conjugated}"

    def _write_settings(self) -> None:
        lines, kind = self.script.definitions, torch.device(self.context.device).type
        if torch.get_default_dtype() != torch.float32:
            lines.append(f"torch.set_default_dtype({torch.get_default_dtype()})")
        if torch.get_default_device().type != "cpu":
            lines.append(f"torch.set_default_device({str(torch.get_default_device())!r})")
        if has_tf32(kind) and torch.backends.cuda.matmul.fp32_precision == "tf32":
            lines.append("torch.backends.cuda.matmul.fp32_precision = 'tf32'")
        if self._is_wide and self.context.kernel_promotes:
            begin = self.script.helper(helpers.promote_from_here_on)
            rule = self.script.helper(promoted)
            self.script.step(f"{begin}({rule})  # the kernel holds float32 tensors of its own")
        if cast := autocast_dtype(kind):
            lines.append(f"torch.autocast({kind!r}, {cast}).__enter__()")

    def _write_state(self) -> None:
        """The case's parameters and buffers stand in for the modules' own."""
        held = [(name, table[key]) for table, key, name in self.case.call.homes]
        for name, tensor in [*held, *self.context.operator.discovered.free_tensors.items()]:
            if name not in self.state:
                text = self.placed(name, self.case.inputs[name])
                if self.case.call.slots[name].role == "parameter":
                    frozen = "" if name in self.wrt else ", requires_grad=False"
                    text = f"torch.nn.Parameter({text}{frozen})"
                self.state[name] = self.script.define(name.removeprefix("self."), text)
            self.values.remember(tensor, self.state[name])

    def _seeding_lines(self) -> list[str]:
        seed, kernel = self.case.recipe.seed, self.context.kernel(self.case)
        lines = [f"torch.manual_seed({seed})"]
        if not self.context.is_random:
            # A kernel with a contract, or one that raised, was never watched for random draws.
            return lines if self.context.operator.contract or not self.context.is_calibrated else []
        seed_generators(seed, "cpu")
        before = generator_state("cpu")
        if not self.seen.raised:
            kernel.outputs(self.case.inputs)
        after = generator_state("cpu")
        for library, old, new in zip(("random", "numpy.random"), before, after, strict=False):
            if old != new:
                lines.append(f"{self.script.library(library)}.seed({seed})")
        return lines

    def _is_overwritten(self, name: str) -> bool:
        seen = self.seen
        return bool(seen.raised) or name in (*seen.written_in_forward, *seen.returned, *seen.freed)

    def inputs(self, texts: dict[str, str] | None = None, writable: bool = False) -> Variables:
        """`texts` holds expressions for other values than the case's."""
        call = Variables(dict(self.state), dict(self.state))
        for name, tensor in self.case.inputs.items():
            if name in self.state:
                continue
            text = self.placed(name, tensor, (texts or {}).get(name, ""))
            variable = self.script.assign(name, text + ".requires_grad_()" * (name in self.wrt))
            call.inputs[name] = call.arguments[name] = variable
            if (
                name in self.wrt
                and not self.style.leaves
                and (writable or self._is_overwritten(name))
            ):
                is_plain = self.seen.raised and text == self.literal(name, tensor)
                text = f"{variable}.clone()" if is_plain else ""
                text = text or f"{self.script.helper(helpers.NonLeaf)}.apply({variable})"
                call.arguments[name] = self.script.assign(f"{name}_inner", text)
        return call

    def forward(
        self, call: Variables, function: Callable[..., Any] | None = None, seeds: bool = True
    ) -> Variables:
        keywords = self.case.call.arguments({k: Code(text) for k, text in call.arguments.items()})
        for name, each in keywords.items():
            if isinstance(each, Sparse):
                parts = each.pattern.indices, each.values, each.pattern.size
                keywords[name] = Code(self.values.call(self.script.helper(assembled), parts, {}))
        positional = [keywords.pop(name) for name in self.context.operator.positional]
        kernel = self.values.source(function, "variant") if function else self._kernel
        self.script.step(*self._seeding if seeds else ())
        text, recorded = (
            self.values.call(kernel, positional, keywords),
            self.context.operator.discovered.recorded,
        )
        cast = recorded and recorded.autocast
        opening = f"with torch.autocast({kind_of(self.context.device)!r}, {cast}):"
        with self.script.block(opening) if cast else nullcontext():
            call.result = self.script.assign("output", text)
        return call

    def output(self, call: Variables, name: str) -> str:
        if name in self.context.operator.discovered.updated:
            return self._updated(call, name)
        path = name.removeprefix("output")
        if "." not in path:
            return call.result + path
        return f"{self.script.helper(helpers.named)}({call.result})[{name!r}]"

    def _updated(self, call: Variables, name: str) -> str:
        """Return an expression for an input after the call. A module may have replaced it."""
        prefix, _, path = name.partition(".")
        root = self.context.operator.modules.get("" if prefix == "self" else prefix)
        if root is None or name in self.context.operator.discovered.free_tensors:
            return call.arguments[name]
        return f"{self.values.source(root, 'module')}.get_buffer({path!r})"

    def cotangents(self, call: Variables, suffix: str = "") -> None:
        for name, tensor in self.case.cotangents.items():
            text = self.placed(cotangent_of(name), tensor)
            if self._is_wide:
                text += f".to({self.output(call, name)}.dtype)"
            call.cotangents[name] = self.script.assign(f"grad_{name}", text + suffix)

    def differentiate(
        self,
        outputs: list[str],
        sources: dict[str, str],
        seeds: list[str],
        prefix: str,
        options: str = "",
    ) -> dict[str, str]:
        """The variables of the gradients, by the names in `sources`."""
        helper = helpers.accumulated if self.style.backward else helpers.gradients
        lists = ", ".join(f"[{', '.join(each)}]" for each in (outputs, sources.values(), seeds))
        names = {key: self.script.fresh(f"{prefix}_{text}") for key, text in sources.items()}
        call = f"{self.script.helper(helper)}({lists}{options and ', '}{options})"
        self.script.step(f"[{', '.join(names.values())}] = {call}")
        return names

    def backward(self, call: Variables, options: str = "") -> dict[str, str]:
        outputs = [self.output(call, name) for name in call.cotangents]
        sources = {name: call.inputs[name] for name in self.wrt}
        return self.differentiate(outputs, sources, list(call.cotangents.values()), "grad", options)

    def run(self) -> tuple[Variables, dict[str, str]]:
        call = self.forward(self.inputs())
        self.cotangents(call)
        return call, self.backward(call)
