"""`summary.json` holds every number that the main study's report shows. Its types and their makers are here.

`ReportSummary` is the whole file. A summary that an older release stored may lack keys that were added since.

A *player* is whatever chose the actions: an *arm*, which is one of the agents that the study compares, or a *reference*
such as random play, which gives the returns a scale. The *verdict* says whether `real`, the arm that reads a model's
hidden states, beat the *controls*, which get a stand-in or, as the *baseline* does, nothing. A *lead* is the return of
`real` minus that of a control. A *family* is the arms that were trained offline, or those trained online.

*Luck* is the randomness of what was drawn, such as the training seeds, or the *worlds*, which are the starts of the
game that evaluation plays. An *unseen text* is a word or sentence of a prompt that training never showed. *Claims* are
intervals that must hold together, and are widened for that. A *condition* is a change that trained policies meet only
in evaluation, such as another game.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict, cast

from ops.display.text import format_confidence
from ops.evaluation.comparison import Claims, Estimate, EstimateJson, Returns, difference_of, mean_of
from ops.evaluation.power import Noise, TableSize
from ops.evaluation.results import Measures, Results, ResultsByPlayer
from ops.evaluation.settings import CURVE, REFERENCES, UNCHANGED
from ops.policies.arms import ARMS, BASELINE, CONTROLS, ONLINE, REAL, arm_of
from ops.report.settings import DEFINITE, ReportRecipe
from ops.report.verdict import OFFLINE, Evidence, ReturnsByPlayer, judged_family
from resources.store.artifact import Artifact
from resources.store.tables import read_table

if TYPE_CHECKING:  # they are slow to import, and a sweep's pooled verdicts need neither
    from ops.probes.probes import ProbesJson
    from ops.probes.swaps import SwapEffect
    from ops.report.steering import BehaviourResult, SteeringDetails

LUCK_OF_ONE_DATASET = ("training", "the evaluation worlds")


class ControlResult(TypedDict):
    """A `ControlResult` says whether `real` beat one control."""

    question: str  # what beating it would settle
    answer: Literal["yes", "no", "not shown", "can't tell", "not tested"]
    mean: float | None  # of `real` minus the control; None if either did not run
    interval: tuple[float, float] | None


class StudySize(TypedDict):
    """A `StudySize` counts what a study has of each thing."""

    datasets: int
    seeds: int
    episodes: int  # for each policy


class LargerStudy(StudySize):
    """A `LargerStudy` is this study with twice the episodes or twice the seeds."""

    more: Literal["episodes", "seeds"]
    detectable_effect: float


class FamilyVerdict(TypedDict):
    """A `FamilyVerdict` is the verdict on the offline arms or on the online ones, with its evidence."""

    verdict: str  # such as "gain"
    explanation: str
    largest_gain: float | None  # that the data allows, over every control
    unseen_texts: int  # how many distinct texts the worlds showed and training did not
    controls: dict[str, ControlResult]  # all of them, whether they ran or not
    detectable_effect: float | None  # the true lead over every control that the study would find four times in five
    larger_studies: list[LargerStudy]  # the more sensitive first; empty where datasets are pooled
    margin_needs: StudySize | None  # to rule the margin out; None if there is no need, or no size would do
    offline: NotRequired["FamilyVerdict"]  # a verdict on the online arms also has that on the offline ones


class Conclusion(FamilyVerdict):
    """A `Conclusion` is a study's verdict, which is on its online arms if it has any."""

    margin: float | None  # the smallest gain worth having
    confidence: float  # of the intervals of differences
    scope: str  # says which luck those intervals cover
    differences: dict[str, EstimateJson]  # by a name such as "real - baseline"
    is_about_steering: bool  # and then its leads and differences are in mean lift, and not in return


class PlayerResult(Measures):
    """A `PlayerResult` sums up all the episodes of an arm, or of a reference player such as `ppo`."""

    achievements: dict[str, float]  # the share of episodes that earned each
    interval: tuple[float, float] | None  # of `mean`, at 95%
    seed_means: NotRequired[list[float]]


class ArmResult(PlayerResult):
    """An `ArmResult` also names the arm's training seeds, in the order of its `seed_means`."""

    seeds: list[int]


class ReturnsSummary(Conclusion):
    """A `ReturnsSummary` is the part of the summary that follows from the evaluations that the verdict is about."""

    arms: dict[str, ArmResult]
    references: dict[str, PlayerResult]


class ConditionResult(EstimateJson):
    """A `ConditionResult` is a player's mean return under one condition."""

    change: EstimateJson | None  # from the same policies with nothing changed; None for "unchanged" itself


class CurvePoint(EstimateJson):
    """A `CurvePoint` is a player's mean return at one step of its training."""

    step: int


class ConditionsSummary(TypedDict, total=False):
    """A `ConditionsSummary` holds the keys that a summary has only if its study has conditions."""

    verdict_under: str | None  # the condition that the verdict is about
    conditions: dict[str, dict[str, ConditionResult]]  # by condition, then by player


