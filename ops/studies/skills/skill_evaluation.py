"""The `skill_evaluation` and `skill_control_evaluation` assets.

Training stops at a test that went well, so the reported rate needs other worlds.
"""

from collections import Counter

from ops.envs.loading import load_environment
from ops.evaluation.episodes import evaluation_world
from ops.evaluation.settings import WorldsRecipe
from ops.job import Job
from ops.policies.card import CARD
from ops.studies.skills.attempts import attempt, narrate, task_rates
from ops.studies.skills.policy import SkillLoader
from ops.studies.skills.settings import ATTEMPTS
from resources.files import write_json
from resources.store.manifest import Summary


def build(job: Job[WorldsRecipe]) -> Summary:
    [checkpoint], settings = job.inputs, job.recipe.evaluation
    if CARD not in checkpoint:
        write_json(job.output / ATTEMPTS, None)
        return {"episodes": 0, "success": None}
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    actor = SkillLoader(checkpoint).actor(job.execution.device)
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
