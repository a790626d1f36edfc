"""What a sweep shows as a whole: which value of each key is better, verdicts pooled over `seed`, and curves."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ops.evaluation.comparison import Claims, Difference, Estimate, Returns, difference_of, mean_of
from ops.policies.arms import BASELINE, REAL
from ops.report.entries import Entry
from ops.report.settings import ReportRecipe
from ops.report.summary import conclude
from ops.report.verdict import family_of
from ops.settings import shown

SEED = "seed"
_NAMES = (SEED, "evaluation.seed", "labeller.generation_seed", "labeller.random_weights")  # numbers, but no amounts


@dataclass(frozen=True)
class Mix:
    """The variants of a sweep that differ in `seed` alone."""

    name: str
    values: Mapping[str, Any]  # of the other swept keys
    finished: Mapping[int, Entry]  # by the swept value of `seed`, or under 0 if it isn't swept
    redrawn: Sequence[str] = ()  # what another `seed` draws again, such as "the dataset"

    @cached_property
    def players(self) -> dict[str, Returns]:
        """Pool each player over the finished variants."""
        first = next(iter(self.finished.values()))
        return {
            player: Returns.pooled({seed: entry.players[player] for seed, entry in self.finished.items()})
            for player in first.players
        }

    @property
    def judging(self) -> ReportRecipe:
        """Give the settings that its verdict is reached with."""
        return next(iter(self.finished.values())).judging

    def others_in_words(self, key: str) -> str:
        """Name its values of all keys but one, as in "critic iql, minilm"."""
        words = []
        for other, value in self.values.items():
            if other != key:
                words.append(f"{other.rpartition('.')[2]} {shown(value)}" if "." in other else shown(value))
        return ", ".join(words)


def pooled_verdicts(mixes: Sequence[Mix]) -> dict[str, dict[str, Any]]:
    """Judge each mix that has two datasets or more. All the mixes, finished or not, make one family of claims."""
    verdicts = {}
    for mix in mixes:
        if len(mix.finished) < 2 or not mix.redrawn:
            continue
        claims = Claims(len(mixes), mix.judging.stage)
        arms = {player: returns for player, returns in mix.players.items() if returns.seeds is not None}
        verdicts[mix.name] = conclude(arms, mix.judging, claims, [*mix.redrawn, "training", "the worlds"]) | {
            "datasets": len(mix.finished),
            "arms": {arm: mean_of(returns).as_json() for arm, returns in arms.items()},
        }
    return verdicts


def sweep_curves(mixes: Sequence[Mix]) -> dict[str, dict[str, list[Any]]]:
    """Give the players' `returns`, and their `gains` over the baseline, against each swept number."""
    curves = {}
    for key in mixes[0].values:
        points = [mix for mix in mixes if mix.finished and type(mix.values[key]) in (int, float)]
        if key not in _NAMES and len({mix.values[key] for mix in points}) > 1:
            curves[key] = _curves(key, points, len(mixes))
    return curves


def _curves(key: str, mixes: Sequence[Mix], verdicts: int) -> dict[str, list[Any]]:
    curves: dict[str, list[Any]] = {"returns": [], "gains": []}
    for mix in mixes:
        claims = Claims(verdicts, mix.judging.stage)
        for player, returns in mix.players.items():
            place = {"group": mix.others_in_words(key), "value": mix.values[key], "player": player}
            curves["returns"].append(place | mean_of(returns).as_json())
            baseline = mix.players.get(family_of([player]) + BASELINE.name)
            if baseline and baseline is not returns and returns.seeds is not None:
                curves["gains"].append(place | difference_of(returns, baseline, claims).as_json())
    return curves


@dataclass(frozen=True)
class _Question:
    """Which value of a key is best for one player."""

    key: str
    player: str
    by_value: Mapping[str, Returns]
    context: str = ""  # how the other keys were dealt with

    @property
    def pairs(self) -> int:
        return math.comb(len(self.by_value), 2)


def sweep_answers(mixes: Sequence[Mix]) -> list[dict[str, Any]]:
    """Say which value of each swept key is better. Every pair of values counts as a claim, since the best is picked."""
    finished = [mix for mix in mixes if mix.finished]
    questions = [question for key in mixes[0].values for question in _questions_about(key, finished)]
    claims = Claims(sum(question.pairs for question in questions))
    answers = [_answer(question, claims) for question in questions]
    for key in mixes[0].values:
        if all(question.key != key for question in questions):
            sentence = (
                f"{key}: can't tell, since no two of its values have finished with the same seed, game and player."
            )
            answers.append({"key": key, "player": None, "better": None, "sentence": sentence, "leads": []})
    return answers


