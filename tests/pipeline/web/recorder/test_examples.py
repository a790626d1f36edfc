import json

import pytest

from ops.data.recording.examples import ExamplesFile
from resources.errors import BadInput

BY_HAND = b'{"action_name":  "do", "before_state_raw": "A tree", "reasoning": "\\ud800"}\n\nnot JSON \xff\n'


def marked(step, note):
    return {"game": "game-0", "step": step, "reasoning": note, "action_name": "left"}


def test_changing_marks_keeps_the_lines_that_were_written_by_hand(tmp_path):
    examples = ExamplesFile(tmp_path / "examples.jsonl")
    examples.path.write_bytes(BY_HAND)
    for step, note in [(0, "first"), (1, "second"), (0, "again"), (0, "")]:
        examples.mark(marked(step, note))
    by_hand, first, second = examples.listed()
    assert (by_hand["note"], first["title"], first["note"]) == ("?", "game-0, step 1: left", "again")

    examples.remove(first["id"])
    examples.set_note(second["id"], "")
    assert examples.path.read_bytes() == BY_HAND + json.dumps(marked(1, "")).encode() + b"\n"
    for outdated in (first, second):
        with pytest.raises(BadInput, match="changed or removed elsewhere"):
            examples.remove(outdated["id"])
