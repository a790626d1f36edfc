"""Who compares segments. Here are B-Pref's six scripted teachers (Lee et al., 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ops.studies.preferences.episodes import Episode, Pair, TrueRewards
from ops.studies.preferences.settings import DECIDED, Teaching

LABELS = {"left": 0.0, "right": 1.0, "equal": 0.5, "skip": np.nan}
"""Each answer, as the chance that the second segment is the better."""


def problem_with(answers: Sequence[str]) -> str | None:
    """Why a round's answers can't be fitted. Any constant reward explains ties."""
    if any(answer in DECIDED for answer in answers):
        return None
    if "equal" not in answers:
        return "every pair was skipped"
    return "every pair was a tie" + " or was skipped" * ("skip" in answers)


def by_advantage(advantages: np.ndarray) -> np.ndarray:
    return np.select([advantages > 0, advantages < 0], ["right", "left"], "equal")


@dataclass(frozen=True)
class ScriptedTeacher:
    settings: Teaching
    truth: TrueRewards
    recent: Sequence[Episode]
    source = "scripted"

    def answer(self, pairs: Sequence[Pair], generator: np.random.Generator) -> list[str]:
        settings, kind = self.settings, self.settings.teacher
        rewards = np.array([[self.truth.of(segment) for segment in pair] for pair in pairs])
        steps, chance = rewards.shape[-1], generator.random(len(pairs))
        returns = rewards @ ((settings.myopic_gamma if kind == "myopic" else 1.0) ** np.arange(steps)[::-1])
        advantages = returns[:, 1] - returns[:, 0]
        if kind == "stochastic":
            return by_advantage(expit(advantages) - chance).tolist()
        if kind == "mistaken":
            return by_advantage(np.where(chance < settings.mistake_rate, -advantages, advantages)).tolist()
        # The margin follows the agent's level, since what counts as a poor clip, or a close call, does.
        average = steps * sum(map(self.truth.total, self.recent)) / sum(len(own.actions) for own in self.recent)
        if kind == "skipping":
            is_poor = returns.max(axis=1) < average - (1 - settings.margin) * abs(average)
            return np.where(is_poor, "skip", by_advantage(advantages)).tolist()
        is_close = (kind == "equal") & (np.abs(advantages) < settings.margin * abs(average))
        return by_advantage(np.where(is_close, 0, advantages)).tolist()
