"""The `imported_policy` asset: an Orbax checkpoint, or a `.pth` one with the statistics of its hidden states."""

import math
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

from ops.data.imports.archive import MAX_BYTES_AT_ONCE, BadFile, open_archive, require_unpacked_within
from ops.data.imports.catalogue import unchanged_file
from ops.data.imports.settings import ImportedPolicyRecipe
from ops.envs.settings import GAMES, EnvSettings
from ops.job import Job
from ops.policies.card import IMPORTED, PolicyCard
from ops.policies.imported_networks import ImportedActor, Weights, foreign_layers, observation_shape, possible_layouts
from ops.policies.settings import Layout
from resources.errors import one_line
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS, write_tensors

# A network's weights from a torch file, as people save them: bare or among other state, and under torch's wrappers.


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


def build(job: Job[ImportedPolicyRecipe]) -> Summary:
    path, *stats = (unchanged_file(file, job.locations) for file in job.recipe.files)
    if path.is_dir():
        from ops.data.imports.from_orbax import read_orbax  # only this needs JAX

        weights = read_orbax(path)
    else:
        weights = read_weights(path)
    weights |= _read_stats(stats[0]) if stats else {}
    card = _card(path, weights, job.recipe.layout)
    card.write(job.output)
    write_tensors(job.output / WEIGHTS, {name: tensor.numpy() for name, tensor in weights.items()})
    return {"layout": card.layout, "environment": card.env.name if card.env else None, "label_width": card.label_width}


def _read_stats(path: Path) -> dict[str, Tensor]:
    with open_archive(path) as archive:
        mean, std = (torch.tensor(archive.whole(key).ravel()).float() for key in ("mean", "std"))
    if len(mean) != len(std):
        raise BadFile(path, f"mean has {len(mean)} values, but std has {len(std)}", field="stats")
    if (std <= 0).any():
        raise BadFile(path, "std holds a zero or less. Put in what training divided by instead", field="stats")
    return {"label_mean": mean, "label_std": std}


def _card(path: Path, weights: Weights, chosen: Layout | None) -> PolicyCard:
    width = len(weights["label_mean"]) if "label_mean" in weights else None
    layout = _layout(path, weights, width, chosen)
    if foreign := foreign_layers(weights, layout):
        problem = f"it looks like {layout}, but that layout has no place for {', '.join(foreign[:12])}"
        raise BadFile(path, f"{problem}. If the actions don't depend on that, save the state_dict without it")
    if (layout in ("symbolic", "pixels", "recurrent")) == bool(width):
        fix = "reads no hidden states. Leave out --stats" if width else "needs hidden_state_stats.npz. Give --stats"
        raise BadFile(path, f"its layout, {layout}, {fix}", field="stats")
    try:
        shape = observation_shape(weights, layout, width)
        [logits] = ImportedActor(layout, weights).logits(
            torch.zeros(1, *shape), torch.zeros(1, width) if width else None
        )
    except (KeyError, IndexError, RuntimeError) as error:
        stats = f" with hidden states {width} wide, as --stats has them" if width else ""
        raise BadFile(
            path, f"it looks like {layout}, but does not fit that layout{stats} ({one_line(error)})"
        ) from None
    games = [name for name, game in GAMES.items() if (game.shape, game.actions) == (shape, len(logits))]
    return PolicyCard(
        player=IMPORTED,
        env=EnvSettings(name=games[0]) if games else None,
        observation_size=math.prod(shape),
        frame_shape=shape if len(shape) > 1 else None,
        action_count=len(logits),
        width=len(weights["actor_fc1.weight"]),
        depth=3,
        label_width=width,
        layout=layout,
        memory=len(weights["gru_hn.weight"]) if layout == "recurrent" else 0,
    )


def _layout(path: Path, weights: Weights, label_width: int | None, chosen: Layout | None) -> Layout:
    is_sound = all(tensor.ndim for name, tensor in weights.items() if name.endswith(".weight"))
    if not (possible := possible_layouts(weights, label_width) if is_sound else []):
        layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in weights))
        raise BadFile(path, f"its layout is unknown. Its layers are {', '.join(layers[:12]) or 'none'}")
    if chosen in possible or (chosen is None and len(possible) == 1):
        return chosen or possible[0]
    raise BadFile(path, f"its shapes fit {' and '.join(possible)}. Say which with --layout", field="layout")
