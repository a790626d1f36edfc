"""The one comparison: what is paired, what is pooled, which luck an interval covers, and how claims are corrected.

Reports, `compare`, `results`, curves and the further studies describe their returns as `Returns`, and show the
`Estimate` that comes back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from scipy import sparse

from ops.display.text import figure
from ops.envs.settings import GAMES, family_of
from ops.evaluation.results import BySeed
from ops.evaluation.settings import UNSEEN_TEXTS
from ops.evaluation.statistics import (
    CONFIDENCE,
    EXACT,
    Interval,
    Term,
    Terms,
    margin,
    t_interval,
    terms_between,
    text_term,
    tie_margin,
)
from ops.policies.arms import ONLINE

DATASETS, SEEDS, WORLDS = range(3)  # the axes of a table of returns

STAGE_ERROR = 0.02  # for each of the first stages of `--until-decided`
STAGES_AT_FULL_ERROR = 2  # later ones get less, so that the sum has a limit


@dataclass(frozen=True)
class Claims:
    """A family of claims that must hold together 19 times in 20."""

    count: int = 1
    stage: int | None = None  # of a study that goes on until it is decided, counted from 1

    @property
    def confidence(self) -> float:
        """Give the confidence of each claim's interval. The error is shared out by Bonferroni's rule."""
        error = 1 - CONFIDENCE
        if self.stage:
            error = STAGE_ERROR * min(STAGES_AT_FULL_ERROR / self.stage, 1) ** 2
        return 1 - error / max(self.count, 1)

    def times(self, factor: int) -> Self:
        """Give a family with `factor` claims for each of these."""
        return replace(self, count=self.count * factor)


ONE_CLAIM = Claims()


@dataclass(frozen=True)
class Worlds:
    """Which worlds were played. The default is for returns that are known to come from the same ones."""

    game: str = ""
    version: int = 1
    seed: int = 0
    are_from_keys: bool = True  # as opposed to a vector environment's seeds

    @classmethod
    def of(cls, settings: Mapping[str, Any], *, are_from_keys: bool) -> Self:
        """Read them from flat settings. A game's frames and its symbols show the same worlds."""
        name = settings["env.name"]
        game = GAMES[name].symbolic if name in GAMES else name
        return cls(game, settings.get("env.version", 1), settings["evaluation.seed"], are_from_keys)

    def is_same_game(self, other: Self) -> bool:
        """Tell whether the returns can be compared at all."""
        return (self.game, self.version) == (other.game, other.version)

    def pair_with(self, other: Self) -> bool:
        """Tell whether each number names the same world in both. Procgen's levels depend on more settings."""
        return self == other and family_of(self.game) != "procgen"


SAME_WORLDS = Worlds()
_NO_TEXTS = pl.DataFrame(schema={"world": pl.Int64, UNSEEN_TEXTS: pl.String})


