"""Every comparison of returns is made here: what is paired, what is pooled, and which luck an interval covers.

Every report, command and plot describes its returns as `Returns`, and shows the `Estimate` that comes back. So they
can't disagree. `statistics.py` does the arithmetic.

A *player* is whatever chose the actions, such as one agent of a study. Its returns form a table of datasets by training
seeds by *worlds*, which are numbered starts of the game. Each dataset is drawn with one value of the experiment's
`seed`, which is not a training seed. Two players are *paired* on an axis if they share its entries, so that its luck
partly cancels. To *pool* is to join the tables of several datasets.

*Luck* is the randomness of whatever was drawn: datasets, training seeds, worlds, and *unseen texts*, which are words or
sentences of a prompt that training never showed. *Text luck* is the variance that those texts add, since every world
that shows one shares its effect. A *term* is one part of a mean's variance, with its degrees of freedom. A *claim* is
one of several intervals that must hold together, and which are widened for that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
import polars as pl
from scipy import sparse

from ops.display.text import format_small_number
from ops.envs.settings import CRAFTAX_GAMES, family_of
from ops.evaluation.results import ResultsBySeed
from ops.evaluation.settings import UNSEEN_TEXTS
from ops.evaluation.statistics import (
    CONFIDENCE,
    EXACT,
    Interval,
    Term,
    Terms,
    half_width_for_ties,
    half_width_of,
    t_interval,
    terms_between,
    text_term,
)
from ops.policies.arms import ONLINE

DATASETS, SEEDS, WORLDS = range(3)  # the axes of a table of returns

# `craftline run --until-decided` grows a study in stages, and each look at it is another chance of error. These chances
# can add up to more than 5%, but they overlap, since each stage includes the data of the one before.
# `benchmarks.coverage` measures how often the last stage's interval holds.
_STAGE_ERROR = 0.02  # for each of the first stages
_STAGES_AT_FULL_ERROR = 2  # later ones get less, so that the sum has a limit


@dataclass(frozen=True)
class Claims:
    """`Claims` are a set of intervals that must all hold together 19 times in 20."""

    count: int = 1
    stage: int | None = None  # of a study that goes on until it is decided, counted from 1

    @property
    def confidence(self) -> float:
        """Each claim's interval has this confidence, once the error is shared out by Bonferroni's rule."""
        error = 1 - CONFIDENCE
        if self.stage:
            error = _STAGE_ERROR * min(_STAGES_AT_FULL_ERROR / self.stage, 1) ** 2
        return 1 - error / max(self.count, 1)

    def times(self, factor: int) -> Self:
        """Return a set with `factor` claims for each of these."""
        return replace(self, count=self.count * factor)


ONE_CLAIM = Claims()


@dataclass(frozen=True)
class Worlds:
    """`Worlds` says which worlds were played. The default is for returns that are known to come from the same ones."""

    game: str = ""
    version: int = 1
    seed: int = 0
    are_from_keys: bool = True  # JAX's random keys, as opposed to a vector environment's seeds

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], *, are_from_keys: bool) -> Self:
        """Read the worlds from flat settings. A game's frames and its symbols show the same worlds."""
        name = settings["env.name"]
        game = CRAFTAX_GAMES[name].symbolic if name in CRAFTAX_GAMES else name
        return cls(game, settings.get("env.version", 1), settings["evaluation.seed"], are_from_keys)

    def is_same_game(self, other: Self) -> bool:
        """Tell whether returns from these worlds and from the other's can be compared at all."""
        return self.game == other.game and self.version == other.version

    def can_pair_with(self, other: Self) -> bool:
        """Tell whether each number names the same world in both. Procgen's levels depend on more settings."""
        return self == other and family_of(self.game) != "procgen"


_SAME_WORLDS = Worlds()
_NO_TEXTS = pl.DataFrame(schema={"world": pl.Int64, UNSEEN_TEXTS: pl.String})


