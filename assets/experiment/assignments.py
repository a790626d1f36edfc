"""From YAML text to `key = value` assignments that remember where they were written.

Scalars stay text, and the schema decides what they mean. YAML's own guesses (`3e-4` is a string, `no` is
false, the last of two equal keys wins) never apply.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from assets.registry import GRAPH, FullExperiment
from assets.settings import VARIANTS
from ops.evaluation.settings import UNCHANGED, Condition
from ops.execution.settings import SERVE, WORKER, JobSettings
from ops.settings import flatten, nearest
from resources.errors import BadInput
from resources.runtime.addresses import without_passwords

CONDITIONS = "evaluation.conditions"
_ANY_CONDITION = f"{CONDITIONS}.NAME"
KEYS = (
    "extends",
    *flatten(Condition().model_dump(), f"{_ANY_CONDITION}."),
    *flatten(FullExperiment().model_dump()),
    *(f"execution.slurm.jobs.{kind}.{key}" for kind in (*GRAPH, WORKER, SERVE) for key in JobSettings.model_fields),
)
SECTIONS = tuple(dict.fromkeys(key[: dot.start()] for key in KEYS for dot in re.finditer(r"\.", key)))
SWEEP = "sweep."
NAMED = SWEEP + VARIANTS
_EMPTY = ("", "~", "null", "Null", "NULL")
_FIXES = {"\\t": "Use spaces instead of tabs", "alias": "Put a value that starts with * in quotes"}


@dataclass(frozen=True)
class Origin:
    """A line of a file, or an override when there is no file."""

    file: Path | None = None
    line: int | None = None

    def at(self, mark: Any) -> "Origin":
        return Origin(self.file, mark.line + 1)

    def refuse(self, problem: str, key: str | None = None) -> BadInput:
        place = "--set" if self.file is None else f"{self.file}" + (f", line {self.line}" if self.line else "")
        return BadInput(f"{place}: {without_passwords(problem)}", file=self.file, field=key and without_passwords(key))


class Assignment(NamedTuple):
    key: str
    value: Any
    origin: Origin


def from_file_text(text: str, file: Path) -> list[Assignment]:
    root = _parse(text, Origin(file))
    if root is None:
        raise Origin(file, 1).refuse("the file is empty. Write some `key: value` lines, or run `craftline init`.")
    return list(_distinct(_from_node(root, "", Origin(file))))


def from_override_text(override: str) -> list[Assignment]:
    """`awr.beta=5`, with the value written as in the file."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise Origin().refuse(f"{override!r} has no value. Write key=value, as in awr.beta=5.", key)
    _require_known(key, Origin())
    if not text.startswith(("[", "{", '"', "'")):  # so that a path can hold `#` or `: `
        return list(from_override_value(key, None if text in _EMPTY else text))
    return list(_from_node(_parse(text, Origin(), key), key, Origin()))


def from_override_value(key: str, value: Any) -> Iterator[Assignment]:
    if key:
        _require_known(key, Origin())
    if key == NAMED and isinstance(value, Mapping):
        yield Assignment(key, {name: list(from_override_value("", own or {})) for name, own in value.items()}, Origin())
    elif key == CONDITIONS and not (value and isinstance(value, Mapping)):
        yield Assignment(key, value, Origin())
    elif key and not _is_section(key):
        yield Assignment(key, str(value) if isinstance(value, Path) else value, Origin())
    elif isinstance(value, Mapping):
        for inner, inner_value in value.items():
            yield from from_override_value(f"{key}.{inner}" if key else inner, inner_value)
    else:
        raise _not_a_section(key, Origin())


def _parse(text: str, origin: Origin, key: str | None = None) -> Any:
    try:
        # Text pasted from a web page has no-break spaces, which YAML takes for letters.
        return yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        problem = " ".join(filter(None, [error.context, error.problem]))
        fix = next(
            (fix for sign, fix in _FIXES.items() if sign in problem), "Check the indentation, colons and brackets"
        )
        raise origin.at(error.problem_mark).refuse(f"not valid YAML ({problem}). {fix}.", key) from error
    except yaml.YAMLError as error:
        raise origin.refuse("holds a control character, which YAML forbids. Remove it.", key) from error
    except RecursionError:
        raise origin.refuse("is nested too deeply. Remove the nesting.", key) from None


def _from_node(node: yaml.Node, key: str, origin: Origin) -> Iterator[Assignment]:
    if key == NAMED and isinstance(node, yaml.MappingNode):
        yield Assignment(key, _variants(node, origin), origin)
        return
    if key == CONDITIONS and isinstance(node, yaml.MappingNode) and not node.value:
        yield Assignment(key, None, origin)
        return
    if (key and not _is_section(key)) or (key == CONDITIONS and not isinstance(node, yaml.MappingNode)):
        yield Assignment(key, _value(node, key, origin), origin)
        return
    if isinstance(node, yaml.ScalarNode | yaml.MappingNode) and not node.value and _generic(key) == _ANY_CONDITION:
        raise origin.refuse(f"{key} changes nothing. Give it a key, as in {{labels: zeroed}}.", key)
    if isinstance(node, yaml.ScalarNode) and _value(node, key, origin) is None:
        return  # a section whose keys are all commented out
    if not isinstance(node, yaml.MappingNode):
        raise _not_a_section(key, origin.at(node.start_mark))
    seen: dict[str, Origin] = {}
    for name, value in node.value:
        here = origin.at(name.start_mark)
        word = name.value if isinstance(name, yaml.ScalarNode) else "?"
        inner = f"{key}.{word}" if key else word
        _require_known(inner, here)
        if inner in seen:
            raise _repeated(inner, here, seen[inner])
        seen[inner] = here
        yield from _from_node(value, inner, here)


