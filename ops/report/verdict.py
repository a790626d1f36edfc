"""The rule: a gain needs `real` to beat every control that ran, and one of those to be decisive."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ops.evaluation.statistics import CONFIDENCE, over_seeds_and_worlds
from ops.policies.arms import ARMS, BASELINE, CONTROLS, ONLINE, ORACLE, REAL, arm_of

Tables = Mapping[str, np.ndarray]
"""For each arm, its (seeds, worlds) returns."""

Difference = Mapping[str, Any]
"""Its `mean`, `interval` and `seed_means`."""

DECISIVE = [name for name, control in CONTROLS.items() if control.is_decisive]
COMPARISONS = (
    *((REAL.name, control) for control in CONTROLS),
    *((arm, BASELINE.name) for arm in ARMS if arm not in (REAL.name, BASELINE.name)),
)
_ROOM = {
    "yes": "did beat the baseline, so there was room for a gain",
    **dict.fromkeys(("no", "not shown"), "did not beat the baseline, so this study could not have found a gain"),
}


class Verdict(NamedTuple):
    word: str
    explanation: str


def paired_differences(tables: Tables, confidence: float = CONFIDENCE) -> dict[str, Difference]:
    online = [(ONLINE + arm, ONLINE + control) for arm, control in COMPARISONS]
    against_offline = [(player, arm_of(player)) for player in tables if player.startswith(ONLINE)]
    return {
        f"{arm} - {control}": over_seeds_and_worlds(tables[arm], tables[control], confidence)
        for arm, control in (*COMPARISONS, *online, *against_offline)
        if arm in tables and control in tables
    }


def against_controls(differences: Mapping[str, Difference], family: str = "") -> dict[str, Difference]:
    """`real` minus each control that ran. `family` is what the arms' names start with."""
    names = {control: f"{family}{REAL.name} - {family}{control}" for control in CONTROLS}
    return {control: differences[name] for control, name in names.items() if name in differences}


def answer(difference: Difference | None) -> str:
    """To a control's question."""
    if difference is None:
        return "not tested"
    if (interval := difference["interval"]) is None:
        return "can't tell"
    return "yes" if interval[0] > 0 else "no" if interval[1] < 0 else "not shown"


def judge(differences: Mapping[str, Difference], family: str = "") -> Verdict:
    word, explanation = _judge_real(differences, family)
    if word == "gain" or (found := answer(differences.get(f"{family}{ORACLE.name} - {BASELINE.name}"))) not in _ROOM:
        return Verdict(word, explanation)
    return Verdict(word, f"{explanation} An agent given {ORACLE.description} ({ORACLE.name}) {_ROOM[found]}.")


def _judge_real(differences: Mapping[str, Difference], family: str) -> Verdict:
    answers = {control: answer(row) for control, row in against_controls(differences, family).items()}
    key = "online.arms" if family else "awr.arms"
    match answers.get(BASELINE.name):
        case None:
            return Verdict(
                "no verdict", f"It takes an agent with the model and one without: real and baseline in {key}."
            )
        case "can't tell":
            return Verdict(
                "no verdict",
                "One training seed, or one episode, can't show how much of a difference is chance. "
                "Add more to awr.seeds or evaluation.episodes.",
            )
        case "no":
            return Verdict("loss", "The agent did worse with the model than without it.")
        case "not shown":
            return Verdict(
                "no measurable difference",
                "Luck could explain the difference between the agents with and without the model. "
                "That doesn't show that they are equal.",
            )
    better = "The agent did better with the model than without it"
    if unbeaten := [control for control, word in answers.items() if word != "yes"]:
        reasons = [
            f"It {'lost to' if answers[name] == 'no' else 'did not beat'} an agent given {ARMS[name].description} "
            f"({name}), so {CONTROLS[name].explanation}."
            for name in unbeaten
        ]
        return Verdict("inconclusive", " ".join([f"{better}, but the model may not be the cause.", *reasons]))
    if not answers.keys() & DECISIVE:
        doubt = CONTROLS[DECISIVE[0]].explanation
        return Verdict("inconclusive", f"{better}, but {doubt}. Add {' or '.join(DECISIVE)} to {key}.")
    left_open = [
        f"The comparison with {ARMS[name].description} ({name}) did not run, so {control.explanation}."
        for name, control in CONTROLS.items()
        if name not in answers
    ]
    return Verdict(
        "gain", " ".join([f"{better}, and better than with every stand-in for the model that ran.", *left_open])
    )


def family_of(players: Iterable[str]) -> str:
    """The verdict is about the online arms, if there are any."""
    return ONLINE if any(player.startswith(ONLINE) for player in players) else ""