@dataclass(frozen=True, eq=False)
class Returns:
    """One player's returns, with what each axis was drawn from."""

    table: np.ndarray  # (datasets, seeds, worlds)
    seeds: tuple[int, ...] | None  # None for one policy, which is no sample of training runs
    datasets: tuple[int, ...] = (0,)  # the values of `seed`
    worlds: Worlds = SAME_WORLDS
    origins: np.ndarray | None = None  # (datasets, seeds): equal where the same policy played in the same way
    texts: pl.DataFrame = field(default_factory=lambda: _NO_TEXTS)  # a row each time a world showed an unseen text
    is_online: bool = False  # then other datasets don't stand in for other training seeds

    @classmethod
    def of_seeds(cls, table: np.ndarray) -> Self:
        """Describe a (seeds, worlds) table."""
        return cls(table[None], tuple(range(len(table))))

    @classmethod
    def of_policy(cls, returns: np.ndarray) -> Self:
        """Describe one policy's return in each world."""
        return cls(returns[None, None], None)

    @classmethod
    def of(cls, player: str, by_seed: BySeed, *, is_one_policy: bool, worlds: Worlds = SAME_WORLDS) -> Self:
        """Describe a player's evaluations."""
        seeds = tuple(by_seed)
        evaluations = list(by_seed.values())
        origins = [results.origin for results in evaluations]
        texts = [
            results.episodes.select("world", UNSEEN_TEXTS).filter(pl.col(UNSEEN_TEXTS).list.len() > 0)
            for results in evaluations
            if UNSEEN_TEXTS in results.episodes
        ]
        return cls(
            table=np.array([[results.returns for results in evaluations]]),
            seeds=None if is_one_policy else seeds,
            worlds=worlds,
            origins=np.array([origins]) if all(origins) else None,
            texts=pl.concat(texts).explode(UNSEEN_TEXTS, empty_as_null=False) if texts else _NO_TEXTS,
            is_online=player.startswith(ONLINE),
        )

    @classmethod
    def pooled(cls, by_dataset: Mapping[int, Self]) -> Self:
        """Pool a player over the values of `seed`. Policies that the seed leaves unchanged count once."""
        parts = list(by_dataset.values())
        if all(_are_same_policies(part, parts[0]) for part in parts):
            return parts[0]
        origins = [part.origins for part in parts if part.origins is not None]
        return replace(
            parts[0],
            table=np.concatenate([part.table for part in parts]),
            datasets=tuple(by_dataset),
            origins=np.concatenate(origins) if len(origins) == len(parts) else None,
            texts=pl.concat(part.texts for part in parts),
        )

    @classmethod
    def averaged(cls, parts: Sequence[Self]) -> Self | None:
        """Average over settings that were chosen, and not drawn. The result is None unless their designs agree."""
        if len({(part.table.shape, part.seeds, part.datasets, part.worlds) for part in parts}) > 1:
            return None
        origins = [part.origins for part in parts if part.origins is not None]
        return replace(
            parts[0],
            table=np.mean([part.table for part in parts], axis=0),
            origins=np.array(origins, object).sum(axis=0) if len(origins) == len(parts) else None,
            texts=pl.concat(part.texts for part in parts),
        )

    def with_datasets_as_given(self) -> Self:
        """Average over its datasets, for a claim about these alone."""
        origins = None if self.origins is None else self.origins.astype(object).sum(axis=DATASETS, keepdims=True)
        return replace(self, table=self.table.mean(axis=DATASETS, keepdims=True), datasets=(0,), origins=origins)

    @property
    def shows_its_luck(self) -> bool:
        """Tell whether it has enough worlds, and enough training runs, for an interval."""
        datasets, seeds, worlds = self.table.shape
        has_other_runs = seeds > 1 or (datasets > 1 and not self.is_online)
        return worlds > 1 and (self.seeds is None or has_other_runs)

    def _only(self, axis: int, positions: Sequence[int]) -> Self:
        table = self.table.take(positions, axis)
        if axis == WORLDS:
            return replace(self, table=table)
        origins = None if self.origins is None else self.origins.take(positions, axis)
        return replace(self, table=table, origins=origins)


def _are_same_policies(new: Returns, old: Returns) -> bool:
    if new.origins is None or old.origins is None or new.origins.shape != old.origins.shape:
        return False
    return bool((new.origins == old.origins).all())


@dataclass(frozen=True)
class Estimate:
    """A mean, or a difference between means, with an interval if the data can give one."""

    mean: float
    interval: Interval | None
    seed_means: list[float] | None = None  # of each training seed, or of each dataset if those are pooled

    @property
    def sign(self) -> int:
        """Give the sign that the interval shows, which is 0 if it includes zero or there is none."""
        low, high = self.interval or (0, 0)
        if low > 0:
            return 1
        return -1 if high < 0 else 0

    def in_words(self) -> str:
        """Give the mean with its interval, as in "0.52 (0.33 to 0.70)"."""
        if self.interval is None:
            return figure(self.mean)
        low, high = self.interval
        return f"{figure(self.mean)} ({figure(low)} to {figure(high)})"

    def as_json(self) -> dict[str, Any]:
        """Give it as reports store it."""
        stored: dict[str, Any] = {"mean": self.mean, "interval": self.interval}
        if self.seed_means is not None:
            stored["seed_means"] = self.seed_means
        return stored