def _variants(node: yaml.MappingNode, origin: Origin) -> dict[str, list[Assignment]]:
    """Each is written like a small experiment file."""
    found: dict[str, list[Assignment]] = {}
    for name, settings in node.value:
        here, word = origin.at(name.start_mark), name.value if isinstance(name, yaml.ScalarNode) else "?"
        if word in found:
            raise here.refuse(f"{NAMED} has {word} twice. Give each variant a name of its own.", NAMED)
        if not isinstance(settings, yaml.MappingNode) and (settings.value or isinstance(settings, yaml.SequenceNode)):
            raise here.refuse(f"the variant {word} must be a set of keys, as in {{labeller.layer: 6}}.", NAMED)
        found[word] = list(_distinct(_from_node(settings, "", here)))
    return found


def _distinct(assignments: Iterable[Assignment]) -> Iterable[Assignment]:
    found: dict[str, Assignment] = {}
    for assignment in assignments:
        if earlier := found.get(assignment.key):
            raise _repeated(assignment.key, assignment.origin, earlier.origin)
        found[assignment.key] = assignment
    return found.values()


def _value(node: yaml.Node, key: str, origin: Origin) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in _EMPTY else node.value
    if isinstance(node, yaml.SequenceNode) and key.startswith(SWEEP):
        return [_value(item, key.removeprefix(SWEEP), origin) for item in node.value]
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise origin.refuse(f"{key} takes one value or a flat list. Remove the nesting.", key)


def _is_section(key: str) -> bool:
    return key == "sweep" or _generic(key.removeprefix(SWEEP)) in SECTIONS


def _generic(key: str) -> str:
    """With `NAME` for a condition's name."""
    return re.sub(rf"^{re.escape(CONDITIONS)}\.[^.]*", _ANY_CONDITION, key)


def changed_key(key: str) -> str:
    """The key that a condition's key changes. Any other stands for itself."""
    return _generic(key).removeprefix(f"{_ANY_CONDITION}.")


def _require_known(key: str, origin: Origin) -> None:
    if key in ("sweep.name", "sweep.extends"):
        raise origin.refuse(f"{key.removeprefix(SWEEP)} can't be swept. Remove it from sweep.", key)
    if key.startswith(SWEEP + CONDITIONS):
        raise origin.refuse(f"{CONDITIONS} can't be swept. Name each condition there instead.", key)
    if key.startswith(f"{CONDITIONS}."):
        name = key.split(".")[2]
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII) or name == UNCHANGED:
            rule = f"at most 40 ASCII letters, digits, dashes or underscores, and not {UNCHANGED}"
            raise origin.refuse(f"{CONDITIONS}: the name {name!r} must be {rule}.", CONDITIONS)
        if _generic(key) not in (*KEYS, *SECTIONS):
            known = ", ".join(flatten(Condition().model_dump()))
            raise origin.refuse(f"a condition can't change {changed_key(key)}. It can change {known}.", key)
        return
    if key == NAMED or (key := key.removeprefix(SWEEP)) in KEYS or _is_section(key):
        return
    section, _, word = key.rpartition(".")
    if re.fullmatch(r"\d+", word):
        raise origin.refuse(f"{word} is not a key. Write numbers without commas, as in 1_000 or 1e3.", section)
    everything = [known for known in (*KEYS, *SECTIONS, "sweep", NAMED) if not known.startswith(_ANY_CONDITION)]
    siblings = [known for known in everything if known.rpartition(".")[0] == section]
    misplaced = [known for known in everything if known.rpartition(".")[2] == word]
    guess = nearest(key, misplaced or siblings or everything)
    raise origin.refuse(f"unknown key {key}. Did you mean {guess}?", key)


def _repeated(key: str, again: Origin, first: Origin) -> BadInput:
    return again.refuse(f"{key} is repeated; it is already set on line {first.line}. Keep one of them.", key)


def _not_a_section(key: str, origin: Origin) -> BadInput:
    if not key:
        return origin.refuse("an experiment is a set of `key: value` lines. `craftline init` writes one.")
    inner = (known.removeprefix(_generic(key)) for known in KEYS if known.startswith(f"{_generic(key)}."))
    example = next((key + own for own in inner if "NAME" not in own), "sweep.awr.beta")
    return origin.refuse(f"{key} is a section, not a value. Set a key in it, such as {example}.", key)
