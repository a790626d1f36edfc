"""A file of wordings gives ways to ask for each goal of an instruction game: some for training, others for testing.

An *instruction game* is Craftax with goals that are given in words. A *goal* is one of its achievements, a *wording* is
one sentence that asks for it, and a *split* is `train` or `test`.

The file is YAML, and is read as nodes and not as values, so that each error can name its line:

    collect_wood:
      train: [Chop down a tree., Gather some wood.]
      test: [Fell an oak.]
"""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import yaml

from resources.errors import BadInput
from resources.files import read_typed_text

SHIPPED_WORDINGS = Path(__file__).with_suffix(".yaml")
FIELD = "env.wordings"

SPLITS = ("train", "test")
# Word processors put curly quotes in the place of straight ones, and YAML takes them for letters.
_CLOSING_QUOTES = {"“": "”", "‘": "’", "„": "“”", "«": "»"}  # by the opening quote
_APOSTROPHES = re.compile("[`´ʼ]")  # which Unicode counts as symbols or letters, and not as punctuation

Wordings = dict[str, dict[str, list[str]]]
"""Wordings are listed by goal, and then by split."""


def read_wordings(path: Path) -> Wordings:
    """Read a file of wordings, with its goals sorted.

    No wording may be in it twice, since one that training has seen would test nothing.
    """
    return WordingsReader(path, FIELD).read()


def letters_of(wording: str) -> str:
    """Return a wording without its case, spaces and punctuation, and in one Unicode form, to find repeats."""
    plain = unicodedata.normalize("NFKC", _APOSTROPHES.sub("", wording)).casefold()
    kept_categories = "LMNS"  # letters, marks, numbers and symbols
    return "".join(character for character in plain if unicodedata.category(character)[0] in kept_categories)


class WordingsReader:
    """A `WordingsReader` reads one file once, and remembers the line of each wording so far."""

    def __init__(self, path: Path, field: str) -> None:
        """Open the file that the setting `field` names."""
        self._path = path
        self._field = field
        text = unicodedata.normalize("NFC", read_typed_text(path, field=field))
        self._text = text.replace("\N{NO-BREAK SPACE}", " ")
        self._line_by_letters: dict[str, int] = {}

    def read(self) -> Wordings:
        """Return the file's wordings, with its goals sorted."""
        root = self._parse()
        wordings = {}
        for goal, node in self._entries(root, expected="a goal such as collect_wood, with train and test under it"):
            wordings[goal] = self._read_goal(goal, node)
        if len(wordings) < 2:
            raise self._error_at(root, "with one goal there is nothing to tell apart. Give two or more")
        return dict(sorted(wordings.items()))

    def _parse(self) -> yaml.Node | None:
        try:
            return yaml.compose(self._text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            reason = " ".join(str(error).split())
            raise self._error_at(None, f"not valid YAML ({reason}). Check its indentation") from error

    def _read_goal(self, goal: str, node: yaml.Node) -> dict[str, list[str]]:
        lists = dict(self._entries(node, expected=f"train and test under {goal}, each with a list of wordings"))
        if lists.keys() != set(SPLITS):
            raise self._error_at(node, f"{goal} has {' and '.join(lists) or 'nothing'}. Give it train and test")

        by_split: dict[str, list[str]] = {split: [] for split in SPLITS}
        for split, list_node in lists.items():
            by_split[split] = self._read_list(list_node, name=f"{goal}'s {split}")
        return by_split

    def _entries(self, node: yaml.Node | None, expected: str) -> Iterator[tuple[str, yaml.Node]]:
        """Yield a mapping's keys and values. `expected` tells the user what to write, if the node is no mapping."""
        if not isinstance(node, yaml.MappingNode):
            raise self._error_at(node, f"write {expected}")

        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise self._error_at(key, "this key is repeated, or is no plain name. Write each name once")
            seen.add(key.value)
            yield key.value, value

    def _read_list(self, node: yaml.Node, name: str) -> list[str]:
        if not isinstance(node, yaml.SequenceNode) or not node.value:
            raise self._error_at(node, f"{name} must be a list of one wording or more")

        wordings = []
        items = iter(node.value)
        for item in items:
            wording = self._read_wording(item, items, is_in_brackets=bool(node.flow_style))
            self._require_new(wording, item)
            wordings.append(wording)
        return wordings

    def _read_wording(self, item: yaml.Node, later_items: Iterator[yaml.Node], *, is_in_brackets: bool) -> str:
        """Return an item's text, without any curly quotes around it.

        In brackets, YAML has split a wording in curly quotes at each comma. Its other parts are taken from
        `later_items`.
        """
        if not isinstance(item, yaml.ScalarNode) or not item.value.strip():
            raise self._error_at(
                item, "a wording must be text. Put one that has a colon in quotes, and use straight ones"
            )

        wording = item.value.strip()
        opening = wording[0]
        is_quoted_for_yaml = item.style is not None  # in straight quotes, or as a block
        if is_quoted_for_yaml or opening not in _CLOSING_QUOTES:
            return wording

        closing = _CLOSING_QUOTES[opening]
        while is_in_brackets and not _has_closing_quote(wording, closing):
            part = next(later_items, None)
            if not isinstance(part, yaml.ScalarNode) or part.value.startswith(opening):
                raise self._error_at(item, f"the quote before {wording[1:]!r} is not closed. Use straight quotes")
            as_typed = self._text[item.start_mark.index : part.end_mark.index]
            wording = " ".join(as_typed.split())

        is_one_quotation = wording[-1] in closing and opening not in wording[1:-1]
        return wording[1:-1].strip() if is_one_quotation else wording

    def _require_new(self, wording: str, item: yaml.Node) -> None:
        letters = letters_of(wording)
        if letters in self._line_by_letters:
            earlier_line = self._line_by_letters[letters]
            raise self._error_at(item, f"{wording!r} is on line {earlier_line} too. Keep one of them")
        self._line_by_letters[letters] = item.start_mark.line + 1

    def _error_at(self, node: yaml.Node | None, problem: str) -> BadInput:
        line = f", line {node.start_mark.line + 1}" if node else ""
        return BadInput(f"{self._path}{line}: {problem}.", file=self._path, field=self._field)


def _has_closing_quote(wording: str, closing: str) -> bool:
    """Return whether one of the `closing` quotes ends the quotation. One that a letter follows is an apostrophe."""
    return re.search(rf"[{closing}](?!\w)", wording[1:]) is not None
