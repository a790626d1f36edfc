"""The test of steering has its own part of `summary.json`. Its types and their makers are here.

A *behaviour* is something that a policy can be asked to do. Its *lift* is how much more often it happens when it is
asked for than when another is, and it is *steered* if that is measurably above zero. An *arm* is one of the agents
compared, and its *score* is its mean lift. *Claims* are intervals that must hold together, and are widened for that.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, TypedDict

from ops.display.text import format_confidence
from ops.evaluation.comparison import Claims, Estimate, EstimateJson, mean_of
from ops.evaluation.trials import LEAST_DRAWN_WORDINGS, ArmTrials
from ops.policies.arms import REAL
from ops.report.verdict import judged_family
from resources import plugins

if TYPE_CHECKING:  # it imports JAX
    from ops.evaluation.behaviours import BehaviourCounts

LEAST_EPISODES = 20
"""A behaviour that fewer of the training episodes show is too rare for a policy to be expected to learn."""

Answer = Literal["steered", "by these wordings", "not shown", "opposite", "too rare", "can't tell"]


class BehaviourResult(TypedDict):
    """A `BehaviourResult` says whether asking one arm for one behaviour made it more likely."""

    is_steered: bool
    answer: Answer
    measure: str
    episodes_in_data: int  # those of training in which it happens
    when_asked: float  # the share of trials in which it happened
    when_others_are_asked: float
    when_nothing_is_asked: float
    lift: EstimateJson  # its interval is widened for the number of behaviours
    change_in_return: EstimateJson  # over one trial, against asking for nothing


class ArmSteering(TypedDict):
    """An `ArmSteering` sums up how well one arm can be steered."""

    score: EstimateJson
    steered: list[str]  # the behaviours that are
    change_in_return: EstimateJson  # over one trial, on average over the behaviours


class SteeringDetails(TypedDict):
    """`SteeringDetails` hold how the test was made, and what it found beside the rows of `steering`."""

    player: str  # whom those rows and the matrix are about
    matrix: dict[str, dict[str, float]]  # the share of trials: by the behaviour asked for, then by what happened
    arms: dict[str, ArmSteering]
    confidence: float  # of each lift's interval
    episodes_in_data: int
    method: str  # in sentences


def summarise_steering(
    arms: Mapping[str, ArmTrials], counts: "BehaviourCounts", stage: int | None
) -> tuple[dict[str, BehaviourResult], SteeringDetails]:
    """Return a row for each behaviour, and the details. The rows are about `real`, or without it the best arm."""
    any_arm = next(iter(arms.values()))
    names = [behaviour.name for behaviour in any_arm.first.test.behaviours]
    claims = Claims(len(names), stage)
    rows_by_arm = {player: _behaviour_results(arm, counts, claims) for player, arm in arms.items()}

    by_arm = {}
    for player, arm in arms.items():
        by_arm[player] = ArmSteering(
            score=mean_of(arm.scores()).as_json(),
            steered=[name for name, row in rows_by_arm[player].items() if row["is_steered"]],
            change_in_return=arm.change_in_return(list(arm.behaviours)).as_json(),
        )

    player = judged_family(arms) + REAL.name
    if player not in arms:
        player = max(arms, key=lambda name: by_arm[name]["score"]["mean"])
    rates = arms[player].rates().tolist()
    details = SteeringDetails(
        player=player,
        matrix={asked: dict(zip(names, row, strict=True)) for asked, row in zip(names, rates, strict=False)},
        arms=by_arm,
        confidence=claims.confidence,
        episodes_in_data=counts["episodes"],
        method=_method_in_words(any_arm, claims),
    )
    return rows_by_arm[player], details


def _behaviour_results(arm: ArmTrials, counts: "BehaviourCounts", claims: Claims) -> dict[str, BehaviourResult]:
    rates = arm.rates()
    results = {}
    for number, behaviour in enumerate(arm.first.test.behaviours):
        lift = arm.lift(number, claims)
        episodes_in_data = counts["episodes_with"][behaviour.name]
        answer = _answer(lift, arm.lift(number, claims, wordings_as_given=True), episodes_in_data)
        is_function = plugins.is_pinned(behaviour.measure)
        results[behaviour.name] = BehaviourResult(
            is_steered=answer == "steered",
            answer=answer,
            measure=f"{plugins.attribute_of(behaviour.measure)}()" if is_function else behaviour.measure,
            episodes_in_data=episodes_in_data,
            when_asked=float(rates[number, number]),
            when_others_are_asked=float(rates[number, number] - lift.mean),
            when_nothing_is_asked=float(rates[-1, number]),
            lift=lift.as_json(),
            change_in_return=arm.change_in_return([number]).as_json(),
        )
    return results


def _answer(lift: Estimate, lift_of_these_wordings: Estimate, episodes_in_data: int) -> Answer:
    if lift.sign > 0:
        return "steered"
    if lift_of_these_wordings.sign > 0:
        return "by these wordings"
    if episodes_in_data < LEAST_EPISODES:
        return "too rare"
    if lift.interval is None:
        return "can't tell"
    return "opposite" if lift.sign < 0 else "not shown"


def _method_in_words(arm: ArmTrials, claims: Claims) -> str:
    trials = arm.first
    test = trials.test
    sentences = [
        f"In each world, from {test.start.in_words()}, a policy had {test.steps} steps under one of a behaviour's "
        f"{test.split} wordings.",
        f"Lifts have {format_confidence(claims.confidence)} intervals, "
        f"to allow for testing {len(test.behaviours)} behaviours.",
    ]
    as_given = [test.behaviours[number].name for number in arm.behaviours if not trials.has_drawn_wordings(number)]
    if not as_given:
        sentences.append("They cover the luck of training, of the worlds and of the wordings.")
    elif test.split == "train":
        sentences.append("They cover the luck of training and of the worlds, and say nothing of other wordings.")
    else:
        subject = "every behaviour" if len(as_given) == len(test.behaviours) else ", ".join(as_given)
        sentences.append(
            f"They cover the luck of training and of the worlds. For {subject} they say nothing of other wordings, "
            f"which would take {LEAST_DRAWN_WORDINGS} or more."
        )
    return " ".join(sentences)
