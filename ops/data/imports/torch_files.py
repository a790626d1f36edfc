"""A network's weights from a torch file, as people save them: bare or among other state, and under torch's wrappers."""

import pickle
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ops.data.imports.archive import MAX_BYTES_AT_ONCE, BadFile, require_unpacked_within
from resources.errors import one_line

_FIRST_LAYER = "actor_fc1.weight"  # every layout has it
# DataParallel, torch.compile, activation checkpointing and FSDP put these in names, at any depth.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_SCALAR = np.float64(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    *(Namespace, np.dtype, _SCALAR, (_SCALAR, "numpy.core.multiarray.scalar")),
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]


def read_weights(path: Path) -> dict[str, Tensor]:
    tensors = _tensors_in(_load(path))
    prefixes = [name.removesuffix(_FIRST_LAYER) for name in tensors if f".{name}".endswith(f".{_FIRST_LAYER}")]
    if len(prefixes) > 1:
        names = " and ".join(prefix.rstrip(".") or "the top" for prefix in prefixes)
        raise BadFile(path, f"it holds several networks, under {names}. Save the state_dict of one")
    prefix = prefixes[0] if prefixes else ""
    weights = {name.removeprefix(prefix): t.detach().float() for name, t in tensors.items() if name.startswith(prefix)}
    if bad := next((name for name, tensor in weights.items() if not tensor.isfinite().all()), None):
        raise BadFile(path, f"{bad} holds a NaN or an infinity")
    return weights


def _load(path: Path) -> Any:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # torch's older format is not packed
        require_unpacked_within(path, archive, MAX_BYTES_AT_ONCE)
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadFile(path, "it is damaged, or holds more than tensors. Save model.state_dict() alone") from None
    except Exception as error:  # a damaged file fails in many ways
        raise BadFile(path, f"it is cut off, damaged or not a torch file ({one_line(error)[:120]})") from error


def _tensors_in(content: Any, depth: int = 3) -> dict[str, Tensor]:
    """By their dotted names, through nested dictionaries."""
    found = {}
    for key, value in content.items() if isinstance(content, Mapping) and depth else ():
        inner = {"": value} if isinstance(value, Tensor) else _tensors_in(value, depth - 1)
        for name, tensor in inner.items():
            found[".".join(part for part in f"{key}.{name}".split(".") if part and part not in _WRAPPERS)] = tensor
    return found
