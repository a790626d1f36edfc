"""`craftline compare` sets *entries* side by side: experiments, variants of a sweep, and checkpoints.

This works out what it shows of them: their settings, their returns, their verdicts, and each against a reference.

A *player* is an agent that an entry evaluated, on *worlds*, which are numbered starts of the game. A *verdict* says
whether `real`, the agent that reads a model's hidden states, beat its *controls*, which get a stand-in or nothing.
There is one for each *family*: the agents that were trained offline, and those trained online. A *claim* is one of
several intervals that must hold together, and which are widened for that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

from ops.evaluation.comparison import Claims, Difference, EstimateJson, Returns, Worlds, mean_of
from ops.evaluation.results import ResultsByPlayer
from ops.evaluation.settings import REFERENCES
from ops.evaluation.trials import ArmTrials
from ops.policies.arms import ONLINE, REAL
from ops.report.settings import ReportRecipe
from ops.report.summary import CurvePoint
from ops.report.verdict import OFFLINE, Evidence
from ops.settings import format_value


@dataclass(frozen=True)
class ComparedEntry:
    """A `ComparedEntry` is one thing to compare: an experiment, as far as it has come, or a checkpoint."""

    name: str
    settings: Mapping[str, Any]  # flat, as in {"awr.beta": 5}
    results: ResultsByPlayer
    is_checkpoint: bool = False
    curves: Mapping[str, list[CurvePoint]] = field(default_factory=dict)  # by player
    missing: Sequence[str] = ()  # a line about each evaluation that is still to be built
    references: Sequence[str] = REFERENCES  # players trained once or not at all; unrelated to the reference entry
    has_jax_worlds: bool = True  # made from keys, and not from a vector environment's seeds
    trials: Mapping[str, ArmTrials] = field(default_factory=dict)  # by player, if the entry tests steering

    @cached_property
    def players(self) -> dict[str, Returns]:
        """Each player that has been evaluated has its returns here."""
        players = {}
        for player, by_seed in self.results.items():
            is_one_policy = self.is_checkpoint or player in self.references
            players[player] = Returns.of(player, by_seed, is_one_policy=is_one_policy, worlds=self._worlds)
        return players

    @property
    def _worlds(self) -> Worlds:
        return Worlds.from_settings(self.settings, are_from_keys=self.has_jax_worlds)

    @property
    def tests_steering(self) -> bool:
        """An entry tests steering if it lists behaviours, and its verdict is then about that."""
        return bool(self.settings.get("steering.behaviours"))

    @cached_property
    def judged_players(self) -> dict[str, Returns]:
        """The verdict compares these: the arms' steering scores if the entry tests steering, and else the returns."""
        if self.tests_steering:
            return {player: replace(arm.scores(), worlds=self._worlds) for player, arm in self.trials.items()}
        return self.players

    @property
    def verdict_settings(self) -> ReportRecipe:
        """The entry's verdict is reached with these keys of its `evaluation`."""
        return ReportRecipe(**{key: self.settings.get(f"evaluation.{key}") for key in ReportRecipe.model_fields})


class EntryResult(EstimateJson):
    """An `EntryResult` is the mean return of one player of one entry."""

    name: str  # the entry's
    player: str
    over: str  # what the interval covers, as in "seeds and worlds"


class EntryDifference(TypedDict):
    """An `EntryDifference` is one player of an entry minus one player of the reference entry."""

    name: str  # the entry's
    player: str
    against: str  # the reference's player
    mean: float | None  # None if they play different games
    interval: tuple[float, float] | None
    probability_of_improvement: float | None  # that a random seed of `player` beats one of `against`
    over: str  # what was paired, as in "3 paired seeds, 32 paired worlds"


class EntryVerdict(TypedDict):
    """An `EntryVerdict` judges one experiment's `real` against the controls of the same experiment."""

    name: str  # the entry's
    player: str  # "real" or "online_real"
    verdict: str  # or "unfinished"
    largest_gain: float | None  # that the data allows, over every control
    confidence: float  # of its intervals, which are widened for the number of verdicts
    controls: dict[str, EstimateJson]  # its lead over each control that ran
    is_about_steering: bool  # and then its leads are in mean lift, and not in return


class EntriesComparison(TypedDict):
    """An `EntriesComparison` is all that `compare` says about its entries one by one, whether or not they are swept."""

    reference: str  # the name of the entry that the others are measured against
    settings: dict[str, dict[str, Any]]  # those that differ: by key, then by entry
    results: list[EntryResult]
    confidence: float  # of the intervals in `differences`, which are widened for their number
    differences: list[EntryDifference]
    verdicts: list[EntryVerdict]
    unfinished: dict[str, list[str]]  # by entry, a line about each evaluation that it lacks
    curves: dict[str, list[CurvePoint]]  # by "<player> <entry>"