def _questions_about(key: str, mixes: Sequence[Mix]) -> list[_Question]:
    """Ask once, on average over the other keys, or else once for each mix of them."""
    groups: dict[str, dict[str, Mix]] = defaultdict(dict)
    for mix in mixes:
        groups[mix.others_in_words(key)][shown(mix.values[key])] = mix
    questions = []
    for others, group in groups.items():
        by_value = _on_shared_seeds(group)
        player = _player_to_ask_about(list(by_value.values()))
        if player is not None:
            returns = {value: mix.players[player] for value, mix in by_value.items()}
            questions.append(_Question(key, player, returns, f"with {others}" if others else ""))
    if len({(question.player, *question.by_value) for question in questions}) != 1 or len(questions) == 1:
        return questions

    averaged = {}
    for value in questions[0].by_value:
        mean = Returns.averaged([question.by_value[value] for question in questions])
        if mean is None:
            return questions
        averaged[value] = mean
    other_keys = " and ".join(other for other in mixes[0].values if other != key)
    return [_Question(key, questions[0].player, averaged, f"on average over {other_keys}")]


def _on_shared_seeds(by_value: Mapping[str, Mix]) -> dict[str, Mix]:
    """In an unfinished sweep, a dataset that only some values have would pass for a difference between them."""
    shared = set.intersection(*(set(mix.finished) for mix in by_value.values()))
    if not shared:
        return {}
    return {
        value: replace(mix, finished={seed: entry for seed, entry in mix.finished.items() if seed in shared})
        for value, mix in by_value.items()
    }


def _player_to_ask_about(mixes: Sequence[Mix]) -> str | None:
    """Prefer the verdict's `real`, then another arm, then a reference, of those whose play the key changes."""
    if len(mixes) < 2:
        return None
    first, *others = mixes
    shared = [player for player in first.players if all(player in mix.players for mix in others)]
    if not shared:
        return None
    worlds = first.players[shared[0]].worlds
    if not all(mix.players[shared[0]].worlds.is_same_game(worlds) for mix in others):
        return None
    real = family_of(shared) + REAL.name
    shared.sort(key=lambda player: (player != real, first.players[player].seeds is None))
    for player in shared:
        if not all(Difference(mix.players[player], first.players[player]).is_with_itself for mix in others):
            return player
    return shared[0]


def _answer(question: _Question, claims: Claims) -> dict[str, Any]:
    # Rank them on the seeds and worlds that they are compared on.
    first = next(iter(question.by_value.values()))
    best, *others = sorted(question.by_value, key=lambda value: Difference(first, question.by_value[value]).mean)
    differences = {value: Difference(question.by_value[best], question.by_value[value]) for value in others}
    leads = {value: difference.estimate(claims) for value, difference in differences.items()}
    is_better = all(lead.sign > 0 for lead in leads.values())
    if all(difference.is_with_itself for difference in differences.values()):
        finding = "it changes no policy's play."
    else:
        finding = _finding(question, best, leads)
        if not is_better:
            finding += _on_these_datasets(question, best, others, claims)
    subject = f"{question.key}, {question.context}" if question.context else question.key
    return {
        "key": question.key,
        "player": question.player,
        "better": best if is_better else None,
        "sentence": f"{subject}: {finding}",
        "leads": [{"value": best, "over": value, **lead.as_json()} for value, lead in leads.items()],
    }


def _finding(question: _Question, best: str, leads: Mapping[str, Estimate]) -> str:
    """`leads` are those of the best value, over the next best first."""
    runner_up = next(iter(leads))
    unbeaten = [value for value, lead in leads.items() if lead.sign <= 0]
    beaten = [value for value in leads if value not in unbeaten]
    if not unbeaten:
        opening = f"{best} is better than {runner_up}." if len(leads) == 1 else f"{best} is best."
    else:
        opening = f"can't tell {best} from {' or '.join(unbeaten)}."
        if beaten:
            opening += f" It is better than {' and '.join(beaten)}."
    datasets = len(question.by_value[best].datasets)
    pooled = f", pooled over {datasets} values of seed" if datasets > 1 else ""
    amount = _amount(leads[runner_up])
    return f"{opening} With {best}, {question.player} earns {amount} more than with {runner_up}{pooled}."


def _on_these_datasets(question: _Question, best: str, others: Sequence[str], claims: Claims) -> str:
    """A few datasets say little of others, even where the answer on them is plain."""
    datasets = {returns.datasets for returns in question.by_value.values()}
    if len(datasets) > 1 or len(question.by_value[best].datasets) == 1:
        return ""
    as_given = {value: returns.with_datasets_as_given() for value, returns in question.by_value.items()}
    leads = [difference_of(as_given[best], as_given[value], claims) for value in others]
    if not all(lead.sign > 0 for lead in leads):
        return ""
    return (
        f" On these datasets alone, {best} is better, by {_amount(leads[0])}. "
        "More values of seed would show whether it is on others."
    )


def _amount(lead: Estimate) -> str:
    if lead.interval is None:
        return f"{lead.in_words()} (with too few seeds or worlds for an interval)"
    return lead.in_words()
