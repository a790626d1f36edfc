"""The inbox holds pairs of clips that wait for a person to compare them, and the answers.

A *clip* is a GIF of some play, and the answers are the preferences that a reward is learned from. Clips and answers are
both files, so that a cluster's job can ask too.
"""

import base64
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from resources.errors import CraftlineError
from resources.files import flush, list_folder, read_record, write_atomically, write_record

ANSWERS = ("left", "right", "equal", "skip")


@dataclass(frozen=True)
class Inbox:
    """An `Inbox` is a folder with `waiting/ASKER/NAME.json` for each question, and `answers/NAME` for each answer.

    An asker is the hash that identifies the pipeline's step that asks, and a name identifies one pair of clips.
    """

    root: Path

    def ask(self, asker: str, name: str, gifs: Sequence[bytes]) -> None:
        """Leave a pair of clips for a person to compare."""
        clips = [base64.b64encode(gif).decode() for gif in gifs]
        write_record(self.root / "waiting" / asker / f"{name}.json", {"clips": clips})

    def withdraw(self, asker: str) -> None:
        """Remove all of an asker's clips. Answers are kept for good, since they can't be made again."""
        shutil.rmtree(self.root / "waiting" / asker, ignore_errors=True)

    def waiting(self, askers: Collection[str] | None = None) -> dict[str, Path]:
        """Return the file of each pair that has no answer yet, by its name. None stands for all askers."""
        files = list_folder(self.root / "waiting", "*/*.json")
        if askers is not None:
            files = [file for file in files if file.parent.name in askers]
        return {file.stem: file for file in files if not self.answer_to(file.stem)}

    def clips(self, file: Path) -> list[str] | None:
        """Return the clips in one of the `waiting` files as data URIs, or None if they have been withdrawn since."""
        try:
            return [f"data:image/gif;base64,{gif}" for gif in read_record(file)["clips"]]
        except FileNotFoundError:
            return None
        except (ValueError, KeyError):
            raise CraftlineError(f"{file} is damaged. Stop the run and start it again.", file=file) from None

    def answer(self, name: str, answer: str) -> None:
        """Store a person's answer to a pair, which is one of `ANSWERS`, so that it survives a crash."""
        path = self.root / "answers" / name
        write_atomically(path, f"{answer}\n".encode())
        flush(path.parent)

    def answer_to(self, name: str) -> str | None:
        """Return the answer to a pair, or None. A damaged answer counts as none, so that the pair is asked again."""
        try:
            answer = (self.root / "answers" / name).read_text(errors="replace").strip()
        except FileNotFoundError:
            return None
        return answer if answer in ANSWERS else None