@dataclass(frozen=True, eq=False)
class Returns:
    """`Returns` are one player's returns, with what each axis of their table was drawn from."""

    table: np.ndarray  # (datasets, seeds, worlds)
    seeds: tuple[int, ...] | None  # None for one policy, which is no sample of training runs
    datasets: tuple[int, ...] = (0,)  # the values of the experiment's `seed`
    worlds: Worlds = _SAME_WORLDS
    origins: np.ndarray | None = None  # (datasets, seeds) hashes: equal where the same policy played in the same way
    texts: pl.DataFrame = field(default_factory=lambda: _NO_TEXTS)  # a row each time a world showed an unseen text
    is_online: bool = False  # whether it learned by playing, so that several datasets don't count as several runs

    @classmethod
    def of_seeds(cls, table: np.ndarray) -> Self:
        """Describe a (seeds, worlds) table of returns."""
        return cls(table[None], seeds=tuple(range(len(table))))

    @classmethod
    def of_policy(cls, returns: np.ndarray) -> Self:
        """Describe the (worlds,) returns of one policy."""
        return cls(returns[None, None], seeds=None)

    @classmethod
    def of(cls, player: str, by_seed: ResultsBySeed, *, is_one_policy: bool, worlds: Worlds = _SAME_WORLDS) -> Self:
        """Describe a player's evaluations on one dataset."""
        seeds = tuple(sorted(by_seed))  # so that sums round alike, in whatever order a view has read them
        evaluations = [by_seed[seed] for seed in seeds]
        origins = [results.origin for results in evaluations]
        return cls(
            table=np.array([[results.returns for results in evaluations]]),
            seeds=None if is_one_policy else seeds,
            worlds=worlds,
            origins=np.array([origins]) if all(origins) else None,
            texts=_unseen_texts_in(by_seed),
            is_online=player.startswith(ONLINE),
        )

    @classmethod
    def pooled(cls, by_dataset: Mapping[int, Self]) -> Self:
        """Pool a player over the values of `seed`. Policies that the seed leaves unchanged count once."""
        parts = list(by_dataset.values())
        if all(_are_same_policies(part, parts[0]) for part in parts):
            return parts[0]

        known_origins = [part.origins for part in parts if part.origins is not None]
        return replace(
            parts[0],
            table=np.concatenate([part.table for part in parts]),
            datasets=tuple(by_dataset),
            origins=np.concatenate(known_origins) if len(known_origins) == len(parts) else None,
            texts=pl.concat(part.texts for part in parts),
        )

    @classmethod
    def averaged(cls, parts: Sequence[Self]) -> Self | None:
        """Average a player's returns over the values of a swept setting, which were chosen and so add no luck.

        Return None unless all parts have the same datasets, seeds and worlds.
        """
        designs = {(part.table.shape, part.seeds, part.datasets, part.worlds) for part in parts}
        if len(designs) > 1:
            return None

        known_origins = [part.origins for part in parts if part.origins is not None]
        origins = None
        if len(known_origins) == len(parts):
            origins = np.array(known_origins, object).sum(axis=0)  # which joins the hashes
        return replace(
            parts[0],
            table=np.mean([part.table for part in parts], axis=0),
            origins=origins,
            texts=pl.concat(part.texts for part in parts),
        )

    def with_datasets_as_given(self) -> Self:
        """Average over the datasets, for a claim that is about these datasets alone."""
        origins = None
        if self.origins is not None:
            origins = self.origins.astype(object).sum(axis=DATASETS, keepdims=True)  # which joins the hashes
        return replace(self, table=self.table.mean(axis=DATASETS, keepdims=True), datasets=(0,), origins=origins)

    @property
    def is_one_policy(self) -> bool:
        """Returns of one policy say nothing of how its training might have gone with another seed."""
        return self.seeds is None

    @property
    def allows_an_interval(self) -> bool:
        """An interval needs several worlds, and several training runs unless it is about one policy."""
        datasets, seeds, worlds = self.table.shape
        has_several_runs = seeds > 1 or (datasets > 1 and not self.is_online)
        return worlds > 1 and (self.is_one_policy or has_several_runs)

    def _take(self, axis: int, positions: Sequence[int]) -> Self:
        """Keep only these entries of one axis."""
        table = self.table.take(positions, axis)
        if axis == WORLDS or self.origins is None:
            return replace(self, table=table)
        return replace(self, table=table, origins=self.origins.take(positions, axis))


