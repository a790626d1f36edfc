"""The `preference_policy` asset is an agent for one method and one training seed, with its rounds of questions.

A *method* is PPO or SAC, on the game's reward or on a learned one. The job's *recipe*, its settings, calls it `arm`. In
a *round*, training pauses, a *teacher* says which of two clips is better in each of several pairs, the *queries*, and
the reward model is fitted to the answers, or *labels*. A teacher that is a model is the recipe's `judge`.
"""

import numpy as np

from ops.algorithms.training import train
from ops.envs.make import make_vector_env
from ops.job import Job, Trial
from ops.studies.preferences.episodes import descriptions, pictures
from ops.studies.preferences.settings import PreferenceRecipe
from ops.studies.preferences.teachers import open_teacher_chat
from ops.studies.preferences.trainer import PreferenceTrainer, require_suitable_game
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary


def build(job: Job[PreferenceRecipe]) -> Summary:
    """Train the agent, and store its checkpoint with each round's queries and reward model."""
    prepare_jax(job.execution.device)
    trainer = PreferenceTrainer(job)
    summary = train(job, trainer, trainer.card)

    rounds = trainer.rounds
    if rounds:
        rounds.write(job.output)
        summary["queries"] = rounds.query_count
        summary["labels"] = rounds.label_count
        summary["rounds_without_labels"] = len([record for record in rounds.records if record["problem"]])
    return summary


def try_out(trial: Trial[PreferenceRecipe]) -> None:
    """Check before a run that each method suits the game, and that its teacher can be shown clips and asked."""
    envs = make_vector_env(trial.recipes[0].env, trial.locations, [0], device=trial.execution.device)
    slots = np.array([0])
    envs.reset(slots)

    recipe_by_method = {recipe.arm: recipe for recipe in trial.recipes}  # one seed of each is enough
    for recipe in recipe_by_method.values():
        require_suitable_game(recipe, envs.actions, envs.time_limit)
        if recipe.judge and recipe.judge.inputs == "text":
            descriptions(envs, slots)
        elif recipe.feedback and recipe.feedback.teacher in ("model", "person"):
            pictures(envs, slots)
        if recipe.judge:
            open_teacher_chat(recipe.judge, trial).try_out()