class Difference:
    """One player's returns minus another's, paired along each axis that they share. They must be of one game."""

    def __init__(self, new: Returns, old: Returns) -> None:
        new, old, datasets_pair = _on_shared(DATASETS, new, new.datasets, old, old.datasets)
        new, old, seeds_pair = _on_shared(SEEDS, new, new.seeds, old, old.seeds)
        worlds_pair = new.worlds.pair_with(old.worlds)
        if worlds_pair:  # more episodes add worlds after the same first ones
            first = range(min(new.table.shape[WORLDS], old.table.shape[WORLDS]))
            new, old = new._only(WORLDS, first), old._only(WORLDS, first)
        self.new, self.old = new, old
        self.is_paired = (datasets_pair, seeds_pair, worlds_pair)
        self.mean = float(new.table.mean() - old.table.mean())

    @property
    def is_with_itself(self) -> bool:
        """Tell whether both sides are the same play, so that no luck could make them differ."""
        return all(self.is_paired) and _are_same_policies(self.new, self.old)

    @property
    def unseen_texts(self) -> int:
        """Count the distinct texts that the worlds showed and training did not."""
        return pl.concat([self.new.texts, self.old.texts])[UNSEEN_TEXTS].n_unique()

    @cached_property
    def text_luck(self) -> Term | None:
        """Give what unseen texts add to the variance. It is None if the worlds all show the same ones."""
        if self.is_paired[WORLDS]:
            return _text_luck(_by_world(self.new) - _by_world(self.old), pl.concat([self.new.texts, self.old.texts]))
        new_luck, old_luck = (_text_luck(_by_world(side), side.texts) for side in (self.new, self.old))
        if new_luck is None or old_luck is None:
            return None
        return new_luck.plus(old_luck)

    @cached_property
    def terms(self) -> Terms:
        """Give the variance that each axis brings, and each interaction of axes, with the texts taken as given."""
        return terms_between(self.new.table, self.old.table, self.is_paired)

    def least_margin(self, confidence: float) -> float:
        """Give the margin that ties leave open."""
        new, old = self.new.table, self.old.table
        scale = max(np.abs(new).max(), np.abs(old).max())
        if all(self.is_paired):
            return tie_margin(new - old, scale, confidence)
        return max(tie_margin(new, scale, confidence), tie_margin(old, scale, confidence))

    def estimate(self, claims: Claims = ONE_CLAIM) -> Estimate:
        """Give the difference, as one of these claims."""
        return Estimate(self.mean, self._interval(claims.confidence), self._seed_means())

    def _interval(self, confidence: float) -> Interval | None:
        if self.is_with_itself:
            return self.mean, self.mean
        if not (self.new.shows_its_luck and self.old.shows_its_luck) or self.text_luck is None:
            return None
        half_width = max(margin_with_texts(self.terms, self.text_luck, confidence), self.least_margin(confidence))
        return float(self.mean - half_width), float(self.mean + half_width)

    def _seed_means(self) -> list[float] | None:
        if not (self.is_paired[DATASETS] and self.is_paired[SEEDS]):
            return None
        by_run = self.new.table.mean(axis=WORLDS) - self.old.table.mean(axis=WORLDS)
        if len(by_run) > 1:
            return by_run.mean(axis=SEEDS).tolist()
        if self.new.seeds is None and self.old.seeds is None:
            return None
        return by_run[0].tolist()

    def probability_of_improvement(self) -> float | None:
        """Give the chance that a random seed of one side beats one of the other, with ties as half.

        It is from Agarwal et al. (2021), and needs two seeds on each side.
        """
        new, old = (side.table.mean(axis=WORLDS).ravel() for side in (self.new, self.old))
        if min(len(new), len(old)) < 2:
            return None
        return float((np.sign(new[:, None] - old).mean() + 1) / 2)

    def design_in_words(self) -> str:
        """Say what was paired, as in "3 paired seeds, 32 paired worlds"."""
        if self.is_with_itself:
            return "nothing: they are the same policies"
        parts = []
        if self.new.seeds is not None or self.old.seeds is not None:
            have_seeds = self.new.seeds is not None and self.old.seeds is not None
            parts.append(self._counted(SEEDS, "seed", have_seeds and self.is_paired[SEEDS]))
        parts.append(self._counted(WORLDS, "world", self.is_paired[WORLDS]))
        if self.unseen_texts:
            parts.append(f"{self.unseen_texts:,} unseen texts")
        return ", ".join(parts)

    def _counted(self, axis: int, unit: str, is_paired: bool) -> str:
        new_count, old_count = self.new.table.shape[axis], self.old.table.shape[axis]
        if not is_paired or new_count != old_count:
            return f"{new_count} against {old_count} unpaired {unit}s"
        return f"{new_count} paired {unit}" + ("s" if new_count > 1 else "")


