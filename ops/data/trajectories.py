"""The `trajectories` asset is one shard of episodes, from a frozen policy, a language model or an import.

A *shard* is one piece of the offline dataset. `build` is given a `Job`, which holds its inputs, the folder to fill, and
the *recipe*: the settings that shape this shard. A *snapshot* is PPO's weights at one point of training. To *adopt* an
imported shard is to check it against the experiment's game, and take it in place of playing.
"""

import heapq
from collections.abc import Iterator
from typing import cast

import pyarrow as pa
import pyarrow.parquet as pq

from ops.data.adopting import adopt
from ops.data.imports.settings import TEXT_KEYS, TEXTS
from ops.data.rollouts import ChooseActions, choose_with_language_model, choose_with_policy, collect_episodes
from ops.data.settings import AdoptedRecipe, TrajectoriesRecipe
from ops.envs.behaviour import REPLAY_WORLDS, require_repeatable
from ops.envs.loading import LoadedEnvironment, load_environment
from ops.job import Job
from ops.llm.player.language_agent import LanguageModelPolicy, load_language_policy
from ops.policies.card import PolicyCard
from ops.policies.loading import loader_of
from resources.store.manifest import Summary
from resources.store.trajectories import PackedEpisode, TrajectoryWriter, summarise_shard

_FINAL_SNAPSHOT = -1
# For each step that a language model plays: its prompt, its reply, and whether the reply named an action.
_TURN_SCHEMA = pa.schema({**dict.fromkeys(TEXT_KEYS, pa.string()), "is_legal": pa.bool_()})


def build(job: Job[TrajectoriesRecipe]) -> Summary:
    """Write one shard of episodes, by playing them or by adopting an imported shard."""
    if job.all("imported"):
        return adopt(cast(Job[AdoptedRecipe], job))

    recipe = job.recipe
    env = load_environment(recipe.env, job.locations, job.execution.device)
    writer = TrajectoryWriter(job.output, recipe.env.name, env.spec.codec, env.spec.action_count)
    if recipe.llm:
        player = load_language_policy(job, env, recipe.llm)
        player_summary = _play_with_language_model(job, env, writer, player)
    else:
        player_summary = _play_with_checkpoint(job, env, writer)
    return summarise_shard(writer.close()) | player_summary


def spread_snapshot(shard: int, snapshots: int) -> int:
    """Return which of PPO's snapshots a shard plays: the last, then the middle one, then the quarters, and so on.

    The first few shards already span training, and no shard's choice depends on how many shards there are.
    """
    # Sorting by the bits in reverse gives that order: 0, 4, 2, 6, 1, 5, 3, 7 for eight snapshots.
    distances_from_last = sorted(range(snapshots), key=lambda number: f"{number:032b}"[::-1])
    return snapshots - 1 - distances_from_last[shard % snapshots]


def _play_with_checkpoint(job: Job[TrajectoriesRecipe], env: LoadedEnvironment, writer: TrajectoryWriter) -> Summary:
    """Write episodes of the job's input checkpoint, and return the training step of the snapshot that played."""
    recipe = job.recipe
    [checkpoint] = job.inputs
    snapshot_steps = PolicyCard.read(checkpoint).snapshot_steps
    if snapshot_steps and recipe.dataset.checkpoints == "spread":
        snapshot = spread_snapshot(recipe.shard, len(snapshot_steps))
    else:
        snapshot = _FINAL_SNAPSHOT

    policy = loader_of(checkpoint, job.policy_loaders, job.locations).policy(job.execution.device, snapshot)
    choose = choose_with_policy(policy, recipe.dataset.num_envs, (recipe.seed, recipe.shard))
    for episode in _play(job, env, choose):
        writer.add(episode)
    return {"ppo_step": snapshot_steps[snapshot]} if snapshot_steps else {}


def _play_with_language_model(
    job: Job[TrajectoriesRecipe], env: LoadedEnvironment, writer: TrajectoryWriter, player: LanguageModelPolicy
) -> Summary:
    """Write the model's episodes with its prompts and replies, and return how many replies named no action."""
    illegal_replies = 0
    with pq.ParquetWriter(job.output / TEXTS, _TURN_SCHEMA, compression="zstd") as text_writer:
        for episode in _play(job, env, choose_with_language_model(player)):
            assert episode.key is not None
            writer.add(episode)

            prompts, replies, _, are_legal = zip(*player.pop_turns(episode.key), strict=True)
            text_writer.write_table(pa.table([prompts, replies, are_legal], schema=_TURN_SCHEMA))
            illegal_replies += are_legal.count(False)
    return {"illegal_replies": illegal_replies}


def _play(job: Job[TrajectoriesRecipe], env: LoadedEnvironment, choose: ChooseActions) -> Iterator[PackedEpisode]:
    """Yield the shard's episodes, and then check that a Gymnasium game repeats the best of them from their seeds."""
    dataset = job.recipe.dataset
    stream = (job.recipe.seed, job.recipe.shard)
    # The best episodes are the likeliest to have gone where the game's trial before the run didn't.
    best_episodes: list[PackedEpisode] = []

    with job.progress(dataset.steps_per_shard, "steps") as advance:
        for episode in collect_episodes(env, choose, dataset.steps_per_shard, dataset.num_envs, stream, advance):
            yield episode
            if env.gymnasium_game:  # a JAX game is a pure function, and needs no such check
                best_episodes = heapq.nlargest(REPLAY_WORLDS, [*best_episodes, episode], key=_return_and_length)
    require_repeatable(env, best_episodes)


def _return_and_length(episode: PackedEpisode) -> tuple[float, int]:
    return episode.rewards.sum(), len(episode)
