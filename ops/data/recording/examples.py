"""An `ExamplesFile` holds the steps that a person has marked, and lets them change a note or take a mark back.

`craftline record` keeps one for each recording, as `examples.jsonl`. An *example* is one line of it: a step, with a
*note* on why it was taken, to show to a language model that plays. People edit the file by hand too, so it is read
afresh each time, and a line that is not being changed is kept byte for byte.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from ops.data.recording.game import MarkedStep, append_json_line
from resources.errors import BadInput
from resources.files import write_atomically


class ListedExample(TypedDict):
    """A `ListedExample` is what the recorder's page shows of an example."""

    id: str  # a hash of its line, so that a page which is out of date can't change another example
    title: str  # such as "game-0, step 12: do"
    note: str


@dataclass(frozen=True)
class ExamplesFile:
    """An `ExamplesFile` lists, adds, edits and removes the examples in the file at `path`, which may not exist yet."""

    path: Path

    def listed(self) -> list[ListedExample]:
        """Return the examples, oldest first."""
        examples = []
        for line in self._lines():
            entry = _parse(line)
            if entry:
                note = _as_text(entry.get("reasoning") or "")
                examples.append(ListedExample(id=_id_of(line), title=_title_of(entry), note=note))
        return examples

    def mark(self, step: MarkedStep) -> None:
        """Add an example. If that step is one already, it gets the new note, unless that is empty."""
        for line in self._lines():
            entry = _parse(line)
            if (entry.get("game"), entry.get("step")) == (step["game"], step["step"]):
                if step["reasoning"]:  # a double click's second half finds the note cleared
                    self.set_note(_id_of(line), step["reasoning"])
                return
        append_json_line(self.path, step)

    def set_note(self, example_id: str, note: str) -> None:
        """Replace an example's note."""
        lines = self._lines()
        position = _position_of(example_id, lines)
        lines[position] = json.dumps(_parse(lines[position]) | {"reasoning": note}).encode()
        self._write(lines)

    def remove(self, example_id: str) -> None:
        """Take an example out. Its step stays in the game."""
        lines = self._lines()
        del lines[_position_of(example_id, lines)]
        self._write(lines)

    def _lines(self) -> list[bytes]:
        return self.path.read_bytes().splitlines() if self.path.exists() else []

    def _write(self, lines: list[bytes]) -> None:
        write_atomically(self.path, b"".join(line + b"\n" for line in lines))


def _parse(line: bytes) -> dict[str, Any]:
    """Return a line's object, which is empty for a line that holds none."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return entry if isinstance(entry, dict) else {}


def _id_of(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()[:16]


def _position_of(example_id: str, lines: list[bytes]) -> int:
    for position, line in enumerate(lines):
        if _id_of(line) == example_id:
            return position
    raise BadInput("That example has been changed or removed elsewhere. Reload the page.")


def _title_of(entry: dict[str, Any]) -> str:
    title = str(entry.get("action_name", "no action"))
    if "game" in entry and isinstance(entry.get("step"), int):
        title = f"{entry['game']}, step {entry['step'] + 1}: {title}"  # the page counts steps from 1
    return _as_text(title)


def _as_text(value: Any) -> str:
    """Return a value as text, with `?` for what UTF-8 can't hold."""
    return str(value).encode(errors="replace").decode()
