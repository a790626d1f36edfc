"""A sweep as a whole shows three things: verdicts pooled over `seed`, curves, and which value of each key is better.

A *sweep* is an experiment that lists several values for some keys, and each combination is a *variant*. `craftline
compare` calls this module for one.

Another `seed` draws the dataset again, so it is luck to pool over and not a choice to make. All three therefore start
from *seed groups*: each has one value of every other swept key, and holds the variants that differ in `seed` alone.

A *player* is whatever chose the actions: an *arm*, which is one of the agents that the study compares, or a *reference*
such as random play, which gives the returns a scale. A *verdict* says whether `real`, the arm that reads a model's
hidden states, beat its controls, such as the *baseline*, which reads none. A *lead* is a difference in mean return.
*Claims* are intervals that must hold together, and are widened for that. *Worlds* are the starts of the game that
evaluation plays.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict

from ops.evaluation.comparison import Claims, Difference, Estimate, EstimateJson, Returns, difference_of, mean_of
from ops.policies.arms import BASELINE, REAL
from ops.report.entries import ComparedEntry
from ops.report.settings import ReportRecipe
from ops.report.summary import Conclusion, conclude, conclude_on_steering
from ops.report.verdict import judged_family
from ops.settings import format_value

SEED = "seed"

# The values of these keys are numbers but no amounts, so a curve against them would mean nothing.
_SEED_KEYS = (SEED, "evaluation.seed", "labeller.generation_seed", "labeller.random_weights")


@dataclass(frozen=True)
class SeedGroup:
    """A `SeedGroup` holds the variants of a sweep that differ in `seed` alone."""

    name: str
    swept_values: Mapping[str, Any]  # of the other swept keys
    finished: Mapping[
        int, ComparedEntry
    ]  # the variants that are finished, by their `seed`, or under 0 if it isn't swept
    redrawn_by_seed: Sequence[str] = ()  # what another `seed` draws again, such as "the dataset"

    @cached_property
    def players(self) -> dict[str, Returns]:
        """Each player's returns are pooled over the finished variants, of which there must be one at least."""
        return _pooled({seed: variant.players for seed, variant in self.finished.items()})

    @cached_property
    def judged_players(self) -> dict[str, Returns]:
        """What the verdict is about is pooled in the same way: the returns, or else the steering scores."""
        return _pooled({seed: variant.judged_players for seed, variant in self.finished.items()})

    @property
    def tests_steering(self) -> bool:
        """A seed group tests steering if its variants do."""
        return self._first_finished.tests_steering

    @property
    def verdict_settings(self) -> ReportRecipe:
        """The seed group's verdict is reached with these keys of `evaluation`, which its variants share."""
        return self._first_finished.verdict_settings

    @property
    def _first_finished(self) -> ComparedEntry:
        return next(iter(self.finished.values()))

    def other_values_in_words(self, key: str) -> str:
        """Name the seed group's values of all swept keys but `key`, as in "critic iql, minilm"."""
        phrases = []
        for other_key, value in self.swept_values.items():
            if other_key == key:
                continue
            if "." in other_key:
                phrases.append(f"{other_key.rpartition('.')[2]} {format_value(value)}")
            else:  # such as `variants`, whose values are names already
                phrases.append(format_value(value))
        return ", ".join(phrases)


def _pooled(players_by_seed: Mapping[int, Mapping[str, Returns]]) -> dict[str, Returns]:
    pooled = {}
    for player in next(iter(players_by_seed.values())):
        pooled[player] = Returns.pooled({seed: players[player] for seed, players in players_by_seed.items()})
    return pooled


class PooledVerdict(Conclusion):
    """A `PooledVerdict` is the verdict on one seed group, over all its datasets."""

    datasets: int
    arms: dict[str, EstimateJson]  # each one's mean return


def pooled_verdicts(seed_groups: Sequence[SeedGroup]) -> dict[str, PooledVerdict]:
    """Judge each seed group that has finished on two datasets or more, and return the verdicts by its name.

    Intervals are widened for the number of seed groups, finished or not, so that they hold when the rest finish.
    """
    verdicts = {}
    for seed_group in seed_groups:
        has_several_datasets = len(seed_group.finished) > 1 and len(seed_group.redrawn_by_seed) > 0
        if has_several_datasets:
            verdicts[seed_group.name] = _pooled_verdict(seed_group, seed_group_count=len(seed_groups))
    return verdicts