def _on_shared(
    axis: int, new: Returns, new_names: Sequence[int] | None, old: Returns, old_names: Sequence[int] | None
) -> tuple[Returns, Returns, bool]:
    """Keep the entries that both sides have, if those are two or more, and tell whether the axis is paired."""
    if new_names is None or old_names is None or 1 in (len(new_names), len(old_names)):
        return new, old, True  # a single entry meets each of the other side's
    shared = [name for name in new_names if name in old_names]
    if len(shared) < 2:
        return new, old, False
    new_positions = [new_names.index(name) for name in shared]
    old_positions = [old_names.index(name) for name in shared]
    return new._only(axis, new_positions), old._only(axis, old_positions), True


def _by_world(returns: Returns) -> np.ndarray:
    return returns.table.mean(axis=(DATASETS, SEEDS))


def _text_luck(by_world: np.ndarray, texts: pl.DataFrame) -> Term | None:
    if texts.is_empty():
        return EXACT
    worlds = texts["world"].to_numpy()
    numbers = texts[UNSEEN_TEXTS].rank("dense").to_numpy() - 1
    is_played = worlds < len(by_world)
    shown = sparse.csr_array(
        (np.ones(is_played.sum(), np.int64), (worlds[is_played], numbers[is_played])),
        shape=(len(by_world), numbers.max() + 1),
    )
    return text_term(by_world, shown)


def margin_with_texts(terms: Terms, text_luck: Term, confidence: float) -> Any:
    """Give half an interval's width. The texts' luck counts with that of the worlds, through which they are met."""
    without_texts = margin(terms, confidence)
    if not np.any(text_luck.value):
        return without_texts
    with_texts = margin({**terms, (WORLDS,): terms[(WORLDS,)].plus_related(text_luck)}, confidence)
    return np.maximum(with_texts, without_texts)  # the degrees of freedom that they bring must not narrow it


def mean_of(returns: Returns) -> Estimate:
    """Estimate a player's mean return."""
    nothing = Returns.of_policy(np.zeros(returns.table.shape[WORLDS]))
    return Difference(replace(returns, worlds=SAME_WORLDS), nothing).estimate()


def difference_of(new: Returns, old: Returns, claims: Claims = ONE_CLAIM) -> Estimate:
    """Estimate how much more one player earns than another."""
    return Difference(new, old).estimate(claims)


def mean_of_table(table: np.ndarray) -> Estimate:
    """Estimate the mean of a (seeds, worlds) table."""
    return mean_of(Returns.of_seeds(table))


def difference_of_tables(new: np.ndarray, old: np.ndarray) -> Estimate:
    """Estimate the difference between two (seeds, worlds) tables of the same seeds and worlds."""
    return difference_of(Returns.of_seeds(new), Returns.of_seeds(old))


def over_seeds(values: Sequence[float | None]) -> dict[str, Any] | None:
    """Summarise a measure of each training seed that no worlds were played for. It is None if any seed lacks it."""
    if None in values:
        return None
    known = np.array(values, float)
    interval = t_interval(known) if np.ptp(known) else None  # a few tied seeds say nothing of the spread
    return Estimate(float(known.mean()), interval, known.tolist()).as_json()
