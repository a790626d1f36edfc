"""An `evaluation` artifact holds a row for each episode. These types read and write it, and derive its measures.

An *artifact* is the stored folder of one partition of an asset, and its *manifest* records its settings and inputs. An
evaluation is one *player*, such as a trained agent or random play, with one training seed. It plays one episode in each
*world*, which is a numbered start of the game. A *condition* is a change that it meets only in evaluation: to the game,
or to the *labels*, which are vectors from a model that some players read beside the observation.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict, cast

import numpy as np
import polars as pl

from ops.evaluation.settings import EPISODES, UNCHANGED
from ops.evaluation.statistics import geometric_score, interquartile_mean
from ops.policies.arms import labels_of, player_of
from resources.files import sha256_of_json, write_json
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table, write_table

_SCALE_FILE = "scale.json"  # what the game says about its returns: the fields of `Results` with the same names

SCHEMA: dict[str, Any] = {
    "world": pl.Int64,
    "return": pl.Float64,
    "length": pl.Int64,
    "end": pl.String,
    "achievements": pl.List(pl.String),
}
"""The main study's table of episodes has these columns."""

REPLY_SCHEMA: dict[str, Any] = {
    "illegal_replies": pl.Int64,
    "actions": pl.List(pl.Int32),
    "replies": pl.List(pl.String),
}
"""The episodes of a language model that plays have these columns too."""


class Measures(TypedDict):
    """`Measures` sum up a set of episodes, as manifests, reports and MLflow store them."""

    episodes: int
    mean: float  # of the returns
    iqm: float  # their interquartile mean
    percent_of_best: float | None  # None if the game states no best return
    score: float | None  # Crafter's, in percent; None if the game has none
    mean_length: float  # in steps
    cut_episodes: int  # those that were stopped at `evaluation.max_steps`
    replies: NotRequired[int]  # only for a language model that plays
    illegal_replies: NotRequired[int]  # its replies that named no action


@dataclass(frozen=True)
class Results:
    """`Results` are the episodes of one evaluation, with what the game says about the scale of their returns."""

    episodes: pl.DataFrame  # a row for each, in the order of their worlds
    achievements: list[str] = field(default_factory=list)  # all that the game has
    best_return: float | None = None
    has_score: bool = False  # whether Crafter's score applies
    origin: str | None = None  # a hash that is equal where the same policy played in the same way

    @classmethod
    def read(cls, evaluation: Artifact) -> Self:
        """Read the results that an evaluation artifact holds."""
        scale = evaluation.read_json(_SCALE_FILE) if _SCALE_FILE in evaluation else {}
        return cls(read_table(evaluation, EPISODES), **scale, origin=origin_of(evaluation))

    @classmethod
    def pool(cls, parts: Sequence[Self]) -> Self:
        """Put the episodes of several evaluations of one game together."""
        first = parts[0]
        episodes = pl.concat((part.episodes for part in parts), how="diagonal")
        return cls(episodes, first.achievements, first.best_return, first.has_score)

    def write(self, folder: Path) -> None:
        """Write the files of an evaluation artifact into `folder`."""
        write_table(folder / EPISODES, self.episodes)
        scale = {"achievements": self.achievements, "best_return": self.best_return, "has_score": self.has_score}
        write_json(folder / _SCALE_FILE, scale)

    @property
    def returns(self) -> np.ndarray:
        """The episodes' returns form a (worlds,) array, in the order of their worlds."""
        return self.episodes["return"].to_numpy()

    @property
    def achievement_rates(self) -> dict[str, float]:
        """Each achievement's rate is the share of episodes, from 0 to 1, that earned it."""
        if not self.achievements:
            return {}
        earned = self.episodes["achievements"].list.unique().explode(empty_as_null=False)
        episode_counts = dict(earned.value_counts().rows())
        return {name: episode_counts.get(name, 0) / len(self.episodes) for name in self.achievements}

    def measures(self) -> Measures:
        """Sum the episodes up in a few numbers."""
        mean = float(self.returns.mean())
        measures = Measures(
            episodes=len(self.episodes),
            mean=mean,
            iqm=interquartile_mean(self.returns),
            percent_of_best=100 * mean / self.best_return if self.best_return else None,
            score=geometric_score(list(self.achievement_rates.values())) if self.has_score else None,
            mean_length=float(self.episodes["length"].to_numpy().mean()),
            cut_episodes=int((self.episodes["end"] == "cut").sum()),
        )
        if "illegal_replies" in self.episodes:
            measures["replies"] = int(self.episodes["length"].sum())
            measures["illegal_replies"] = int(self.episodes["illegal_replies"].sum())
        return measures

    def manifest_summary(self) -> Summary:
        """Return the measures as the plain dictionary that an op returns for its manifest."""
        return cast(Summary, self.measures())


ResultsBySeed = Mapping[int, Results]
"""These are one player's results, by training seed."""

ResultsByPlayer = Mapping[str, ResultsBySeed]
"""These are one experiment's results under one condition, by player and then by training seed."""


def group_by_player(evaluations: Iterable[Artifact], condition: str) -> ResultsByPlayer:
    """Group evaluations by player and training seed, for one condition."""
    results: dict[str, dict[int, Results]] = {}
    for evaluation in evaluations:
        if condition_of(evaluation) == condition:
            settings = evaluation.manifest.settings
            by_seed = results.setdefault(settings["player"], {})
            by_seed[settings["training_seed"]] = Results.read(evaluation)
    return results


def condition_of(evaluation: Artifact) -> str:
    """Return the name of the condition that an evaluation was played under, or "unchanged" if there was none."""
    return evaluation.manifest.settings.get("condition", {}).get("name", UNCHANGED)


def origin_of(evaluation: Artifact) -> str:
    """Hash all that decides an evaluation's episode in a given world. Two with one origin can't differ by luck."""
    manifest = evaluation.manifest
    settings = dict(manifest.settings)
    settings.pop("notes_unseen_texts", None)
    if "evaluation" in settings:
        settings["evaluation"] = settings["evaluation"] | {"episodes": None, "num_envs": None}
    if "condition" in settings and not _condition_changes_play(settings):
        del settings["condition"]

    inputs = [(ref.fingerprint, ref.digest) for ref in manifest.inputs]
    return sha256_of_json([player_of(manifest.partition), settings, inputs])


def _condition_changes_play(settings: Mapping[str, Any]) -> bool:
    """Tell whether a stored recipe's condition changes the game, its start, or labels that its player reads."""
    condition = settings["condition"]
    if condition["env"] != settings["env"] or "start" in condition:
        return True
    if labels_of(settings["player"]) is None:
        return False
    return condition["labels"] != "live" or bool(condition["every"]) or bool(condition["template"])
