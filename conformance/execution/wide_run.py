"""What a function's run in float64 must keep from its run in the tested dtype.

A function may pick a guard, such as `eps`, by its dtype. Its random numbers depend on the dtype
too. And its own float32 tensors may refuse to meet float64 ones. One interceptor mends each.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from conformance.dtypes import with_precision
from conformance.execution.dispatch import Interceptor, is_plain
from conformance.execution.function import Function
from conformance.execution.transforms import Intercepted
from conformance.trees import Tensors

Constant = tuple[str, float]  # a primitive, and a number that it is given
Substitutes = Mapping[Constant, float]

_LARGEST_GUARD = 2.0**-6  # the epsilon of bfloat16 is half of this
_SAME_GUARD = 1 / 4  # relative: one constant that is rounded to two dtypes differs by less
_FACTORIES = frozenset(["rand", "rand_like", "randn", "randn_like"])
_FILLERS = frozenset(["cauchy_", "exponential_", "log_normal_", "normal_", "uniform_"])
_MASKS = frozenset(["bernoulli_", "native_dropout"])  # which on the CPU are alike in every dtype


def dtype_constants(
    narrow: Function, wide: Function, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]
) -> Substitutes:
    """Return, for each guard that only the wide run uses, the narrow run's in its place."""

    def guards_of(function: Function) -> dict[Constant, None]:
        watcher = _Substituting({})
        with watcher.active():
            function.answer(inputs, cotangents, wrt)
        return watcher.guards

    in_narrow, in_wide = guards_of(narrow), guards_of(wide)
    substitutes = {}
    # They are paired by primitive, so that one without a partner does not cost the others theirs.
    for primitive in dict.fromkeys(name for name, _ in in_wide):
        narrow_only = _only_in(in_narrow, in_wide, primitive)
        wide_only = _only_in(in_wide, in_narrow, primitive)
        if len(narrow_only) == len(wide_only):
            for value, substitute in zip(wide_only, narrow_only, strict=True):
                if not math.isclose(_distance(value), _distance(substitute), rel_tol=_SAME_GUARD):
                    substitutes[primitive, value] = substitute
    return substitutes


def with_constants(function: Function, substitutes: Substitutes) -> Function:
    """Return the function with these guards replaced."""
    return Intercepted(function, partial(_Substituting, substitutes))


def _only_in(guards: Iterable[Constant], others: Container[Constant], name: str) -> list[float]:
    return [guard[1] for guard in guards if guard[0] == name and guard not in others]


def _distance(value: float) -> float:
    """Return the distance from the nearest place that a guard avoids: zero, one or infinity."""
    size = abs(value)
    return min(size, abs(1 - size), 1 / size if size else math.inf)


class _Substituting(Interceptor):
    """An interceptor that notes each number that looks like a guard, and replaces some."""

    is_counting = False

    def __init__(self, substitutes: Substitutes) -> None:
        super().__init__()
        self.substitutes = substitutes
        self.guards: dict[Constant, None] = {}  # in order

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        def substituted(value: Any) -> Any:
            if type(value) is not float or not 0 < _distance(value) <= _LARGEST_GUARD:
                return value
            self.guards[name, value] = None
            return self.substitutes.get((name, value), value)

        if name == "lift_fresh" and args[0].numel() == 1 and is_plain(args[0]):  # `torch.tensor`
            value = args[0].item()
            if substituted(value) is not value:
                return torch.full_like(args[0], substituted(value))
        if float in map(type, (*args, *kwargs.values())):
            args = [substituted(value) for value in args]
            kwargs = {keyword: substituted(value) for keyword, value in kwargs.items()}
        return self.run(primitive, *args, **kwargs)


def draws_in(dtype: torch.dtype, function: Function, inputs: Tensors) -> bool:
    """Return whether a forward draws random numbers in this narrow dtype, and never in float64."""
    watcher = _Drawing()
    with watcher.active():
        function.outputs(inputs)
    return dtype in watcher.drawn and torch.float64 not in watcher.drawn


def with_draws_in(function: Function, dtype: torch.dtype) -> Function:
    """Return the function with its float64 random numbers drawn in this dtype, and then widened."""
    return Intercepted(function, partial(_Drawing, dtype))


class _Drawing(Interceptor):
    """An interceptor that notes the dtypes of random draws, and may narrow those in float64."""

    is_counting = False

    def __init__(self, narrow: torch.dtype | None = None) -> None:
        super().__init__()
        self._narrow = narrow
        self.drawn: set[torch.dtype] = set()

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_mask = name in _MASKS and not args[0].is_cpu
        if name not in _FACTORIES and name not in _FILLERS and not is_mask:
            return self.run(primitive, *args, **kwargs)
        like = args[0].dtype if isinstance(args[0], torch.Tensor) else torch.get_default_dtype()
        dtype = kwargs.get("dtype") or like
        self.drawn.add(dtype.to_real())
        if not self._narrow or dtype.to_real() != torch.float64:
            return self.run(primitive, *args, **kwargs)
        narrow = with_precision(dtype, self._narrow)
        if name in _FACTORIES:
            return self.run(primitive, *args, **kwargs | {"dtype": narrow}).to(dtype)
        drawn = self.run(primitive, _laid_out_like(args[0], narrow), *args[1:], **kwargs)
        if name != "native_dropout":
            return args[0].copy_(drawn)
        (values, rate, is_training), (_, mask) = args, drawn
        scale = 1 if is_training is False or rate == 1 else 1 / (1 - rate)
        return values * mask * scale, mask


def _laid_out_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return an empty tensor of the same layout, which decides what each entry draws."""
    memory = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


# Reproducers copy its text, so it uses no name but `torch`.
def promoted(primitive: "Any", args: "Any") -> "Any":
    """Return the arguments in one precision: that of the tensor written to, or else double."""
    groups = [argument if isinstance(argument, list) else [argument] for argument in args]
    dtypes = {item.dtype.to_real() for group in groups for item in group if torch.is_tensor(item)}
    if primitive.namespace != "aten" or not {torch.float32, torch.float64} <= dtypes:
        return args
    casts = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    is_written = primitive._schema.is_mutable and torch.is_tensor(args[0])
    if is_written and args[0].dtype.to_real() == torch.float32:
        casts = {wide: narrow for narrow, wide in casts.items()}

    def cast(argument: "Any") -> "Any":
        if isinstance(argument, list):
            return [cast(item) for item in argument]
        if torch.is_tensor(argument) and argument.dtype in casts:
            return argument.to(casts[argument.dtype])
        return argument

    return [cast(argument) for argument in args]


class Promoting(Interceptor):
    """An interceptor that lets single and double precision meet in any primitive."""

    is_counting = False

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.run(primitive, *promoted(primitive, args), **kwargs)
