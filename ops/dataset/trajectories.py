"""The `trajectories` asset: one shard of episodes from a frozen PPO snapshot, or from an import."""

import shutil
from pathlib import Path

from ops.dataset.collection import collect_episodes
from ops.dataset.settings import TrajectoriesRecipe
from ops.envs.loading import load_environment
from ops.job import Job
from ops.policies.card import PolicyCard
from ops.policies.policy import policy_of
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.trajectories import TrajectoryWriter, summary_of


def build(job: Job[TrajectoriesRecipe]) -> Summary:
    if job.all("imported"):
        return _adopt(job.one("imported"), job.output)
    recipe, dataset, checkpoint = job.recipe, job.recipe.dataset, job.one("ppo_policy")
    env = load_environment(recipe.env, job.locations, job.execution.device)
    snapshot_steps = PolicyCard.read(checkpoint).snapshot_steps
    snapshot = spread_snapshot(recipe.shard, len(snapshot_steps)) if dataset.checkpoints == "spread" else -1
    policy = policy_of(checkpoint, job.execution.device, snapshot)

    writer = TrajectoryWriter(job.output, recipe.env.name, env.spec.codec, env.spec.action_count)
    with job.progress(dataset.steps_per_shard, "steps") as advance:
        stream = (recipe.seed, recipe.shard)
        for episode in collect_episodes(env, policy, dataset.steps_per_shard, dataset.num_envs, stream, advance):
            writer.add(episode)
    index = writer.close()

    return summary_of(index) | {"ppo_step": snapshot_steps[snapshot]}


def _adopt(imported: Artifact, folder: Path) -> Summary:
    """Hard links, so that the data is on disk once."""
    for name in imported.manifest.files:
        source, target = imported.verified_path(name), folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, target)
    return imported.manifest.summary


def spread_snapshot(shard: int, snapshots: int) -> int:
    """Which snapshot a shard plays: the last, then the middle one, then the quarters, and so on.

    The first few shards already span training, and no shard's choice depends on how many there are.
    """
    by_reversed_bits = sorted(range(snapshots), key=lambda number: f"{number:032b}"[::-1])
    return snapshots - 1 - by_reversed_bits[shard % snapshots]
