"""The `imported_policy` asset is a network that was trained elsewhere, read from an Orbax or a torch checkpoint.

Its *layout* is which of the known architectures it has, and is worked out from the names and shapes of its weights. A
*label* is a language model's hidden state, which some layouts read beside the observation. The *card* is the file that
describes the network, so that it can be loaded later.

A torch file is read as people save them: a bare `state_dict` or one among other state, and under torch's wrappers. A
network that reads hidden states comes with a second file, of the statistics that normalise them.
"""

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

from ops.data.imports.archive import MAX_BYTES_AT_ONCE, BadFile, open_archive, require_unpacked_size_within
from ops.data.imports.catalogue import locate_unchanged
from ops.data.imports.settings import ImportedPolicyRecipe
from ops.envs.settings import CRAFTAX_GAMES, EnvSettings
from ops.job import Job
from ops.policies.card import IMPORTED, PolicyCard
from ops.policies.imported_networks import ImportedActor, Weights, foreign_layers, observation_shape, possible_layouts
from ops.policies.settings import ImportedLayout
from resources.errors import one_line
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS, write_tensors

_FIRST_LAYER = "actor_fc1.weight"  # every layout has it
_LAYOUTS_WITHOUT_LABELS = ("symbolic", "pixels", "recurrent")
_MAX_NAMES_IN_ERROR = 12
# DataParallel, torch.compile, activation checkpointing and FSDP put these in names, at any depth.
_WRAPPER_NAMES = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# Beside tensors, a training script often saves its arguments and NumPy scalars. Loading these runs no code.
_REBUILD_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    Namespace,
    np.dtype,
    _REBUILD_NUMPY_SCALAR,
    (_REBUILD_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),  # its name before NumPy 2
    *(type(np.dtype(code)) for code in ("f4", "f8", "i4", "i8")),
]


def build(job: Job[ImportedPolicyRecipe]) -> Summary:
    """Write the checkpoint's weights, and a card that says which layout and game they are for."""
    path, *stats_paths = [locate_unchanged(file, job.locations) for file in job.recipe.files]
    if path.is_dir():
        from ops.data.imports.from_orbax import read_orbax  # only this needs JAX

        weights = read_orbax(path)
    else:
        weights = _read_torch_weights(path)
    if stats_paths:
        weights |= _read_label_stats(stats_paths[0])

    card = _make_card(path, weights, job.recipe.layout)
    card.write(job.output)
    write_tensors(job.output / WEIGHTS, {name: tensor.numpy() for name, tensor in weights.items()})
    return {"layout": card.layout, "environment": card.env.name if card.env else None, "label_width": card.label_width}


def _read_torch_weights(path: Path) -> dict[str, Tensor]:
    """Return the one network in a torch file, as float32 tensors under their names within that network."""
    tensors = _flatten_tensors(_load_torch_file(path))

    # Each network in the file has a first layer, and what stands before that name says where the network is.
    prefixes = [name.removesuffix(_FIRST_LAYER) for name in tensors if f".{name}".endswith(f".{_FIRST_LAYER}")]
    if len(prefixes) > 1:
        places = " and ".join(prefix.rstrip(".") or "the top" for prefix in prefixes)
        raise BadFile(path, f"it holds several networks, under {places}. Save the state_dict of one")
    prefix = prefixes[0] if prefixes else ""

    weights = {}
    for name, tensor in tensors.items():
        if name.startswith(prefix):
            weights[name.removeprefix(prefix)] = tensor.detach().float()
    for name, tensor in weights.items():
        if not tensor.isfinite().all():
            raise BadFile(path, f"{name} holds a NaN or an infinity")
    return weights


def _load_torch_file(path: Path) -> Any:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as zip_file:  # torch's older format is no zip file
        require_unpacked_size_within(path, zip_file, MAX_BYTES_AT_ONCE)
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadFile(path, "it is damaged, or holds more than tensors. Save model.state_dict() alone") from None
    except Exception as error:  # a damaged file fails in many ways
        raise BadFile(path, f"it is cut off, damaged or not a torch file ({one_line(error)[:120]})") from error


def _flatten_tensors(content: Any, max_depth: int = 3) -> dict[str, Tensor]:
    """Return the tensors in nested dictionaries, by their dotted names without the parts that wrappers add."""
    if not isinstance(content, Mapping) or max_depth == 0:
        return {}

    tensors = {}
    for key, value in content.items():
        if isinstance(value, Tensor):
            tensors[_without_wrappers(f"{key}")] = value
            continue
        for inner_name, tensor in _flatten_tensors(value, max_depth - 1).items():
            tensors[_without_wrappers(f"{key}.{inner_name}")] = tensor
    return tensors


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPER_NAMES)


