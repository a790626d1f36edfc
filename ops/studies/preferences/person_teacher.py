"""A person as the teacher: the run leaves its clips in the home, and waits for `craftline prefer`."""

import hashlib
import io
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ops.evaluation.video import write_frames
from ops.studies.preferences.episodes import Pair
from ops.studies.preferences.segment_replay import SegmentReplayer, pictures
from resources.home.inbox import Inbox
from resources.runtime.progress import say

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