def _pooled_verdict(seed_group: SeedGroup, seed_group_count: int) -> PooledVerdict:
    settings = seed_group.verdict_settings
    claims = Claims(seed_group_count, settings.stage)
    arms = {player: returns for player, returns in seed_group.players.items() if not returns.is_one_policy}
    luck_of = [*seed_group.redrawn_by_seed, "training", "the worlds"]
    if seed_group.tests_steering:
        conclusion = conclude_on_steering(seed_group.judged_players, settings, claims, luck_of)
    else:
        conclusion = conclude(arms, settings, claims, luck_of)
    mean_returns = {arm: mean_of(returns).as_json() for arm, returns in arms.items()}
    return {**conclusion, "datasets": len(seed_group.finished), "arms": mean_returns}


class SweepPoint(EstimateJson):
    """A `SweepPoint` is one player's return, or its gain over the baseline, at one value of a swept number."""

    group: str  # the values of the other swept keys, in words
    value: float
    player: str


class SweepCurves(TypedDict):
    """`SweepCurves` are the points of every player's curves against one swept number."""

    returns: list[SweepPoint]
    gains: list[SweepPoint]  # over the baseline, with intervals that are widened as the verdicts' are


def sweep_curves(seed_groups: Sequence[SeedGroup]) -> dict[str, SweepCurves]:
    """Return the curves against each swept key that is an amount and has finished at two values or more."""
    curves = {}
    for key in seed_groups[0].swept_values:
        # The exact type leaves out booleans.
        numeric_seed_groups = [
            seed_group
            for seed_group in seed_groups
            if seed_group.finished and type(seed_group.swept_values[key]) in (int, float)
        ]
        values = {seed_group.swept_values[key] for seed_group in numeric_seed_groups}
        if key not in _SEED_KEYS and len(values) > 1:
            curves[key] = _curves_against(key, numeric_seed_groups, seed_group_count=len(seed_groups))
    return curves


def _curves_against(key: str, seed_groups: Sequence[SeedGroup], seed_group_count: int) -> SweepCurves:
    curves = SweepCurves(returns=[], gains=[])
    for seed_group in seed_groups:
        claims = Claims(seed_group_count, seed_group.verdict_settings.stage)
        for player, returns in seed_group.players.items():
            curves["returns"].append(_sweep_point(seed_group, key, player, mean_of(returns)))

            baseline = judged_family([player]) + BASELINE.name  # an online arm has the online baseline
            if baseline in seed_group.players and player != baseline and not returns.is_one_policy:
                gain = difference_of(returns, seed_group.players[baseline], claims)
                curves["gains"].append(_sweep_point(seed_group, key, player, gain))
    return curves


def _sweep_point(seed_group: SeedGroup, key: str, player: str, estimate: Estimate) -> SweepPoint:
    group = seed_group.other_values_in_words(key)
    return {"group": group, "value": seed_group.swept_values[key], "player": player, **estimate.as_json()}


class ValueLead(EstimateJson):
    """A `ValueLead` says how much more a player earns with the best value of a key than with another."""

    value: str  # the best
    over: str  # the other


class SweepAnswer(TypedDict):
    """A `SweepAnswer` says which value of a swept key is better, or that the data can't tell."""

    key: str
    player: str | None  # whose returns were compared; None if there was nothing to compare
    better: str | None  # the value that measurably beats all others, if one does
    sentence: str
    leads: list[ValueLead]  # of the value with the highest mean, over the next best first


@dataclass(frozen=True)
class _KeyQuestion:
    """A `_KeyQuestion` asks which value of a swept key is best for one player."""

    key: str
    player: str
    returns_by_value: Mapping[str, Returns]
    context: str  # how the other keys were dealt with, as in "with critic iql"; empty if there are none
    is_about_steering: bool  # and then it compares mean lifts, and not returns

    @property
    def pair_count(self) -> int:
        """Its values form this many pairs."""
        return math.comb(len(self.returns_by_value), 2)


