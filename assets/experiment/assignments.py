"""An experiment file and its overrides are parsed here into assignments, which remember where they were written.

An assignment gives one dotted key, such as `awr.beta`, its value. Keys are checked here, and values later.

Scalars stay text, and the schema decides what they mean. YAML's own guesses (`3e-4` is a string, `no` is
false, the last of two equal keys wins) never apply.

`assets.experiment.loading` merges the assignments into an experiment. An *override* is a setting given outside the
file, as with `--set`. A *sweep* lists several values for some keys, or *named variants*, which each set several keys
together. A *condition* is a named change that policies meet only in evaluation.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from assets.registry import GRAPH, FullExperiment
from assets.settings import VARIANTS
from ops.evaluation.settings import UNCHANGED, Condition
from ops.execution.settings import SERVE, WORKER, JobSettings
from ops.settings import closest_match, flatten
from resources.errors import BadInput
from resources.runtime.addresses import without_passwords

CONDITIONS_KEY = "evaluation.conditions"
"""Evaluation conditions are written under this key, each with a name that the user chooses."""

SWEEP_PREFIX = "sweep."
"""A swept key has this prefix, as in `sweep.awr.beta`."""

VARIANTS_KEY = SWEEP_PREFIX + VARIANTS
"""A sweep's named variants are written under this key."""

_ANY_CONDITION = f"{CONDITIONS_KEY}.NAME"
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


def _all_keys() -> tuple[str, ...]:
    keys = ["extends"]
    keys += flatten(Condition().model_dump(), f"{_ANY_CONDITION}.")
    keys += flatten(FullExperiment().model_dump())
    for job in (*GRAPH, WORKER, SERVE):
        keys += [f"execution.slurm.jobs.{job}.{key}" for key in JobSettings.model_fields]
    return tuple(keys)


def _sections_of(keys: Iterable[str]) -> tuple[str, ...]:
    """Return each section that holds one of the keys, once. `a.b.c` is in the sections `a` and `a.b`."""
    sections = []
    for key in keys:
        words = key.split(".")
        sections += [".".join(words[:length]) for length in range(1, len(words))]
    return tuple(dict.fromkeys(sections))


KEYS = _all_keys()
"""These are all the keys that take a value. In a condition's keys, `NAME` stands for the condition's name."""

_SECTIONS = _sections_of(KEYS)


@dataclass(frozen=True)
class Origin:
    """An `Origin` is where something was written: a line of a file, or else what `label` names."""

    file: Path | None = None
    line: int | None = None
    label: str = "--set"

    def at(self, mark: Any) -> "Origin":
        """Return the origin of a position in the same file, which PyYAML gives as a mark."""
        return Origin(self.file, mark.line + 1, self.label)

    def refuse(self, problem: str, key: str | None = None) -> BadInput:
        """Return the error for a problem with what was written here. Passwords are taken out of it."""
        if self.file is None:
            place = self.label
        elif self.line:
            place = f"{self.file}, line {self.line}"
        else:
            place = str(self.file)
        field = None if key is None else without_passwords(key)
        return BadInput(f"{place}: {without_passwords(problem)}", file=self.file, field=field)


class Assignment(NamedTuple):
    """An `Assignment` gives a dotted key a value, which has not been validated yet.

    For `sweep.variants`, the value may map each variant's name to a list of that variant's assignments.
    """

    key: str
    value: Any
    origin: Origin


def from_file_text(text: str, file: Path) -> list[Assignment]:
    """Parse the text of an experiment file. `file` is only for errors, and for paths that are relative to it."""
    root = _parse_yaml(text, Origin(file))
    if root is None:
        raise Origin(file, 1).refuse("the file is empty. Write some `key: value` lines, or run `craftline init`.")
    return require_distinct(_from_node(root, "", Origin(file)))


def from_override_text(override: str) -> list[Assignment]:
    """Parse an override such as `awr.beta=5`, whose value is written as it would be in the file."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise Origin().refuse(f"{override!r} has no value. Write key=value, as in awr.beta=5.", key)
    _require_known(key, Origin())

    # Only brackets and quotes are read as YAML, so that a plain path can hold `#` or `: `.
    if text.startswith(("[", "{", '"', "'")):
        return list(_from_node(_parse_yaml(text, Origin(), key), key, Origin()))
    return list(from_python_value(key, None if text in _YAML_NULLS else text, Origin()))


def from_python_value(key: str, value: Any, origin: Origin) -> Iterator[Assignment]:
    """Yield the assignments in a value from Python, where a section's value is a mapping.

    An empty `key` stands for the whole experiment.
    """
    if key:
        _require_known(key, origin)

    if key == VARIANTS_KEY and isinstance(value, Mapping):
        variants = {str(name): list(from_python_value("", settings or {}, origin)) for name, settings in value.items()}
        yield Assignment(key, variants, origin)
    elif key == CONDITIONS_KEY and not (value and isinstance(value, Mapping)):
        yield Assignment(key, value, origin)  # it chooses among conditions, and defines none
    elif key and not _is_section(key):
        yield Assignment(key, _as_plain_data(value), origin)
    elif isinstance(value, Mapping):
        for word, inner_value in value.items():
            yield from from_python_value(_join(key, str(word)), inner_value, origin)
    else:
        raise _section_has_value_error(key, origin)


def _as_plain_data(value: Any) -> Any:
    """Return a path as text, and a range or an array as a list."""
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_as_plain_data(entry) for entry in value]
    return value


def changed_key(key: str) -> str:
    """Return the key that a condition's key changes, such as `env.name`. Any other key is returned as it is."""
    return _without_condition_name(key).removeprefix(f"{_ANY_CONDITION}.")


