"""The `skill` and `random_skill` assets: one skill, whatever came of it. Failing to learn is a result, not an error."""

from pathlib import Path

from ops.algorithms.training import weights_of
from ops.envs.craftax.layout import layout_of
from ops.envs.loading import load_environment
from ops.job import Job, Trial
from ops.policies.card import CURVES, PolicyCard
from ops.studies.skills.language import Rejected
from ops.studies.skills.library import QUESTIONS, read_library, refuse_module
from ops.studies.skills.policy import memory_size, read_experts
from ops.studies.skills.record import SkillRecord
from ops.studies.skills.sandbox import find_faults
from ops.studies.skills.settings import CODE, MODULES, RECORD, SKILLS, SkillRecipe
from ops.studies.skills.skill_policy import last_learned
from ops.studies.skills.structured_author import goals_of
from ops.studies.skills.synthesis import SkillSynthesis, first_observations
from ops.studies.skills.trainer import SkillTrainer, curves_table
from ops.studies.skills.writer import chat_for, compose
from resources.files import write_json
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import WEIGHTS, write_tensors


def build(job: Job[SkillRecipe]) -> Summary:
    prepare_jax(job.execution.device)
    learned = last_learned(job.inputs)
    earlier = list(map(SkillRecord.read, job.inputs))
    synthesis = SkillSynthesis(
        job, earlier, *((learned.read_json(MODULES), read_experts(learned)) if learned else ([], {}))
    )
    synthesis.run()
    record = synthesis.record
    write_json(job.output / RECORD, record.model_dump())
    if synthesis.training:
        _write_checkpoint(job.output, job.recipe, synthesis.training)
        write_table(job.output / CURVES, curves_table(synthesis.curve))
    return {
        "skill": record.name,
        "status": record.status,
        "reason": record.reason,
        "success": record.tests[-1].success if record.tests else None,
        "steps": record.steps,
        "tokens": record.tokens,
    }


def _write_checkpoint(folder: Path, recipe: SkillRecipe, training: SkillTrainer) -> None:
    (folder / CODE).write_text(training.chain.module.source, "utf-8")
    write_json(folder / MODULES, training.chain.sources)
    write_tensors(folder / WEIGHTS, weights_of(training.experts))
    expert, layout = training.expert, layout_of(recipe.env.name)
    PolicyCard(
        player=SKILLS,
        env=recipe.env,
        observation_size=layout.size,
        action_count=expert.action_count,
        width=expert.width,
        depth=expert.depth,
        memory=memory_size(layout),
        has_bonus_values=expert.has_bonus_values,
    ).write(folder)


def try_out(trial: Trial[SkillRecipe]) -> None:
    """A file's fault is the user's to fix, so it is refused before the run."""
    recipes = trial.recipes
    layout = layout_of(recipes[0].env.name)
    library = read_library(trial.stated.modules)
    if numbers := [recipe.number for recipe in recipes if recipe.module]:
        starts = first_observations(load_environment(recipes[0].env, {}, trial.execution.device))
        chains = [tuple(module.source for _, module in library[: number + 1]) for number in numbers]
        for number, fault in zip(numbers, find_faults(chains, layout, starts, trial.stated), strict=False):
            if fault:
                raise refuse_module(library[number][0], Rejected(fault))
    if authoring := recipes[-1].authoring:
        goals = [goal.name for goal in goals_of(recipes[0].env.name)]
        example = {"goals": goals, "goal": goals[0]}
        for purpose, given in QUESTIONS[authoring.form].items():
            compose(
                authoring.templates,
                purpose,
                layout,
                [SkillRecord(name="example")],
                {name: example.get(name, "") for name in given},
            )
        chat_for(authoring, layout, trial).try_out()
