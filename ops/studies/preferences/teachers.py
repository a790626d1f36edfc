"""A teacher compares two segments. It is a script that reads the true rewards, a model, or a person.

Every teacher answers each pair with `left`, `right`, `equal` or `skip`. The functions at the end measure those answers.

A *segment*, or clip, is a short stretch of a training episode, and the *true* rewards are the game's own. Training
pauses for *rounds* of such questions, or *queries*, and a reward model is fitted to the answers. A pair's *advantage*
is the right segment's return minus the left's. The *home* is Craftline's working folder.
"""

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
    Pair,
    RecordedEpisode,
    Segment,
    SegmentReplayer,
    TrueRewards,
    descriptions,
    pictures,
)
from ops.studies.preferences.results import Agreement
from ops.studies.preferences.settings import DECIDED, JudgeSettings, Teaching
from resources.home.inbox import Inbox
from resources.models.chat_model import Question, Reply, strip_markup
from resources.runtime.progress import say

LABELS = {"left": 0.0, "right": 1.0, "equal": 0.5, "skip": np.nan}
"""An answer's label is the chance that the right segment is the better."""

_CLIP_NAMES = ("A", "B")  # as a model is shown them, and answers
_MAX_REPLY_TOKENS = 16
_NAME_MARGIN = 48  # pixels, to the left of a clip's frames
_FRAME_GAP = 4  # pixels

_MAX_GIF_FRAMES = 50  # in a clip that a person is shown
_SECONDS_BETWEEN_POLLS = 0.3


def answers_by_sign(advantages: np.ndarray) -> np.ndarray:
    """Return `right` where the advantage is positive, `left` where it is negative, and `equal` where it is 0."""
    return np.select([advantages > 0, advantages < 0], ["right", "left"], "equal")


@dataclass(frozen=True)
class ScriptedTeacher:
    """A `ScriptedTeacher` is one of B-Pref's six (Lee et al., 2021), which answer from the true rewards."""

    settings: Teaching
    true_rewards: TrueRewards
    recent_episodes: Sequence[RecordedEpisode]
    source = "scripted"

    def answer(self, pairs: Sequence[Pair], generator: np.random.Generator) -> list[str]:
        """Answer each pair by its true returns, with the errors of this kind of teacher."""
        settings = self.settings
        rewards = self.true_rewards.of_pairs(pairs)  # (pairs, 2, steps)
        segment_steps = rewards.shape[-1]
        gamma = settings.myopic_gamma if settings.teacher == "myopic" else 1.0
        step_weights = gamma ** np.arange(segment_steps)[::-1]  # the last step counts in full
        returns = rewards @ step_weights
        advantages = returns[:, 1] - returns[:, 0]
        draws = generator.random(len(pairs))

        match settings.teacher:
            case "stochastic":
                answers = answers_by_sign(expit(advantages) - draws)
            case "mistaken":
                answers = answers_by_sign(np.where(draws < settings.mistake_rate, -advantages, advantages))
            case "skipping":
                average = self._average_return(segment_steps)
                are_both_poor = returns.max(axis=1) < average - (1 - settings.margin) * abs(average)
                answers = np.where(are_both_poor, "skip", answers_by_sign(advantages))
            case "equal":
                is_close = np.abs(advantages) < settings.margin * abs(self._average_return(segment_steps))
                answers = answers_by_sign(np.where(is_close, 0, advantages))
            case _:
                answers = answers_by_sign(advantages)
        return answers.tolist()

    def _average_return(self, segment_steps: int) -> float:
        """Return what a recent segment earns on average.

        The margin follows the agent's level, since what counts as a poor clip, or a close call, does.
        """
        total_return = sum(self.true_rewards.episode_return(episode) for episode in self.recent_episodes)
        total_steps = sum(len(episode.actions) for episode in self.recent_episodes)
        return segment_steps * total_return / total_steps


