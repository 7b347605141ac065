"""setup_model: build a network, restore it from a file, and set up its buffer sharing."""

import logging
import pickle
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from conformance.errors import UsageError, one_line
from reference_impls.layers.base import Layer
from reference_impls.models.architectures import ARCHITECTURES
from reference_impls.models.lifetimes import optimize_memory
from reference_impls.models.sharing import share_grad_input, share_prev_output

_LOG = logging.getLogger(__name__)
_CLASSES = {"cifar10": 10, "cifar100": 100, "imagenet": 1000}
_STATISTICS = {"running_mean": "running means", "running_var": "running variances"}


@dataclass(frozen=True)
class ModelOptions:
    net_type: str
    _: KW_ONLY
    dataset: str = "cifar10"
    depth: int = 3
    width: int = 8
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    resume: str | Path | None = None  # the directory that holds a checkpoint's model file
    retrain: str | Path | None = None  # a model file to start from if there is no checkpoint
    optnet: bool = False  # run `optimize_memory` on a batch of zeros
    share_grad_input: bool = False  # run `share_grad_input` and `share_prev_output`
    memory_level: int = 0  # 1 implies `optnet`, and 2 or more `share_grad_input`

    def __post_init__(self) -> None:
        for name, known in {"net_type": list(ARCHITECTURES), "dataset": list(_CLASSES)}.items():
            if (value := getattr(self, name)) not in known:
                raise UsageError(f"unknown {name} {value!r}; choose from {', '.join(known)}")
        for name, least in {"depth": 1, "width": 1, "memory_level": 0}.items():
            if (value := getattr(self, name)) < least:
                raise UsageError(f"{name} must be at least {least}, got {value}")


@dataclass(frozen=True)
class Checkpoint:
    model_file: str | Path  # inside the resume directory


class Setup(NamedTuple):
    model: Layer
    loaded_from: Path | None


def setup_model(options: ModelOptions, checkpoint: Checkpoint | None = None) -> Setup:
    """A model file is a saved `state_dict`. Its names do not matter, only their order.

    So a file from a wrapped model, or from a `torch.nn` model of the same layout, loads too. A
    missing file raises FileNotFoundError. A damaged file, a pickled model, and unequal counts or
    shapes raise UsageError.
    """
    model = ARCHITECTURES[options.net_type](options.depth, options.width, _CLASSES[options.dataset])
    # Converted before the copy, so that a float64 file keeps its precision.
    model.to(options.device, options.dtype)
    path = _model_file(options, checkpoint)
    if path is not None:
        _copy_by_position(_read_state(path), model, path)
        _LOG.info("loaded the model from %s", path)
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if not isinstance(model, Layer):
        raise UsageError(f"{options.net_type!r} built a {type(model).__name__}, not a Layer")
    if options.optnet or options.memory_level == 1:
        side = 224 if options.dataset == "imagenet" else 32
        sample = torch.zeros(4, 3, side, side, dtype=options.dtype, device=options.device)
        optimize_memory(model, sample)
    if options.share_grad_input or options.memory_level >= 2:
        share_grad_input(model)
        share_prev_output(model)
    return Setup(model, path)


def _model_file(options: ModelOptions, checkpoint: Checkpoint | None) -> Path | None:
    if checkpoint is None:
        return None if options.retrain is None else Path(options.retrain)
    if options.resume is None:
        raise UsageError(f"the checkpoint {checkpoint.model_file} needs a resume directory")
    return Path(options.resume, checkpoint.model_file)


def _read_state(path: Path) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"no model file at {path}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # Torch's own message advises loading it unsafely.
        raise UsageError(f"{path} is not a file of tensors alone; save a state_dict") from error
    except Exception as error:  # A damaged file raises whatever its first bad byte leads to.
        raise UsageError(f"cannot read the model file {path}: {one_line(error)}") from error
    if not isinstance(state, Mapping) or not all(map(torch.is_tensor, state.values())):
        raise UsageError(f"{path} is not a state_dict, which maps names to tensors")
    return state


def _by_role(state: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    roles: dict[str, dict[str, Tensor]] = {"parameters": {}}
    roles |= {role: {} for role in _STATISTICS.values()}
    for name, tensor in state.items():
        leaf = str(name).rpartition(".")[2]
        if leaf != "num_batches_tracked":  # Kept by torch's own batch norm, and of no use here.
            roles[_STATISTICS.get(leaf, "parameters")][name] = tensor
    return roles


def _copy_by_position(state: Mapping[str, Tensor], model: nn.Module, path: Path) -> None:
    saved = _by_role(state)
    mismatch = f"{path} is of another architecture"
    for role, targets in _by_role(model.state_dict()).items():
        sources = saved[role]
        if len(sources) != len(targets):
            raise UsageError(f"{mismatch}: it has {len(sources)} {role}, the model {len(targets)}")
        for (name, source), target in zip(sources.items(), targets.values(), strict=True):
            if source.shape != target.shape:
                raise UsageError(
                    f"{mismatch}: its {name} has shape {tuple(source.shape)}, "
                    f"where the model needs {tuple(target.shape)}"
                )
            target.copy_(source)
