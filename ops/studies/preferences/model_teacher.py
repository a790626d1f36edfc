"""A language or vision model as the teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ops.envs.craftax.scenes import describe_changes
from ops.envs.settings import OBSERVATION_SIZES, EnvSettings
from ops.job import Job, Trial
from ops.llm.chat.backends import CachedChatModel
from ops.studies.preferences.episodes import Pair, Segment
from ops.studies.preferences.segment_replay import SegmentReplayer, descriptions, pictures
from ops.studies.preferences.settings import JudgeSettings
from resources.models.chat_model import Question, Reply, bare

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
