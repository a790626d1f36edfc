"""`craftline examine`: finding the states that were asked for, and the checkpoint's own labeller."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from assets.experiment.loading import assemble, read_overrides
from assets.registry import KINDS, MAIN, POLICY_LOADERS
from ops.data.viewer.viewer import episode_frames, numbers_in
from ops.data.views import ShardView
from ops.envs.loading import load_environment
from ops.llm.text.prompting import Past
from ops.policies.card import PolicyCard
from ops.policies.loading import PolicyLoader
from ops.policies.trained_labeller import TrainedLabeller
from ops.randomness import evenly_spaced
from ops.report.examination import State, edit_all, examination_page, examine, frames_of
from pipeline.commands.describe import read_observations
from pipeline.commands.shards import find_shards
from resources.errors import BadInput
from resources.files import user_path
from resources.home.layout import Home
from resources.store.artifact import Artifact

USUAL_STATES, MOST_STATES = 5, 200


def examine_checkpoint(
    path: Path,
    source: str | None,
    home: Home,
    overrides: Sequence[str],
    episode: int,
    steps: str | None,
    edits: Sequence[str],
) -> tuple[dict[str, Any], str]:
    """What it found, and the page that shows it."""
    checkpoint = Artifact.open(path, *(asset for asset in POLICY_LOADERS if KINDS[asset].group == MAIN.name))
    loader, name = PolicyLoader(checkpoint), checkpoint.manifest.name
    if (card := loader.card).env is None or (card.reads_labels and not card.labeller):
        raise BadInput(f"{name} doesn't record its game or its labeller. Use it through load_policy.", file=path)
    choosing = [override for override in overrides if not override.startswith("execution.")]
    is_file = source and source.lower().endswith(".npy")
    if choosing and (is_file or not source):
        raise BadInput(f"--set {choosing[0]} is fixed by the checkpoint. Set keys of execution, or name an experiment.")
    if source and is_file:
        states = _in_file(user_path(source), steps, card)
    else:
        views = find_shards([source], home, choosing) if source else _own_shards(checkpoint, home)
        states = _in_episode(views, episode, steps, card)
    changed = edit_all(states, edits, card)

    execution = assemble(own for own in read_overrides(overrides) if own.key.startswith("execution.")).execution
    actions = load_environment(card.env, checkpoint.manifest.locations, execution.device).spec.names_of_actions
    labeller = TrainedLabeller.of(checkpoint, execution) if card.reads_labels else None
    policy, pairs = loader.policy(execution.device), list(zip(states, changed, strict=True))
    examined = [examine(policy, labeller, *pair, actions) for pair in pairs]
    found = {"checkpoint": name, "edits": list(edits), "states": examined}
    return found, examination_page(found, [frames_of(*pair, card) for pair in pairs])


def _own_shards(checkpoint: Artifact, home: Home) -> list[ShardView]:
    shards = [home.store.find_build(ref) for ref in checkpoint.manifest.inputs if ref.asset == "trajectories"]
    if not shards or None in shards:
        problem = f"{checkpoint.manifest.name} has no dataset in {home.root}"
        raise BadInput(f"{problem}. Name an experiment, a recording, a shard's folder or a .npy file after it.")
    return [ShardView(shard) for shard in shards if shard]


def _chosen(typed: str | None, count: int) -> list[int]:
    numbers = list(map(int, evenly_spaced(count, USUAL_STATES))) if typed is None else numbers_in(typed, count, "steps")
    if len(numbers) > MOST_STATES:
        raise BadInput(f"--steps names {len(numbers):,} states. Choose {MOST_STATES} at most.", field="steps")
    return numbers


def _in_file(path: Path, steps: str | None, card: PolicyCard) -> list[State]:
    stored, shape = read_observations(path), card.frame_shape or (card.observation_size,)
    if stored.shape[-len(shape) :] != shape or not stored.size:
        problem = f"{path} has shape {stored.shape}, and this policy's observations {shape}"
        raise BadInput(f"{problem}. Save one of them, or a stack.", file=path, field="observation")
    rows, scale = stored.reshape(-1, card.observation_size), 255 if card.frame_shape and stored.dtype == np.uint8 else 1
    states = [State(f"row {row}", rows[row].astype(np.float32) / scale) for row in _chosen(steps, len(rows))]
    if wild := next((state for state in states if not np.isfinite(state.observation).all()), None):
        raise BadInput(
            f"{path} holds a NaN or an infinity, in {wild.name}. Save it again.", file=path, field="observation"
        )
    if card.frame_shape:
        return [
            state._replace(frame=(255 * state.observation).round().astype(np.uint8).reshape(shape)) for state in states
        ]
    return states


def _in_episode(views: Sequence[ShardView], number: int, steps: str | None, card: PolicyCard) -> list[State]:
    """Episodes are counted across the shards, as in the viewer."""
    if (size := views[0].shard.codec.size) != card.observation_size:
        problem = f"These episodes have {size} values in an observation, and this policy takes {card.observation_size}"
        raise BadInput(f"{problem}. Give episodes of its own game.")
    starts = np.cumsum([0, *(len(view.shard) for view in views)])
    numbers_in(str(number), int(starts[-1]), "episode")
    view = views[position := int(np.searchsorted(starts, number, side="right")) - 1]
    [episode] = view.shard.episodes(range(first := number - int(starts[position]), first + 1))
    chosen, seen = _chosen(steps, len(episode)), episode.observations.reshape(-1, size)
    frames, _ = episode_frames(view, episode)
    return [
        State(
            f"episode {number}, step {step}",
            seen[step],
            Past(seen[:step], episode.actions[:step], episode.rewards[:step]),
            None if frames is None else frames[step],
        )
        for step in chosen
    ]
