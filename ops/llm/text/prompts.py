"""The `prompts` asset holds the text, and if wanted the frame, of each labelled step of one shard.

A *shard* is one piece of the dataset. Every few steps are *labelled*: a model, the *labeller*, will read their prompts
and give its hidden states. A template writes each prompt from the *scene*, the game's description of an observation. A
*peer* is another shard's stored prompts, with which this one's wording must agree.
"""

import itertools

import numpy as np
import polars as pl

from ops.envs.behaviour import episodes_to_replay, require_scenes_from_observations
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.job import Job
from ops.llm.text.frames import frames_of
from ops.llm.text.prompting import prompt_changed_error
from ops.llm.text.settings import FRAMES, PROMPTS, PromptsRecipe
from ops.llm.text.stored_steps import EpisodeBlock, StoredStepPrompter
from resources.store.arrays import ArrayWriter
from resources.store.artifact import Artifact
from resources.store.chunks import FRAME_ROWS
from resources.store.manifest import Summary
from resources.store.tables import read_table, write_table
from resources.store.trajectories import Trajectories

_REPLAY_SLOTS = 8  # episodes that are replayed side by side, to draw their frames
_CANARY_EPISODES = 4  # of a peer, whose prompts are written again and compared


def build(job: Job[PromptsRecipe]) -> Summary:
    """Write the prompts of one shard of trajectories, and their frames if the labeller reads images."""
    settings = job.recipe.labeller
    shard = Trajectories(job.one("trajectories"))
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    prompter = StoredStepPrompter(env, settings, job.locations)

    if env.describes_itself and settings.inputs != "image":
        require_scenes_from_observations(env, episodes_to_replay(shard))
    for peer in job.peers:
        _require_same_wording(job, prompter, peer)

    tables = []
    with job.progress(len(shard), "episodes") as advance:
        for block in shard.blocks():
            tables.append(_prompt_table(prompter, shard, block))
            advance(len(block))
    table = pl.concat(tables)
    write_table(job.output / PROMPTS, table)

    if settings.reads_images:
        _write_frames(job, env, shard)
    return {"prompts": len(table), "distinct_texts": table["prompt"].n_unique()}


def _require_same_wording(job: Job[PromptsRecipe], prompter: StoredStepPrompter, peer: Artifact) -> None:
    """Write another shard's first prompts again, and refuse to go on if they are not the ones that it stores."""
    peer_trajectories = job.store.find_build(peer.manifest.inputs[0])
    if peer_trajectories is None:
        return

    shard = Trajectories(peer_trajectories)
    first_episodes = range(min(len(shard), _CANARY_EPISODES))
    texts = _prompt_table(prompter, shard, first_episodes)["prompt"]
    stored_texts = read_table(peer, PROMPTS, slice(0, len(texts)))["prompt"]
    if not stored_texts.equals(texts):
        raise prompt_changed_error(peer)


def _prompt_table(prompter: StoredStepPrompter, shard: Trajectories, episodes: range) -> pl.DataFrame:
    """Return the `episode`, `step` and `prompt` of each labelled step in some of a shard's episodes."""
    table = prompter.prompts(EpisodeBlock.read(shard, episodes))
    return table.with_columns(pl.col("episode") + episodes.start)


def _write_frames(job: Job[PromptsRecipe], env: Environment, shard: Trajectories) -> None:
    episodes = shard.episodes()
    writer = None  # until the first frames show what shape they have
    with job.progress(len(shard), "replays") as advance:
        while group := list(itertools.islice(episodes, _REPLAY_SLOTS)):
            frames = np.concatenate(frames_of(env, group, job.recipe.labeller.every, _REPLAY_SLOTS))
            if writer is None:
                writer = ArrayWriter(job.output / FRAMES, frames.shape[1:], np.uint8, FRAME_ROWS)
            writer.append(frames)
            advance(len(group))

    if writer is not None:
        writer.close()
