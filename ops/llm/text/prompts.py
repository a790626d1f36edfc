"""The `prompts` asset: the text, and if wanted the frame, of each labelled step."""

import itertools

import numpy as np
import polars as pl

from ops.envs.behaviour import episodes_to_replay, require_scenes_from_observations
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.job import Job
from ops.llm.text.frames import frames_of
from ops.llm.text.prompting import Past, prompt_texts, reworded
from ops.llm.text.schedule import labelled_steps
from ops.llm.text.settings import FRAMES, PROMPTS, PromptsRecipe
from ops.llm.text.template import Template, load_template
from resources.store.arrays import ArrayWriter
from resources.store.artifact import Artifact
from resources.store.chunks import FRAME_ROWS
from resources.store.manifest import Summary
from resources.store.tables import read_table, write_table
from resources.store.trajectories import Trajectories

REPLAY_SLOTS = 8
CANARY_EPISODES = 4  # of a peer, whose prompts are written again and compared


def build(job: Job[PromptsRecipe]) -> Summary:
    shard = Trajectories(job.one("trajectories"))
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    template = load_template(job.recipe.labeller.template, job.locations)
    if env.describes_itself and job.recipe.labeller.inputs != "image":
        require_scenes_from_observations(env, episodes_to_replay(shard))
    for peer in job.peers:
        _require_same_wording(job, env, template, peer)
    parts = []
    with job.progress(len(shard), "episodes") as advance:
        for block in shard.blocks():
            parts.append(_texts(job, env, template, shard, block))
            advance(len(block))
    table = pl.concat(parts)
    write_table(job.output / PROMPTS, table)
    if job.recipe.labeller.reads_images:
        _write_frames(job, env, shard)
    return {"prompts": len(table), "distinct_texts": table["prompt"].n_unique()}


def _require_same_wording(job: Job[PromptsRecipe], env: Environment, template: Template, peer: Artifact) -> None:
    if source := job.store.find_build(peer.manifest.inputs[0]):
        shard = Trajectories(source)
        texts = _texts(job, env, template, shard, range(min(len(shard), CANARY_EPISODES)))["prompt"]
        if not read_table(peer, PROMPTS, slice(0, len(texts)))["prompt"].equals(texts):
            raise reworded(peer)


def _texts(
    job: Job[PromptsRecipe], env: Environment, template: Template, shard: Trajectories, block: range
) -> pl.DataFrame:
    settings = job.recipe.labeller
    lengths = shard.lengths[block]
    packed = shard.packed(block)
    episodes, steps = labelled_steps(lengths, settings.every)
    step_rows = (np.cumsum(lengths) - lengths)[episodes] + steps
    rows, pasts = step_rows + episodes, []
    if settings.history:
        actions = shard.actions[shard.step_rows(block)]
        rewards = shard.rewards[shard.step_rows(block)]
        for row, step_row, count in zip(rows, step_rows, np.minimum(steps, settings.history), strict=True):
            before = slice(step_row - count, step_row)
            pasts.append(
                Past(shard.codec.unpack(packed.take(slice(row - count, row))), actions[before], rewards[before])
            )
    texts = prompt_texts(env, template, settings, shard.codec.unpack(packed.take(rows)), pasts)
    return pl.DataFrame({"episode": episodes + block.start, "step": steps, "prompt": texts})


def _write_frames(job: Job[PromptsRecipe], env: Environment, shard: Trajectories) -> None:
    episodes, writer = shard.episodes(), None
    with job.progress(len(shard), "replays") as advance:
        while group := list(itertools.islice(episodes, REPLAY_SLOTS)):
            frames = np.concatenate(frames_of(env, group, job.recipe.labeller.every, REPLAY_SLOTS))
            writer = writer or ArrayWriter(job.output / FRAMES, frames.shape[1:], np.uint8, FRAME_ROWS)
            writer.append(frames)
            advance(len(group))
    if writer:
        writer.close()
