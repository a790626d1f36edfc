"""The `probes` asset: what a linear model reads from the labels, and how much of that the observations lack."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ops.data.settings import RETURNS
from ops.envs.craftax.decoder import decode
from ops.envs.craftax.layout import is_hostile, layout_of
from ops.envs.settings import OBSERVATION_SIZES, EnvSettings
from ops.job import Job
from ops.llm.labels.settings import suffix_in
from ops.llm.labels.stored_labels import StoredLabels
from ops.llm.text.schedule import labelled_steps
from ops.probes.ridge import (
    Errors,
    Probe,
    Score,
    Target,
    from_other_episodes,
    share_removed,
    side_by_side,
    split_by_episode,
)
from ops.probes.settings import PROBES, SAMPLE, ProbesRecipe
from ops.randomness import evenly_spaced, generator_for
from resources.files import write_json
from resources.store.manifest import Summary
from resources.store.observations import Packed
from resources.store.tables import read_table
from resources.store.tensors import write_tensors
from resources.store.trajectories import Trajectories

# What the probes try to read, from a symbolic observation.


THREAT_DISTANCE = 3


def scene_targets(observations: np.ndarray, environment: str) -> dict[str, Target]:
    layout = layout_of(environment)
    decoded = decode(observations, layout)
    names = [value.name for value in layout.values]
    is_near = [abs(row) + abs(col) <= THREAT_DISTANCE for row, col in layout.places]
    creatures = decoded.creatures.as_masks(len(decoded), len(layout.creatures), layout.tiles)
    threats = creatures[:, list(map(is_hostile, layout.creatures))][:, :, is_near]
    return {
        "health": Target(decoded.values[:, [names.index("health")]]),
        "inventory": Target(decoded.values[:, [value.group == "inventory" for value in layout.values]]),
        "threats": Target(threats.sum(axis=(1, 2), dtype=float)[:, None]),
    }


MAX_SHARDS = 16
SAVED_ROWS = 256
FRAME_STRIDE = 3


class Sample(NamedTuple):
    episodes: np.ndarray  # numbered across shards
    observations: np.ndarray
    labels: np.ndarray
    actions: np.ndarray
    returns: np.ndarray


def build(job: Job[ProbesRecipe]) -> Summary:
    sample = _sample(job)
    shard = Trajectories(job.all("trajectories")[0])
    episodes = len(np.unique(sample.episodes))
    targets = scene_targets(sample.observations, shard.environment) if shard.environment in OBSERVATION_SIZES else {}
    targets |= {
        "action": Target(np.eye(shard.action_count)[sample.actions], is_choice=True),
        "return": Target(sample.returns[:, None]),
    }
    private = EnvSettings(**job.all("trajectories")[0].manifest.settings["env"]).private_columns
    seen = sample.observations[:, : shard.codec.size - private]
    if shape := shard.codec.frame_shape:
        seen = seen.reshape(-1, *shape)[:, ::FRAME_STRIDE, ::FRAME_STRIDE].reshape(len(seen), -1)
    scores = run_probes(sample.episodes, sample.labels, seen, targets) if episodes >= 3 else {}
    write_json(job.output / PROBES, {"samples": len(seen), "episodes": episodes, "targets": scores})

    rows = evenly_spaced(len(seen), SAVED_ROWS)
    packed: Packed = replace(shard.codec, is_bytes=False).pack(sample.observations[rows])
    write_tensors(
        job.output / SAMPLE, packed._asdict() | {"labels": sample.labels[rows], "episodes": sample.episodes[rows]}
    )
    return {"samples": len(seen), **{name: row["hidden"]["score"] for name, row in scores.items() if row}}


def run_probes(
    episodes: np.ndarray, labels: np.ndarray, observations: np.ndarray, targets: dict[str, Target]
) -> dict[str, dict[str, Any] | None]:
    """A target that doesn't vary in the test episodes has None."""
    split = split_by_episode(episodes)

    def errors_from(features: np.ndarray, *, standardise: bool) -> dict[str, Errors]:
        probe = Probe(features, split, standardise=standardise)
        return {name: errors for name, target in targets.items() if (errors := probe.errors(target))}

    alone = {
        "hidden": errors_from(labels, standardise=True),
        # Observations are already scaled, and standardising would blow up their rare bits.
        "observation": errors_from(observations, standardise=False),
        "shuffled": errors_from(labels[from_other_episodes(episodes)], standardise=True),
    }
    scores: dict[str, dict[str, Any] | None] = dict.fromkeys(targets)
    for name, joint in errors_from(side_by_side(observations, labels, split), standardise=False).items():
        # A reader of both may ignore either, where it brings only noise.
        both = min(alone["observation"][name], alone["hidden"][name], joint, key=lambda errors: errors.tuning)
        row = {kind: share_removed(errors[name]) for kind, errors in alone.items()}
        row |= {"both": share_removed(both), "added": share_removed(both, beyond=alone["observation"][name])}
        scores[name] = row | {"has_signal": _has_signal(row)}
    return scores


def _has_signal(row: dict[str, Score]) -> bool | None:
    """Beating the observations is not enough, since their probe may do worse than a guess."""
    both, added = row["both"]["interval"], row["added"]["interval"]
    return both[0] > max(row["shuffled"]["score"], 0) and added[0] > 0 if both and added else None


def _sample(job: Job[ProbesRecipe]) -> Sample:
    """Labelled steps, in equal shares from a few shards."""
    spec = job.recipe.labeller
    generator = generator_for("probe sample")
    parts = []
    shards = list(zip(job.all("trajectories"), job.all("returns"), job.all("hidden_states"), strict=True))
    chosen = np.sort(generator.permutation(len(shards))[:MAX_SHARDS])
    for number, (trajectories, returns, hidden_states) in ((number, shards[number]) for number in chosen):
        shard = Trajectories(trajectories)
        labels = StoredLabels(hidden_states, suffix_in(hidden_states, spec.layer))
        rows = np.sort(
            generator.permutation(np.flatnonzero(labels.is_present))[: job.recipe.probes.samples // len(chosen)]
        )
        episodes, steps = (column[rows] for column in labelled_steps(shard.lengths, spec.every))
        step_rows = shard.rows_at(episodes, steps)
        parts.append(
            Sample(
                episodes=episodes + (int(number) << 32),
                observations=shard.observations_at(episodes, steps),
                labels=labels.at(rows),
                actions=shard.actions[step_rows],
                returns=read_table(returns, RETURNS)["return_to_go"].to_numpy()[step_rows],
            )
        )
    return Sample(*map(np.concatenate, zip(*parts, strict=True)))
