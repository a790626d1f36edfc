"""Reading worked examples from `examples.jsonl`, as `craftline record` and older recorders write it."""

import json
from pathlib import Path

from ops.llm.player.settings import Example
from resources.errors import BadInput
from resources.files import read_typed_text

FIELD = "player.examples"


def is_file_name(source: str) -> bool:
    """Otherwise it names a recording."""
    return "/" in source or source.lower().endswith(".jsonl")


def read_examples(path: Path, scene: str) -> list[Example]:
    """`scene` is `brief` or `full`."""
    examples = []
    for number, line in enumerate(read_typed_text(path, field=FIELD).split("\n"), start=1):
        try:
            examples += [_example(line, scene)] if line.strip() else []
        except ValueError as error:
            raise BadInput(f"{path}, line {number}: {error}. Fix or delete the line.", file=path, field=FIELD) from None
    if not examples:
        raise BadInput(f"{path} has no examples. Mark some in `craftline record`.", file=path, field=FIELD)
    return examples


def _example(line: str, form: str) -> Example:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(entry, dict):
        raise ValueError("it is not an object in braces")
    # An old file has no `game`. Its raw text lists every tile, and is too long for a prompt.
    short = entry.get("before_state_filtered")
    long = entry.get("before_state_raw")
    texts = {
        "before_state_filtered": (long or short if form == "full" and "game" in entry else short or long) or None,
        "action_name": entry.get("action_name") or None,
        "reasoning": entry.get("reasoning") or "",
    }
    for key, text in texts.items():
        if not isinstance(text, str):
            raise ValueError(f"it needs {key}, as text")
    scene, action, note = (str(text).encode(errors="replace").decode().strip() for text in texts.values())
    return Example(scene=scene, action=action.lower().removeprefix("action."), note=note)
