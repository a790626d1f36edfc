"""A `ShardView` reads a shard together with its returns, prompts and labels, for the exports and the viewer.

A *shard* is one piece of the dataset. What is made from it lies in other *artifacts*, the stored outputs of assets.
Every few steps a model, the *labeller*, reads a prompt about the game, and its hidden state is that step's *label*. A
label stays *in force* until the next one. A *player* is a language model that chose the actions itself.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from ops.data.imports.settings import TEXTS
from ops.data.returns import bootstrap_discount, return_to_go
from ops.data.settings import GAME_REWARD, RETURNS, ReturnsSettings
from ops.llm.labels.settings import GENERATIONS, WRITINGS, stored_layer_suffix, vectors_file
from ops.llm.labels.stored_labels import StoredLabels
from ops.llm.text.schedule import label_counts
from ops.llm.text.settings import PROMPTS
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.trajectories import Episode, Trajectories


@dataclass(frozen=True)
class AnnotatedEpisode:
    """An annotated episode has, for each of its T steps, the return and the texts and label that are in force."""

    episode: Episode
    return_to_go: np.ndarray  # (T,)
    bootstrap_discount: np.ndarray  # (T,)
    prompts: list[str | None] | None
    generated: list[str | None] | None  # what the model wrote after each prompt
    hidden_states: np.ndarray | None  # (T, width), with NaN where a label is missing
    held_for: int = 1  # steps from one prompt to the next


@dataclass(frozen=True)
class ShardView:
    """A view joins one shard to whichever artifacts have been made from it, and reads an episode at a time."""

    artifact: Artifact  # the shard itself: `trajectories` or `imported`
    gamma: float = ReturnsSettings().gamma
    prompts: Artifact | None = None
    writings: Artifact | None = None
    generations: Artifact | None = None
    hidden_states: Artifact | None = None
    layer: int | None = None  # None is the first that is saved
    learned_returns: Artifact | None = None  # where a learned reward takes the game's place

    @classmethod
    def of(cls, artifacts: Iterable[Artifact], layer: int | None = None) -> Self:
        """Make the view from a shard and the artifacts that were made from it, in any order."""
        by_asset = {artifact.manifest.asset: artifact for artifact in artifacts}
        returns_settings = ReturnsSettings()
        if "returns" in by_asset:
            returns_settings = ReturnsSettings(**by_asset["returns"].manifest.settings["returns"])

        return cls(
            artifact=by_asset.get("trajectories") or by_asset["imported"],
            gamma=returns_settings.gamma,
            prompts=by_asset.get("prompts"),
            writings=by_asset.get("writings"),
            generations=by_asset.get("generations"),
            hidden_states=by_asset.get("hidden_states"),
            layer=layer,
            learned_returns=None if returns_settings.reward == GAME_REWARD else by_asset["returns"],
        )

    @property
    def artifacts(self) -> list[Artifact]:
        """These are all the artifacts that the view reads."""
        candidates = (
            self.artifact,
            self.learned_returns,
            self.prompts,
            self.writings,
            self.generations,
            self.hidden_states,
        )
        return [artifact for artifact in candidates if artifact]

    @property
    def reward(self) -> str:
        """The reward that the view shows is named as in the setting `returns.reward`."""
        if self.learned_returns:
            return self.learned_returns.manifest.settings["returns"]["reward"]
        return GAME_REWARD

    @cached_property
    def shard(self) -> Trajectories:
        """The shard is opened on first use."""
        return Trajectories(self.artifact)

    @cached_property
    def index(self) -> pl.DataFrame:
        """The index has a row for each episode, whose `return` sums the reward that the view shows."""
        if not self.learned_returns:
            return self.shard.index
        first_steps = self.shard.index["first_step"].to_numpy()
        episode_returns = np.add.reduceat(self._learned_rewards.astype(float), first_steps)
        return self.shard.index.with_columns(pl.Series("return", episode_returns))

    @cached_property
    def labels(self) -> StoredLabels | None:
        """The labels are the experiment's hidden states, or else those that were imported with the shard."""
        if self.hidden_states:
            suffix = "" if self.layer is None else stored_layer_suffix(self.hidden_states, self.layer)
            return StoredLabels(self.hidden_states, suffix)
        if f"{vectors_file()}/zarr.json" in self.artifact:
            return StoredLabels(self.artifact)
        return None

    def episodes(self, numbers: range | None = None) -> Iterator[AnnotatedEpisode]:
        """Yield the episodes with these numbers, or all of them."""
        first_number = numbers.start if numbers else 0
        for number, episode in enumerate(self.shard.episodes(numbers), start=first_number):
            yield self._annotate(number, episode)

    def _annotate(self, number: int, episode: Episode) -> AnnotatedEpisode:
        steps = self.shard.step_rows(range(number, number + 1))
        if self.learned_returns:
            episode = replace(episode, rewards=self._learned_rewards[steps])

        # An experiment labels every few steps, but imported labels have a row for each step.
        label_rows = self._label_rows(number, len(episode))
        vector_rows = label_rows if self.hidden_states else np.arange(steps.start, steps.stop)

        prompts = generated = None
        held_for = 1
        # What a player was asked and said explains its action, and a labeller's texts don't.
        if not self._was_played_by_language_model:
            prompts = self._labeller_texts("prompt", label_rows)
            generated = self._labeller_texts("text", label_rows)
            if prompts is not None:
                held_for = self._label_interval

        return AnnotatedEpisode(
            episode=episode,
            return_to_go=return_to_go(episode.rewards, self.gamma),
            bootstrap_discount=bootstrap_discount(len(episode), episode.end == "terminated", self.gamma),
            prompts=prompts or self._shard_texts("text_obs", steps),
            generated=generated or self._shard_texts("text_generated", steps),
            hidden_states=self._label_vectors(vector_rows),
            held_for=held_for,
        )

    @property
    def _was_played_by_language_model(self) -> bool:
        return "llm" in self.artifact.manifest.settings

    @cached_property
    def _learned_rewards(self) -> np.ndarray:
        """Each step's learned reward is recovered from the stored returns, which needs no model."""
        assert self.learned_returns
        gamma = self.learned_returns.manifest.settings["returns"]["gamma"]
        returns = pl.col("return_to_go")
        next_returns = returns.shift(-1, fill_value=0).over("episode")
        rewards = read_table(self.learned_returns, RETURNS).select(returns - gamma * next_returns)
        return rewards.to_series().to_numpy().astype(np.float32)

    @property
    def _label_interval(self) -> int:
        """The experiment makes a prompt and a label once in so many steps."""
        labelled = self.prompts or self.generations or self.hidden_states
        return labelled.manifest.settings["labeller"]["every"] if labelled else 1

    def _label_rows(self, number: int, length: int) -> np.ndarray:
        """Return, for each step of an episode, the row of the experiment's label that is in force."""
        first_row = label_counts(self.shard.lengths[:number], self._label_interval).sum()
        return first_row + np.arange(length) // self._label_interval

    def _label_vectors(self, rows: np.ndarray) -> np.ndarray | None:
        """Return these labels as (rows, width), with NaN for those that are missing."""
        if self.labels is None:
            return None
        vectors = np.full((len(rows), self.labels.vectors.shape[1]), np.nan, np.float32)
        is_present = self.labels.is_present[rows]
        vectors[is_present] = self.labels.at(rows[is_present])
        return vectors

    @cached_property
    def _labeller_table(self) -> pl.DataFrame:
        """The table has a row for each labelled step, with its `prompt` and generated `text` where those exist."""
        columns = []
        if self.prompts:
            columns.append(read_table(self.prompts, PROMPTS)["prompt"])
        if self.writings:
            return pl.DataFrame([*columns, read_table(self.writings, WRITINGS)["text"]])
        for artifact in (self.hidden_states, self.generations):
            if artifact and GENERATIONS in artifact:
                columns.append(read_table(artifact, GENERATIONS)["text"])
                break
        return pl.DataFrame(columns)

    def _labeller_texts(self, column: str, rows: np.ndarray) -> list[str | None] | None:
        if column not in self._labeller_table:
            return None
        return self._labeller_table[column].gather(rows).to_list()

    def _shard_texts(self, column: str, steps: slice) -> list[str | None] | None:
        """Return the texts that lie in the shard itself: a language-model player's, or those that were imported."""
        if not self._was_played_by_language_model:
            if TEXTS not in self.artifact:
                return None
            # Imported texts are not shown beside an experiment's new labels, which they did not make.
            if self.hidden_states and not self.hidden_states.manifest.settings.get("kept"):
                return None

        table = read_table(self.artifact, TEXTS, steps)
        return table[column].to_list() if column in table else None
