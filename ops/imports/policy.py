"""The `imported_policy` asset: an old `.pth` checkpoint, with the statistics of its hidden states."""

import math
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ops.envs.settings import GAMES, EnvSettings
from ops.imports.archive import MAX_BYTES_AT_ONCE, BadFile, open_archive, require_unpacked_within
from ops.imports.imported import unchanged_file
from ops.imports.layouts import OldActor, Weights, observation_shape, possible_layouts
from ops.imports.settings import ImportedPolicyRecipe, Layout
from ops.job import Job
from ops.policies.card import IMPORTED, WEIGHTS, PolicyCard
from resources.errors import one_line
from resources.store.manifest import Summary
from resources.store.tensors import write_tensors


def build(job: Job[ImportedPolicyRecipe]) -> Summary:
    path, *stats = (unchanged_file(file, job.locations) for file in job.recipe.files)
    weights = _read_weights(path) | (_read_stats(stats[0]) if stats else {})
    card = _card(path, weights, job.recipe.layout)
    card.write(job.output)
    write_tensors(job.output / WEIGHTS, {name: tensor.numpy() for name, tensor in weights.items()})
    return {"layout": card.layout, "environment": card.env.name if card.env else None, "label_width": card.label_width}


def _read_weights(path: Path) -> dict[str, Tensor]:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # torch's older format is not packed
        require_unpacked_within(path, archive, MAX_BYTES_AT_ONCE)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadFile(path, "it is damaged, or holds more than tensors. Save model.state_dict() alone") from None
    except Exception as error:  # a damaged file fails in many ways
        raise BadFile(path, f"it is cut off, damaged or not a torch file ({one_line(error)[:120]})") from error
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise BadFile(path, "it is not a bare state_dict. Save model.state_dict() alone")
    # DataParallel and torch.compile put these before every name.
    weights = {
        str(k).removeprefix("module.").removeprefix("_orig_mod."): t.detach().float() for k, t in content.items()
    }
    if bad := next((name for name, tensor in weights.items() if not tensor.isfinite().all()), None):
        raise BadFile(path, f"{bad} holds a NaN or an infinity")
    return weights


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
    if (layout in ("symbolic", "pixels")) == bool(width):
        fix = "reads no hidden states. Leave out --stats" if width else "needs hidden_state_stats.npz. Give --stats"
        raise BadFile(path, f"its layout, {layout}, {fix}", field="stats")
    try:
        shape = observation_shape(weights, layout, width)
        [logits] = OldActor(layout, weights).logits(torch.zeros(1, *shape), torch.zeros(1, width) if width else None)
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
    )


def _layout(path: Path, weights: Weights, label_width: int | None, chosen: Layout | None) -> Layout:
    is_sound = all(tensor.ndim for name, tensor in weights.items() if name.endswith(".weight"))
    if not (possible := possible_layouts(weights, label_width) if is_sound else []):
        layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in weights))
        raise BadFile(path, f"its layout is unknown. Its layers are {', '.join(layers[:12]) or 'none'}")
    if chosen in possible or (chosen is None and len(possible) == 1):
        return chosen or possible[0]
    raise BadFile(path, f"its shapes fit {' and '.join(possible)}. Say which with --layout", field="layout")
