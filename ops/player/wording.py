"""The player shares the labeller's model back ends, whose errors name the labeller's keys."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from resources.errors import CraftlineError

_INSTEAD = {
    "Set labeller.chat to false": "Choose a chat model",
    "labeller.chat": "player.model",
    "Shorten the template": "Lower it or player.max_examples",
    "labeller.template": "player.history",
    "labeller.": "player.",
}


@contextmanager
def worded_for_player() -> Iterator[None]:
    try:
        yield
    except CraftlineError as error:
        if not error.field or not error.field.startswith("labeller."):
            raise
        raise type(error)(_reworded(error.message), file=error.file, field=_reworded(error.field)) from error


def _reworded(text: str) -> str:
    return re.sub("|".join(map(re.escape, _INSTEAD)), lambda found: _INSTEAD[found[0]], text)
