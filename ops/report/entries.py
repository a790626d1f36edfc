"""What `compare` shows of its entries: their settings, their returns, their verdicts, and each against the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ops.evaluation.comparison import Claims, Difference, Returns, Worlds, mean_of
from ops.evaluation.results import BySeed
from ops.evaluation.settings import REFERENCES
from ops.policies.arms import ONLINE, REAL
from ops.report.settings import ReportRecipe
from ops.report.verdict import Evidence
from ops.settings import shown


@dataclass(frozen=True)
class Entry:
    """An experiment, as far as it has come, or a checkpoint."""

    name: str
    settings: Mapping[str, Any]  # flat
    results: Mapping[str, BySeed]  # by player
    is_checkpoint: bool = False
    curves: Mapping[str, Any] = field(default_factory=dict)
    missing: Sequence[str] = ()  # evaluations that are still to be built
    references: Sequence[str] = REFERENCES  # players that were trained once, or not at all
    has_jax_worlds: bool = True  # made from keys, and not from a vector environment's seeds

    @cached_property
    def players(self) -> dict[str, Returns]:
        """Describe each player's returns."""
        players = {}
        for player, by_seed in self.results.items():
            worlds = Worlds.of(self.settings, are_from_keys=self.has_jax_worlds)
            is_one_policy = self.is_checkpoint or player in self.references
            players[player] = Returns.of(player, by_seed, is_one_policy=is_one_policy, worlds=worlds)
        return players

    @property
    def judging(self) -> ReportRecipe:
        """Give the settings that its verdict is reached with."""
        return ReportRecipe(**{key: self.settings.get(f"evaluation.{key}") for key in ReportRecipe.model_fields})


def compare(entries: Sequence[Entry]) -> dict[str, Any]:
    """Measure each entry against the first that is finished, or else against the one that has come furthest."""
    started = [entry for entry in entries if entry.results]
    reference = min(started, key=lambda entry: len(entry.missing))
    return {
        "reference": reference.name,
        "settings": _differing_settings(started),
        "results": [_result(entry, player) for entry in started for player in entry.players],
        **_differences(started, reference),
        "verdicts": _verdicts([entry for entry in entries if not entry.is_checkpoint]),
        "unfinished": {entry.name: list(entry.missing) for entry in entries if entry.missing},
        "curves": {f"{player} {entry.name}": curve for entry in started for player, curve in entry.curves.items()},
    }


def _differing_settings(entries: Sequence[Entry]) -> dict[str, dict[str, Any]]:
    """A checkpoint knows few settings, and one that it lacks is no difference."""
    differing = {}
    for key in dict.fromkeys(key for entry in entries for key in entry.settings):
        values = {entry.name: entry.settings[key] for entry in entries if key in entry.settings}
        if len(set(map(shown, values.values()))) > 1:
            differing[key] = values
    return differing


def _result(entry: Entry, player: str) -> dict[str, Any]:
    returns = entry.players[player]
    over = "worlds" if returns.seeds is None else "seeds and worlds"
    if not returns.texts.is_empty():
        over += ", with their unseen texts"
    return {"name": entry.name, "player": player, **mean_of(returns).as_json(), "over": over}


def _verdicts(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """Judge each experiment's `real` against its own controls. One that has not started still counts as a claim."""
    count = 0
    for entry in entries:
        if families := _families_in(entry):
            count += len(families)
        elif entry.missing:
            count += 1
    rows = []
    for entry in entries:
        for family in _families_in(entry):
            claims = Claims(count, entry.judging.stage)
            evidence = Evidence(entry.players, family, entry.judging.margin, claims)
            rows.append(
                {
                    "name": entry.name,
                    "player": family + REAL.name,
                    "verdict": "unfinished" if entry.missing else evidence.verdict.word,
                    "largest_gain": None if entry.missing else evidence.largest_gain,
                    "confidence": claims.confidence,
                    "controls": {control: lead.as_json() for control, lead in evidence.leads.items()},
                }
            )
    return rows


def _families_in(entry: Entry) -> list[str]:
    return [family for family in ("", ONLINE) if family + REAL.name in entry.results]


def _differences(entries: Sequence[Entry], reference: Entry) -> dict[str, Any]:
    pairs: dict[tuple[str, str, str], Difference | None] = {}
    for entry in entries:
        if entry is reference:
            continue
        for player, new in entry.players.items():
            for against, old in reference.players.items():
                if player == against or entry.is_checkpoint or reference.is_checkpoint:
                    is_comparable = new.worlds.is_same_game(old.worlds)
                    pairs[entry.name, player, against] = Difference(new, old) if is_comparable else None
    claims = Claims(sum(1 for difference in pairs.values() if difference and not difference.is_with_itself))
    rows = [
        {"name": name, "player": player, "against": against, **_difference_row(difference, claims)}
        for (name, player, against), difference in pairs.items()
    ]
    return {"confidence": claims.confidence, "differences": rows}


def _difference_row(difference: Difference | None, claims: Claims) -> dict[str, Any]:
    if difference is None:
        nothing = dict.fromkeys(("mean", "interval", "probability_of_improvement"))
        return nothing | {"over": "nothing: they play different games"}
    estimate = difference.estimate(claims)
    return {
        "mean": estimate.mean,
        "interval": estimate.interval,
        "probability_of_improvement": difference.probability_of_improvement(),
        "over": difference.design_in_words(),
    }