# --- Reading YAML ---


def _parse_yaml(text: str, origin: Origin, key: str | None = None) -> Any:
    """Return the root of the text's tree of YAML nodes, or None if the text is empty."""
    try:
        # Text pasted from a web page has no-break spaces, which YAML takes for letters.
        return yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        problem = " ".join(part for part in (error.context, error.problem) if part)
        raise origin.at(error.problem_mark).refuse(f"not valid YAML ({problem}). {_fix_for(problem)}.", key) from error
    except yaml.YAMLError as error:
        raise origin.refuse("holds a control character, which YAML forbids. Remove it.", key) from error
    except RecursionError:
        raise origin.refuse("is nested too deeply. Remove the nesting.", key) from None


def _fix_for(yaml_problem: str) -> str:
    if "\\t" in yaml_problem:
        return "Use spaces instead of tabs"
    if "alias" in yaml_problem:
        return "Put a value that starts with * in quotes"
    return "Check the indentation, colons and brackets"


def _from_node(node: yaml.Node, key: str, origin: Origin) -> Iterator[Assignment]:
    """Yield the assignments in the node that is written under `key`. An empty key stands for the whole experiment."""
    if key == VARIANTS_KEY and isinstance(node, yaml.MappingNode):
        yield Assignment(key, _named_variants(node, origin), origin)
    elif key == CONDITIONS_KEY and not isinstance(node, yaml.MappingNode):  # a name or a list chooses among conditions
        yield Assignment(key, _plain_value(node, key, origin), origin)
    elif key == CONDITIONS_KEY and not node.value:  # `{}` chooses none
        yield Assignment(key, None, origin)
    elif key and not _is_section(key):
        yield Assignment(key, _plain_value(node, key, origin), origin)
    else:
        yield from _from_section(node, key, origin)


def _from_section(node: yaml.Node, section: str, origin: Origin) -> Iterator[Assignment]:
    is_empty = isinstance(node, yaml.ScalarNode | yaml.MappingNode) and not node.value
    if is_empty and _without_condition_name(section) == _ANY_CONDITION:
        raise origin.refuse(f"{section} changes nothing. Give it a key, as in {{labels: zeroed}}.", section)
    if _is_null(node):
        return  # all its keys are commented out
    if not isinstance(node, yaml.MappingNode):
        raise _section_has_value_error(section, origin.at(node.start_mark))

    origins: dict[str, Origin] = {}
    for name_node, value_node in node.value:
        key = _join(section, _name_in(name_node))
        key_origin = origin.at(name_node.start_mark)
        _require_known(key, key_origin)
        if key in origins:
            raise _repeated_key_error(key, key_origin, origins[key])
        origins[key] = key_origin
        yield from _from_node(value_node, key, key_origin)


def _named_variants(node: yaml.MappingNode, origin: Origin) -> dict[str, list[Assignment]]:
    """Return each named variant's assignments. A variant is written like a small experiment file."""
    variants: dict[str, list[Assignment]] = {}
    for name_node, settings_node in node.value:
        name = _name_in(name_node)
        name_origin = origin.at(name_node.start_mark)
        if name in variants:
            raise name_origin.refuse(
                f"{VARIANTS_KEY} has {name} twice. Give each variant a name of its own.", VARIANTS_KEY
            )

        is_blank = isinstance(settings_node, yaml.ScalarNode) and not settings_node.value
        if not is_blank and not isinstance(settings_node, yaml.MappingNode):
            raise name_origin.refuse(
                f"the variant {name} must be a set of keys, as in {{labeller.layer: 6}}.", VARIANTS_KEY
            )
        variants[name] = require_distinct(_from_node(settings_node, "", name_origin))
    return variants


def _plain_value(node: yaml.Node, key: str, origin: Origin) -> Any:
    """Return a node as None, text or a list of texts. A swept key has a list of those."""
    if isinstance(node, yaml.ScalarNode):
        return None if _is_null(node) else node.value
    if isinstance(node, yaml.SequenceNode):
        if key.startswith(SWEEP_PREFIX):
            return [_plain_value(item, key.removeprefix(SWEEP_PREFIX), origin) for item in node.value]
        if all(isinstance(item, yaml.ScalarNode) for item in node.value):
            return [item.value for item in node.value]
    raise origin.refuse(f"{key} takes one value or a flat list. Remove the nesting.", key)


