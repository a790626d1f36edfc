"""What an `evaluation` artifact holds, and the measures that follow from it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.stats import trim_mean

from ops.evaluation.settings import EPISODES, UNCHANGED
from ops.evaluation.statistics import geometric_score
from ops.policies.arms import labels_of, player_of
from resources.files import sha256_of_json, write_json
from resources.store.artifact import Artifact
from resources.store.tables import read_table, write_table

SCALE = "scale.json"
SCHEMA: dict[str, Any] = {
    "world": pl.Int64,
    "return": pl.Float64,
    "length": pl.Int64,
    "end": pl.String,
    "achievements": pl.List(pl.String),
}
REPLY_SCHEMA: dict[str, Any] = {
    "illegal_replies": pl.Int64,
    "actions": pl.List(pl.Int32),
    "replies": pl.List(pl.String),
}
"""A language model's episodes have these too."""


@dataclass(frozen=True)
class Results:
    episodes: pl.DataFrame
    achievements: list[str] = field(default_factory=list)
    best_return: float | None = None
    has_score: bool = False
    origin: str | None = None  # see `origin_of`

    def write(self, folder: Path) -> None:
        write_table(folder / EPISODES, self.episodes)
        scale = {"achievements": self.achievements, "best_return": self.best_return, "has_score": self.has_score}
        write_json(folder / SCALE, scale)

    @classmethod
    def read(cls, evaluation: Artifact) -> Self:
        scale = evaluation.read_json(SCALE) if SCALE in evaluation else {}
        return cls(read_table(evaluation, EPISODES), **scale, origin=origin_of(evaluation))

    @classmethod
    def pool(cls, parts: Sequence[Self]) -> Self:
        first = parts[0]
        episodes = pl.concat((part.episodes for part in parts), how="diagonal")
        return cls(episodes, first.achievements, first.best_return, first.has_score)

    @property
    def returns(self) -> np.ndarray:
        """Give each episode's return, in the order of their worlds."""
        return self.episodes["return"].to_numpy()

    @property
    def achievement_rates(self) -> dict[str, float]:
        """The share of episodes, from 0 to 1, that earned each achievement."""
        earned = pl.col("achievements").list.contains
        return {name: len(self.episodes.filter(earned(name))) / len(self.episodes) for name in self.achievements}

    def measures(self) -> dict[str, Any]:
        mean = float(self.returns.mean())
        return {
            "episodes": len(self.episodes),
            "mean": mean,
            "iqm": float(trim_mean(self.returns, 0.25)),
            "percent_of_best": 100 * mean / self.best_return if self.best_return else None,
            "score": geometric_score(list(self.achievement_rates.values())) if self.has_score else None,
            "mean_length": float(self.episodes["length"].to_numpy().mean()),
            "cut_episodes": int((self.episodes["end"] == "cut").sum()),
            **self._reply_measures(),
        }

    def _reply_measures(self) -> dict[str, int]:
        if "illegal_replies" not in self.episodes:
            return {}
        return {
            "replies": int(self.episodes["length"].sum()),
            "illegal_replies": int(self.episodes["illegal_replies"].sum()),
        }


BySeed = Mapping[int, Results]
ByPlayer = Mapping[str, BySeed]


def origin_of(evaluation: Artifact) -> str:
    """Hash all that decides an evaluation's episode in a given world. Two with one origin can't differ by luck."""
    manifest = evaluation.manifest
    settings = {key: value for key, value in manifest.settings.items() if key != "notes_unseen_texts"}
    if "evaluation" in settings:
        settings["evaluation"] = settings["evaluation"] | {"episodes": None, "num_envs": None}
    if "condition" in settings and not _changes_play(settings):
        del settings["condition"]
    inputs = [(ref.fingerprint, ref.digest) for ref in manifest.inputs]
    return sha256_of_json([player_of(manifest.partition), settings, inputs])


def _changes_play(settings: Mapping[str, Any]) -> bool:
    condition = settings["condition"]
    changes_labels = condition["labels"] != "live" or condition["every"] or condition["template"]
    return condition["env"] != settings["env"] or bool(changes_labels and labels_of(settings["player"]))


def condition_of(evaluation: Artifact) -> str:
    return evaluation.manifest.settings.get("condition", {}).get("name", UNCHANGED)


def by_player(evaluations: Iterable[Artifact], condition: str | None = None) -> dict[str, dict[int, Results]]:
    """And then by training seed, of those that were played under one condition."""
    results: dict[str, dict[int, Results]] = {}
    for evaluation in evaluations:
        if condition_of(evaluation) == (condition or UNCHANGED):
            settings = evaluation.manifest.settings
            results.setdefault(settings["player"], {})[settings["training_seed"]] = Results.read(evaluation)
    return results
