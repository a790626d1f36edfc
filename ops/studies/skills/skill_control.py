"""The `skill_control` asset trains plain PPO toward one skill's goal, with the settings and steps that the skill had.

A control has one network in place of the skill's experts. It is paid for the goal alone, or for each of the tasks.

A *skill* is a *chain* of tasks with a network, or *expert*, for each, and the last task is its *goal*. The control
shows whether that division helps. The job's *recipe* holds its settings, in which `arm` is `goal` or `tasks`.
"""

from ops.algorithms.loop import resume, train_to_the_end
from ops.algorithms.ppo.ppo import PpoUpdate
from ops.algorithms.training import OnlineRun, weights_of
from ops.envs.loading import load_environment
from ops.job import Job
from ops.policies.card import CARD, CURVES, PolicyCard
from ops.randomness import key_for
from ops.studies.skills.chain import chain_of
from ops.studies.skills.experts import TaskConditioned, control_chain
from ops.studies.skills.record import SkillRecord
from ops.studies.skills.settings import MODULES, SKILLS, ControlRecipe
from ops.studies.skills.trainer import chain_trainer, curve_group_of, curves_table, expert_network
from resources.files import write_json
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import WEIGHTS, write_tensors


def build(job: Job[ControlRecipe]) -> Summary:
    """Train the control of the last skill among the job's inputs, and write its checkpoint."""
    recipe = job.recipe
    skills = job.all("skill")
    compared_skill = skills[-1]
    if CARD not in compared_skill:  # it never trained, so there is nothing to compare with
        return {"steps": 0}
    # A skill starts from earlier experts, so their steps are its own too, as are those of every failed try.
    total_steps = sum(SkillRecord.read(skill).steps for skill in skills)

    prepare_jax(job.execution.device)
    env = load_environment(recipe.env, job.locations, job.execution.device)
    chain = control_chain(recipe.arm, chain_of(*compared_skill.read_json(MODULES)))
    network = TaskConditioned(expert_network(env, recipe.env, recipe.ppo, job.locations), len(chain.tasks))
    seed = int(key_for("skill control", recipe.seed, recipe.number)[0])
    trainer = chain_trainer(
        env, recipe.env.name, chain, recipe.ppo, recipe.skills, PpoUpdate(network, recipe.ppo), seed
    )

    run = OnlineRun(trainer, total_steps)
    run.curve_group = curve_group_of(version=0)
    resume(job, run)
    train_to_the_end(job, run)

    card = PolicyCard.read(compared_skill).model_copy(update={"player": f"{SKILLS}_{recipe.arm}_control"})
    card.write(job.output)
    write_json(job.output / MODULES, chain.sources)
    write_tensors(job.output / WEIGHTS, weights_of(trainer.train_state.params))
    write_table(job.output / CURVES, curves_table(trainer.curve))
    return {"steps": run.steps}
