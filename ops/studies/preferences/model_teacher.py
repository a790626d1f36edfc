"""A language or vision model as the teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ops.llm.chat.cached import CachedChatModel
from ops.studies.preferences.episodes import Pair
from ops.studies.preferences.segment_replay import SegmentReplayer, descriptions, pictures
from ops.studies.preferences.settings import JudgeSettings
from resources.models.chat_model import Question

CHOICES, MAX_TOKENS, MARGIN = ("A", "B"), 16, 48


@dataclass(frozen=True)
class ModelTeacher:
    """Small models mostly favour one position. So each pair is asked in both orders, and a disagreement is a tie."""

    settings: JudgeSettings
    chat: CachedChatModel
    replayer: SegmentReplayer
    source = "model-labelled"

    def answer(self, pairs: Sequence[Pair], generator: np.random.Generator) -> list[str]:
        clips = self.replayer.of(
            pairs, self.settings.moments, pictures if self.settings.inputs == "image" else descriptions
        )
        questions = [question(self.settings, *order) for clip in clips for order in (clip, clip[::-1])]
        said = [reply.text.strip(" .*").removeprefix("Clip ") for reply in self.chat.ask(questions)]
        verdicts = {("A", "B"): "left", ("B", "A"): "right", ("A", "A"): "equal", ("B", "B"): "equal"}
        return [verdicts.get(both, "skip") for both in zip(said[::2], said[1::2], strict=True)]


def question(settings: JudgeSettings, first: Sequence[Any], second: Sequence[Any]) -> Question:
    image = None
    if settings.inputs == "image":
        shown = "The picture has clip A above and clip B below. Time runs from left to right."
        image = _sheet(first, second)
    else:
        shown = "\n\n".join(
            f"Clip {name}:\n" + "\n".join(f"Moment {number}: {told}" for number, told in enumerate(clip, start=1))
            for name, clip in zip(CHOICES, (first, second), strict=True)
        )
    text = (
        f"Compare two clips of an agent. {settings.goal}\n\n{shown}\n\nIn which clip does it do better? Answer A or B."
    )
    return Question(text, 0, MAX_TOKENS, CHOICES, image)


def _sheet(*clips: Sequence[Image.Image]) -> np.ndarray:
    width, height = (side + 4 for side in clips[0][0].size)
    sheet = Image.new("RGB", (MARGIN + width * len(clips[0]), 2 * height), "white")
    for row, clip in enumerate(clips):
        ImageDraw.Draw(sheet).text((8, (row + 0.4) * height), CHOICES[row], "black", ImageFont.load_default(40))
        for column, frame in enumerate(clip):
            sheet.paste(frame, (MARGIN + column * width, row * height))
    return np.asarray(sheet)
