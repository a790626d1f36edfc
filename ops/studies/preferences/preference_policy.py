"""The `preference_policy` asset: one method and one training seed, with its rounds of questions."""

from collections.abc import Sequence

import numpy as np

from assets.planner.plan import Plan, Step
from ops.algorithms.training import train
from ops.envs.make import open_pool
from ops.job import Job
from ops.llm.chat.cached import CachedChatModel
from ops.studies.preferences.footage import descriptions, pictures
from ops.studies.preferences.settings import PreferenceRecipe
from ops.studies.preferences.trainer import Course, require_suited
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary
from resources.store.store import ArtifactStore


def build(job: Job[PreferenceRecipe]) -> Summary:
    prepare_jax(job.execution.device)
    summary = train(job, course := Course(job), course.card)
    if rounds := course.rounds:
        rounds.write(job.output)
        missed = sum(bool(record["problem"]) for record in rounds.records)
        summary |= {"queries": rounds.asked, "labels": rounds.labels, "rounds_without_labels": missed}
    return summary


def try_out(steps: Sequence[Step], plan: Plan, store: ArtifactStore) -> None:
    recipes = [PreferenceRecipe.part_of(step.recipe) for step in steps]
    execution = plan.experiment.execution
    pool = open_pool(recipes[0].env, steps[0].locations, [0], device=execution.device)
    first = np.zeros(1, int)
    pool.reset(first)
    for recipe in {recipe.arm: recipe for recipe in recipes}.values():
        require_suited(recipe, pool.actions, pool.time_limit)
        if recipe.feedback and recipe.feedback.teacher in ("model", "person"):
            (descriptions if recipe.judge and recipe.judge.inputs == "text" else pictures)(pool, first)
        if recipe.judge:
            chat = CachedChatModel("teacher", recipe.judge, steps[-1].locations, execution, store.replies)
            chat.try_out()
