"""A `StoredStepPrompter` writes the prompts of whole episodes, with each labelled step's past and future.

The `prompts` asset gives it a dataset's episodes. The trial before a run, and a dry run, give it a little random play.

A *labelled* step is one that gets a prompt: steps 0, `every`, and so on. A *block* is a few episodes that are handled
together. As in the store, they are laid end to end, and one of T steps has T + 1 observations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from ops.envs.loading import LoadedEnvironment
from ops.llm.text.behaviours import behaviours_from_json
from ops.llm.text.hindsight import Hindsight
from ops.llm.text.prompting import Past, prompt_texts
from ops.llm.text.schedule import labelled_steps
from ops.llm.text.settings import CAPTIONS_FIELD, PromptSettings
from ops.llm.text.steps import Measures, PlayedSteps
from ops.llm.text.template import load_template
from resources.plugins import Locations
from resources.store.observations import ObservationCodec, PackedObservations
from resources.store.trajectories import End, PackedEpisode, Trajectories


@dataclass(frozen=True)
class EpisodeBlock:
    """An `EpisodeBlock` holds whole episodes, with their observations still packed."""

    lengths: np.ndarray  # (episodes,)
    ends: Sequence[End]  # one for each episode
    actions: np.ndarray  # (steps,)
    rewards: np.ndarray  # (steps,)
    observations: PackedObservations  # (steps + episodes, ...)
    codec: ObservationCodec

    @classmethod
    def read(cls, shard: Trajectories, episodes: range) -> Self:
        """Read some neighbouring episodes of a shard."""
        rows = shard.step_rows(episodes)
        return cls(
            lengths=shard.lengths[episodes],
            ends=shard.index["end"][episodes.start : episodes.stop].to_list(),
            actions=shard.actions[rows],
            rewards=shard.rewards[rows],
            observations=shard.packed(episodes),
            codec=shard.codec,
        )

    @classmethod
    def of(cls, episodes: Sequence[PackedEpisode], codec: ObservationCodec) -> Self:
        """Join episodes that have just been played."""
        return cls(
            lengths=np.array([len(episode) for episode in episodes]),
            ends=[episode.end for episode in episodes],
            actions=np.concatenate([episode.actions for episode in episodes]),
            rewards=np.concatenate([episode.rewards for episode in episodes]),
            observations=PackedObservations.join([episode.observations for episode in episodes]),
            codec=codec,
        )

    def unpack(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return these rows of the observations, as (rows, size) float32."""
        return self.codec.unpack(self.observations.take(rows))

    def played_steps(self, env: LoadedEnvironment) -> PlayedSteps:
        """Return every step, with the observations before and after it."""
        episode_of_step = np.repeat(np.arange(len(self.lengths)), self.lengths)
        rows = np.arange(len(self.actions)) + episode_of_step
        return PlayedSteps(env, self.unpack(rows), self.actions, self.rewards, self.unpack(rows + 1))


class StoredStepPrompter:
    """A `StoredStepPrompter` fills in `labeller.template`. It alone can give that a future."""

    def __init__(self, env: LoadedEnvironment, settings: PromptSettings, locations: Locations) -> None:
        self._env = env
        self._settings = settings
        self._template = load_template(settings.template, locations)
        self._captioned = None
        if settings.captions:
            self._captioned = Measures(behaviours_from_json(settings.captions), env, locations, CAPTIONS_FIELD)

    def prompts(self, block: EpisodeBlock) -> pl.DataFrame:
        """Return the `episode`, `step` and `prompt` of each labelled step. Episodes count from the block's start."""
        settings = self._settings
        episodes, steps = labelled_steps(block.lengths, settings.every)
        episode_starts = np.cumsum(block.lengths) - block.lengths
        step_rows = episode_starts[episodes] + steps
        observation_rows = step_rows + episodes

        pasts = []
        if settings.history:
            past_lengths = np.minimum(steps, settings.history)
            for observation_row, step_row, length in zip(observation_rows, step_rows, past_lengths, strict=True):
                past_steps = slice(step_row - length, step_row)
                past_observations = block.unpack(slice(observation_row - length, observation_row))
                pasts.append(Past(past_observations, block.actions[past_steps], block.rewards[past_steps]))

        futures = []
        if settings.future:
            played = block.played_steps(self._env)
            hindsight = Hindsight(played, block.lengths, block.ends, settings.future, self._captioned)
            futures = hindsight.futures(episodes, step_rows)

        observations = block.unpack(observation_rows)
        texts = prompt_texts(self._env, self._template, settings, observations, pasts, futures=futures)
        return pl.DataFrame({"episode": episodes, "step": steps, "prompt": texts})
