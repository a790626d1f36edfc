"""A `steering` artifact holds a row for each trial. These types read it, and describe it to the one comparison.

A *trial* is a few steps of one evaluation world, in which a policy is asked for one *behaviour*, or for nothing. A
behaviour's *lift* is how much more often it happens when it is asked for than when another one is. An arm's *score* is
its mean lift over all behaviours. A *wording* is one sentence that asks for a behaviour.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from ops.evaluation.comparison import Claims, Estimate, Returns, difference_of
from ops.evaluation.results import Results, origin_of
from ops.evaluation.settings import TRIALS, UNSEEN_TEXTS, SteeringTest
from resources.store.artifact import Artifact
from resources.store.tables import read_table

TRIAL_SCHEMA: dict[str, Any] = {
    "world": pl.Int64,
    "asked": pl.String,  # a behaviour's name; null where nothing was asked
    "wording": pl.String,
    "happened": pl.List(pl.String),  # the behaviours that did, at least once
    "return": pl.Float64,
    "length": pl.Int64,
    "end": pl.String,
}

LEAST_DRAWN_WORDINGS = 4
"""With fewer wordings than this, nothing can be said of others like them, and a behaviour's are taken as given."""


@dataclass(frozen=True)
class Trials:
    """`Trials` are what one policy did. The axis of *prompts* has each behaviour in turn, and last nothing asked."""

    test: SteeringTest
    happened: np.ndarray  # (prompts, worlds, behaviours), 1.0 or 0.0
    returns: np.ndarray  # (prompts, worlds)
    wordings: Sequence[Sequence[str]]  # by behaviour, then by world
    origin: str | None = None  # a hash that is equal where the same policy played in the same way

    @classmethod
    def read(cls, artifact: Artifact) -> Self:
        """Read the trials in a `steering` artifact."""
        test = SteeringTest(**artifact.manifest.settings["steering"])
        names = [behaviour.name for behaviour in test.behaviours]
        table = read_table(artifact, TRIALS).sort("world")

        by_prompt = [table.filter(pl.col("asked").eq_missing(name)) for name in (*names, None)]
        flags = [pl.col("happened").list.contains(name).alias(str(column)) for column, name in enumerate(names)]
        return cls(
            test=test,
            happened=np.array([rows.select(flags).to_numpy() for rows in by_prompt], float),
            returns=np.array([rows["return"].to_numpy() for rows in by_prompt]),
            wordings=[rows["wording"].to_list() for rows in by_prompt[:-1]],
            origin=origin_of(artifact),
        )

    def when_asked(self, behaviour: int) -> np.ndarray:
        """Return for each world whether the behaviour of this number happened when it was asked for."""
        return self.happened[behaviour, :, behaviour]

    def when_others_are_asked(self, behaviour: int) -> np.ndarray:
        """Return for each world the share of the other behaviours' trials in which this one happened."""
        return np.delete(self.happened[:-1, :, behaviour], behaviour, axis=0).mean(axis=0)

    def lift(self, behaviour: int) -> np.ndarray:
        """Return a behaviour's lift in each world."""
        return self.when_asked(behaviour) - self.when_others_are_asked(behaviour)

    def has_drawn_wordings(self, behaviour: int) -> bool:
        """Say whether a behaviour's wordings stand for others that training never showed, and so bring their luck."""
        return self.test.split == "test" and len(self.test.behaviours[behaviour].wordings) >= LEAST_DRAWN_WORDINGS


@dataclass(frozen=True)
class ArmTrials:
    """`ArmTrials` are the trials of one arm's policies, all in the same worlds and with the same wordings."""

    player: str
    by_seed: Mapping[int, Trials]

    @property
    def first(self) -> Trials:
        """The first seed's trials tell what all of them were asked."""
        return next(iter(self.by_seed.values()))

    @property
    def behaviours(self) -> range:
        """Behaviours are numbered in the order in which they are listed."""
        return range(len(self.first.test.behaviours))

    def rates(self) -> np.ndarray:
        """Return the (prompts, behaviours) share of trials in which each behaviour happened under each prompt."""
        return np.mean([trials.happened.mean(axis=1) for trials in self.by_seed.values()], axis=0)

    def lift(self, behaviour: int, claims: Claims, *, wordings_as_given: bool = False) -> Estimate:
        """Estimate how much more likely asking for a behaviour makes it than asking for another.

        With `wordings_as_given`, the interval leaves out their luck, and so speaks of no others.
        """
        asked = {seed: trials.when_asked(behaviour) for seed, trials in self.by_seed.items()}
        otherwise = {seed: trials.when_others_are_asked(behaviour) for seed, trials in self.by_seed.items()}
        worded = [] if wordings_as_given else [behaviour]
        return difference_of(self._as_returns(asked, worded), self._as_returns(otherwise), claims)

    def change_in_return(self, behaviours: Sequence[int]) -> Estimate:
        """Estimate how much more a trial earns when one of these behaviours is asked for than when nothing is."""
        asked = {seed: trials.returns[behaviours].mean(axis=0) for seed, trials in self.by_seed.items()}
        unasked = {seed: trials.returns[-1] for seed, trials in self.by_seed.items()}
        return difference_of(self._as_returns(asked, behaviours), self._as_returns(unasked))

    def scores(self) -> Returns:
        """Describe the arm's score with each seed in each world, which a verdict compares in the place of returns."""
        scores = {}
        for seed, trials in self.by_seed.items():
            scores[seed] = np.mean([trials.lift(behaviour) for behaviour in self.behaviours], axis=0)
        return self._as_returns(scores, self.behaviours, with_origins=True)

    def _as_returns(
        self, by_seed: Mapping[int, np.ndarray], worded: Iterable[int] = (), *, with_origins: bool = False
    ) -> Returns:
        """Describe a (worlds,) measure of each seed, which has the luck of the wordings of the `worded` behaviours."""
        drawn = [self.first.wordings[behaviour] for behaviour in worded if self.first.has_drawn_wordings(behaviour)]
        results = {}
        for seed, values in by_seed.items():
            episodes = pl.DataFrame({"world": range(len(values)), "return": values})
            if drawn:
                episodes = episodes.with_columns(pl.Series(UNSEEN_TEXTS, np.transpose(drawn).tolist()))
            results[seed] = Results(episodes, origin=self.by_seed[seed].origin if with_origins else None)
        return Returns.of(self.player, results, is_one_policy=False)


def trials_by_arm(artifacts: Iterable[Artifact]) -> dict[str, ArmTrials]:
    """Read `steering` artifacts, and group their trials by player and training seed."""
    by_player: dict[str, dict[int, Trials]] = {}
    for artifact in artifacts:
        settings = artifact.manifest.settings
        by_player.setdefault(settings["player"], {})[settings["training_seed"]] = Trials.read(artifact)
    return {player: ArmTrials(player, by_seed) for player, by_seed in by_player.items()}
