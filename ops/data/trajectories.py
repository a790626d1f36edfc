"""The `trajectories` asset: one shard of episodes from a frozen policy, a language model or an import."""

import heapq
from collections.abc import Iterator
from typing import cast

import pyarrow as pa
import pyarrow.parquet as pq

from ops.data.adopting import adopt
from ops.data.imports.settings import TEXT_KEYS, TEXTS
from ops.data.rollouts import Choose, collect_episodes, player_choices, policy_choices
from ops.data.settings import AdoptedRecipe, TrajectoriesRecipe
from ops.envs.behaviour import WORLDS, require_repeatable
from ops.envs.loading import Timed, load_environment
from ops.job import Job
from ops.llm.player.language_agent import LanguageModelPolicy, load_language_policy
from ops.policies.card import PolicyCard
from ops.policies.loading import loader_of
from resources.store.manifest import Summary
from resources.store.trajectories import PackedEpisode, TrajectoryWriter, summary_of

_TURNS = pa.schema({**dict.fromkeys(TEXT_KEYS, pa.string()), "is_legal": pa.bool_()})


def build(job: Job[TrajectoriesRecipe]) -> Summary:
    if job.all("imported"):
        return adopt(cast(Job[AdoptedRecipe], job))
    recipe = job.recipe
    env = load_environment(recipe.env, job.locations, job.execution.device)
    writer = TrajectoryWriter(job.output, recipe.env.name, env.spec.codec, env.spec.action_count)
    if recipe.llm:
        about = _by_player(job, env, writer, load_language_policy(job, env, recipe.llm))
    else:
        about = _by_policy(job, env, writer)
    return summary_of(writer.close()) | about


def _by_policy(job: Job[TrajectoriesRecipe], env: Timed, writer: TrajectoryWriter) -> Summary:
    recipe, dataset, [checkpoint] = job.recipe, job.recipe.dataset, job.inputs
    snapshot_steps = PolicyCard.read(checkpoint).snapshot_steps
    snapshot = (
        spread_snapshot(recipe.shard, len(snapshot_steps)) if snapshot_steps and dataset.checkpoints == "spread" else -1
    )
    policy = loader_of(checkpoint, job.policy_loaders).policy(job.execution.device, snapshot)
    for episode in _episodes(job, env, policy_choices(policy, dataset.num_envs, (recipe.seed, recipe.shard))):
        writer.add(episode)
    return {"ppo_step": snapshot_steps[snapshot]} if snapshot_steps else {}


def _by_player(
    job: Job[TrajectoriesRecipe], env: Timed, writer: TrajectoryWriter, player: LanguageModelPolicy
) -> Summary:
    illegal = 0
    with pq.ParquetWriter(job.output / TEXTS, _TURNS, compression="zstd") as texts:
        for episode in _episodes(job, env, player_choices(player)):
            assert episode.key is not None
            writer.add(episode)
            prompts, replies, _, are_legal = zip(*player.take_turns(episode.key), strict=True)
            texts.write_table(pa.table([prompts, replies, are_legal], schema=_TURNS))
            illegal += are_legal.count(False)
    return {"illegal_replies": illegal}


def _episodes(job: Job[TrajectoriesRecipe], env: Timed, choose: Choose) -> Iterator[PackedEpisode]:
    dataset, stream = job.recipe.dataset, (job.recipe.seed, job.recipe.shard)
    best: list[PackedEpisode] = []  # which are the likeliest to have gone where the game's trial didn't
    with job.progress(dataset.steps_per_shard, "steps") as advance:
        for episode in collect_episodes(env, choose, dataset.steps_per_shard, dataset.num_envs, stream, advance):
            yield episode
            if env.hosted:  # a JAX game is a pure function, and needs no such check
                best = heapq.nlargest(WORLDS, [*best, episode], key=lambda kept: (kept.rewards.sum(), len(kept)))
    require_repeatable(env, best)


def spread_snapshot(shard: int, snapshots: int) -> int:
    """Which snapshot a shard plays: the last, then the middle one, then the quarters, and so on.

    The first few shards already span training, and no shard's choice depends on how many there are.
    """
    by_reversed_bits = sorted(range(snapshots), key=lambda number: f"{number:032b}"[::-1])
    return snapshots - 1 - by_reversed_bits[shard % snapshots]
