"""The `skill_control_evaluation` asset: a control's episodes, on its skill's worlds and by its skill's test."""

from ops.envs.craftax.layout import layout_of
from ops.envs.loading import load_environment
from ops.evaluation.settings import WorldsRecipe
from ops.job import Job
from ops.studies.skills.chain import chain_of
from ops.studies.skills.controls import TaskConditioned, chain_for
from ops.studies.skills.policy import SkillActor, read_experts
from ops.studies.skills.practice import expert_network
from ops.studies.skills.settings import ATTEMPTS, MODULES, ControlRecipe
from ops.studies.skills.skill_evaluation import evaluate
from resources.files import write_json
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary


def build(job: Job[WorldsRecipe]) -> Summary:
    if MODULES not in (control := job.one("skill_control")):
        write_json(job.output / ATTEMPTS, None)
        return {"episodes": 0, "success": None}
    prepare_jax(job.execution.device)
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    trained = ControlRecipe(**control.manifest.settings)
    chain = chain_for(trained.arm, chain_of(*control.read_json(MODULES)))
    network = TaskConditioned(expert_network(env, trained.ppo), len(chain.tasks))
    return evaluate(job, env, SkillActor(chain, layout_of(job.recipe.env.name), network, read_experts(control)))
