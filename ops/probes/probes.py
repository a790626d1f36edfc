"""The `probes` asset measures what a linear model reads from the labels, and how much of that the observations lack.

A *label* is a vector for one step of the game, such as a language model's hidden state after it reads a prompt about
that step. A *probe* is a ridge regression from labels, observations or both to a *target*, such as the action taken or
the player's health. It is scored on held-out episodes. The report shows the scores.

`build` is the entry point. The *job* holds the inputs, the output folder and the *recipe*, which is the settings that
shape the output. A *shard* is one separately stored piece of the dataset.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from ops.data.settings import RETURNS
from ops.envs.craftax.decoder import decode
from ops.envs.craftax.layout import is_hostile, layout_of
from ops.envs.settings import OBSERVATION_SIZES, EnvSettings
from ops.job import Job
from ops.llm.labels.settings import stored_layer_suffix
from ops.llm.labels.stored_labels import StoredLabels
from ops.llm.text.schedule import labelled_steps
from ops.llm.text.settings import TEMPLATE_FIELD
from ops.probes.ridge import (
    Probe,
    ProbeErrors,
    ProbeTarget,
    Score,
    joint_features,
    rows_of_other_episodes,
    share_of_error_removed,
    split_by_episode,
)
from ops.probes.settings import PROBES, SAMPLE, ProbesRecipe
from ops.randomness import evenly_spaced, generator_for
from resources.files import write_json
from resources.store.manifest import Summary
from resources.store.observations import ObservationCodec
from resources.store.tables import read_table
from resources.store.tensors import write_tensors
from resources.store.trajectories import Trajectories

_MAX_SHARDS = 16  # that steps are drawn from
_MIN_EPISODES = 3  # one each to fit, to tune and to test
_SAVED_ROWS = 256
_FRAME_STRIDE = 3  # a frame is probed at every third pixel, each way
_THREAT_DISTANCE = 3  # in tiles


class TargetScores(TypedDict):
    """`TargetScores` say how well one target is read from each kind of feature."""

    hidden: Score  # from the labels alone
    observation: Score  # from the observations alone
    shuffled: Score  # from the labels of other episodes, which is the control
    both: Score  # from observations and labels
    added: Score  # what `both` gains beyond `observation`
    has_signal: bool | None  # whether the labels measurably add something; None with too few episodes to tell


class ProbesJson(TypedDict):
    """`ProbesJson` is the content of `probes.json`."""

    samples: int  # the steps that were probed
    episodes: int  # that they came from
    targets: dict[str, TargetScores | None]  # None for a target that doesn't vary in the test episodes
    prompt: NotRequired[str]  # the setting that the labels' prompts came from, if play has another
    future: NotRequired[int]  # the later steps that those prompts were written with


class _LabelledSteps(NamedTuple):
    """`_LabelledSteps` are steps from the dataset, with a row for each in every array."""

    episodes: np.ndarray  # a number for each episode, which no other shard uses
    observations: np.ndarray
    labels: np.ndarray
    actions: np.ndarray
    returns: np.ndarray  # to go


def build(job: Job[ProbesRecipe]) -> Summary:
    """Probe a sample of the dataset's labelled steps. Write the scores, and a few of the steps."""
    steps = _sample_steps(job)
    step_count = len(steps.episodes)
    episode_count = len(np.unique(steps.episodes))
    first_artifact = job.all("trajectories")[0]
    first_shard = Trajectories(first_artifact)

    targets = _targets(steps, first_shard)
    env = EnvSettings(**first_artifact.manifest.settings["env"])
    observations = _observation_features(steps.observations, first_shard.codec, env.private_columns)
    scores = run_probes(steps.episodes, steps.labels, observations, targets) if episode_count >= _MIN_EPISODES else {}

    probes = ProbesJson(samples=step_count, episodes=episode_count, targets=scores)
    labeller = job.recipe.labeller
    if labeller.future or labeller.play_template:
        probes["prompt"] = TEMPLATE_FIELD
        probes["future"] = labeller.future
    write_json(job.output / PROBES, probes)
    _save_some_steps(job.output / SAMPLE, steps, first_shard.codec)

    summary: Summary = {"samples": step_count}
    for name, target_scores in scores.items():
        if target_scores:
            summary[name] = target_scores["hidden"]["score"]
    return summary


