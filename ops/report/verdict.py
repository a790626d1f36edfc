"""The verdict follows one rule: a gain needs `real` to beat every control that ran, and one of those to be decisive.

The *verdict* is the report's answer to whether an agent gains from *labels*, which are a model's hidden states. An
*arm* is one of the agents compared, and a *player* is an arm or any other agent that was evaluated.

`real` is the arm that reads the model's labels. A *control* is an arm with a stand-in for them, or, as the *baseline*,
with nothing. It is *decisive* if its stand-in describes the same step without the trained model. A *lead* is the return
of `real` minus that of a control. The *oracle* arm reads the PPO agent's action probabilities, and so shows whether any
second input could help.

A *family* is the offline arms or the online ones. It is written as the prefix of their players' names: "" or "online_".
*Claims* are intervals that must hold together, and are widened for that.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ops.display.text import format_small_number
from ops.evaluation.comparison import ONE_CLAIM, Claims, Difference, Estimate, Returns, difference_of
from ops.policies.arms import ARMS, BASELINE, CONTROLS, ONLINE, ORACLE, REAL
from ops.report.settings import GAIN, INCONCLUSIVE, LOSS, NO_USEFUL_GAIN, NO_VERDICT, NOT_MEASURABLE

ReturnsByPlayer = Mapping[str, Returns]

OFFLINE = ""  # the family whose players' names have no prefix
DECISIVE_CONTROLS = [name for name, control in CONTROLS.items() if control.is_decisive]

_DID_BETTER = "The agent did better with the model than without it"


class Verdict(NamedTuple):
    """A `Verdict` is an outcome in a few words, such as "no useful gain", with its reasons in sentences."""

    word: str
    explanation: str


def judged_family(players: Iterable[str]) -> str:
    """Return the family that a verdict on these players is about: the online one, if any of them is online."""
    if any(player.startswith(ONLINE) for player in players):
        return ONLINE
    return OFFLINE


@dataclass(frozen=True)
class Evidence:
    """`Evidence` is what the arms of one family say about the model."""

    players: ReturnsByPlayer
    family: str = OFFLINE
    margin: float | None = None  # the smallest gain worth having
    claims: Claims = ONE_CLAIM  # a gain must beat every control, so more controls need no wider intervals
    is_about_steering: bool = False  # and then the players have scores in the place of returns

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """Each control that ran has a difference, which is `real` minus that control. Without `real` there are none."""
        real = self.players.get(self.family + REAL.name)
        if real is None:
            return {}
        controls_that_ran = [name for name in CONTROLS if self.family + name in self.players]
        return {name: Difference(real, self.players[self.family + name]) for name in controls_that_ran}

    @cached_property
    def leads(self) -> dict[str, Estimate]:
        """The leads are estimates of how much more `real` earns than each control that ran."""
        return {name: difference.estimate(self.claims) for name, difference in self.differences.items()}

    @property
    def is_enough_for_a_verdict(self) -> bool:
        """A verdict needs a lead over the baseline, and an interval for every lead."""
        return BASELINE.name in self.leads and all(lead.interval for lead in self.leads.values())

    @property
    def largest_gain(self) -> float | None:
        """The data allows at most this lead over every control. It is None if there is too little for a verdict."""
        return min(self._upper_bounds.values(), default=None)

    @cached_property
    def _upper_bounds(self) -> dict[str, float]:
        """Any lead's upper bound can rule out a gain, so the other controls share half the baseline's error."""
        if not self.is_enough_for_a_verdict:
            return {}
        other_controls = len(self.leads) - 1
        stricter_claims = self.claims.times(2 * other_controls)

        bounds = {}
        for name, difference in self.differences.items():
            interval = difference.estimate(self.claims if name == BASELINE.name else stricter_claims).interval
            assert interval
            bounds[name] = interval[1]
        return bounds

    @cached_property
    def verdict(self) -> Verdict:
        """The verdict follows from the leads and the margin. It ends with what the oracle shows, if that ran."""
        word, explanation = self._verdict_without_the_oracle()
        room_for_a_gain = self._room_for_a_gain()
        if room_for_a_gain:
            return Verdict(word, f"{explanation} {room_for_a_gain}")
        return Verdict(word, explanation)

    def _verdict_without_the_oracle(self) -> Verdict:
        if not self.is_enough_for_a_verdict:
            return Verdict(NO_VERDICT, self._what_is_lacking())

        word, explanation = self._verdict_by_the_controls()
        largest_gain = self._largest_gain_in_words()
        if word == LOSS or not self._rules_out_the_margin():
            return Verdict(word, f"{explanation} {largest_gain}.")

        too_small = f"{largest_gain}, and evaluation.margin asks for {self.margin:g}."
        if self.leads[BASELINE.name].sign > 0:
            return Verdict(NO_USEFUL_GAIN, f"{too_small} {explanation}")
        return Verdict(NO_USEFUL_GAIN, too_small)

    def _rules_out_the_margin(self) -> bool:
        return self.margin is not None and self.largest_gain is not None and self.largest_gain < self.margin

    @property
    def _arms_setting(self) -> str:
        return "online.arms" if self.family == ONLINE else "awr.arms"

    def _what_is_lacking(self) -> str:
        if BASELINE.name not in self.differences:
            return f"It takes an agent with the model and one without: real and baseline in {self._arms_setting}."
        worlds_setting = "steering.worlds" if self.is_about_steering else "evaluation.episodes"
        for difference in self.differences.values():
            if not (difference.new.allows_an_interval and difference.old.allows_an_interval):
                return (
                    "One training seed, or one episode, can't show how much of a difference is chance. "
                    f"Add more to awr.seeds or {worlds_setting}."
                )
        return (
            "The worlds all show the same texts that training never did, so a difference may be the luck of those "
            f"texts. Raise {worlds_setting}, or have each world show only some of them."
        )

    def _verdict_by_the_controls(self) -> Verdict:
        """Apply the rule to the signs of the leads, leaving the margin aside."""
        sign_over_baseline = self.leads[BASELINE.name].sign
        if sign_over_baseline < 0:
            return Verdict(LOSS, "The agent did worse with the model than without it.")
        if sign_over_baseline == 0:
            return Verdict(
                NOT_MEASURABLE,
                "Luck could explain the difference between the agents with and without the model. "
                "That doesn't show that they are equal.",
            )

        unbeaten = self._unbeaten_controls_in_words()
        if unbeaten:
            return Verdict(INCONCLUSIVE, " ".join([f"{_DID_BETTER}, but the model may not be the cause.", *unbeaten]))

        if not any(name in self.leads for name in DECISIVE_CONTROLS):
            doubt = CONTROLS[DECISIVE_CONTROLS[0]].explanation
            if self.claims.stage:
                advice = "The run ended before it came to the other controls."
            else:
                advice = f"Add {' or '.join(DECISIVE_CONTROLS)} to {self._arms_setting}."
            return Verdict(INCONCLUSIVE, f"{_DID_BETTER}, but {doubt}. {advice}")

        beat_all = f"{_DID_BETTER}, and better than with every stand-in for the model that ran."
        return Verdict(GAIN, " ".join([beat_all, *self._absent_controls_in_words()]))

    def _unbeaten_controls_in_words(self) -> list[str]:
        sentences = []
        for name, lead in self.leads.items():
            if lead.sign <= 0:
                outcome = "lost to" if lead.sign < 0 else "did not beat"
                doubt = CONTROLS[name].explanation
                sentences.append(f"It {outcome} an agent given {ARMS[name].description} ({name}), so {doubt}.")
        return sentences

    def _absent_controls_in_words(self) -> list[str]:
        return [
            f"The comparison with {ARMS[name].description} ({name}) did not run, so {control.explanation}."
            for name, control in CONTROLS.items()
            if name not in self.leads
        ]

    def _largest_gain_in_words(self) -> str:
        """State the tightest bound on the gain, with no full stop, so that the sentence can go on."""
        control = min(self._upper_bounds, key=lambda name: self._upper_bounds[name])
        bound = self._upper_bounds[control]
        if bound <= 0:
            return f"The data allows no gain over {control}"
        return f"The data allows a gain of at most {format_small_number(bound)} over {control}"

    def _room_for_a_gain(self) -> str:
        """Say what the oracle shows. Return "" if it shows nothing, or `real` has itself shown that there was room."""
        oracle = self.players.get(self.family + ORACLE.name)
        baseline = self.players.get(self.family + BASELINE.name)
        if oracle is None or baseline is None or self.is_about_steering:  # the oracle hears no request
            return ""
        if BASELINE.name in self.leads and self.leads[BASELINE.name].sign > 0:
            return ""

        oracle_lead = difference_of(oracle, baseline, self.claims)
        if oracle_lead.interval is None:
            return ""
        agent = f"An agent given {ORACLE.description} ({ORACLE.name})"
        if oracle_lead.sign > 0:
            return f"{agent} did beat the baseline, so there was room for a gain."
        return f"{agent} did not beat the baseline, so this study may have had no room for a gain."
