"""A wide run for a kernel that holds float32 tensors of its own, which a product would refuse."""

from typing import Any

import torch

from conformance.execution.dispatch import Interceptor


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
