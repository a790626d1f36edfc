"""Each entry against the first: what differs in its settings, and in its returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ops.envs.families import family_of
from ops.envs.settings import GAMES
from ops.evaluation.results import BySeed, returns_table
from ops.evaluation.settings import REFERENCES
from ops.evaluation.statistics import (
    CONFIDENCE,
    difference_interval,
    over_seeds_and_worlds,
    probability_of_improvement,
)
from ops.policies.arms import CONTROLS, ONLINE, REAL
from ops.report.conditions import estimate
from ops.report.verdict import judge
from ops.settings import shown


@dataclass(frozen=True)
class Entry:
    name: str
    settings: Mapping[str, Any]  # flat
    results: Mapping[str, BySeed]  # by player
    is_checkpoint: bool = False
    curves: Mapping[str, Any] = field(default_factory=dict)
    missing: Sequence[str] = ()  # evaluations that are still to be built
    references: Sequence[str] = REFERENCES  # players that were trained once, or not at all
    has_jax_worlds: bool = True  # made from keys, and not from a vector environment's seeds

    @property
    def game(self) -> str:
        name = self.settings["env.name"]
        return GAMES[name].symbolic if name in GAMES else name

    def is_one_policy(self, player: str) -> bool:
        """As opposed to a sample of training runs."""
        return self.is_checkpoint or player in self.references


def compare(entries: Sequence[Entry]) -> dict[str, Any]:
    reference, *others = started = [entry for entry in entries if entry.results]
    keys = dict.fromkeys(key for entry in started for key in entry.settings)
    # A checkpoint knows few settings, and one that it lacks is no difference.
    differing = [key for key in keys if len({shown(e.settings[key]) for e in started if key in e.settings}) > 1]
    pairs = [
        (entry, player, against)
        for entry in others
        for player in entry.results
        for against in reference.results
        if player == against or entry.is_checkpoint or reference.is_checkpoint
    ]
    confidence = _corrected(len(pairs))
    return {
        "reference": reference.name,
        "settings": {key: {e.name: e.settings[key] for e in started if key in e.settings} for key in differing},
        "results": [
            {"name": entry.name, "player": player, **_alone(by_seed, entry.is_one_policy(player))}
            for entry in started
            for player, by_seed in entry.results.items()
        ],
        "confidence": confidence,
        "differences": [
            {"name": entry.name, "player": player, "against": against}
            | _difference(entry, player, reference, against, confidence)
            for entry, player, against in pairs
        ],
        "verdicts": _verdicts([entry for entry in started if not entry.is_checkpoint]),
        "unfinished": {entry.name: list(entry.missing) for entry in entries if entry.missing},
        "curves": {f"{player} {entry.name}": curve for entry in started for player, curve in entry.curves.items()},
    }


def _corrected(comparisons: int) -> float:
    """Bonferroni's confidence for each, at which all of them hold together."""
    return 1 - (1 - CONFIDENCE) / max(comparisons, 1)


def _alone(by_seed: BySeed, is_one_policy: bool) -> dict[str, Any]:
    over = "worlds" if is_one_policy else "seeds and worlds"
    return estimate(by_seed, is_one_policy=is_one_policy) | {"over": over}


def _verdicts(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """Each experiment's `real` against its own controls.

    A gain must beat them all, so it is the experiments that multiply the chances of a false one, not the controls.
    """
    studies = [(entry, family) for entry in entries for family in ("", ONLINE) if family + REAL.name in entry.results]
    confidence, rows = _corrected(len(studies)), []
    for entry, family in studies:
        real, controls = entry.results[family + REAL.name], {}
        for name in CONTROLS:
            control = entry.results.get(family + name, {})
            if seeds := [seed for seed in real if seed in control]:
                ours, theirs = (returns_table(side[seed] for seed in seeds) for side in (real, control))
                controls[name] = over_seeds_and_worlds(ours, theirs, confidence)
        verdict = judge({f"{REAL.name} - {name}": row for name, row in controls.items()})
        word = "unfinished" if entry.missing else verdict.word
        rows.append(
            {"name": entry.name, "player": family + REAL.name, "verdict": word}
            | {"confidence": confidence, "controls": controls}
        )
    return rows


def _difference(entry: Entry, player: str, reference: Entry, against: str, confidence: float) -> dict[str, Any]:
    versions = {side.settings.get("env.version", 1) for side in (entry, reference)}
    if entry.game != reference.game or len(versions) > 1:
        nothing = dict.fromkeys(("mean", "interval", "probability_of_improvement"))
        return nothing | {"over": "nothing: they play different games"}
    ours, theirs = entry.results[player], reference.results[against]
    are_single = entry.is_one_policy(player), reference.is_one_policy(against)
    shared = [seed for seed in ours if seed in theirs]
    same_seeds = not any(are_single) and len(shared) > 1
    worlds = {(own.settings["evaluation.seed"], own.has_jax_worlds) for own in (entry, reference)}
    same_worlds = len(worlds) == 1 and family_of(entry.game) != "procgen"  # whose levels depend on more settings
    new, old = (returns_table(side[seed] for seed in (shared if same_seeds else side)) for side in (ours, theirs))
    if same_worlds:  # more episodes add worlds after the same first ones
        new, old = new[:, : old.shape[1]], old[:, : new.shape[1]]

    has_runs = [len(side) > 1 for side in (new, old)]
    interval = None
    if all(runs or is_single for runs, is_single in zip(has_runs, are_single, strict=True)):
        # One policy meets every seed of the other side, and so is paired with each.
        is_paired = same_seeds or any(are_single)
        interval = difference_interval(new, old, same_seeds=is_paired, same_worlds=same_worlds, confidence=confidence)
    seed_means = new.mean(axis=1), old.mean(axis=1)
    over = [_counted("seed", len(new), len(old), same_seeds)] * (not all(are_single))
    return {
        "mean": float(new.mean() - old.mean()),
        "interval": interval,
        "probability_of_improvement": probability_of_improvement(*seed_means) if all(has_runs) else None,
        "over": ", ".join([*over, _counted("world", new.shape[1], old.shape[1], same_worlds)]),
    }


def _counted(unit: str, new: int, old: int, is_paired: bool) -> str:
    return f"{new} paired {unit}{'s' * (new > 1)}" if is_paired else f"{new} against {old} unpaired {unit}s"