@dataclass(frozen=True)
class ModelTeacher:
    """A `ModelTeacher` asks a language model about descriptions of the clips, or a vision model about their frames.

    Small models mostly favour one position. So each pair is asked in both orders, where that cancels.
    """

    settings: JudgeSettings
    env: EnvSettings
    chat: CachedChatModel
    replayer: SegmentReplayer
    source = "model-labelled"

    def answer(self, pairs: Sequence[Pair], generator: np.random.Generator) -> list[str]:
        """Answer each pair from the model's two replies about it."""
        questions = []
        if self.settings.inputs == "image":
            for left_frames, right_frames in self.replayer.views_of(pairs, self.settings.moments, pictures):
                questions.append(self._picture_question(left_frames, right_frames))
                questions.append(self._picture_question(right_frames, left_frames))
        else:
            for left_text, right_text in self._describe_pairs(pairs):
                questions.append(self._text_question(left_text, right_text))
                questions.append(self._text_question(right_text, left_text))

        replies = self.chat.ask(questions)
        return [
            answer_from_replies(left_first, right_first)
            for left_first, right_first in zip(replies[::2], replies[1::2], strict=True)
        ]

    def _describe_pairs(self, pairs: Sequence[Pair]) -> list[tuple[str, str]]:
        """Put both segments of each pair into words: on Craftax what changed, and elsewhere a few moments."""
        if self.env.name in OBSERVATION_SIZES and not self.env.describe:
            return [(self._changes_in_words(left), self._changes_in_words(right)) for left, right in pairs]
        moments = self.replayer.views_of(pairs, self.settings.moments, descriptions)
        return [(_moments_in_words(left), _moments_in_words(right)) for left, right in moments]

    def _changes_in_words(self, segment: Segment) -> str:
        observations = segment.episode.observations[segment.start : segment.stop + 1]  # with the last step's outcome
        return f" The player {describe_changes(self.env.name, observations, segment.actions)}."

    def _text_question(self, clip_a: str, clip_b: str) -> Question:
        return self._question(f"Clip A:{clip_a}\nClip B:{clip_b}", image=None)

    def _picture_question(self, clip_a: Sequence[Image.Image], clip_b: Sequence[Image.Image]) -> Question:
        caption = "The picture has clip A above and clip B below. Time runs from left to right."
        return self._question(caption, _contact_sheet(clip_a, clip_b))

    def _question(self, clips_text: str, image: np.ndarray | None) -> Question:
        text = f"{_question_opening(self.settings)}{clips_text}\n\nIn which clip does it do better? Answer A or B."
        seed = 0
        return Question(text, seed, _MAX_REPLY_TOKENS, _CLIP_NAMES, image, wants_probabilities=True)


def open_teacher_chat(settings: JudgeSettings, job: Job[Any] | Trial[Any]) -> CachedChatModel:
    """Return the teacher's chat model, whose replies are kept in the home."""
    opening = _question_opening(settings)
    return CachedChatModel("teacher", settings, job.locations, job.execution, job.store.replies, opening)


def _question_opening(settings: JudgeSettings) -> str:
    return f"Compare two clips of an agent. {settings.goal}\n\n"


def _moments_in_words(moments: Sequence[str]) -> str:
    return "".join(f"\nMoment {number}: {text}" for number, text in enumerate(moments, start=1))


def _contact_sheet(clip_a: Sequence[Image.Image], clip_b: Sequence[Image.Image]) -> np.ndarray:
    """Return an (H, W, 3) picture with a row for each clip: its name, and then its frames."""
    cell_width = clip_a[0].width + _FRAME_GAP
    cell_height = clip_a[0].height + _FRAME_GAP
    sheet = Image.new("RGB", (_NAME_MARGIN + cell_width * len(clip_a), 2 * cell_height), "white")
    for row, clip in enumerate((clip_a, clip_b)):
        name_position = (8, (row + 0.4) * cell_height)
        ImageDraw.Draw(sheet).text(name_position, _CLIP_NAMES[row], "black", ImageFont.load_default(40))
        for column, frame in enumerate(clip):
            sheet.paste(frame, (_NAME_MARGIN + column * cell_width, row * cell_height))
    return np.asarray(sheet)


def answer_from_replies(left_first: Reply, right_first: Reply) -> str:
    """Return a pair's answer, from the model's replies with the left and with the right segment as clip A.

    The better segment is the one that makes A the likelier when it comes first. Without the probabilities of A and B,
    the replies' words count instead.
    """
    if left_first.probabilities and right_first.probabilities:
        support_for_left = left_first.probabilities[0]
        support_for_right = right_first.probabilities[0]
    else:
        left_first_choice = _chosen_clip(left_first)
        right_first_choice = _chosen_clip(right_first)
        if left_first_choice not in _CLIP_NAMES or right_first_choice not in _CLIP_NAMES:
            return "skip"
        support_for_left = 1 if left_first_choice == "A" else 0
        support_for_right = 1 if right_first_choice == "A" else 0

    if support_for_left > support_for_right:
        return "left"
    if support_for_left < support_for_right:
        return "right"
    return "equal"


