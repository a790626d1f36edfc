"""The `imported_policy` asset: an Orbax checkpoint, or a `.pth` one with the statistics of its hidden states."""

import math
from pathlib import Path

import torch
from torch import Tensor

from ops.data.imports.archive import BadFile, open_archive
from ops.data.imports.originals import unchanged_file
from ops.data.imports.settings import ImportedPolicyRecipe
from ops.data.imports.torch_files import read_weights
from ops.envs.settings import GAMES, EnvSettings
from ops.job import Job
from ops.policies.card import IMPORTED, PolicyCard
from ops.policies.imported_networks import ImportedActor, Weights, foreign_layers, observation_shape, possible_layouts
from ops.policies.settings import Layout
from resources.errors import one_line
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS, write_tensors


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
