"""A file of wordings: for each goal, ways to ask for it in training, and others for testing."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import yaml

from resources.errors import BadInput
from resources.files import read_typed_text

SHIPPED = Path(__file__).with_suffix(".yaml")
SPLITS = ("train", "test")
FIELD = "env.wordings"
# Word processors put these in the place of straight quotes, and YAML takes them for letters.
_CLOSING_QUOTES = {"“": "”", "‘": "’", "„": "“”", "«": "»"}
_APOSTROPHES = re.compile("[`´ʼ]")  # which Unicode counts as symbols or letters, and not as punctuation

Wordings = dict[str, dict[str, list[str]]]
"""By goal, and then by split."""


def read_wordings(path: Path) -> Wordings:
    """No wording may be there twice, since one that training has seen would test nothing."""

    def refuse(node: yaml.Node | None, problem: str) -> BadInput:
        line = f", line {node.start_mark.line + 1}" if node else ""
        return BadInput(f"{path}{line}: {problem}.", file=path, field=FIELD)

    def entries(node: yaml.Node | None, form: str) -> Iterator[tuple[str, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise refuse(node, f"write {form}")
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise refuse(key, "this key is repeated, or is no plain name. Write each name once")
            seen.add(key.value)
            yield key.value, value

    def wordings_in(listed: yaml.Node, name: str) -> Iterator[tuple[yaml.Node, str]]:
        if not isinstance(listed, yaml.SequenceNode) or not listed.value:
            raise refuse(listed, f"{name} must be a list of one wording or more")
        items = iter(listed.value)
        for item in items:
            if not isinstance(item, yaml.ScalarNode) or not item.value.strip():
                raise refuse(item, "a wording must be text. Put one that has a colon in quotes, and use straight ones")
            wording = item.value.strip()
            closing = _CLOSING_QUOTES.get(wording[0]) if item.style is None else None
            # In brackets, YAML has split it at each comma.
            while closing and listed.flow_style and not _has_closing_quote(wording, closing):
                part = next(items, None)
                if not isinstance(part, yaml.ScalarNode) or part.value.startswith(wording[0]):
                    raise refuse(item, f"the quote before {wording[1:]!r} is not closed. Use straight quotes")
                wording = " ".join(text[item.start_mark.index : part.end_mark.index].split())
            if closing and wording[-1] in closing and wording[0] not in wording[1:-1]:
                wording = wording[1:-1].strip()
            yield item, wording

    try:
        text = unicodedata.normalize("NFC", read_typed_text(path, field=FIELD)).replace("\N{NO-BREAK SPACE}", " ")
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise refuse(None, f"not valid YAML ({' '.join(str(error).split())}). Check its indentation") from error
    wordings: Wordings = {}
    lines: dict[str, int] = {}
    for goal, node in entries(root, "a goal such as collect_wood, with train and test under it"):
        splits = dict(entries(node, f"train and test under {goal}, each with a list of wordings"))
        if splits.keys() != set(SPLITS):
            raise refuse(node, f"{goal} has {' and '.join(splits) or 'nothing'}. Give it train and test")
        wordings[goal] = {split: [] for split in SPLITS}
        for split, listed in splits.items():
            for item, wording in wordings_in(listed, f"{goal}'s {split}"):
                letters = letters_of(wording)
                if letters in lines:
                    raise refuse(item, f"{wording!r} is on line {lines[letters]} too. Keep one of them")
                lines[letters] = item.start_mark.line + 1
                wordings[goal][split].append(wording)
    if len(wordings) < 2:
        raise refuse(root, "with one goal there is nothing to tell apart. Give two or more")
    return dict(sorted(wordings.items()))


def letters_of(wording: str) -> str:
    """Give what twins share: a wording without its case, spaces and punctuation, and in one Unicode form."""
    plain = unicodedata.normalize("NFKC", _APOSTROPHES.sub("", wording)).casefold()
    return "".join(character for character in plain if unicodedata.category(character)[0] in "LMNS")


def _has_closing_quote(wording: str, closing: str) -> bool:
    """One that a letter follows is an apostrophe."""
    return re.search(rf"[{closing}](?!\w)", wording[1:]) is not None