def sweep_answers(seed_groups: Sequence[SeedGroup]) -> list[SweepAnswer]:
    """Say which value of each swept key is better. Every pair of values counts as a claim, since the best is picked."""
    finished_seed_groups = [seed_group for seed_group in seed_groups if seed_group.finished]
    questions = []
    unanswerable_keys = []
    for key in seed_groups[0].swept_values:
        about_key = _questions_about(key, finished_seed_groups)
        questions += about_key
        if not about_key:
            unanswerable_keys.append(key)

    claims = Claims(sum(question.pair_count for question in questions))
    answers = [_answer(question, claims) for question in questions]
    for key in unanswerable_keys:
        sentence = f"{key}: can't tell, since no two of its values have finished with the same seed, game and player."
        answers.append(SweepAnswer(key=key, player=None, better=None, sentence=sentence, leads=[]))
    return answers


def _questions_about(key: str, seed_groups: Sequence[SeedGroup]) -> list[_KeyQuestion]:
    """Ask about a key once, on average over the other keys, or else once for each combination of their values."""
    questions = _questions_with_other_keys_fixed(key, seed_groups)
    if len(questions) < 2:
        return questions

    averaged_returns = _average_over(questions)
    if averaged_returns is None:
        return questions
    other_keys = " and ".join(other_key for other_key in seed_groups[0].swept_values if other_key != key)
    return [replace(questions[0], returns_by_value=averaged_returns, context=f"on average over {other_keys}")]


def _questions_with_other_keys_fixed(key: str, seed_groups: Sequence[SeedGroup]) -> list[_KeyQuestion]:
    """Ask about a key once for each combination of the other keys' values that has something to compare."""
    groups: dict[str, dict[str, SeedGroup]] = defaultdict(dict)  # by the other keys' values, then by this key's
    for seed_group in seed_groups:
        groups[seed_group.other_values_in_words(key)][format_value(seed_group.swept_values[key])] = seed_group

    questions = []
    for other_values, group in groups.items():
        seed_group_by_value = _keep_shared_seeds(group)
        player = _player_to_ask_about(list(seed_group_by_value.values()))
        if player is None:
            continue
        returns_by_value = {
            value: seed_group.judged_players[player] for value, seed_group in seed_group_by_value.items()
        }
        context = f"with {other_values}" if other_values else ""
        is_about_steering = any(seed_group.tests_steering for seed_group in seed_group_by_value.values())
        questions.append(_KeyQuestion(key, player, returns_by_value, context, is_about_steering))
    return questions


def _average_over(questions: Sequence[_KeyQuestion]) -> dict[str, Returns] | None:
    """Average each value's returns over the questions. Return None unless they share a player, values and a design."""
    first = questions[0]
    values = list(first.returns_by_value)
    if any(question.player != first.player or list(question.returns_by_value) != values for question in questions):
        return None

    averages = {}
    for value in values:
        average = Returns.averaged([question.returns_by_value[value] for question in questions])
        if average is None:
            return None
        averages[value] = average
    return averages


def _keep_shared_seeds(seed_group_by_value: Mapping[str, SeedGroup]) -> dict[str, SeedGroup]:
    """Cut each seed group down to the seeds that all have finished. Return no seed groups if there are no such seeds.

    In an unfinished sweep, a dataset that only some values have would pass for a difference between them.
    """
    shared_seeds = set.intersection(*(set(seed_group.finished) for seed_group in seed_group_by_value.values()))
    if not shared_seeds:
        return {}

    cut_down = {}
    for value, seed_group in seed_group_by_value.items():
        finished = {seed: variant for seed, variant in seed_group.finished.items() if seed in shared_seeds}
        cut_down[value] = replace(seed_group, finished=finished)
    return cut_down