class _Pair(NamedTuple):
    """A `_Pair` is a player of one entry, with the reference's player that it is measured against."""

    name: str
    player: str
    against: str


def compare_entries(entries: Sequence[ComparedEntry]) -> EntriesComparison:
    """Measure each entry against the first that is finished, or else against the one that has come furthest."""
    started = [entry for entry in entries if entry.results]
    reference = min(started, key=lambda entry: len(entry.missing))

    differences = _differences_from(reference, started)
    uncertain = [difference for difference in differences.values() if difference and not difference.is_with_itself]
    claims = Claims(len(uncertain))

    curves = {}
    for entry in started:
        for player, curve in entry.curves.items():
            curves[f"{player} {entry.name}"] = curve

    return EntriesComparison(
        reference=reference.name,
        settings=_differing_settings(started),
        results=[_entry_result(entry, player) for entry in started for player in entry.players],
        confidence=claims.confidence,
        differences=[_entry_difference(pair, difference, claims) for pair, difference in differences.items()],
        verdicts=_verdicts([entry for entry in entries if not entry.is_checkpoint]),
        unfinished={entry.name: list(entry.missing) for entry in entries if entry.missing},
        curves=curves,
    )


def _differing_settings(entries: Sequence[ComparedEntry]) -> dict[str, dict[str, Any]]:
    """Return each entry's value of the keys that differ. A checkpoint knows few, and lacking one is no difference."""
    all_keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    differing = {}
    for key in all_keys:
        values = {entry.name: entry.settings[key] for entry in entries if key in entry.settings}
        if len({format_value(value) for value in values.values()}) > 1:
            differing[key] = values
    return differing


def _entry_result(entry: ComparedEntry, player: str) -> EntryResult:
    returns = entry.players[player]
    over = "worlds" if returns.is_one_policy else "seeds and worlds"
    if not returns.texts.is_empty():
        over += ", with their unseen texts"
    return {"name": entry.name, "player": player, **mean_of(returns).as_json(), "over": over}


def _differences_from(reference: ComparedEntry, entries: Sequence[ComparedEntry]) -> dict[_Pair, Difference | None]:
    """Pair players of the same name, and a checkpoint with every player. Different games have None."""
    differences: dict[_Pair, Difference | None] = {}
    for entry in entries:
        if entry is reference:
            continue
        for player, new in entry.players.items():
            for against, old in reference.players.items():
                if player == against or entry.is_checkpoint or reference.is_checkpoint:
                    is_same_game = new.worlds.is_same_game(old.worlds)
                    differences[_Pair(entry.name, player, against)] = Difference(new, old) if is_same_game else None
    return differences


def _entry_difference(pair: _Pair, difference: Difference | None, claims: Claims) -> EntryDifference:
    row = EntryDifference(
        name=pair.name,
        player=pair.player,
        against=pair.against,
        mean=None,
        interval=None,
        probability_of_improvement=None,
        over="nothing: they play different games",
    )
    if difference is not None:
        estimate = difference.estimate(claims)
        row["mean"] = estimate.mean
        row["interval"] = estimate.interval
        row["probability_of_improvement"] = difference.probability_of_improvement()
        row["over"] = difference.design_in_words()
    return row


def _verdicts(experiments: Sequence[ComparedEntry]) -> list[EntryVerdict]:
    """Judge each family of each experiment. An experiment that has yet to evaluate `real` still counts as a claim."""
    claim_count = 0
    for experiment in experiments:
        families = _families_with_real(experiment)
        if families:
            claim_count += len(families)
        elif experiment.missing:
            claim_count += 1

    return [
        _entry_verdict(experiment, family, claim_count)
        for experiment in experiments
        for family in _families_with_real(experiment)
    ]


def _families_with_real(entry: ComparedEntry) -> list[str]:
    """Return the prefixes of the families, offline and online, whose `real` arm the entry has evaluated."""
    return [family for family in (OFFLINE, ONLINE) if family + REAL.name in entry.results]


def _entry_verdict(experiment: ComparedEntry, family: str, claim_count: int) -> EntryVerdict:
    settings = experiment.verdict_settings
    claims = Claims(claim_count, settings.stage)
    evidence = Evidence(experiment.judged_players, family, settings.margin, claims)
    return EntryVerdict(
        name=experiment.name,
        player=family + REAL.name,
        verdict="unfinished" if experiment.missing else evidence.verdict.word,
        largest_gain=None if experiment.missing else evidence.largest_gain,
        confidence=claims.confidence,
        controls={control: lead.as_json() for control, lead in evidence.leads.items()},
        is_about_steering=experiment.tests_steering,
    )
