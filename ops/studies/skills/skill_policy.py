"""The `skill_policy` asset: the last skill that was learned."""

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
    if (skill := last_learned(job.all("skill"))) is None:
        reason = job.all("skill")[0].manifest.summary["reason"]
        raise CraftlineError(f"No skill was learned. Of the first: {reason} Run with study=skills for the report.")
    for name in (CARD, WEIGHTS, MODULES, CODE):
        (job.output / name).write_bytes(skill.read_bytes(name))
    return {key: skill.manifest.summary[key] for key in ("skill", "success")}


def last_learned(skills: Sequence[Artifact]) -> Artifact | None:
    return next((skill for skill in reversed(skills) if skill.manifest.summary["status"] == "learned"), None)
