"""Each entry against the first: what differs in its settings, and in its returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ops.envs.settings import GAMES
from ops.evaluation.results import Results
from ops.evaluation.settings import REFERENCES
from ops.evaluation.statistics import interval_over_seeds, probability_of_improvement, t_interval
from ops.settings import shown

BySeed = Mapping[int, Results]


@dataclass(frozen=True)
class Entry:
    name: str
    settings: Mapping[str, Any]  # flat
    results: Mapping[str, BySeed]  # by player
    is_checkpoint: bool = False
    curves: Mapping[str, Any] = field(default_factory=dict)

    @property
    def game(self) -> str:
        name = self.settings["env.name"]
        return GAMES[name].symbolic if name in GAMES else name


def compare(entries: Sequence[Entry]) -> dict[str, Any]:
    reference, *others = entries
    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    # A checkpoint knows few settings, and one that it lacks is no difference.
    differing = [key for key in keys if len({shown(e.settings[key]) for e in entries if key in e.settings}) > 1]
    return {
        "reference": reference.name,
        "settings": {key: {e.name: e.settings[key] for e in entries if key in e.settings} for key in differing},
        "results": [
            {"name": entry.name, "player": player, **_alone(by_seed, entry.is_checkpoint or player in REFERENCES)}
            for entry in entries
            for player, by_seed in entry.results.items()
        ],
        "differences": [
            {"name": entry.name, "player": player, "against": against, **_difference(entry, player, reference, against)}
            for entry in others
            for player in entry.results
            for against in reference.results
            if player == against or entry.is_checkpoint or reference.is_checkpoint
        ],
        "curves": {f"{player} {entry.name}": curve for entry in entries for player, curve in entry.curves.items()},
    }


def _seed_means(by_seed: BySeed, seeds: Sequence[int]) -> np.ndarray:
    return np.array([by_seed[seed].returns.mean() for seed in seeds])


def _alone(by_seed: BySeed, is_one_policy: bool) -> dict[str, Any]:
    if is_one_policy:
        [results] = by_seed.values()
        return {"mean": float(results.returns.mean()), "interval": t_interval(results.returns), "over": "worlds"}
    means = _seed_means(by_seed, list(by_seed))
    return {
        "mean": float(means.mean()),
        "interval": interval_over_seeds(means),
        "over": "seeds",
        "seed_means": means.tolist(),
    }


def _difference(entry: Entry, player: str, reference: Entry, against: str) -> dict[str, Any]:
    ours, theirs = entry.results[player], reference.results[against]
    is_single = [side.is_checkpoint or name in REFERENCES for side, name in ((entry, player), (reference, against))]
    if entry.game != reference.game:
        return _unpaired("they play different games")
    if all(is_single):
        [new], [old] = ([results.returns for results in side.values()] for side in (ours, theirs))
        if entry.settings["evaluation.seed"] != reference.settings["evaluation.seed"]:
            return _unpaired("they played different worlds")
        return _paired(new[: len(old)], old[: len(new)], "worlds")
    if any(is_single):  # each seed against the one policy
        return _paired(_seed_means(ours, list(ours)), _seed_means(theirs, list(theirs)), "seeds")
    if not (seeds := [seed for seed in ours if seed in theirs]):
        return _unpaired("they share no training seed")
    return _paired(_seed_means(ours, seeds), _seed_means(theirs, seeds), "seeds")


def _paired(new: np.ndarray, old: np.ndarray, over: str) -> dict[str, Any]:
    differences = new - old
    return {
        "mean": float(differences.mean()),
        "interval": interval_over_seeds(differences) if over == "seeds" else t_interval(differences),
        "probability_of_improvement": probability_of_improvement(new, old),
        "over": f"{len(differences)} {over if len(differences) > 1 else over[:-1]}",
    }


def _unpaired(reason: str) -> dict[str, Any]:
    return {"mean": None, "interval": None, "probability_of_improvement": None, "over": f"nothing: {reason}"}
