"""A user's learner's attributes as JSON and arrays, and back into a learner that has just been made."""

import random
import sys
from collections import deque
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from resources.errors import is_installed

Arrays = dict[str, np.ndarray]

_MODULE_INTERNALS = set(vars(nn.Module()))
_SEQUENCES = {"tuple": tuple, "deque": deque, "set": set}
_UNSAVED = {"unsaved": None}


def attributes_of(learner: nn.Module) -> dict[str, Any]:
    """Return what a module's own `state_dict` leaves out."""
    return {name: value for name, value in vars(learner).items() if name not in _MODULE_INTERNALS}


def outline_of(value: Any, arrays: Arrays, enclosing: tuple[int, ...] = ()) -> Any:
    """Describe a value in JSON, and add its tensors and arrays to `arrays`. `enclosing` has the ids around it."""

    def outline_part(part: Any) -> Any:
        return outline_of(part, arrays, (*enclosing, id(value)))

    def keep(array: np.ndarray) -> str:
        name = str(len(arrays))
        arrays[name] = array.copy()
        return name

    if id(value) in enclosing:
        return _UNSAVED
    if isinstance(value, Tensor):
        if value.dtype == torch.bfloat16:  # which NumPy lacks
            return {"bfloat16": outline_part(value.float())}
        if value.layout != torch.strided or value.is_complex():
            return _UNSAVED
        return {"tensor": keep(value.detach().cpu().numpy())}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"array" if isinstance(value, np.ndarray) else "scalar": keep(np.asarray(value))}
    if isinstance(value, Enum):
        return {"member": value.name}
    if value is None or isinstance(value, bool | int | float) or type(value) is str:
        return value
    if isinstance(value, type):
        return _UNSAVED
    if hasattr(value, "state_dict"):
        return outline_part(value.state_dict())
    if isinstance(value, Mapping):
        return {"items": [[outline_part(key), outline_part(part)] for key, part in value.items()]}
    if isinstance(value, list):
        return [outline_part(part) for part in value]
    if type(value) in _SEQUENCES.values():
        return {"sequence": type(value).__name__, "parts": [outline_part(part) for part in value]}
    if isinstance(value, np.random.Generator):
        return {"generator": outline_part(value.bit_generator.state)}
    if isinstance(value, np.random.RandomState | torch.Generator):
        return {"generator": outline_part(value.get_state())}
    if type(value) is random.Random:
        return {"generator": outline_part(value.getstate())}
    if _is_users_object(value):
        return {"attributes": outline_part(vars(value))}
    return _UNSAVED


def restored(outline: Any, current: Any, arrays: Mapping[str, np.ndarray], device: torch.device | None) -> Any:
    """Return the saved value. Where `current`, its counterpart in the new learner, can hold it, it is put there."""

    def restore_part(part: Any, counterpart: Any = None) -> Any:
        return restored(part, counterpart, arrays, device)

    if outline == _UNSAVED:
        if current is None:
            raise TypeError("it made an object of a kind that can't be saved")
        return current
    if hasattr(current, "load_state_dict"):
        current.load_state_dict(restored(outline, None, arrays, None))  # which moves its own tensors
        return current
    match outline:
        case {"tensor": name}:
            return _into_tensor(current, torch.tensor(arrays[name]), device)
        case {"bfloat16": part}:
            return _into_tensor(current, restore_part(part).bfloat16(), device)
        case {"array": name}:
            return arrays[name].copy()
        case {"scalar": name}:
            return arrays[name][()]
        case {"member": name}:
            return type(current)[name]
        case {"items": items}:
            counterparts = current if isinstance(current, Mapping) else {}
            entries = {}
            for key_outline, part in items:
                key = restore_part(key_outline)
                entries[key] = restore_part(part, counterparts.get(key))
            if isinstance(current, dict):  # so that a defaultdict stays one
                current.clear()
                current.update(entries)
                return current
            return entries
        case [*parts]:
            return _restored_in_order(parts, current, arrays, device)
        case {"sequence": kind, "parts": parts}:
            values = _restored_in_order(parts, current, arrays, device)
            return deque(values, current.maxlen) if isinstance(current, deque) else _SEQUENCES[kind](values)
        case {"generator": part}:
            _set_generator(current, restored(part, None, arrays, None))
            return current
        case {"attributes": part}:
            restore_part(part, vars(current))
            return current
    return outline


def _restored_in_order(
    parts: list[Any], current: Any, arrays: Mapping[str, np.ndarray], device: torch.device | None
) -> list[Any]:
    counterparts = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
    return [restored(part, counterparts.get(place), arrays, device) for place, part in enumerate(parts)]


def _into_tensor(current: Any, saved: Tensor, device: torch.device | None) -> Tensor:
    """Restore in place where there is a tensor, since an optimiser or a module may hold it too."""
    if not isinstance(current, Tensor):
        return saved.to(device)
    if (current.shape, current.dtype) == (saved.shape, saved.dtype):
        current.data.copy_(saved)
    else:
        current.data = saved.to(current.device)
    return current


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _is_users_object(value: Any) -> bool:
    """Say whether it is a plain holder of attributes. A library's object may keep its state anywhere."""
    if isinstance(value, SimpleNamespace):
        return True
    module = type(value).__module__
    if module.partition(".")[0] in sys.stdlib_module_names or not hasattr(value, "__dict__"):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and not is_installed(Path(file))
