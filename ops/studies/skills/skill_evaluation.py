"""The evaluation of a skill, a random skill or a control plays it on the fixed evaluation worlds.

A *skill* is a *chain* of tasks, and succeeds if it finishes them all. A *random skill* was chosen by chance and not by
a model, and a *control* is plain PPO with a skill's goal. An *attempt* is one episode, in a seeded *world*.

Training stops at a test that went well, so the reported rate needs other worlds than that test's.
"""

from collections import Counter

from ops.envs.loading import load_environment
from ops.evaluation.episodes import evaluation_world_key
from ops.evaluation.settings import WorldsRecipe
from ops.job import Job
from ops.policies.card import CARD
from ops.studies.skills.attempts import Attempt, narrate, play_attempts, task_rates
from ops.studies.skills.policy import SkillLoader
from ops.studies.skills.results import StoredAttempt, StoredAttempts
from ops.studies.skills.settings import ATTEMPTS
from resources.files import write_json
from resources.store.manifest import Summary


def build(job: Job[WorldsRecipe]) -> Summary:
    """Play the job's one input on each evaluation world, and write `attempts.json`."""
    [checkpoint] = job.inputs
    if CARD not in checkpoint:  # it never trained
        write_json(job.output / ATTEMPTS, None)
        return {"episodes": 0, "success": None}

    settings = job.recipe.evaluation
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    actor = SkillLoader(checkpoint, job.locations).actor(job.execution.device)
    keys = [evaluation_world_key(settings, number) for number in range(settings.episodes)]
    attempts = play_attempts(env, actor, keys, settings.max_steps, is_greedy=settings.actions == "greedy")

    rates = task_rates(attempts, len(actor.chain.tasks))
    achievement_counts = Counter(name for episode in attempts for name in episode.achievements)
    stored = StoredAttempts(
        rates=rates,
        achievements={name: achievement_counts[name] / len(attempts) for name in env.spec.achievements},
        words=narrate(actor.chain, attempts),
        episodes=[_as_stored(episode) for episode in attempts],
    )
    write_json(job.output / ATTEMPTS, stored)
    return {"episodes": len(attempts), "success": rates[-1]}


def _as_stored(episode: Attempt) -> StoredAttempt:
    return StoredAttempt(
        end=episode.end, length=episode.last.step, tasks_done=episode.tasks_done, met_goal=episode.met_goal
    )