def _unseen_texts_in(by_seed: ResultsBySeed) -> pl.DataFrame:
    """Return a row of `world` and text for each time that an episode showed a text that training never did."""
    tables = []
    for results in by_seed.values():
        if UNSEEN_TEXTS in results.episodes:
            tables.append(results.episodes.select("world", UNSEEN_TEXTS).filter(pl.col(UNSEEN_TEXTS).list.len() > 0))
    if not tables:
        return _NO_TEXTS
    return pl.concat(tables).explode(UNSEEN_TEXTS, empty_as_null=False)


def _are_same_policies(new: Returns, old: Returns) -> bool:
    if new.origins is None or old.origins is None or new.origins.shape != old.origins.shape:
        return False
    return bool((new.origins == old.origins).all())


class EstimateJson(TypedDict):
    """`EstimateJson` is an `Estimate` as reports store it and commands print it."""

    mean: float
    interval: Interval | None  # (low, high), which is a list once it has been read back
    seed_means: NotRequired[list[float]]


@dataclass(frozen=True)
class Estimate:
    """An `Estimate` is a mean, or a difference between means, with an interval if the data can give one."""

    mean: float
    interval: Interval | None
    seed_means: list[float] | None = None  # of each training seed, or of each dataset if those are pooled

    @property
    def sign(self) -> int:
        """The sign is 1 if the interval lies above zero, -1 if it lies below, and otherwise 0."""
        if self.interval is None:
            return 0
        low, high = self.interval
        if low > 0:
            return 1
        if high < 0:
            return -1
        return 0

    def in_words(self) -> str:
        """Format the mean with its interval, as in "0.52 (0.33 to 0.70)"."""
        if self.interval is None:
            return format_small_number(self.mean)
        low, high = self.interval
        return f"{format_small_number(self.mean)} ({format_small_number(low)} to {format_small_number(high)})"

    def as_json(self) -> EstimateJson:
        """Return the estimate as reports store it."""
        stored = EstimateJson(mean=self.mean, interval=self.interval)
        if self.seed_means is not None:
            stored["seed_means"] = self.seed_means
        return stored