class SteeringSummary(TypedDict, total=False):
    """A `SteeringSummary` holds the keys that a summary has only if its study tests steering."""

    steering: dict[str, "BehaviourResult"]  # by behaviour
    steering_details: "SteeringDetails"
    on_returns: Conclusion  # since the study's own verdict is then about steering


class ReportSummary(ReturnsSummary, ConditionsSummary, SteeringSummary):
    """A `ReportSummary` is the content of the main study's `summary.json`."""

    curves: dict[str, list[CurvePoint]]  # by player
    probes: "ProbesJson | None"
    swaps: dict[str, "SwapEffect"]  # by arm, on average over its seeds


def summarise_returns(results: ResultsByPlayer, recipe: ReportRecipe) -> ReturnsSummary:
    """Reach the verdict and sum up each player's episodes, from the evaluations that the verdict is about."""
    players = _returns_by_player(results)
    arms: dict[str, ArmResult] = {}
    references: dict[str, PlayerResult] = {}
    for player, by_seed in results.items():
        pooled = Results.pool(list(by_seed.values()))
        estimate = mean_of(players[player]).as_json()
        result: PlayerResult = {**pooled.measures(), "achievements": pooled.achievement_rates, **estimate}
        if player in REFERENCES:
            references[player] = result
        else:
            arms[player] = {**result, "seeds": sorted(by_seed)}

    conclusion = conclude(players, recipe, Claims(stage=recipe.stage), LUCK_OF_ONE_DATASET)
    return {**conclusion, "arms": arms, "references": references}


def _returns_by_player(results: ResultsByPlayer) -> dict[str, Returns]:
    return {
        player: Returns.of(player, by_seed, is_one_policy=player in REFERENCES) for player, by_seed in results.items()
    }


def conclude(
    players: ReturnsByPlayer,
    recipe: ReportRecipe,
    claims: Claims,
    luck_of: Sequence[str],
    *,
    is_about_steering: bool = False,
) -> Conclusion:
    """Reach the verdict on these players. `luck_of` names what was drawn for their returns, such as "training"."""
    evidence = Evidence(players, judged_family(players), recipe.margin, claims, is_about_steering)
    verdict = _family_verdict(evidence)
    if evidence.family == ONLINE:
        verdict["explanation"] = f"This is about agents that learned by playing. {verdict['explanation']}"
        verdict["offline"] = _family_verdict(replace(evidence, family=OFFLINE))

    return {
        **verdict,
        "margin": recipe.margin,
        "confidence": claims.confidence,
        "scope": _scope(evidence, recipe, luck_of),
        "differences": _differences(players, claims),
        "is_about_steering": is_about_steering,
    }


def conclude_on_steering(
    scores: ReturnsByPlayer, recipe: ReportRecipe, claims: Claims, luck_of: Sequence[str]
) -> Conclusion:
    """Reach the verdict on the arms' steering scores, by the same rule as on returns."""
    conclusion = conclude(scores, recipe.without("verdict_under"), claims, luck_of, is_about_steering=True)
    about = "This is about steering: how much more likely asking makes a behaviour."
    return {**conclusion, "explanation": f"{about} {conclusion['explanation']}"}


def conclusion_in(summary: ReturnsSummary) -> Conclusion:
    """Return a summary without its arms and references."""
    return cast(Conclusion, {key: value for key, value in summary.items() if key not in ("arms", "references")})


def _family_verdict(evidence: Evidence) -> FamilyVerdict:
    noise = _measured_noise(evidence)
    confidence = evidence.claims.confidence
    return FamilyVerdict(
        verdict=evidence.verdict.word,
        explanation=evidence.verdict.explanation,
        largest_gain=evidence.largest_gain,
        unseen_texts=_unseen_text_count(evidence),
        controls={name: _control_result(name, evidence.leads.get(name)) for name in CONTROLS},
        detectable_effect=noise.detectable_effect(noise.measured_size, confidence) if noise else None,
        larger_studies=_larger_studies(noise, confidence) if noise else [],
        margin_needs=_size_to_rule_out_the_margin(evidence),
    )


def _control_result(control: str, lead: Estimate | None) -> ControlResult:
    question = CONTROLS[control].question
    if lead is None:
        return ControlResult(question=question, answer="not tested", mean=None, interval=None)

    result = ControlResult(question=question, answer="not shown", mean=lead.mean, interval=lead.interval)
    if lead.interval is None:
        result["answer"] = "can't tell"
    elif lead.sign > 0:
        result["answer"] = "yes"
    elif lead.sign < 0:
        result["answer"] = "no"
    return result


def _unseen_text_count(evidence: Evidence) -> int:
    if BASELINE.name not in evidence.differences:
        return 0
    return evidence.differences[BASELINE.name].unseen_text_count


def _measured_noise(evidence: Evidence) -> Noise | None:
    """Measure the noise in the leads of `real`. Return None if it has none, or if any of them has no interval."""
    if not evidence.leads or not all(lead.interval for lead in evidence.leads.values()):
        return None
    return Noise.of(list(evidence.differences.values()))