def _is_null(node: yaml.Node) -> bool:
    """Say whether a node is blank or spells null. In quotes, which give it a style, `null` is text."""
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in _YAML_NULLS


def _name_in(node: yaml.Node) -> str:
    """Return the text of a mapping's key. YAML also allows a list there, which names nothing."""
    return node.value if isinstance(node, yaml.ScalarNode) else "?"


# --- Checking keys ---


def _join(section: str, word: str) -> str:
    return f"{section}.{word}" if section else word


def _is_section(key: str) -> bool:
    return key == "sweep" or _without_condition_name(key.removeprefix(SWEEP_PREFIX)) in _SECTIONS


def _without_condition_name(key: str) -> str:
    """Return the key as `KEYS` has it, with `NAME` in place of a condition's name."""
    return re.sub(rf"^{re.escape(CONDITIONS_KEY)}\.[^.]*", _ANY_CONDITION, key)


def require_distinct(assignments: Iterable[Assignment]) -> list[Assignment]:
    """Return the assignments as a list, or refuse a key that is set twice, as by `awr.beta` and in `awr`."""
    by_key: dict[str, Assignment] = {}
    for assignment in assignments:
        if assignment.key in by_key:
            raise _repeated_key_error(assignment.key, assignment.origin, by_key[assignment.key].origin)
        by_key[assignment.key] = assignment
    return list(by_key.values())


def _require_known(key: str, origin: Origin) -> None:
    """Refuse a key that is neither a setting nor a section, or that is swept and can't be."""
    if key in ("sweep.name", "sweep.extends"):
        raise origin.refuse(f"{key.removeprefix(SWEEP_PREFIX)} can't be swept. Remove it from sweep.", key)
    if key.startswith(SWEEP_PREFIX + CONDITIONS_KEY):
        raise origin.refuse(f"{CONDITIONS_KEY} can't be swept. Name each condition there instead.", key)

    if key.startswith(f"{CONDITIONS_KEY}."):
        _require_known_in_condition(key, origin)
    elif key != VARIANTS_KEY:
        plain_key = key.removeprefix(SWEEP_PREFIX)
        if plain_key not in KEYS and not _is_section(plain_key):
            raise _unknown_key_error(plain_key, origin)


def _require_known_in_condition(key: str, origin: Origin) -> None:
    name = key.split(".")[2]
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII) or name == UNCHANGED:
        rule = f"at most 40 ASCII letters, digits, dashes or underscores, and not {UNCHANGED}"
        raise origin.refuse(f"{CONDITIONS_KEY}: the name {name!r} must be {rule}.", CONDITIONS_KEY)

    if _without_condition_name(key) not in (*KEYS, *_SECTIONS):
        changeable = ", ".join(flatten(Condition().model_dump()))
        raise origin.refuse(f"a condition can't change {changed_key(key)}. It can change {changeable}.", key)


def _unknown_key_error(key: str, origin: Origin) -> BadInput:
    section, _, word = key.rpartition(".")
    if re.fullmatch(r"\d+", word):  # YAML reads `{steps: 1,000}` as the keys `steps` and `000`
        return origin.refuse(f"{word} is not a key. Write numbers without commas, as in 1_000 or 1e3.", section)

    known_keys = [known for known in (*KEYS, *_SECTIONS, "sweep", VARIANTS_KEY) if not known.startswith(_ANY_CONDITION)]
    with_same_word = [known for known in known_keys if known.rpartition(".")[2] == word]
    in_same_section = [known for known in known_keys if known.rpartition(".")[0] == section]
    guess = closest_match(key, with_same_word or in_same_section or known_keys)
    return origin.refuse(f"unknown key {key}. Did you mean {guess}?", key)


def _repeated_key_error(key: str, again: Origin, first: Origin) -> BadInput:
    where = f" on line {first.line}" if first.line else ""
    return again.refuse(f"{key} is repeated; it is already set{where}. Keep one of them.", key)


def _section_has_value_error(section: str, origin: Origin) -> BadInput:
    if not section:
        return origin.refuse("an experiment is a set of `key: value` lines. `craftline init` writes one.")
    problem = f"{section} is a section, not a value. Set a key in it, such as {_example_key_in(section)}."
    return origin.refuse(problem, section)


def _example_key_in(section: str) -> str:
    prefix = f"{_without_condition_name(section)}."
    for key in KEYS:
        rest = key.removeprefix(prefix)
        if key.startswith(prefix) and "NAME" not in rest:
            return f"{section}.{rest}"
    return "sweep.awr.beta"  # `KEYS` has none of the sweep's keys
