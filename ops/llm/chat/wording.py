"""Chat models share the labeller's back ends, whose errors name the labeller's keys."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from resources.errors import CraftlineError

_TOO_LONG = {
    "player": ("player.history", "Lower it or player.max_examples"),
    "skills.writer": ("skills.templates", "Shorten them, lower skills.writer.max_tokens"),
    "preferences.model": ("preferences.model.moments", "Lower it"),
}


@contextmanager
def worded_for(section: str) -> Iterator[None]:
    """`section` is the one whose `model` is being used."""
    try:
        yield
    except CraftlineError as error:
        if not error.field or not error.field.startswith("labeller."):
            raise
        message, field = (_reworded(text, section) for text in (error.message, error.field))
        raise type(error)(message, file=error.file, field=field) from error


def _reworded(text: str, section: str) -> str:
    instead = {
        "Set labeller.chat to false": "Choose a chat model",
        "labeller.chat": f"{section}.model",
        **dict(zip(("labeller.template", "Shorten the template"), _TOO_LONG.get(section, ()), strict=False)),
        "labeller.": f"{section}.",
    }
    return re.sub("|".join(map(re.escape, instead)), lambda found: instead[found[0]], text)