class Difference:
    """A `Difference` is one player's returns minus another's, paired along each axis that they share.

    Both must be of one game. `new` and `old` are the two sides, cut down to the entries that are paired.
    """

    def __init__(self, new: Returns, old: Returns) -> None:
        new, old, are_datasets_paired = _keep_shared(DATASETS, new, new.datasets, old, old.datasets)
        new, old, are_seeds_paired = _keep_shared(SEEDS, new, new.seeds, old, old.seeds)
        are_worlds_paired = new.worlds.can_pair_with(old.worlds)
        if are_worlds_paired:  # more episodes add worlds after the same first ones
            shared_worlds = range(min(new.table.shape[WORLDS], old.table.shape[WORLDS]))
            new = new._take(WORLDS, shared_worlds)
            old = old._take(WORLDS, shared_worlds)

        self.new = new
        self.old = old
        self.is_paired = (are_datasets_paired, are_seeds_paired, are_worlds_paired)  # by axis
        self.mean = float(new.table.mean() - old.table.mean())

    @property
    def is_with_itself(self) -> bool:
        """A difference is with itself if both sides are the same play, so that no luck could make them differ."""
        return all(self.is_paired) and _are_same_policies(self.new, self.old)

    @property
    def unseen_text_count(self) -> int:
        """The worlds showed this many distinct texts that training did not."""
        return pl.concat([self.new.texts, self.old.texts])[UNSEEN_TEXTS].n_unique()

    @cached_property
    def text_luck(self) -> Term | None:
        """Unseen texts add this term to the variance.

        It is None if their luck can't be told from a true difference, as when all worlds show the same ones. There is
        then no interval.
        """
        new_by_world = self.new.table.mean(axis=(DATASETS, SEEDS))
        old_by_world = self.old.table.mean(axis=(DATASETS, SEEDS))
        if self.is_paired[WORLDS]:
            return _text_luck(new_by_world - old_by_world, pl.concat([self.new.texts, self.old.texts]))

        new_luck = _text_luck(new_by_world, self.new.texts)
        old_luck = _text_luck(old_by_world, self.old.texts)
        if new_luck is None or old_luck is None:
            return None
        return new_luck.plus(old_luck)

    @cached_property
    def terms(self) -> Terms:
        """Each axis and each interaction has a term, by a key such as `(SEEDS, WORLDS)`. Text luck is left out."""
        return terms_between(self.new.table, self.old.table, self.is_paired)

    def least_half_width(self, confidence: float) -> float:
        """Return a floor for the interval's half-width, which is 0 unless nearly all worlds give the same value.

        Their spread is then close to zero, though a rare world that differs may just not have been drawn.
        """
        new_table = self.new.table
        old_table = self.old.table
        scale = max(np.abs(new_table).max(), np.abs(old_table).max())
        if all(self.is_paired):
            return half_width_for_ties(new_table - old_table, scale, confidence)
        return max(half_width_for_ties(table, scale, confidence) for table in (new_table, old_table))

    def estimate(self, claims: Claims = ONE_CLAIM) -> Estimate:
        """Estimate the difference, with an interval that is wide enough for one of `claims`."""
        return Estimate(self.mean, self._interval(claims.confidence), self._seed_means())

    def _interval(self, confidence: float) -> Interval | None:
        if self.is_with_itself:
            return self.mean, self.mean
        if not (self.new.allows_an_interval and self.old.allows_an_interval) or self.text_luck is None:
            return None
        half_width = half_width_with_texts(self.terms, self.text_luck, confidence)
        half_width = max(half_width, self.least_half_width(confidence))
        return float(self.mean - half_width), float(self.mean + half_width)

    def _seed_means(self) -> list[float] | None:
        if not (self.is_paired[DATASETS] and self.is_paired[SEEDS]):
            return None
        by_run = self.new.table.mean(axis=WORLDS) - self.old.table.mean(axis=WORLDS)  # (datasets, seeds)
        if len(by_run) > 1:
            return by_run.mean(axis=SEEDS).tolist()
        if self.new.is_one_policy and self.old.is_one_policy:
            return None
        return by_run[0].tolist()

    def probability_of_improvement(self) -> float | None:
        """Return the chance that a random seed of `new` beats a random seed of `old`, with ties as half.

        It is from Agarwal et al. (2021), and is None without two seeds on each side.
        """
        new_means = self.new.table.mean(axis=WORLDS).ravel()
        old_means = self.old.table.mean(axis=WORLDS).ravel()
        if min(len(new_means), len(old_means)) < 2:
            return None
        outcomes = np.sign(new_means[:, None] - old_means)  # of each pair: 1 for a win, and -1 for a loss
        return float((outcomes.mean() + 1) / 2)

    def design_in_words(self) -> str:
        """Say what was paired, as in "3 paired seeds, 32 paired worlds"."""
        if self.is_with_itself:
            return "nothing: they are the same policies"

        parts = []
        if not (self.new.is_one_policy and self.old.is_one_policy):
            both_have_seeds = not (self.new.is_one_policy or self.old.is_one_policy)
            parts.append(self._count_in_words(SEEDS, "seed", is_paired=both_have_seeds and self.is_paired[SEEDS]))
        parts.append(self._count_in_words(WORLDS, "world", is_paired=self.is_paired[WORLDS]))
        if self.unseen_text_count:
            parts.append(f"{self.unseen_text_count:,} unseen texts")
        return ", ".join(parts)

    def _count_in_words(self, axis: int, unit: str, *, is_paired: bool) -> str:
        new_count = self.new.table.shape[axis]
        old_count = self.old.table.shape[axis]
        if not is_paired or new_count != old_count:
            return f"{new_count} against {old_count} unpaired {unit}s"
        if new_count > 1:
            return f"{new_count} paired {unit}s"
        return f"{new_count} paired {unit}"