def _read_label_stats(path: Path) -> dict[str, Tensor]:
    """Read the (width,) mean and standard deviation that training normalised the hidden states with."""
    with open_archive(path) as archive:
        mean = torch.tensor(archive.read_all("mean").ravel()).float()
        std = torch.tensor(archive.read_all("std").ravel()).float()
    if len(mean) != len(std):
        raise BadFile(path, f"mean has {len(mean)} values, but std has {len(std)}", field="stats")
    if (std <= 0).any():
        raise BadFile(path, "std holds a zero or less. Put in what training divided by instead", field="stats")
    return {"label_mean": mean, "label_std": std}


def _make_card(path: Path, weights: Weights, stated_layout: ImportedLayout | None) -> PolicyCard:
    """Work out the network's layout, sizes and game, or raise `BadFile` if it can't be run as it was trained."""
    label_width = len(weights["label_mean"]) if "label_mean" in weights else None
    layout = _choose_layout(path, weights, label_width, stated_layout)
    _require_layout_fits(path, weights, layout, label_width)
    shape, action_count = _try_forward_pass(path, weights, layout, label_width)

    games = [name for name, game in CRAFTAX_GAMES.items() if game.shape == shape and game.actions == action_count]
    return PolicyCard(
        player=IMPORTED,
        env=EnvSettings(name=games[0]) if games else None,
        observation_size=math.prod(shape),
        frame_shape=shape if len(shape) > 1 else None,
        action_count=action_count,
        width=len(weights[_FIRST_LAYER]),
        depth=3,
        label_width=label_width,
        layout=layout,
        memory=len(weights["gru_hn.weight"]) if layout == "recurrent" else 0,
    )


def _choose_layout(
    path: Path, weights: Weights, label_width: int | None, stated_layout: ImportedLayout | None
) -> ImportedLayout:
    """Return the layout that the user stated if it fits, or the only one that fits if none was stated."""
    has_scalar_weight = any(tensor.ndim == 0 for name, tensor in weights.items() if name.endswith(".weight"))
    candidates = [] if has_scalar_weight else possible_layouts(weights, label_width)
    if not candidates:
        layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in weights))
        listed = ", ".join(layers[:_MAX_NAMES_IN_ERROR]) or "none"
        raise BadFile(path, f"its layout is unknown. Its layers are {listed}")

    if stated_layout is None and len(candidates) == 1:
        return candidates[0]
    if stated_layout is not None and stated_layout in candidates:
        return stated_layout
    raise BadFile(path, f"its shapes fit {' and '.join(candidates)}. Say which with --layout", field="layout")


def _require_layout_fits(path: Path, weights: Weights, layout: ImportedLayout, label_width: int | None) -> None:
    """Refuse layers that the layout would ignore, and statistics that it doesn't take or can't do without."""
    unused_layers = foreign_layers(weights, layout)
    if unused_layers:
        listed = ", ".join(unused_layers[:_MAX_NAMES_IN_ERROR])
        problem = f"it looks like {layout}, but that layout has no place for {listed}"
        raise BadFile(path, f"{problem}. If the actions don't depend on that, save the state_dict without it")

    reads_labels = layout not in _LAYOUTS_WITHOUT_LABELS
    if label_width and not reads_labels:
        raise BadFile(path, f"its layout, {layout}, reads no hidden states. Leave out --stats", field="stats")
    if reads_labels and not label_width:
        raise BadFile(path, f"its layout, {layout}, needs hidden_state_stats.npz. Give --stats", field="stats")


def _try_forward_pass(
    path: Path, weights: Weights, layout: ImportedLayout, label_width: int | None
) -> tuple[tuple[int, ...], int]:
    """Run the network once on zeros, and return the shape of its observations and its number of actions."""
    try:
        shape = observation_shape(weights, layout, label_width)
        actor = ImportedActor(layout, weights)
        labels = torch.zeros(1, label_width) if label_width else None
        [logits] = actor.logits(torch.zeros(1, *shape), labels)
    except (KeyError, IndexError, RuntimeError) as error:
        problem = f"it looks like {layout}, but does not fit that layout"
        if label_width:
            problem += f" with hidden states {label_width} wide, as --stats has them"
        raise BadFile(path, f"{problem} ({one_line(error)})") from None
    return shape, len(logits)
