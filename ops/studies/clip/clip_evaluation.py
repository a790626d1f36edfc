"""The `clip_evaluation` asset holds one policy's episodes on the fixed worlds, clean and under each disturbance.

It also holds what random play earns on those worlds, and hashes of what the policy saw in training. A small game has
few worlds and states, so new seeds don't make them new, and the report says how many of them training had seen.

A *world* is one seeded episode of the game, and every policy plays the same ones. A *disturbance* spoils the frames or
the actions, and a *condition* is the name of one, such as `noise/mild`, or `clean` for none. A *target* is the
description or frame whose embedding the policy's latent was trained to match.
"""

from collections.abc import Iterable
from typing import NamedTuple, get_args

import numpy as np
import polars as pl
from PIL import Image

from ops.algorithms.host_envs import HostEnvs
from ops.envs.settings import family_of
from ops.evaluation.agents import PolicyAgent, random_agent
from ops.evaluation.episodes import EpisodeRow, Slots, episodes_table, play_worlds
from ops.evaluation.results import Results, origin_of
from ops.evaluation.settings import EPISODES
from ops.evaluation.video import write_frames
from ops.job import Job
from ops.studies.clip.alignment import true_states
from ops.studies.clip.embedding import TextOrFrame, content_hash
from ops.studies.clip.envs import ClipLoader, DisturbedEnv, newest_frame, open_frame_envs, open_training_envs
from ops.studies.clip.settings import (
    CLEAN,
    SEEN,
    TRAINING_LEVELS,
    WORLDS,
    Disturbance,
    Kind,
    Robustness,
    RobustnessRecipe,
    Targets,
)
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table, write_table
from resources.store.tensors import read_tensors, write_tensors

_MAX_VIDEO_FRAMES = 200


class _PlayedCondition(NamedTuple):
    episodes: list[EpisodeRow]  # one for each world
    video: list[np.ndarray]  # the first world's frames, as the agent saw them; empty if the condition is not filmed


def build(job: Job[RobustnessRecipe]) -> Summary:
    """Evaluate the policy under each condition, and store the episodes, the videos and the two references."""
    loader = ClipLoader(job.one("clip_policy"))
    is_greedy = job.recipe.evaluation.actions == "greedy" or loader.is_always_greedy
    agent = PolicyAgent(loader.policy(job.execution.device), loader.policy_recipe.training_seed, is_greedy=is_greedy)

    conditions = conditions_of(job.recipe.robustness)
    if family_of(job.recipe.env.name) == "procgen":
        conditions[TRAINING_LEVELS] = Disturbance()

    rows = []
    with job.progress(len(conditions), "conditions") as advance:
        for condition, disturbance in conditions.items():
            played = _load_progress(job, condition)
            if played is None:
                played = _play_condition(job, loader, agent, condition, disturbance)
                _save_progress(job, condition, played)
            rows += played.episodes
            if played.video:
                write_frames(job.output / video_name(condition), [Image.fromarray(frame) for frame in played.video])
            advance(1)

    write_table(job.output / WORLDS, _play_at_random(job, loader))
    write_tensors(job.output / SEEN, _replay_training(job, loader))
    episodes = pl.DataFrame(rows)
    write_table(job.output / EPISODES, episodes)

    clean_returns = episodes.filter(condition=CLEAN)["return"].to_numpy()
    return {"clean_return": float(clean_returns.mean()), "conditions": len(conditions)}


def clean_results(evaluation: Artifact) -> Results:
    """Return an evaluation's undisturbed episodes, which are those that MLflow and `compare` show."""
    return Results(read_table(evaluation, EPISODES).filter(condition=CLEAN), origin=origin_of(evaluation))


def conditions_of(settings: Robustness) -> dict[str, Disturbance]:
    """Return each condition's disturbance by name. A disturbance of frames is named as in `noise/mild`."""
    conditions = {CLEAN: Disturbance()}
    for kind in settings.kinds:
        kinds = get_args(Kind) if kind == "all" else (kind,)
        for severity in settings.severities:
            conditions[f"{kind}/{severity}"] = Disturbance(kinds=kinds, severity=severity)
    if settings.sticky:
        conditions["sticky"] = Disturbance(sticky=settings.sticky)
    if settings.frame_skip > 1:
        conditions["frame_skip"] = Disturbance(frame_skip=settings.frame_skip)
    return conditions


def filmed_conditions(settings: Robustness) -> tuple[str, str]:
    """Return the conditions that get a video: the clean one, and the last kind at the first severity."""
    return CLEAN, f"{settings.kinds[-1]}/{settings.severities[0]}"


