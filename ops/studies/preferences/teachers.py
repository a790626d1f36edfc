"""Who compares segments. Here are B-Pref's six scripted teachers (Lee et al., 2021)."""

import hashlib
import io
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from PIL import Image, ImageDraw, ImageFont
from scipy.special import expit
from scipy.stats import binomtest

from ops.envs.craftax.scenes import describe_changes
from ops.envs.settings import OBSERVATION_SIZES, EnvSettings
from ops.evaluation.video import write_frames
from ops.job import Job, Trial
from ops.llm.chat.backends import CachedChatModel
from ops.studies.preferences.episodes import (
    Episode,
    Pair,
    Segment,
    SegmentReplayer,
    TrueRewards,
    descriptions,
    pictures,
)
from ops.studies.preferences.settings import DECIDED, JudgeSettings, Teaching
from resources.home.inbox import Inbox
from resources.models.chat_model import Question, Reply, bare
from resources.runtime.progress import say

# A language or vision model as the teacher.


CHOICES, MAX_TOKENS, MARGIN = ("A", "B"), 16, 48


@dataclass(frozen=True)
class ModelTeacher:
    """Small models mostly favour one position. So each pair is asked in both orders, where that cancels."""

    settings: JudgeSettings
    env: EnvSettings
    chat: CachedChatModel
    replayer: SegmentReplayer
    source = "model-labelled"

    def answer(self, pairs: Sequence[Pair], generator: np.random.Generator) -> list[str]:
        questions = [question(self.settings, *order) for clip in self._clips(pairs) for order in (clip, clip[::-1])]
        replies = self.chat.ask(questions)
        return list(map(verdict, replies[::2], replies[1::2]))

    def _clips(self, pairs: Sequence[Pair]) -> Sequence[Sequence[Any]]:
        """Each as its frames, or as text."""
        if self.settings.inputs == "image":
            return self.replayer.of(pairs, self.settings.moments, pictures)
        if self.env.name in OBSERVATION_SIZES and not self.env.describe:
            return [list(map(self._changes, pair)) for pair in pairs]
        return [list(map(_moments, pair)) for pair in self.replayer.of(pairs, self.settings.moments, descriptions)]

    def _changes(self, segment: Segment) -> str:
        observations = segment.episode.observations[segment.start : segment.stop + 1]  # with the last step's outcome
        return f" The player {describe_changes(self.env.name, observations, segment.actions)}."


def _moments(told: Sequence[str]) -> str:
    return "".join(f"\nMoment {number}: {text}" for number, text in enumerate(told, start=1))


def verdict(left_first: Reply, right_first: Reply) -> str:
    """The better clip is the one that makes A the likelier when it comes first."""
    if left_first.probabilities and right_first.probabilities:
        lead = left_first.probabilities[0] - right_first.probabilities[0]
    else:
        said = [bare(bare(reply.text).removeprefix("Clip")) for reply in (left_first, right_first)]
        if not set(said) <= set(CHOICES):
            return "skip"
        lead = CHOICES.index(said[1]) - CHOICES.index(said[0])
    return "left" if lead > 0 else "right" if lead < 0 else "equal"


def chat_for(settings: JudgeSettings, job: Job[Any] | Trial[Any]) -> CachedChatModel:
    return CachedChatModel("teacher", settings, job.locations, job.execution, job.store.replies, _opening(settings))


def _opening(settings: JudgeSettings) -> str:
    return f"Compare two clips of an agent. {settings.goal}\n\n"


def question(settings: JudgeSettings, first: Any, second: Any) -> Question:
    image, shown = None, f"Clip A:{first}\nClip B:{second}"
    if settings.inputs == "image":
        image, shown = (
            _sheet(first, second),
            "The picture has clip A above and clip B below. Time runs from left to right.",
        )
    text = f"{_opening(settings)}{shown}\n\nIn which clip does it do better? Answer A or B."
    return Question(text, 0, MAX_TOKENS, CHOICES, image, wants_probabilities=True)


def _sheet(*clips: Sequence[Image.Image]) -> np.ndarray:
    width, height = (side + 4 for side in clips[0][0].size)
    sheet = Image.new("RGB", (MARGIN + width * len(clips[0]), 2 * height), "white")
    for row, clip in enumerate(clips):
        ImageDraw.Draw(sheet).text((8, (row + 0.4) * height), CHOICES[row], "black", ImageFont.load_default(40))
        for column, frame in enumerate(clip):
            sheet.paste(frame, (MARGIN + column * width, row * height))
    return np.asarray(sheet)


# A person as the teacher: the run leaves its clips in the home, and waits for `craftline prefer`.


MOST_FRAMES, SECONDS_BETWEEN_LOOKS = 50, 0.3


@dataclass(frozen=True)
class PersonTeacher:
    inbox: Inbox
    asker: str  # the artifact's fingerprint
    replayer: SegmentReplayer
    while_waiting: Callable[[], None]
    source = "person"

    def answer(self, pairs: Sequence[Pair], generator: np.random.Generator) -> list[str]:
        names = list(map(_name, pairs))
        unanswered = {name: pair for name, pair in zip(names, pairs, strict=True) if not self.inbox.answer_to(name)}
        if unanswered:
            clips = self.replayer.of(list(unanswered.values()), MOST_FRAMES, pictures)
            for name, both in zip(unanswered, clips, strict=True):
                files = [io.BytesIO(), io.BytesIO()]
                for file, frames in zip(files, both, strict=True):
                    write_frames(file, frames, last_milliseconds=600)
                self.inbox.ask(self.asker, name, [file.getvalue() for file in files])
            say(f"        {len(unanswered)} pairs of clips are waiting. Answer them in `craftline prefer`.")
        while not all(answers := [self.inbox.answer_to(name) or "" for name in names]):
            self.while_waiting()
            time.sleep(SECONDS_BETWEEN_LOOKS)
        self.inbox.withdraw(self.asker)
        return answers


def _name(pair: Pair) -> str:
    """By content, so that an answer can never be given to another pair."""
    return hashlib.sha256(b"".join(s.observations.tobytes() + s.actions.tobytes() for s in pair)).hexdigest()[:32]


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


# How often a teacher prefers the clip with the higher true return.


def first_pairs(queries: pl.DataFrame) -> pl.DataFrame:
    """The first round's. They are drawn at random, and before any training on the teacher's answers."""
    return queries.filter(pl.col("round") == pl.col("round").min())


def agreement(queries: pl.DataFrame, gap: float = 0) -> dict[str, Any] | None:
    """Over pairs whose true returns differ, by `gap` at least. A tie or a skip is not agreement."""
    advantages = (queries["right_true_return"] - queries["left_true_return"]).round(5).to_numpy()  # sums of float32
    counts = (advantages != 0) & (abs(advantages) >= gap)
    if not (pairs := int(counts.sum())):
        return None
    agreed = int((queries["answer"].to_numpy() == by_advantage(advantages))[counts].sum())
    interval = list(binomtest(agreed, pairs).proportion_ci())
    return {"mean": agreed / pairs, "interval": interval, "pairs": pairs, "gap": gap}


def in_words(found: dict[str, Any]) -> str:
    low, high = found["interval"]
    differ = f"differ by {found['gap']:g} or more" if found["gap"] else "differ"
    return (
        f"Before training, the teacher chose the clip with the higher true return in {found['mean']:.0%} "
        f"({low:.0%} to {high:.0%}) of {found['pairs']:,} pairs whose returns {differ}."
    )
