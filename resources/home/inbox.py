"""Pairs of clips that wait for a person, and the answers. Both are files, so a cluster's job can ask too."""

import base64
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from resources.errors import CraftlineError
from resources.files import flush, list_folder, read_record, write_atomically, write_record

ANSWERS = ("left", "right", "equal", "skip")


@dataclass(frozen=True)
class Inbox:
    root: Path

    def ask(self, asker: str, name: str, gifs: Sequence[bytes]) -> None:
        clips = [base64.b64encode(gif).decode() for gif in gifs]
        write_record(self.root / "waiting" / asker / f"{name}.json", {"clips": clips})

    def withdraw(self, asker: str) -> None:
        """Its clips go. Answers are kept for good, since they can't be made again."""
        shutil.rmtree(self.root / "waiting" / asker, ignore_errors=True)

    def waiting(self, askers: Collection[str] | None = None) -> dict[str, Path]:
        files = list_folder(self.root / "waiting", "*/*.json")
        wanted = (file for file in files if askers is None or file.parent.name in askers)
        return {file.stem: file for file in wanted if not self.answer_to(file.stem)}

    def clips(self, file: Path) -> list[str] | None:
        """As data URIs. None if they have been withdrawn meanwhile."""
        try:
            return [f"data:image/gif;base64,{gif}" for gif in read_record(file)["clips"]]
        except FileNotFoundError:
            return None
        except (ValueError, KeyError):
            raise CraftlineError(f"{file} is damaged. Stop the run and start it again.", file=file) from None

    def answer(self, name: str, answer: str) -> None:
        write_atomically(path := self.root / "answers" / name, f"{answer}\n".encode())
        flush(path.parent)

    def answer_to(self, name: str) -> str | None:
        """A damaged one is asked again."""
        with suppress(FileNotFoundError):
            if (answer := (self.root / "answers" / name).read_text(errors="replace").strip()) in ANSWERS:
                return answer
        return None