def _player_to_ask_about(seed_groups: Sequence[SeedGroup]) -> str | None:
    """Choose the player by whom to compare these seed groups, or None if they are too few, or share no player or game.

    Of those whose play differs between the seed groups, `real` comes first, then another arm, and then a reference.
    """
    if len(seed_groups) < 2 or len({seed_group.tests_steering for seed_group in seed_groups}) > 1:
        return None
    first, *others = seed_groups
    shared_players = list(first.judged_players)
    for seed_group in others:
        shared_players = [player for player in shared_players if player in seed_group.judged_players]
    if not shared_players:
        return None

    any_player = shared_players[0]
    worlds = first.judged_players[any_player].worlds
    if not all(seed_group.judged_players[any_player].worlds.is_same_game(worlds) for seed_group in others):
        return None

    real = judged_family(shared_players) + REAL.name
    by_preference = sorted(
        shared_players, key=lambda player: (player != real, first.judged_players[player].is_one_policy)
    )
    for player in by_preference:
        plays_alike = all(
            Difference(seed_group.judged_players[player], first.judged_players[player]).is_with_itself
            for seed_group in others
        )
        if not plays_alike:
            return player
    return by_preference[0]


def _answer(question: _KeyQuestion, claims: Claims) -> SweepAnswer:
    returns = question.returns_by_value
    # Rank the values on the seeds and worlds that they are compared on: by how far each lies behind the first.
    first = next(iter(returns.values()))
    best, *others = sorted(returns, key=lambda value: Difference(first, returns[value]).mean)
    differences = {value: Difference(returns[best], returns[value]) for value in others}
    leads = {value: difference.estimate(claims) for value, difference in differences.items()}
    beats_all = all(lead.sign > 0 for lead in leads.values())

    if all(difference.is_with_itself for difference in differences.values()):
        finding = "it changes no policy's play."
    else:
        finding = _finding(question, best, leads)
        if not beats_all:
            finding += _finding_on_these_datasets(question, best, others, claims)

    subject = f"{question.key}, {question.context}" if question.context else question.key
    return SweepAnswer(
        key=question.key,
        player=question.player,
        better=best if beats_all else None,
        sentence=f"{subject}: {finding}",
        leads=[{"value": best, "over": value, **lead.as_json()} for value, lead in leads.items()],
    )


def _finding(question: _KeyQuestion, best: str, leads: Mapping[str, Estimate]) -> str:
    """Say which values the best one beats, and by how much. `leads` are its leads, over the next best first."""
    runner_up = next(iter(leads))
    beaten = [value for value, lead in leads.items() if lead.sign > 0]
    unbeaten = [value for value in leads if value not in beaten]
    if unbeaten:
        opening = f"can't tell {best} from {' or '.join(unbeaten)}."
        if beaten:
            opening += f" It is better than {' and '.join(beaten)}."
    elif len(beaten) == 1:
        opening = f"{best} is better than {runner_up}."
    else:
        opening = f"{best} is best."

    datasets = len(question.returns_by_value[best].datasets)
    pooling = f", pooled over {datasets} values of seed" if datasets > 1 else ""
    amount = _lead_in_words(leads[runner_up])
    measure = "has a mean lift of" if question.is_about_steering else "earns"
    return f"{opening} With {best}, {question.player} {measure} {amount} more than with {runner_up}{pooling}."


def _finding_on_these_datasets(question: _KeyQuestion, best: str, others: Sequence[str], claims: Claims) -> str:
    """Return sentences to append if the best value beats all others on the datasets that were drawn, or else "".

    A few datasets say little of others, even where the answer on them is plain.
    """
    returns = question.returns_by_value
    datasets = returns[best].datasets
    if len(datasets) == 1 or any(returns[value].datasets != datasets for value in others):
        return ""

    best_returns = returns[best].with_datasets_as_given()
    leads = [difference_of(best_returns, returns[value].with_datasets_as_given(), claims) for value in others]
    if not all(lead.sign > 0 for lead in leads):
        return ""
    return (
        f" On these datasets alone, {best} is better, by {_lead_in_words(leads[0])}. "
        "More values of seed would show whether it is on others."
    )


def _lead_in_words(lead: Estimate) -> str:
    if lead.interval is None:
        return f"{lead.in_words()} (with too few seeds or worlds for an interval)"
    return lead.in_words()
