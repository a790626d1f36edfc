"""The `skill_control` asset: PPO paid for one skill's goal, with the settings and the steps that the skill had."""

from ops.algorithms.ppo.ppo import PpoUpdate
from ops.algorithms.training import save_progress, weights_of
from ops.envs.loading import load_environment
from ops.job import Job
from ops.policies.card import CARD, CURVES, PolicyCard
from ops.randomness import key_for
from ops.studies.skills.chain import chain_of
from ops.studies.skills.experts import TaskConditioned, chain_for
from ops.studies.skills.record import SkillRecord
from ops.studies.skills.settings import MODULES, SKILLS, ControlRecipe
from ops.studies.skills.trainer import curves_table, expert_network, trainer_on
from resources.files import write_json
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import WEIGHTS, write_tensors


def build(job: Job[ControlRecipe]) -> Summary:
    recipe, skills = job.recipe, job.all("skill")
    if CARD not in skills[-1]:  # it never trained, so there is nothing to compare with
        return {"steps": 0}
    # A skill starts from earlier experts, so their steps are its own too, as are those of every failed try.
    steps = sum(SkillRecord.read(skill).steps for skill in skills)
    prepare_jax(job.execution.device)
    env = load_environment(recipe.env, job.locations, job.execution.device)
    chain = chain_for(recipe.arm, chain_of(*skills[-1].read_json(MODULES)))
    network = TaskConditioned(expert_network(env, recipe.ppo), len(chain.tasks))
    seed = int(key_for("skill control", recipe.seed, recipe.number)[0])
    update = PpoUpdate(network, recipe.ppo)
    trainer = trainer_on(env, recipe.env.name, chain, recipe.ppo, recipe.skills, update, seed)
    if saved := job.checkpoints.load("training"):
        trainer.load_state_dict(saved.arrays, saved.notes["curve"])

    per_update = recipe.ppo.steps_per_update
    with job.progress(steps, "steps", trainer.updates_done * per_update, lambda: trainer.curve, "version-0") as advance:
        while trainer.updates_done * per_update < steps:
            trainer.train_once()
            if job.checkpoints.due():
                save_progress(job, trainer)
            advance(per_update)
    PolicyCard.read(skills[-1]).model_copy(update={"player": f"{SKILLS}_{recipe.arm}_control"}).write(job.output)
    write_json(job.output / MODULES, chain.sources)
    write_tensors(job.output / WEIGHTS, weights_of(trainer.train_state.params))
    write_table(job.output / CURVES, curves_table(trainer.curve))
    return {"steps": trainer.updates_done * per_update}