def _keep_shared(
    axis: int, new: Returns, new_entries: Sequence[int] | None, old: Returns, old_entries: Sequence[int] | None
) -> tuple[Returns, Returns, bool]:
    """Cut both sides down to the datasets or the training seeds that they share, if those are two or more.

    Return both sides, and whether the axis is paired.
    """
    if new_entries is None or old_entries is None or len(new_entries) == 1 or len(old_entries) == 1:
        return new, old, True  # a single entry is broadcast, and so is paired with each of the other side's
    shared = [entry for entry in new_entries if entry in old_entries]
    if len(shared) < 2:
        return new, old, False

    new_positions = [new_entries.index(entry) for entry in shared]
    old_positions = [old_entries.index(entry) for entry in shared]
    return new._take(axis, new_positions), old._take(axis, old_positions), True


def _text_luck(by_world: np.ndarray, texts: pl.DataFrame) -> Term | None:
    """Count how often each world showed each text, and estimate what that adds to the variance of `by_world`'s mean."""
    if texts.is_empty():
        return EXACT  # a term with no variance
    world_numbers = texts["world"].to_numpy()
    text_numbers = texts[UNSEEN_TEXTS].rank("dense").to_numpy() - 1
    is_compared = world_numbers < len(by_world)  # pairing may have left out one side's later worlds
    text_counts = sparse.csr_array(
        (np.ones(is_compared.sum(), np.int64), (world_numbers[is_compared], text_numbers[is_compared])),
        shape=(len(by_world), text_numbers.max() + 1),
    )
    return text_term(by_world, text_counts)


def half_width_with_texts(terms: Terms, text_luck: Term, confidence: float) -> Any:
    """Return half an interval's width, or an array of them if the terms hold arrays.

    Text luck is added to the worlds' term. Both are estimated from the same returns, so their errors are related.
    """
    without_texts = half_width_of(terms, confidence)
    if not np.any(text_luck.variance):
        return without_texts
    worlds_and_texts = terms[(WORLDS,)].plus_related(text_luck)
    with_texts = half_width_of({**terms, (WORLDS,): worlds_and_texts}, confidence)
    return np.maximum(with_texts, without_texts)  # the degrees of freedom that they bring must not narrow it


def mean_of(returns: Returns) -> Estimate:
    """Estimate a player's mean return, as its difference from a policy that earns nothing in the same worlds."""
    zeros = Returns.of_policy(np.zeros(returns.table.shape[WORLDS]))
    return Difference(replace(returns, worlds=_SAME_WORLDS), zeros).estimate()


def difference_of(new: Returns, old: Returns, claims: Claims = ONE_CLAIM) -> Estimate:
    """Estimate how much more one player earns than another."""
    return Difference(new, old).estimate(claims)


def mean_of_table(table: np.ndarray) -> Estimate:
    """Estimate the mean of a (seeds, worlds) table."""
    return mean_of(Returns.of_seeds(table))


def difference_of_tables(new: np.ndarray, old: np.ndarray) -> Estimate:
    """Estimate the difference between two (seeds, worlds) tables of the same seeds and worlds."""
    return difference_of(Returns.of_seeds(new), Returns.of_seeds(old))


def mean_over_seeds(values: Sequence[float | None]) -> EstimateJson | None:
    """Estimate the mean of a measure that has one value for each training seed. Return None if any seed lacks it."""
    if None in values:
        return None
    by_seed = np.array(values, float)
    interval = t_interval(by_seed) if np.ptp(by_seed) else None  # a few tied seeds say nothing of the spread
    return Estimate(float(by_seed.mean()), interval, by_seed.tolist()).as_json()
