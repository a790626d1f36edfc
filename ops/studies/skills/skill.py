"""The `skill` and `random_skill` assets each hold one skill, whatever came of it.

A *skill* is a *module* of code that lists a chain of tasks, with a trained network, or *expert*, for each. The module
comes from a file, or from a language model, the *writer*, or for a `random_skill` from random choices. `SkillSynthesis`
does the writing and the training, and this file stores the result.

Failing to learn is a result, and not an error. A skill that trained is also a checkpoint.
"""

from ops.algorithms.training import weights_of
from ops.envs.craftax.layout import layout_of
from ops.envs.loading import load_environment
from ops.job import Job, Trial
from ops.policies.card import CURVES, PolicyCard
from ops.policies.encoder_trial import observations_of_random_play
from ops.studies.skills.library import QUESTIONS, bad_module_file, read_library
from ops.studies.skills.policy import memory_size, read_experts
from ops.studies.skills.record import SkillRecord
from ops.studies.skills.sandbox import find_faults
from ops.studies.skills.settings import CODE, MODULES, RECORD, SKILLS, Authoring, SkillRecipe
from ops.studies.skills.skill_policy import last_learned
from ops.studies.skills.structured_author import goals_of
from ops.studies.skills.synthesis import SkillSynthesis, first_observations
from ops.studies.skills.trainer import SkillTrainer, curves_table
from ops.studies.skills.writer import open_writer_chat, render_prompt
from resources.files import write_json
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import WEIGHTS, write_tensors


def build(job: Job[SkillRecipe]) -> Summary:
    """Write and train one skill on top of the earlier ones, which are the job's inputs."""
    prepare_jax(job.execution.device)
    earlier_records = [SkillRecord.read(skill) for skill in job.inputs]
    latest = last_learned(job.inputs)  # it holds the modules and the experts of all that were learned
    learned_sources = latest.read_json(MODULES) if latest else []
    learned_experts = read_experts(latest) if latest else {}
    if latest:
        PolicyCard.read(latest).load_encoder(job.locations)  # which refuses one that has changed under those experts

    synthesis = SkillSynthesis(job, earlier_records, learned_sources, learned_experts)
    synthesis.run()

    record = synthesis.record
    write_json(job.output / RECORD, record.model_dump())
    if synthesis.training:
        _write_checkpoint(job, synthesis.training)
        write_table(job.output / CURVES, curves_table(synthesis.curve))
    return {
        "skill": record.name,
        "status": record.status,
        "reason": record.reason,
        "success": record.tests[-1].success if record.tests else None,
        "steps": record.steps,
        "tokens": record.tokens,
    }


def _write_checkpoint(job: Job[SkillRecipe], training: SkillTrainer) -> None:
    folder = job.output
    recipe = job.recipe
    (folder / CODE).write_text(training.chain.module.source, "utf-8")
    write_json(folder / MODULES, training.chain.sources)
    write_tensors(folder / WEIGHTS, weights_of(training.experts))

    expert = training.expert
    layout = layout_of(recipe.env.name)
    card = PolicyCard(
        player=SKILLS,
        env=recipe.env,
        observation_size=layout.size,
        action_count=expert.action_count,
        width=expert.width,
        depth=expert.depth,
        memory=memory_size(layout),
        has_bonus_values=expert.has_bonus_values,
        encoder=recipe.ppo.encoder,
    )
    card = card.with_encoder_canary(lambda: observations_of_random_play(training.env), job.locations)
    card.write(folder)


def try_out(trial: Trial[SkillRecipe]) -> None:
    """Try the module files, the templates and the writer before the run, since their faults are the user's to fix."""
    _try_module_files(trial)
    authoring = trial.recipes[-1].authoring
    if authoring:
        _try_writer(authoring, trial)


def _try_module_files(trial: Trial[SkillRecipe]) -> None:
    numbers = [recipe.number for recipe in trial.recipes if recipe.module]
    if not numbers:
        return

    env_settings = trial.recipes[0].env
    library = read_library(trial.study_settings.modules)
    sources = tuple(file.module.source for file in library)
    chains = [sources[: number + 1] for number in numbers]
    starts = first_observations(load_environment(env_settings, {}, trial.execution.device))

    faults = find_faults(chains, layout_of(env_settings.name), starts, trial.study_settings)
    for number, fault in zip(numbers, faults, strict=False):  # the faults stop at a module that exceeds a limit
        if fault:
            raise bad_module_file(library[number].path, fault)


def _try_writer(authoring: Authoring, trial: Trial[SkillRecipe]) -> None:
    """Render each question's template with made-up values, and try the model."""
    env_name = trial.recipes[0].env.name
    layout = layout_of(env_name)
    goal_names = [goal.name for goal in goals_of(env_name)]
    examples = {"goals": goal_names, "goal": goal_names[0]}

    for purpose, variable_names in QUESTIONS[authoring.form].items():
        variables = {name: examples.get(name, "") for name in variable_names}
        render_prompt(authoring.templates, purpose, layout, [SkillRecord(name="example")], variables)
    open_writer_chat(authoring, layout, trial).try_out()
