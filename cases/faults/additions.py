"""Ways to add something unrelated to a kernel and its reference, none of which may hide a fault."""

import inspect
from dataclasses import replace

import torch

from conformance.inference.callables import argument_names, keyword_parameters
from conformance.trees import tensors_among


def _factorise(x):
    torch.linalg.qr(torch.eye(2))
    torch.linalg.eigh(torch.eye(2))


# Each takes the first floating input, and returns one more output or nothing.
ADDITIONS = {
    "a jump": lambda x: x.real.floor(),
    "a kink": lambda x: x.real.abs() / 64,
    "a factorisation": _factorise,
    "a random draw": lambda x: x * (torch.rand(x.shape, device=x.device) < 0.5) / 64,
    "another output": lambda x: x / 64,
    "other parameter names": lambda x: None,
}
# These names say what an option means, so a kernel's author would not change them.
_MEANINGFUL = ("dim", "axis", "ignore_index")


def with_addition(pair, addition):
    """Return the pair, with the same addition in both twins and in the reference."""
    kernels = {name: getattr(pair, name) for name in ("faulty", "repaired", "reference")}
    count = len(pair.arguments())
    is_renamed = addition == "other parameter names" and not pair.options.keys() & {
        "domain",
        "kwargs",
    }
    extra = ADDITIONS[addition]
    return replace(pair, **{k: _wrap(v, count, extra, is_renamed) for k, v in kernels.items() if v})


def _wrap(fn, count, extra, is_renamed):
    positional = argument_names(count, [], fn)
    others = {k: v for k, v in keyword_parameters(fn).items() if k not in positional}

    def new_name(name):
        is_text = name in others and not isinstance(others[name].default, int | float)
        is_kept = not is_renamed or is_text or name in _MEANINGFUL
        return name if is_kept else f"save_{name}_to_device"

    def wrapped(*args, **kwargs):
        first = next(e for e in tensors_among(args) if e.is_floating_point() or e.is_complex())
        added = extra(first.clone())
        result = fn(*args, **{k: kwargs[new_name(k)] for k in others if new_name(k) in kwargs})
        return result if added is None else (result, added)

    parameters = [
        inspect.Parameter(new_name(k), inspect.Parameter.POSITIONAL_OR_KEYWORD) for k in positional
    ]
    parameters += [v.replace(name=new_name(k), kind=v.KEYWORD_ONLY) for k, v in others.items()]
    wrapped.__signature__ = inspect.Signature(parameters)
    wrapped.__annotations__ = {new_name(k): v.annotation for k, v in others.items()}
    return wrapped
