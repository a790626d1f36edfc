"""A user's learner is saved as JSON and arrays, with no pickle, and restored into a learner that has just been made.

The JSON is called an *outline*. Numbers, strings, None and lists stand for themselves. Anything else is a dictionary
whose key says what it was, such as `{"tensor": "3"}` for the tensor that is kept as the array named `3`. A value that
can't be saved is marked so, and keeps whatever the new learner's `__init__` gave it.
"""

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
    """Return the attributes that a module's own `state_dict` leaves out, by name."""
    return {name: value for name, value in vars(learner).items() if name not in _MODULE_INTERNALS}


def outline_of(value: Any, arrays: Arrays, enclosing: tuple[int, ...] = ()) -> Any:
    """Describe a value in JSON, and add its tensors and arrays to `arrays`.

    `enclosing` has the ids of the objects that hold this one, so that a cycle is not followed for ever.
    """
    if id(value) in enclosing:
        return _UNSAVED
    if isinstance(value, Tensor):
        return _outline_of_tensor(value, arrays)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":  # booleans and real numbers
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: _keep_array(np.asarray(value), arrays)}
    if isinstance(value, Enum):
        return {"member": value.name}
    if value is None or isinstance(value, bool | int | float) or type(value) is str:
        return value
    if isinstance(value, type):
        return _UNSAVED
    return _outline_of_holder(value, arrays, (*enclosing, id(value)))


def _outline_of_tensor(tensor: Tensor, arrays: Arrays) -> Any:
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks
        return {"bfloat16": _outline_of_tensor(tensor.float(), arrays)}
    if tensor.layout != torch.strided or tensor.is_complex():
        return _UNSAVED
    return {"tensor": _keep_array(tensor.detach().cpu().numpy(), arrays)}


def _keep_array(array: np.ndarray, arrays: Arrays) -> str:
    """Add a copy of an array to `arrays`, and return its name there."""
    name = str(len(arrays))
    arrays[name] = array.copy()
    return name


def _outline_of_holder(holder: Any, arrays: Arrays, enclosing: tuple[int, ...]) -> Any:
    """Describe something that holds other values: a module, an optimiser, a container, a generator or an object."""

    def outline_part(part: Any) -> Any:
        return outline_of(part, arrays, enclosing)

    if hasattr(holder, "state_dict"):
        return outline_part(holder.state_dict())
    if isinstance(holder, Mapping):
        return {"items": [[outline_part(key), outline_part(part)] for key, part in holder.items()]}
    if isinstance(holder, list):
        return [outline_part(part) for part in holder]
    if type(holder) in _SEQUENCES.values():
        return {"sequence": type(holder).__name__, "parts": [outline_part(part) for part in holder]}

    generator_state = _generator_state(holder)
    if generator_state is not None:
        return {"generator": outline_part(generator_state)}
    if _is_users_object(holder):
        return {"attributes": outline_part(vars(holder))}
    return _UNSAVED


def _generator_state(value: Any) -> Any:
    """Return the state of a random generator of NumPy, torch or Python, and None for anything else."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState | torch.Generator):
        return value.get_state()
    if type(value) is random.Random:
        return value.getstate()
    return None


def _is_users_object(value: Any) -> bool:
    """Say whether a value is a plain holder of attributes. A library's object may keep its state anywhere."""
    if isinstance(value, SimpleNamespace):
        return True
    module = type(value).__module__
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or not hasattr(value, "__dict__"):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and not is_installed(Path(file))


def restore(outline: Any, current: Any, arrays: Mapping[str, np.ndarray], device: torch.device | None) -> Any:
    """Return the value that an outline describes.

    `current` is its counterpart in the new learner, or None. If that can hold the saved value, the value is put
    there, since other objects may refer to it too. A tensor that has no counterpart is made on `device`.
    """
    if outline == _UNSAVED:
        if current is None:
            raise TypeError("it made an object of a kind that can't be saved")
        return current
    if hasattr(current, "load_state_dict"):
        current.load_state_dict(restore(outline, None, arrays, None))  # which moves its own tensors
        return current

    match outline:
        case {"tensor": name}:
            return _restore_tensor(torch.tensor(arrays[name]), current, device)
        case {"bfloat16": as_float}:
            return _restore_tensor(restore(as_float, None, arrays, device).bfloat16(), current, device)
        case {"array": name}:
            return arrays[name].copy()
        case {"scalar": name}:
            return arrays[name][()]
        case {"member": name}:
            return type(current)[name]
        case list() | dict():
            return _restore_holder(outline, current, arrays, device)
    return outline


def _restore_tensor(saved: Tensor, current: Any, device: torch.device | None) -> Tensor:
    """Restore in place where there is a tensor, since an optimiser or a module may hold it too."""
    if not isinstance(current, Tensor):
        return saved.to(device)
    if current.shape == saved.shape and current.dtype == saved.dtype:
        current.data.copy_(saved)
    else:
        current.data = saved.to(current.device)
    return current


def _restore_holder(outline: Any, current: Any, arrays: Mapping[str, np.ndarray], device: torch.device | None) -> Any:
    """Restore a container, a generator or a user's object."""
    match outline:
        case {"items": items}:
            return _restore_mapping(items, current, arrays, device)
        case [*parts]:
            return _restore_in_order(parts, current, arrays, device)
        case {"sequence": kind, "parts": parts}:
            values = _restore_in_order(parts, current, arrays, device)
            return deque(values, current.maxlen) if isinstance(current, deque) else _SEQUENCES[kind](values)
        case {"generator": state}:
            _set_generator_state(current, restore(state, None, arrays, None))
        case {"attributes": attributes}:
            restore(attributes, vars(current), arrays, device)
    return current


def _restore_mapping(
    items: list[Any], current: Any, arrays: Mapping[str, np.ndarray], device: torch.device | None
) -> dict[Any, Any]:
    """Restore each value into the one that has the same key in `current`."""
    counterparts = current if isinstance(current, Mapping) else {}
    entries = {}
    for key_outline, value_outline in items:
        key = restore(key_outline, None, arrays, device)
        entries[key] = restore(value_outline, counterparts.get(key), arrays, device)

    if isinstance(current, dict):  # so that a defaultdict stays one
        current.clear()
        current.update(entries)
        return current
    return entries


def _restore_in_order(
    parts: list[Any], current: Any, arrays: Mapping[str, np.ndarray], device: torch.device | None
) -> list[Any]:
    """Restore each part into the one that has the same place in `current`."""
    counterparts = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
    return [restore(part, counterparts.get(place), arrays, device) for place, part in enumerate(parts)]


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
