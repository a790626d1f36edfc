"""The `skill_policy` asset is a copy of the last skill that was learned, which can play the main study's dataset.

A *skill* is an agent that does a chain of tasks in order. Skills are learned one after another, each building on the
earlier ones, and some may fail. With `dataset.played_by: skills`, this one plays in the place of PPO.
"""

from collections.abc import Sequence

from ops.job import Job
from ops.policies.card import CARD
from ops.settings import Settings
from ops.studies.skills.settings import CODE, MODULES
from resources.errors import CraftlineError
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS


def build(job: Job[Settings]) -> Summary:
    """Copy the checkpoint of the last skill that was learned, and fail if none was."""
    skills = job.all("skill")
    skill = last_learned(skills)
    if skill is None:
        reason = skills[0].manifest.summary["reason"]
        raise CraftlineError(f"No skill was learned. Of the first: {reason} Run with study=skills for the report.")

    for name in (CARD, WEIGHTS, MODULES, CODE):
        (job.output / name).write_bytes(skill.read_bytes(name))
    return {"skill": skill.manifest.summary["skill"], "success": skill.manifest.summary["success"]}


def last_learned(skills: Sequence[Artifact]) -> Artifact | None:
    """Return the last of these skills whose status is `learned`, if there is one."""
    for skill in reversed(skills):
        if skill.manifest.summary["status"] == "learned":
            return skill
    return None