def _sample_steps(job: Job[ProbesRecipe]) -> _LabelledSteps:
    """Draw labelled steps, in equal shares from a few shards."""
    labeller = job.recipe.labeller
    generator = generator_for("probe sample")
    shards = list(zip(job.all("trajectories"), job.all("returns"), job.all("hidden_states"), strict=True))
    shard_numbers = np.sort(generator.permutation(len(shards))[:_MAX_SHARDS]).tolist()
    steps_per_shard = job.recipe.probes.samples // len(shard_numbers)

    parts = []
    for number in shard_numbers:
        trajectories, returns, hidden_states = shards[number]
        shard = Trajectories(trajectories)
        labels = StoredLabels(hidden_states, stored_layer_suffix(hidden_states, labeller.layer))
        label_rows = np.sort(generator.permutation(np.flatnonzero(labels.is_present))[:steps_per_shard])

        episode_by_label, step_by_label = labelled_steps(shard.lengths, labeller.every)
        episodes = episode_by_label[label_rows]
        steps = step_by_label[label_rows]
        step_rows = shard.rows_at(episodes, steps)
        parts.append(
            _LabelledSteps(
                episodes=episodes + (number << 32),
                observations=shard.observations_at(episodes, steps),
                labels=labels.at(label_rows),
                actions=shard.actions[step_rows],
                returns=read_table(returns, RETURNS)["return_to_go"].to_numpy()[step_rows],
            )
        )
    return _LabelledSteps(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _targets(steps: _LabelledSteps, shard: Trajectories) -> dict[str, ProbeTarget]:
    """Return what the probes try to read: the action and the return, and in a symbolic game some of the scene."""
    targets = {}
    if shard.environment in OBSERVATION_SIZES:
        targets = _scene_targets(steps.observations, shard.environment)
    targets["action"] = ProbeTarget(np.eye(shard.action_count)[steps.actions], is_choice=True)
    targets["return"] = ProbeTarget(steps.returns[:, None])
    return targets


def _scene_targets(observations: np.ndarray, environment: str) -> dict[str, ProbeTarget]:
    """Decode the health, the inventory and the number of hostile creatures nearby from Craftax's observations."""
    layout = layout_of(environment)
    decoded = decode(observations, layout)
    health_column = [value.name for value in layout.values].index("health")
    is_inventory = [value.group == "inventory" for value in layout.values]

    is_hostile_kind = [is_hostile(creature) for creature in layout.creatures]
    is_near = [abs(row) + abs(column) <= _THREAT_DISTANCE for row, column in layout.places]
    creatures = decoded.creatures.as_masks(len(decoded), len(layout.creatures), layout.tiles)  # (steps, kinds, tiles)
    threats = creatures[:, is_hostile_kind][:, :, is_near]
    return {
        "health": ProbeTarget(decoded.values[:, [health_column]]),
        "inventory": ProbeTarget(decoded.values[:, is_inventory]),
        "threats": ProbeTarget(threats.sum(axis=(1, 2), dtype=float)[:, None]),
    }


def _observation_features(observations: np.ndarray, codec: ObservationCodec, private_columns: int) -> np.ndarray:
    """Drop the last columns, which policies don't see, and thin out the pixels of frames."""
    visible = observations[:, : codec.size - private_columns]
    if not codec.frame_shape:
        return visible
    frames = visible.reshape(-1, *codec.frame_shape)
    return frames[:, ::_FRAME_STRIDE, ::_FRAME_STRIDE].reshape(len(visible), -1)


def _save_some_steps(path: Path, steps: _LabelledSteps, codec: ObservationCodec) -> None:
    rows = evenly_spaced(len(steps.episodes), _SAVED_ROWS)
    packed = replace(codec, is_bytes=False).pack(steps.observations[rows])
    write_tensors(path, {**packed._asdict(), "labels": steps.labels[rows], "episodes": steps.episodes[rows]})


def run_probes(
    episodes: np.ndarray, labels: np.ndarray, observations: np.ndarray, targets: dict[str, ProbeTarget]
) -> dict[str, TargetScores | None]:
    """Score each target from the labels, the observations, both, and shuffled labels.

    Every array has a row for each step. A target that doesn't vary in the test episodes gets None.
    """
    split = split_by_episode(episodes)

    def errors_by_target(features: np.ndarray, *, standardise: bool) -> dict[str, ProbeErrors]:
        probe = Probe(features, split, standardise=standardise)
        errors = {name: probe.errors(target) for name, target in targets.items()}
        return {name: target_errors for name, target_errors in errors.items() if target_errors}

    from_labels = errors_by_target(labels, standardise=True)
    # Observations are already scaled, and standardising would blow up their rare bits.
    from_observations = errors_by_target(observations, standardise=False)
    from_shuffled = errors_by_target(labels[rows_of_other_episodes(episodes)], standardise=True)
    from_joint = errors_by_target(joint_features(observations, labels, split), standardise=False)

    scores: dict[str, TargetScores | None] = dict.fromkeys(targets)
    for name in from_joint:
        scores[name] = _target_scores(from_labels[name], from_observations[name], from_shuffled[name], from_joint[name])
    return scores


def _target_scores(
    from_labels: ProbeErrors, from_observations: ProbeErrors, from_shuffled: ProbeErrors, from_joint: ProbeErrors
) -> TargetScores:
    # A reader of both may ignore either, where it brings only noise.
    from_both = min(from_observations, from_labels, from_joint, key=lambda errors: errors.tuning)
    shuffled = share_of_error_removed(from_shuffled)
    both = share_of_error_removed(from_both)
    added = share_of_error_removed(from_both, beyond=from_observations)
    return TargetScores(
        hidden=share_of_error_removed(from_labels),
        observation=share_of_error_removed(from_observations),
        shuffled=shuffled,
        both=both,
        added=added,
        has_signal=_has_signal(both, added, shuffled),
    )


def _has_signal(both: Score, added: Score, shuffled: Score) -> bool | None:
    """Tell whether the probe of both measurably beats the observations, shuffled labels and a constant guess.

    Beating the observations is not enough, since their probe may do worse than a guess.
    """
    if both["interval"] is None or added["interval"] is None:
        return None
    least_score, _ = both["interval"]
    least_added, _ = added["interval"]
    return least_score > max(shuffled["score"], 0) and least_added > 0
