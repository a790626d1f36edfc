"""The `preference_policy` asset: one method and one training seed, with its rounds of questions."""

import numpy as np

from ops.algorithms.training import train
from ops.envs.make import make_vector_env
from ops.job import Job, Trial
from ops.studies.preferences.episodes import descriptions, pictures
from ops.studies.preferences.settings import PreferenceRecipe
from ops.studies.preferences.teachers import chat_for
from ops.studies.preferences.trainer import PreferenceTrainer, require_suited
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary


def build(job: Job[PreferenceRecipe]) -> Summary:
    prepare_jax(job.execution.device)
    summary = train(job, trainer := PreferenceTrainer(job), trainer.card)
    if rounds := trainer.rounds:
        rounds.write(job.output)
        missed = sum(bool(record["problem"]) for record in rounds.records)
        summary |= {"queries": rounds.asked, "labels": rounds.labels, "rounds_without_labels": missed}
    return summary


def try_out(trial: Trial[PreferenceRecipe]) -> None:
    recipes, execution = trial.recipes, trial.execution
    envs = make_vector_env(recipes[0].env, trial.locations, [0], device=execution.device)
    first = np.zeros(1, int)
    envs.reset(first)
    for recipe in {recipe.arm: recipe for recipe in recipes}.values():
        require_suited(recipe, envs.actions, envs.time_limit)
        if recipe.feedback and recipe.feedback.teacher in ("model", "person"):
            (descriptions if recipe.judge and recipe.judge.inputs == "text" else pictures)(envs, first)
        if recipe.judge:
            chat_for(recipe.judge, trial).try_out()
