"""A shard with whatever has been made from it, read an episode at a time. Exports and the viewer use this."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from ops.data.imports.settings import TEXTS
from ops.data.returns import bootstrap_discount, return_to_go
from ops.data.settings import GAME, RETURNS, ReturnsSettings
from ops.llm.labels.settings import GENERATIONS, suffix_in, vectors_file
from ops.llm.labels.stored_labels import StoredLabels
from ops.llm.text.schedule import label_counts
from ops.llm.text.settings import PROMPTS
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.trajectories import Episode, Trajectories


@dataclass(frozen=True)
class AnnotatedEpisode:
    """Each sequence has an entry for each step. Texts and labels are those in force at it."""

    episode: Episode
    return_to_go: np.ndarray
    bootstrap_discount: np.ndarray
    prompts: list[str | None] | None
    generated: list[str | None] | None
    hidden_states: np.ndarray | None  # (T, width), with NaN where a label is missing
    held_for: int = 1  # steps from one prompt to the next


@dataclass(frozen=True)
class ShardView:
    artifact: Artifact
    gamma: float = ReturnsSettings().gamma
    prompts: Artifact | None = None
    generations: Artifact | None = None
    hidden_states: Artifact | None = None
    layer: int | None = None  # None is the first that is saved
    learned_returns: Artifact | None = None  # where a learned reward takes the game's place

    @classmethod
    def of(cls, artifacts: Iterable[Artifact], layer: int | None = None) -> Self:
        """From one shard's artifacts."""
        by_asset = {artifact.manifest.asset: artifact for artifact in artifacts}
        returns = ReturnsSettings(**by_asset["returns"].manifest.settings["returns"] if "returns" in by_asset else {})
        shard = by_asset.get("trajectories") or by_asset["imported"]
        made = map(by_asset.get, ("prompts", "generations", "hidden_states"))
        learned = by_asset["returns"] if returns.reward != GAME else None
        return cls(shard, returns.gamma, next(made), next(made), next(made), layer, learned)

    @property
    def artifacts(self) -> list[Artifact]:
        own = (self.artifact, self.learned_returns, self.prompts, self.generations, self.hidden_states)
        return list(filter(None, own))

    @property
    def reward(self) -> str:
        return self.learned_returns.manifest.settings["returns"]["reward"] if self.learned_returns else GAME

    @cached_property
    def index(self) -> pl.DataFrame:
        """The shard's, with each episode's `return` in this view's reward."""
        if not self.learned_returns:
            return self.shard.index
        totals = np.add.reduceat(self._learned_rewards.astype(float), self.shard.index["first_step"].to_numpy())
        return self.shard.index.with_columns(pl.Series("return", totals))

    @cached_property
    def _learned_rewards(self) -> np.ndarray:
        """Recovered from their returns, which needs no model."""
        assert self.learned_returns
        returns = pl.col("return_to_go")
        later = returns.shift(-1, fill_value=0).over("episode")
        gamma = self.learned_returns.manifest.settings["returns"]["gamma"]
        rewards = read_table(self.learned_returns, RETURNS).select(returns - gamma * later)
        return rewards.to_series().to_numpy().astype(np.float32)

    @cached_property
    def shard(self) -> Trajectories:
        return Trajectories(self.artifact)

    @cached_property
    def labels(self) -> StoredLabels | None:
        """The experiment's, else those that were imported."""
        if self.hidden_states:
            return StoredLabels(
                self.hidden_states, "" if self.layer is None else suffix_in(self.hidden_states, self.layer)
            )
        return StoredLabels(self.artifact) if f"{vectors_file()}/zarr.json" in self.artifact else None

    def episodes(self, numbers: range | None = None) -> Iterator[AnnotatedEpisode]:
        for number, episode in enumerate(self.shard.episodes(numbers), start=numbers.start if numbers else 0):
            steps = self.shard.step_rows(range(number, number + 1))
            if self.learned_returns:
                episode = replace(episode, rewards=self._learned_rewards[steps])
            own_rows = np.arange(steps.start, steps.stop)
            held_rows = self._held_rows(number, len(episode))
            # What the player was asked and said explains its action, and a labeller's texts don't.
            rows = None if "llm" in self.artifact.manifest.settings else held_rows
            yield AnnotatedEpisode(
                episode=episode,
                return_to_go=return_to_go(episode.rewards, self.gamma),
                bootstrap_discount=bootstrap_discount(len(episode), episode.end == "terminated", self.gamma),
                prompts=self._texts("prompt", rows) or self._imported_texts("text_obs", steps),
                generated=self._texts("text", rows) or self._imported_texts("text_generated", steps),
                hidden_states=self._vectors(held_rows if self.hidden_states else own_rows),
                held_for=self._every if rows is not None and "prompt" in self._table else 1,
            )

    @cached_property
    def _table(self) -> pl.DataFrame:
        """A row for each labelled step."""
        parts = [read_table(self.prompts, PROMPTS).select("prompt")] if self.prompts else []
        if source := next((a for a in (self.hidden_states, self.generations) if a and GENERATIONS in a), None):
            parts.append(read_table(source, GENERATIONS).select("text"))
        return pl.DataFrame([part.to_series() for part in parts])

    @property
    def _every(self) -> int:
        labelled = self.prompts or self.generations or self.hidden_states
        return labelled.manifest.settings["labeller"]["every"] if labelled else 1

    def _held_rows(self, number: int, length: int) -> np.ndarray:
        return label_counts(self.shard.lengths[:number], self._every).sum() + np.arange(length) // self._every

    def _texts(self, column: str, rows: np.ndarray | None) -> list[str | None] | None:
        return self._table[column].gather(rows).to_list() if rows is not None and column in self._table else None

    def _imported_texts(self, column: str, steps: slice) -> list[str | None] | None:
        """Not beside an experiment's own labels, which they did not make."""
        is_labelled_anew = self.hidden_states and not self.hidden_states.manifest.settings.get("kept")
        is_shown = "llm" in self.artifact.manifest.settings or (TEXTS in self.artifact and not is_labelled_anew)
        table = read_table(self.artifact, TEXTS, steps) if is_shown else None
        return table[column].to_list() if table is not None and column in table else None

    def _vectors(self, rows: np.ndarray) -> np.ndarray | None:
        if self.labels is None:
            return None
        vectors = np.full((len(rows), self.labels.vectors.shape[1]), np.nan, "f4")
        is_present = self.labels.is_present[rows]
        vectors[is_present] = self.labels.at(rows[is_present])
        return vectors
