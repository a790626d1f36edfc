"""The `skill_evaluation` asset. Training stops at a test that went well, so the reported rate needs other worlds."""

from collections import Counter

from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.evaluation.episodes import evaluation_world
from ops.evaluation.settings import WorldsRecipe
from ops.job import Job
from ops.policies.card import CARD, PolicyCard
from ops.studies.skills.attempts import attempt, task_rates
from ops.studies.skills.narration import narrate
from ops.studies.skills.policy import SkillActor, load_skill_actor
from ops.studies.skills.settings import ATTEMPTS
from resources.files import write_json
from resources.store.manifest import Summary


def build(job: Job[WorldsRecipe]) -> Summary:
    skill = job.one("skill")
    if CARD not in skill:
        write_json(job.output / ATTEMPTS, None)
        return {"episodes": 0, "success": None}
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    return evaluate(job, env, load_skill_actor(skill, PolicyCard.read(skill), job.execution.device))


def evaluate(job: Job[WorldsRecipe], env: Environment, actor: SkillActor) -> Summary:
    settings = job.recipe.evaluation
    keys = [evaluation_world(settings, number) for number in range(settings.episodes)]
    attempts = attempt(env, actor, keys, settings.max_steps, is_greedy=settings.actions == "greedy")
    rates = task_rates(attempts, len(actor.chain.tasks))
    earned = Counter(n for a in attempts for n in a.achievements)
    found = {
        "rates": rates,
        "achievements": {name: earned[name] / len(attempts) for name in env.spec.achievements},
        "words": narrate(actor.chain, attempts),
        "episodes": [
            {"end": a.end, "length": a.last.step, "tasks_done": len(a.done), "met_goal": a.met_goal} for a in attempts
        ],
    }
    write_json(job.output / ATTEMPTS, found)
    return {"episodes": len(attempts), "success": rates[-1]}
