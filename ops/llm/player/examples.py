"""The player's worked examples are read from `examples.jsonl`, as `craftline record` and older recorders write it.

The *player* is a language model that chooses a game's actions, and its prompt can show these examples. Each is a step
that a person played and marked: the *scene*, which is the observation in words, the action, and perhaps a reason.
"""

import json
from pathlib import Path
from typing import Any

from ops.llm.player.settings import Example
from resources.errors import BadInput
from resources.files import read_typed_text

FIELD = "player.examples"


def is_file_name(source: str) -> bool:
    """Return whether an entry of `player.examples` names a file, and not a recording."""
    return "/" in source or source.lower().endswith(".jsonl")


def read_examples(path: Path, scene: str) -> list[Example]:
    """Read an example from each line of a file. `scene` is `brief` or `full`, and picks one of a line's two texts."""
    examples = []
    for number, line in enumerate(read_typed_text(path, field=FIELD).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            examples.append(_parse_example(line, wants_full_scene=scene == "full"))
        except ValueError as error:
            raise BadInput(f"{path}, line {number}: {error}. Fix or delete the line.", file=path, field=FIELD) from None

    if not examples:
        raise BadInput(f"{path} has no examples. Mark some in `craftline record`.", file=path, field=FIELD)
    return examples


def _parse_example(line: str, *, wants_full_scene: bool) -> Example:
    """Parse one line of JSON, or raise `ValueError` with what is wrong with it."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(entry, dict):
        raise ValueError("it is not an object in braces")

    brief_text = entry.get("before_state_filtered")
    full_text = entry.get("before_state_raw")
    is_old_file = "game" not in entry  # whose full text lists every tile, and is too long for a prompt
    uses_full_text = not brief_text
    if wants_full_scene and not is_old_file:
        uses_full_text = bool(full_text)

    scene = _required_text(full_text if uses_full_text else brief_text, "before_state_filtered")
    action = _required_text(entry.get("action_name"), "action_name")
    note = _required_text(entry["reasoning"], "reasoning") if entry.get("reasoning") else ""
    return Example(scene=scene, action=action.lower().removeprefix("action."), note=note)


def _required_text(value: Any, key: str) -> str:
    """Return a value as stripped text, with `?` for what UTF-8 can't hold, or raise `ValueError` if it is no text."""
    if not isinstance(value, str) or not value:
        raise ValueError(f"it needs {key}, as text")
    return value.encode(errors="replace").decode().strip()
