"""A file of wordings: for each goal, ways to ask for it in training, and others for testing."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from resources.errors import BadInput
from resources.files import read_typed_text

SHIPPED = Path(__file__).with_suffix(".yaml")
SPLITS = ("train", "test")
FIELD = "env.wordings"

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

    try:
        text = read_typed_text(path, field=FIELD).replace("\N{NO-BREAK SPACE}", " ")
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise refuse(None, f"not valid YAML ({' '.join(str(error).split())}). Check its indentation") from error
    wordings: Wordings = {}
    lines: dict[str, int] = {}
    for goal, node in entries(root, "a goal such as collect_wood, with train and test under it"):
        splits = dict(entries(node, f"train and test under {goal}, each with a list of wordings"))
        if splits.keys() != set(SPLITS):
            raise refuse(node, f"{goal} has {' and '.join(splits) or 'nothing'}. Give it train and test")
        for split, listed in splits.items():
            if not isinstance(listed, yaml.SequenceNode) or not listed.value:
                raise refuse(listed, f"{goal}'s {split} must be a list of one wording or more")
            for item in listed.value:
                if not isinstance(item, yaml.ScalarNode) or not item.value.strip():
                    raise refuse(item, "a wording must be text. Put one that has a colon in quotes")
                if (plain := " ".join(item.value.casefold().split()).rstrip(".!?")) in lines:
                    raise refuse(item, f"{item.value!r} is on line {lines[plain]} too. Keep one of them")
                lines[plain] = item.start_mark.line + 1
        wordings[goal] = {split: [item.value.strip() for item in splits[split].value] for split in SPLITS}
    if len(wordings) < 2:
        raise refuse(root, "with one goal there is nothing to tell apart. Give two or more")
    return dict(sorted(wordings.items()))