def _chosen_clip(reply: Reply) -> str:
    """Return the bare name in a reply such as "**Clip B**."."""
    return strip_markup(strip_markup(reply.text).removeprefix("Clip"))


@dataclass(frozen=True)
class PersonTeacher:
    """A `PersonTeacher` leaves its clips in the home, and waits for a person to answer in `craftline prefer`."""

    inbox: Inbox
    asker: str  # the fingerprint of the artifact that is being built
    replayer: SegmentReplayer
    while_waiting: Callable[[], None]  # it may raise, to stop the run
    source = "person"

    def answer(self, pairs: Sequence[Pair], generator: np.random.Generator) -> list[str]:
        """Ask about the pairs that the home has no answer to, and wait until it has one for each."""
        names = [_content_name(pair) for pair in pairs]
        unanswered = {name: pair for name, pair in zip(names, pairs, strict=True) if not self.inbox.answer_to(name)}
        if unanswered:
            clips = self.replayer.views_of(list(unanswered.values()), _MAX_GIF_FRAMES, pictures)
            for name, (left_frames, right_frames) in zip(unanswered, clips, strict=True):
                self.inbox.ask(self.asker, name, [_as_gif(left_frames), _as_gif(right_frames)])
            say(f"        {len(unanswered)} pairs of clips are waiting. Answer them in `craftline prefer`.")

        while True:
            answers = [self.inbox.answer_to(name) or "" for name in names]
            if all(answers):
                self.inbox.withdraw(self.asker)
                return answers
            self.while_waiting()
            time.sleep(_SECONDS_BETWEEN_POLLS)


def _content_name(pair: Pair) -> str:
    """Name a pair by its content, so that an answer can never be given to another pair."""
    content = b"".join(segment.observations.tobytes() + segment.actions.tobytes() for segment in pair)
    return hashlib.sha256(content).hexdigest()[:32]


def _as_gif(frames: list[Image.Image]) -> bytes:
    file = io.BytesIO()
    write_frames(file, frames, last_milliseconds=600)
    return file.getvalue()


Teacher = ScriptedTeacher | ModelTeacher | PersonTeacher
"""Each teacher gives one of the keys of `LABELS` for each pair. Its `source` is stored with its answers."""


def why_unfittable(answers: Sequence[str]) -> str | None:
    """Say why a round's answers can't be fitted, or return None if one chose a side. Any constant explains ties."""
    if any(answer in DECIDED for answer in answers):
        return None
    if "equal" not in answers:
        return "every pair was skipped"
    if "skip" in answers:
        return "every pair was a tie or was skipped"
    return "every pair was a tie"


def first_round(queries: pl.DataFrame) -> pl.DataFrame:
    """Return the first round's queries. They are drawn at random, and before any training on the teacher's answers."""
    return queries.filter(pl.col("round") == pl.col("round").min())


def true_advantages(queries: pl.DataFrame) -> pl.Series:
    """Return how much more each query's right segment truly earned than its left."""
    return queries["right_true_return"] - queries["left_true_return"]


def agreement(queries: pl.DataFrame, gap: float = 0) -> Agreement | None:
    """Return how often the teacher chose the segment with the higher true return. A tie or a skip is not agreement.

    Only pairs whose true returns differ, and by at least `gap`, are counted. It is None if there are none.
    """
    advantages = true_advantages(queries).round(5).to_numpy()  # the returns are sums of float32
    is_counted = (advantages != 0) & (abs(advantages) >= gap)
    pair_count = int(is_counted.sum())
    if pair_count == 0:
        return None

    is_agreed = queries["answer"].to_numpy() == answers_by_sign(advantages)
    agreed_count = int(is_agreed[is_counted].sum())
    interval = list(binomtest(agreed_count, pair_count).proportion_ci())
    return Agreement(mean=agreed_count / pair_count, interval=interval, pairs=pair_count, gap=gap)


def agreement_in_words(measured: Agreement) -> str:
    """Return a sentence about the teacher's agreement in its first round."""
    low, high = measured["interval"]
    differ = f"differ by {measured['gap']:g} or more" if measured["gap"] else "differ"
    return (
        f"Before training, the teacher chose the clip with the higher true return in {measured['mean']:.0%} "
        f"({low:.0%} to {high:.0%}) of {measured['pairs']:,} pairs whose returns {differ}."
    )