def video_name(condition: str) -> str:
    """Return the file name of a condition's video, which also names the condition's saved progress."""
    return f"{condition.replace('/', '-')}.gif"


def _play_condition(
    job: Job[RobustnessRecipe], loader: ClipLoader, agent: PolicyAgent, condition: str, disturbance: Disturbance
) -> _PlayedCondition:
    recipe = job.recipe
    video: list[np.ndarray] = []

    def film_first_world(slots: Slots, _: np.ndarray | None) -> None:
        has_new_frame = slots.steps[0] >= len(video)  # its steps stop counting once its episode is over
        if slots.worlds[0] == 0 and has_new_frame and len(video) < _MAX_VIDEO_FRAMES:
            video.extend(slots.envs.pictures(np.array([0])))

    unseen_levels = None if condition == TRAINING_LEVELS else recipe.unseen_levels
    make_envs = loader.disturbed_env(job, disturbance, unseen_levels)
    watch = film_first_world if condition in filmed_conditions(recipe.robustness) else None
    episodes = episodes_table(play_worlds(make_envs, agent, recipe.evaluation, watch=watch))
    return _PlayedCondition([{"condition": condition, **row} for row in episodes.to_dicts()], video)


def _save_progress(job: Job[RobustnessRecipe], condition: str, played: _PlayedCondition) -> None:
    job.checkpoints.save(video_name(condition), {"film": np.array(played.video, np.uint8)}, rows=played.episodes)
    job.checkpoints.stop_if_asked()


def _load_progress(job: Job[RobustnessRecipe], condition: str) -> _PlayedCondition | None:
    saved = job.checkpoints.load(video_name(condition))
    if saved is None:
        return None
    return _PlayedCondition(saved.notes["rows"], list(saved.arrays["film"]))


def _play_at_random(job: Job[RobustnessRecipe], loader: ClipLoader) -> pl.DataFrame:
    """Return a row for each `world`, with its `random_return`, and the hash of its first frame as `start`."""
    recipe = job.recipe
    frames = loader.policy_recipe.frames
    device = job.execution.device
    start_hashes = []

    def make_envs(seeds: list[int]) -> DisturbedEnv:
        return open_frame_envs(recipe.env, job.locations, device, frames, Disturbance(), seeds, recipe.unseen_levels)

    def note_starts(slots: Slots, _: np.ndarray | None) -> None:
        if not slots.steps.any():
            start_hashes.append(short_hashes(newest_frame(slots.observations)))

    agent = random_agent(loader.card.action_count, loader.policy_recipe.training_seed)
    episodes = episodes_table(play_worlds(make_envs, agent, recipe.evaluation, watch=note_starts))
    return episodes.select("world", random_return="return", start=pl.Series(np.concatenate(start_hashes)))


def _replay_training(job: Job[RobustnessRecipe], loader: ClipLoader) -> dict[str, np.ndarray]:
    """Play the policy's training again from the actions in its last saved state, and return what it saw."""
    last_step = loader.card.snapshot_steps[-1]
    actions = read_tensors(loader.checkpoint, f"resume/{last_step}.safetensors")["actions"]
    envs = open_training_envs(loader.policy_recipe, job.locations, job.execution.device)
    return seen_in_training(envs, actions, loader.policy_recipe.alignment)


def seen_in_training(envs: DisturbedEnv, actions: np.ndarray, alignment: Targets | None) -> dict[str, np.ndarray]:
    """Play the (steps, worlds) actions, and return the distinct hashes of what was seen, for `seen.safetensors`.

    `frames` are the clean frames that were acted on, `starts` those that began an episode, and `targets` the
    descriptions or frames that the alignment loss used.
    """
    worlds = HostEnvs(envs, actions.shape[1])
    # These are lists of arrays, since sets of Procgen's 25 million frames would take gigabytes.
    hashes = {name: [short_hashes([])] for name in ("frames", "starts", "targets")}
    is_start = np.ones(len(worlds.slots), bool)
    for step_actions in actions:
        frame_hashes = short_hashes(envs.clean_frames[slot] for slot in worlds.slots.tolist())
        hashes["frames"].append(frame_hashes)
        hashes["starts"].append(frame_hashes[is_start])
        if alignment:
            states = true_states(envs, worlds.slots, alignment)
            hashes["targets"].append(short_hashes(state.content for state in states if not state.is_held_out))
        is_start = worlds.step(step_actions).ended
    return {name: np.unique(np.concatenate(arrays)) for name, arrays in hashes.items()}


def short_hashes(contents: Iterable[TextOrFrame]) -> np.ndarray:
    """Return an (N,) uint64 hash of each of these clean frames or descriptions."""
    return np.array([int(content_hash(content)[:16], 16) for content in contents], np.uint64)
