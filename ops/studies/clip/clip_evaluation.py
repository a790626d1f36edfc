"""The `clip_evaluation` asset: one policy on the fixed worlds, clean and under each disturbance.

Beside it go what random play earns on those worlds, and what the policy saw in training.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, get_args

import numpy as np
import polars as pl
from PIL import Image

from ops.algorithms.host_envs import HostEnvs
from ops.envs.settings import family_of
from ops.evaluation.agents import PolicyAgent, random_agent
from ops.evaluation.episodes import Row, Slots, episodes_table, play_worlds
from ops.evaluation.results import Results, origin_of
from ops.evaluation.settings import EPISODES
from ops.evaluation.video import write_frames
from ops.job import Job
from ops.studies.clip.alignment import true_states
from ops.studies.clip.embedding import Item, key_of
from ops.studies.clip.envs import ClipLoader, DisturbedEnv, open_frames, open_training
from ops.studies.clip.settings import (
    CLEAN,
    SEEN,
    TRAINING_LEVELS,
    WORLDS,
    ClipRecipe,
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

# What training saw of the worlds and states that a policy is measured on.
# A small game has few of either, so new seeds don't make them new. Training is played again from its stored actions.


def hashes_of(items: Iterable[Item]) -> np.ndarray:
    """(N,) uint64, of clean frames or descriptions."""
    return np.array([int(key_of(item)[:16], 16) for item in items], np.uint64)


def seen_in_training(envs: DisturbedEnv, actions: np.ndarray, alignment: Targets | None) -> dict[str, np.ndarray]:
    """Hashes of the `frames` played on, episodes' `starts` and the loss's `targets`. `actions` is (steps, worlds)."""
    worlds = HostEnvs(envs, actions.shape[1])
    # As arrays, since sets of Procgen's 25 million frames would take gigabytes.
    seen = {name: [hashes_of([])] for name in ("frames", "starts", "targets")}
    is_start = np.ones(len(worlds.slots), bool)
    for chosen in actions:
        seen["frames"].append(frames := hashes_of(envs.clean[slot] for slot in worlds.slots.tolist()))
        seen["starts"].append(frames[is_start])
        if alignment:
            used = (item for item, is_held_out in true_states(envs, worlds.slots, alignment) if not is_held_out)
            seen["targets"].append(hashes_of(used))
        is_start = worlds.step(chosen).ended
    return {name: np.unique(np.concatenate(hashes)) for name, hashes in seen.items()}


def shares_seen(measured: Mapping[str, np.ndarray], seen: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    """For each kind of hash, the share of those `measured` on that training saw. None if there are none."""
    return {name: float(np.isin(own, seen[name]).mean()) if len(own) else None for name, own in measured.items()}


FILMED_STEPS = 200


def conditions(settings: Robustness) -> dict[str, Disturbance]:
    found = {CLEAN: Disturbance()}
    for kind in settings.kinds:
        for severity in settings.severities:
            found[f"{kind}/{severity}"] = Disturbance(
                kinds=get_args(Kind) if kind == "all" else (kind,), severity=severity
            )
    found |= {"sticky": Disturbance(sticky=settings.sticky)} if settings.sticky else {}
    return found | ({"frame_skip": Disturbance(frame_skip=settings.frame_skip)} if settings.frame_skip > 1 else {})


def film_name(condition: str) -> str:
    return f"{condition.replace('/', '-')}.gif"


def filmed_conditions(settings: Robustness) -> tuple[str, str]:
    return CLEAN, f"{settings.kinds[-1]}/{settings.severities[0]}"


def build(job: Job[RobustnessRecipe]) -> Summary:
    recipe, checkpoint = job.recipe, job.one("clip_policy")
    loader = ClipLoader(checkpoint)
    trained, card = loader.trained, loader.card
    is_greedy = recipe.evaluation.actions == "greedy" or loader.is_always_greedy
    agent = PolicyAgent(loader.policy(job.execution.device), trained.training_seed, is_greedy=is_greedy)

    def play(condition: str, disturbance: Disturbance) -> tuple[list[Row], list[np.ndarray]]:
        film: list[np.ndarray] = []

        def watch(slots: Slots, _: np.ndarray | None) -> None:
            if slots.worlds[0] == 0 and len(film) <= min(slots.steps[0], FILMED_STEPS - 1):
                film.extend(slots.envs.pictures(np.zeros(1, int)))

        envs = loader.disturbed(job, disturbance, None if condition == TRAINING_LEVELS else recipe.unseen_levels)
        is_filmed = condition in filmed_conditions(recipe.robustness)
        rows = play_worlds(envs, agent, recipe.evaluation, watch=watch if is_filmed else None)
        return [{"condition": condition, **row} for row in episodes_table(rows).to_dicts()], film

    wanted = conditions(recipe.robustness)
    rows: list[dict[str, Any]] = []
    wanted |= {TRAINING_LEVELS: Disturbance()} if family_of(recipe.env.name) == "procgen" else {}
    with job.progress(len(wanted), "conditions") as advance:
        for condition, disturbance in wanted.items():
            if saved := job.checkpoints.load(name := film_name(condition)):
                own, film = saved.notes["rows"], list(saved.arrays["film"])
            else:
                own, film = play(condition, disturbance)
                job.checkpoints.save(name, {"film": np.array(film, np.uint8)}, rows=own)
                job.checkpoints.stop_if_asked()
            rows += own
            if film:
                write_frames(job.output / name, list(map(Image.fromarray, film)))
            advance(1)
    write_table(job.output / WORLDS, _random_play(job, trained, card.action_count))
    actions = read_tensors(checkpoint, f"resume/{card.snapshot_steps[-1]}.safetensors")["actions"]
    envs = open_training(trained, job.locations, job.execution.device)
    write_tensors(job.output / SEEN, seen_in_training(envs, actions, trained.alignment))
    write_table(job.output / EPISODES, table := pl.DataFrame(rows))
    return {"clean_return": float(table.filter(condition=CLEAN)["return"].to_numpy().mean()), "conditions": len(wanted)}


def _random_play(job: Job[RobustnessRecipe], trained: ClipRecipe, action_count: int) -> pl.DataFrame:
    """Each world's `random_return`, and the hash of its `start`."""
    recipe, starts = job.recipe, list[np.ndarray]()
    opened = (recipe.env, job.locations, job.execution.device, trained.frames, Disturbance())
    make = partial(open_frames, *opened, unseen_levels=recipe.unseen_levels)

    def watch(slots: Slots, _: np.ndarray | None) -> None:
        if not slots.steps.any():
            starts.append(hashes_of(slots.observations[..., -3:]))

    agent = random_agent(action_count, trained.training_seed)
    played = episodes_table(play_worlds(make, agent, recipe.evaluation, watch=watch))
    return played.select("world", random_return="return", start=pl.Series(np.concatenate(starts)))


def clean_results(evaluation: Artifact) -> Results:
    return Results(read_table(evaluation, EPISODES).filter(condition=CLEAN), origin=origin_of(evaluation))