def _larger_studies(noise: Noise, confidence: float) -> list[LargerStudy]:
    size = noise.measured_size
    if size.datasets > 1:
        return []

    def study(more: Literal["episodes", "seeds"], larger: TableSize) -> LargerStudy:
        return {"more": more, **_study_size(larger), "detectable_effect": noise.detectable_effect(larger, confidence)}

    studies = [
        study("episodes", size._replace(worlds=2 * size.worlds)),
        study("seeds", size._replace(seeds=2 * size.seeds)),
    ]
    return sorted(studies, key=lambda larger: larger["detectable_effect"])


def _size_to_rule_out_the_margin(evidence: Evidence) -> StudySize | None:
    if evidence.margin is None or not evidence.is_enough_for_a_verdict or evidence.verdict.word in DEFINITE:
        return None
    noise = Noise.of([evidence.differences[BASELINE.name]])  # the baseline alone can rule the margin out
    size = noise.cheapest_size_for(evidence.margin, evidence.claims.confidence)
    return _study_size(size) if size else None


def _study_size(size: TableSize) -> StudySize:
    return StudySize(datasets=size.datasets, seeds=size.seeds, episodes=size.worlds)


def _scope(evidence: Evidence, recipe: ReportRecipe, luck_of: Sequence[str]) -> str:
    """Say what the verdict is about, which luck its intervals cover, and why they were widened if they were."""
    sentences = []
    if recipe.verdict_under:
        sentences.append(f"The verdict is about play under the condition {recipe.verdict_under}.")

    luck = _sources_of_luck_in_words(luck_of, _unseen_text_count(evidence))
    datasets = max(len(returns.datasets) for returns in evidence.players.values())
    if datasets > 1:
        sentences.append(f"This pools {datasets} datasets, and covers the luck of {luck}.")
        if all(len(returns.seeds or ()) < 2 for returns in evidence.players.values()):
            sentences.append("It takes as given the one training seed's starting weights.")
    else:
        sentences.append(f"This covers the luck of {luck}, on this one dataset.")

    claims = evidence.claims
    reasons = []
    if claims.count > 1:
        reasons.append(f"being one of {claims.count} verdicts")
    if claims.stage:
        reasons.append(f"looking at each stage, of which this is number {claims.stage}")
    if reasons:
        percent = format_confidence(claims.confidence)
        sentences.append(f"Differences have {percent} intervals, to allow for {' and '.join(reasons)}.")
    return " ".join(sentences)


def _sources_of_luck_in_words(luck_of: Sequence[str], unseen_texts: int) -> str:
    """Continue "the luck of", as in "the dataset, of training and of the worlds"."""
    sources = list(luck_of)
    if unseen_texts > 1:
        sources.append(f"the {unseen_texts:,} texts that training never showed")
    elif unseen_texts == 1:
        sources.append("the one unseen text")
    *earlier, last = sources
    return f"{', of '.join(earlier)} and of {last}"


def _differences(players: ReturnsByPlayer, claims: Claims) -> dict[str, EstimateJson]:
    """Compare `real` with each control, other arms with the baseline, and each online arm with its offline one."""
    offline_pairs = [(REAL.name, control) for control in CONTROLS]
    offline_pairs += [(arm, BASELINE.name) for arm in ARMS if arm not in (REAL.name, BASELINE.name)]
    online_pairs = [(ONLINE + new, ONLINE + old) for new, old in offline_pairs]
    online_against_offline = [(player, arm_of(player)) for player in players if player.startswith(ONLINE)]

    differences = {}
    for new, old in [*offline_pairs, *online_pairs, *online_against_offline]:
        if new in players and old in players:
            differences[f"{new} - {old}"] = difference_of(players[new], players[old], claims).as_json()
    return differences


def summarise_conditions(by_condition: Mapping[str, ResultsByPlayer]) -> dict[str, dict[str, ConditionResult]]:
    """Estimate each player's return under each condition, and its change from the same policies unchanged."""
    unchanged = _returns_by_player(by_condition[UNCHANGED])
    conditions: dict[str, dict[str, ConditionResult]] = defaultdict(dict)
    for condition, results in by_condition.items():
        for player, returns in _returns_by_player(results).items():
            change = None if condition == UNCHANGED else difference_of(returns, unchanged[player]).as_json()
            conditions[condition][player] = {**mean_of(returns).as_json(), "change": change}
    return dict(conditions)


def summarise_curves(curves: Sequence[Artifact]) -> dict[str, list[CurvePoint]]:
    """Estimate each player's mean return at each evaluated step of training, from `evaluation_curve` artifacts."""
    results: dict[tuple[str, int], dict[int, Results]] = defaultdict(dict)  # by player and step, then by training seed
    for curve in curves:
        settings = curve.manifest.settings
        table = read_table(curve, CURVE).sort("step", "world")
        for (step,), episodes in table.group_by("step", maintain_order=True):
            results[settings["player"], step][settings["training_seed"]] = Results(episodes)

    points: dict[str, list[CurvePoint]] = defaultdict(list)
    for (player, step), by_seed in results.items():
        returns = Returns.of(player, by_seed, is_one_policy=player in REFERENCES)
        points[player].append({"step": step, **mean_of(returns).as_json()})
    return dict(points)
