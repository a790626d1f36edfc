"""The `clip_evaluation` asset: one policy on the fixed worlds, clean and under each disturbance.

Beside it go what random play earns on those worlds, and what the policy saw in training.
"""

from typing import Any, get_args

import numpy as np
import polars as pl
from PIL import Image

from ops.envs.families import family_of
from ops.envs.vector import Pool, PoolWrapper
from ops.evaluation.film import write_frames
from ops.evaluation.playing import play_pool
from ops.evaluation.results import EPISODES
from ops.job import Job
from ops.policies.card import PolicyCard
from ops.policies.flax_actor import load_ppo_actor
from ops.randomness import sample_actions
from ops.studies.clip.embedding import EmbeddedPool, frozen_encoder_of
from ops.studies.clip.envs import open_frames, open_training
from ops.studies.clip.overlap import hashes_of, seen_in_training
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
)
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import read_tensors, write_tensors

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
    trained = ClipRecipe(**checkpoint.manifest.settings)
    card = PolicyCard.read(checkpoint)
    actor = load_ppo_actor(checkpoint, card, job.execution.device, -1)
    is_greedy = recipe.evaluation.actions == "greedy" or trained.rainbow is not None
    frozen = frozen_encoder_of(job, trained)

    def choose(observations: np.ndarray, generators: list[np.random.Generator]) -> np.ndarray:
        logits, _ = actor.run("logits", observations, None, None)
        return logits.argmax(axis=1) if is_greedy else sample_actions(logits, generators)

    def play(condition: str, disturbance: Disturbance) -> tuple[list[dict[str, Any]], list[np.ndarray]]:
        unseen = None if condition == TRAINING_LEVELS else recipe.unseen_levels
        film: list[np.ndarray] = []

        def open_worlds(seeds: list[int]) -> Pool:
            pool = open_frames(
                recipe.env, job.locations, job.execution.device, trained.frames, disturbance, seeds, unseen
            )
            return EmbeddedPool(pool, frozen) if frozen else pool

        def watch(pool: Pool) -> None:
            if condition in filmed_conditions(recipe.robustness) and len(film) < FILMED_STEPS:
                film.extend(pool.pictures(np.zeros(1, int)))

        rows = play_pool(open_worlds, choose, recipe.evaluation, trained.training_seed, watch)
        return [{"condition": condition, **row} for row in rows], film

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
    pool = open_training(trained, job.locations, job.execution.device)
    write_tensors(job.output / SEEN, seen_in_training(pool, actions, trained.alignment))
    write_table(job.output / EPISODES, table := pl.DataFrame(rows))
    return {"clean_return": float(table.filter(condition=CLEAN)["return"].to_numpy().mean()), "conditions": len(wanted)}


def _random_play(job: Job[RobustnessRecipe], trained: ClipRecipe, action_count: int) -> pl.DataFrame:
    """Each world's `random_return`, and the hash of its `start`."""
    recipe, starts = job.recipe, list[np.ndarray]()

    class NotingStarts(PoolWrapper):
        def reset(self, slots: np.ndarray) -> np.ndarray:
            observations = super().reset(slots)
            starts.append(hashes_of(observations[..., -3:]))
            return observations

    def open_worlds(seeds: list[int]) -> Pool:
        device, unseen = job.execution.device, recipe.unseen_levels
        return NotingStarts(
            open_frames(recipe.env, job.locations, device, trained.frames, Disturbance(), seeds, unseen)
        )

    def choose(_: np.ndarray, generators: list[np.random.Generator]) -> np.ndarray:
        return sample_actions(np.zeros((len(generators), action_count)), generators)

    played = pl.DataFrame(play_pool(open_worlds, choose, recipe.evaluation, trained.training_seed))
    return played.select("world", random_return="return", start=pl.Series(np.concatenate(starts)))
