"""Constants that a function picks by its dtype, such as `eps`. A wide run must keep them."""

import math
from collections.abc import Mapping, Sequence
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
_NEAR = 2.0**-6  # the epsilon of bfloat16 is half of this


class _Substituting(Interceptor):
    is_counting = False

    def __init__(self, substitutes: Substitutes) -> None:
        super().__init__()
        self.substitutes = substitutes
        self.seen: dict[Constant, None] = {}  # in order

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        def chosen(value: Any) -> Any:
            if type(value) is not float or not 0 < _distance(value) <= _NEAR:
                return value
            self.seen[name, value] = None
            return self.substitutes.get((name, value), value)

        if name == "lift_fresh" and args[0].numel() == 1 and is_plain(args[0]):  # `torch.tensor`
            if (value := args[0].item()) is not (other := chosen(value)):
                return torch.full_like(args[0], other)
        if float not in map(type, (*args, *kwargs.values())):
            return self.run(primitive, *args, **kwargs)
        return self.run(primitive, *map(chosen, args), **{k: chosen(v) for k, v in kwargs.items()})


def _distance(value: float) -> float:
    """From the nearest of the places that a guard keeps clear of: zero, one and infinity."""
    size = abs(value)
    return min(size, abs(1 - size), 1 / size if size else math.inf)


def dtype_constants(
    narrow: Function, wide: Function, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]
) -> Substitutes:
    """For each guard that only the wide run uses, the one that the narrow run has in its place."""
    seen = []
    for function in (narrow, wide):
        watcher = _Substituting({})
        with watcher.active():
            function.answer(inputs, cotangents, wrt)
        seen.append(watcher.seen)
    pairs: list[tuple[Constant, Constant]] = []
    # By primitive, so that one guard without a partner does not cost the others theirs.
    for name in dict.fromkeys(name for name, _ in seen[1]):
        own = [each for each in seen[0] if each[0] == name and each not in seen[1]]
        others = [each for each in seen[1] if each[0] == name and each not in seen[0]]
        pairs += zip(others, own, strict=True) if len(own) == len(others) else ()
    return {
        other: value
        for other, (_, value) in pairs
        # The same constant, rounded to each dtype, is no choice.
        if not math.isclose(_distance(other[1]), _distance(value), rel_tol=1 / 4)
    }


def with_constants(function: Function, substitutes: Substitutes) -> Function:
    return Intercepted(function, partial(_Substituting, substitutes))


_FACTORIES = frozenset(["rand", "rand_like", "randn", "randn_like"])
_FILLERS = frozenset(["cauchy_", "exponential_", "log_normal_", "normal_", "uniform_"])
_MASKS = frozenset(["bernoulli_", "native_dropout"])  # which on the CPU are alike in every dtype


class _Drawing(Interceptor):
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
        x, p, is_training = args
        return x * drawn[1] * (1 if is_training is False or p == 1 else 1 / (1 - p)), drawn[1]


def _laid_out_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Strides and alignment decide which entry gets which number."""
    memory = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def draws_in(dtype: torch.dtype, function: Function, inputs: Tensors) -> bool:
    """Whether a forward draws in this narrow dtype, and never in float64."""
    watcher = _Drawing()
    with watcher.active():
        function.outputs(inputs)
    return dtype in watcher.drawn and torch.float64 not in watcher.drawn


def with_draws_in(function: Function, dtype: torch.dtype) -> Function:
    return Intercepted(function, partial(_Drawing, dtype))


# Reproducers copy its text, so it uses no name but `torch`.
def promoted(primitive: "Any", args: "Any") -> "Any":
    """Where single and double precision meet, all in double, or as the tensor that is written."""
    groups = [each if isinstance(each, list) else [each] for each in args]
    dtypes = {t.dtype.to_real() for each in groups for t in each if torch.is_tensor(t)}
    if primitive.namespace != "aten" or not {torch.float32, torch.float64} <= dtypes:
        return args
    is_written = primitive._schema.is_mutable and torch.is_tensor(args[0])
    stays_single = is_written and args[0].dtype.to_real() == torch.float32
    casts = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    casts = {wide: narrow for narrow, wide in casts.items()} if stays_single else casts

    def cast(each: "Any") -> "Any":
        if isinstance(each, list):
            return [cast(item) for item in each]
        return each.to(casts[each.dtype]) if torch.is_tensor(each) and each.dtype in casts else each

    return [cast(each) for each in args]


class Promoting(Interceptor):
    is_counting = False

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.run(primitive, *promoted(primitive, args), **kwargs)
