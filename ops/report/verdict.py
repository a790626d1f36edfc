"""The rule: a gain needs `real` to beat every control that ran, and one of those to be decisive."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ops.display.text import figure
from ops.evaluation.comparison import ONE_CLAIM, Claims, Difference, Estimate, Returns, difference_of
from ops.policies.arms import ARMS, BASELINE, CONTROLS, ONLINE, ORACLE, REAL
from ops.report.settings import GAIN, INCONCLUSIVE, LOSS, NO_USEFUL_GAIN, NO_VERDICT, NOT_MEASURABLE

Players = Mapping[str, Returns]

DECISIVE = [name for name, control in CONTROLS.items() if control.is_decisive]

_BETTER = "The agent did better with the model than without it"


class Verdict(NamedTuple):
    """A verdict in a few words, and its reason in sentences."""

    word: str
    explanation: str


def family_of(players: Iterable[str]) -> str:
    """Give what the names of the verdict's arms start with. It is about the online arms, if there are any."""
    return ONLINE if any(player.startswith(ONLINE) for player in players) else ""


def answer(lead: Estimate | None) -> str:
    """Answer a control's question."""
    if lead is None:
        return "not tested"
    if lead.interval is None:
        return "can't tell"
    return {1: "yes", 0: "not shown", -1: "no"}[lead.sign]


@dataclass(frozen=True)
class Evidence:
    """What the arms of one family say about the model."""

    players: Players
    family: str = ""
    margin: float | None = None  # the smallest gain worth having
    claims: Claims = ONE_CLAIM  # a gain must beat every control, so the controls add none to these

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """Give `real` minus each control that ran."""
        real = self.players.get(self.family + REAL.name)
        if real is None:
            return {}
        ran = [name for name in CONTROLS if self.family + name in self.players]
        return {name: Difference(real, self.players[self.family + name]) for name in ran}

    @cached_property
    def leads(self) -> dict[str, Estimate]:
        """Estimate those differences."""
        return {name: difference.estimate(self.claims) for name, difference in self.differences.items()}

    @property
    def has_intervals(self) -> bool:
        """Tell whether there is enough for a verdict."""
        return BASELINE.name in self.leads and all(lead.interval for lead in self.leads.values())

    @cached_property
    def upper_bounds(self) -> dict[str, float]:
        """Bound each lead. Any one can rule out a gain, so the other controls share half the baseline's error."""
        if not self.has_intervals:
            return {}
        shared = self.claims.times(2 * (len(self.leads) - 1))
        bounds = {}
        for name, difference in self.differences.items():
            interval = difference.estimate(self.claims if name == BASELINE.name else shared).interval
            assert interval
            bounds[name] = interval[1]
        return bounds

    @property
    def largest_gain(self) -> float | None:
        """Give the largest lead over every control that the data allows."""
        return min(self.upper_bounds.values(), default=None)

    @cached_property
    def verdict(self) -> Verdict:
        """Apply the rule."""
        if not self.has_intervals:
            return Verdict(NO_VERDICT, f"{self._what_is_lacking()} {self._room_for_a_gain()}".strip())
        word, explanation = self._by_the_controls()
        sentences = [explanation, self._largest_gain_in_words()]
        if word != LOSS and self._rules_out_the_margin():
            word = NO_USEFUL_GAIN
            sentences = [f"{self._largest_gain_in_words()[:-1]}, and evaluation.margin asks for {self.margin:g}."]
            if self.leads[BASELINE.name].sign > 0:
                sentences.append(explanation)
        sentences.append(self._room_for_a_gain())
        return Verdict(word, " ".join(filter(None, sentences)))

    def _rules_out_the_margin(self) -> bool:
        return self.margin is not None and self.largest_gain is not None and self.largest_gain < self.margin

    @property
    def _arms_key(self) -> str:
        return "online.arms" if self.family else "awr.arms"

    def _what_is_lacking(self) -> str:
        if BASELINE.name not in self.differences:
            return f"It takes an agent with the model and one without: real and baseline in {self._arms_key}."
        sides = [side for difference in self.differences.values() for side in (difference.new, difference.old)]
        if not all(side.shows_its_luck for side in sides):
            return (
                "One training seed, or one episode, can't show how much of a difference is chance. "
                "Add more to awr.seeds or evaluation.episodes."
            )
        return (
            "The worlds all show the same texts that training never did, so a difference may be the luck of those "
            "texts. Raise evaluation.episodes, or have each world show only some of them."
        )

    def _by_the_controls(self) -> Verdict:
        over_baseline = self.leads[BASELINE.name].sign
        if over_baseline < 0:
            return Verdict(LOSS, "The agent did worse with the model than without it.")
        if over_baseline == 0:
            return Verdict(
                NOT_MEASURABLE,
                "Luck could explain the difference between the agents with and without the model. "
                "That doesn't show that they are equal.",
            )
        reasons = []
        for name, lead in self.leads.items():
            if lead.sign <= 0:
                outcome = "lost to" if lead.sign < 0 else "did not beat"
                doubt = CONTROLS[name].explanation
                reasons.append(f"It {outcome} an agent given {ARMS[name].description} ({name}), so {doubt}.")
        if reasons:
            return Verdict(INCONCLUSIVE, " ".join([f"{_BETTER}, but the model may not be the cause.", *reasons]))
        if not self.leads.keys() & DECISIVE:
            doubt = CONTROLS[DECISIVE[0]].explanation
            advice = f"Add {' or '.join(DECISIVE)} to {self._arms_key}."
            if self.claims.stage:
                advice = "The run ended before it came to the other controls."
            return Verdict(INCONCLUSIVE, f"{_BETTER}, but {doubt}. {advice}")
        left_open = [
            f"The comparison with {ARMS[name].description} ({name}) did not run, so {control.explanation}."
            for name, control in CONTROLS.items()
            if name not in self.leads
        ]
        beaten = f"{_BETTER}, and better than with every stand-in for the model that ran."
        return Verdict(GAIN, " ".join([beaten, *left_open]))

    def _largest_gain_in_words(self) -> str:
        control, bound = min(self.upper_bounds.items(), key=lambda entry: entry[1])
        if bound <= 0:
            return f"The data allows no gain over {control}."
        return f"The data allows a gain of at most {figure(bound)} over {control}."

    def _room_for_a_gain(self) -> str:
        """Say what the oracle shows, unless `real` has itself shown that there was room."""
        oracle, baseline = (self.players.get(self.family + arm.name) for arm in (ORACLE, BASELINE))
        if oracle is None or baseline is None or answer(self.leads.get(BASELINE.name)) == "yes":
            return ""
        lead = difference_of(oracle, baseline, self.claims)
        if lead.interval is None:
            return ""
        agent = f"An agent given {ORACLE.description} ({ORACLE.name})"
        if lead.sign > 0:
            return f"{agent} did beat the baseline, so there was room for a gain."
        return f"{agent} did not beat the baseline, so this study may have had no room for a gain."
