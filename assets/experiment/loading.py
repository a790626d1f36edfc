"""An experiment is read here in three stages.

1. `read_experiment` gathers assignments from the files that it extends, from its own file, and from the overrides.
2. `assemble` lets later assignments win over earlier ones, and works out the variants of the sweep.
3. `_validate` checks each variant against the schema. An error names the line or the override that is at fault.

An *assignment* is a dotted key and its value, with where they were written. A *preset* is an experiment file that comes
with Craftline. A *sweep* lists several values for some keys, and each *mix* of them gives a *variant* of the
experiment. It may also have *named variants*, which each set several keys together. A *condition* is a named change
that policies meet only in evaluation. A *clash* is a set of settings that can't work together.
"""

import itertools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from assets.experiment.assignments import (
    CONDITIONS_KEY,
    SWEEP_PREFIX,
    VARIANTS_KEY,
    Assignment,
    Origin,
    changed_key,
    from_file_text,
    from_override_text,
    from_python_value,
    require_distinct,
)
from assets.experiment.sweeps import value_at
from assets.registry import GRAPH, STUDIES, FullExperiment, clashes
from assets.settings import FROM_PYTHON, VARIANTS, Experiment, ExperimentSource
from ops.evaluation.settings import ConditionLabels
from ops.llm.player.examples import is_file_name
from ops.llm.text.behaviours import SHIPPED_BEHAVIOURS
from ops.llm.text.template import BUILT_IN_TEMPLATES
from ops.settings import AUTO, Conflict, Secret, closest_match, flatten, set_dotted_key
from resources import plugins
from resources.errors import BadInput
from resources.files import read_typed_text, user_path
from resources.runtime.addresses import has_password, without_passwords

Overrides = Mapping[str, Any] | Sequence[str]
"""Overrides are given as `{"awr.beta": 5}`, or as `["awr.beta=5"]`, as on the command line."""

PLUGIN_KEYS = (
    "env.name",
    "env.describe",
    "ppo.encoder",
    "labeller.backend",
    "labeller.template",
    "labeller.play_template",
    "awr.encoder",
    "awr.learner",
)
"""These keys may name a user's own code, as `module:name`."""

TEMPLATE_KEYS = ("labeller.template", "labeller.play_template")
BEHAVIOURS_KEYS = ("labeller.captions", "steering.behaviours")

_AssignmentsByKey = dict[str, Assignment]
_NamedVariants = dict[str, _AssignmentsByKey]

_DEFAULT_NAME = "experiment"
_MAX_EXTENDS = 16
_MAX_VARIANTS = 256
_STUDY_PATH_KEYS = {key: is_path for study in STUDIES.values() for key, is_path in study.paths.items()}
_SLURM_FILE_KEYS = ("execution.slurm.setup", "execution.slurm.key_file", "execution.slurm.known_hosts")


# --- Gathering assignments ---


def read_experiment(source: Path | str, overrides: Overrides, presets: Mapping[str, Path]) -> Experiment:
    """Read the experiment in the preset or file `source`, with `overrides` applied. `presets` gives each one's file."""
    file = _locate(str(source), Path.cwd(), presets, extended_at=None)
    inherited, written = _read_file(file, presets, extended_by=())
    # A name is never inherited: two files that extend one preset are two experiments.
    default_name = Assignment("name", _name_from(file), Origin(file))
    source_name = file.stem if file in presets.values() else str(file)
    return _with_overrides([*inherited, default_name, *written], overrides, source_name, presets)


def read_dictionary(settings: Mapping[str, Any], overrides: Overrides, presets: Mapping[str, Path]) -> Experiment:
    """Read an experiment that is written as its file would be. Its paths start from the working folder."""
    origin = Origin(label="The experiment's dictionary")
    assignments = require_distinct(from_python_value("", settings, origin))
    inherited, written = _follow_extends(assignments, Path.cwd(), presets, files_so_far=())
    default_name = Assignment("name", _DEFAULT_NAME, origin)
    return _with_overrides([*inherited, default_name, *written], overrides, FROM_PYTHON, presets)


def _with_overrides(
    assignments: list[Assignment], overrides: Overrides, source_name: str, presets: Mapping[str, Path]
) -> Experiment:
    assignments = [*assignments, *read_overrides(overrides)]
    experiment = assemble(_without_margin_for_another_game(assignments, presets))
    return experiment.with_source(ExperimentSource(source_name, written_as_text(overrides)))


def written_as_text(overrides: Overrides) -> tuple[str, ...]:
    """Return overrides as `--set` takes them."""
    if not isinstance(overrides, Mapping):
        return tuple(overrides)
    texts = []
    for key, value in overrides.items():
        is_text = isinstance(value, str | Path)
        texts.append(f"{key}={value if is_text else json.dumps(value, default=str)}")
    return tuple(texts)


def _without_margin_for_another_game(assignments: list[Assignment], presets: Mapping[str, Path]) -> list[Assignment]:
    """Drop a preset's `evaluation.margin` if the game is changed, since a margin is in the units of one game."""
    games = list(_games_named_in(assignments))
    if all(game == games[0] for game in games):
        return assignments
    return [
        assignment
        for assignment in assignments
        if assignment.key != "evaluation.margin" or assignment.origin.file not in presets.values()
    ]


def _games_named_in(assignments: Iterable[Assignment]) -> Iterator[Any]:
    """Yield each value that is given for `env.name`, in order. A swept one comes as its whole list."""
    for key, value, _ in assignments:
        if key == VARIANTS_KEY and isinstance(value, Mapping):
            for variant_assignments in value.values():
                yield from _games_named_in(variant_assignments)
        elif key.removeprefix(SWEEP_PREFIX) == "env.name":
            yield value


def read_overrides(overrides: Overrides) -> list[Assignment]:
    """Parse overrides into assignments, and refuse any that sets `extends` or holds a password."""
    assignments: list[Assignment] = []
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            assignments += from_python_value(key, value, Origin())
    else:
        for text in overrides:
            assignments += from_override_text(text)

    if any(assignment.key == "extends" for assignment in assignments):
        raise Origin().refuse("extends can't be overridden. Write it in an experiment file.", "extends")
    _require_no_password(assignments)
    return assignments


def _read_file(
    file: Path, presets: Mapping[str, Path], extended_by: tuple[Path, ...]
) -> tuple[list[Assignment], list[Assignment]]:
    """Return the assignments that `file` inherits through `extends`, and those that are written in it."""
    assignments = from_file_text(read_typed_text(file), file)
    return _follow_extends(assignments, file.parent, presets, files_so_far=(*extended_by, file))


def _follow_extends(
    assignments: list[Assignment], folder: Path, presets: Mapping[str, Path], files_so_far: tuple[Path, ...]
) -> tuple[list[Assignment], list[Assignment]]:
    """Return the assignments that these inherit through `extends`, which starts from `folder`, and then the others."""
    # Within a file, a sweep wins over its key's plain value, so sweeps go last.
    assignments.sort(key=lambda assignment: assignment.key.startswith(SWEEP_PREFIX))
    _require_no_password(assignments)

    written = [assignment for assignment in assignments if assignment.key != "extends"]
    extends = next((assignment for assignment in assignments if assignment.key == "extends"), None)
    if extends is None or extends.value is None:
        return [], written
    if not isinstance(extends.value, str):
        raise extends.origin.refuse("extends takes one preset or file, not a list.", "extends")

    parent = _locate(extends.value, folder, presets, extended_at=extends.origin)
    if parent in files_so_far:
        raise extends.origin.refuse(f"extends leads in a circle, back to {parent}. Remove one link.", "extends")
    if len(files_so_far) > _MAX_EXTENDS:
        raise extends.origin.refuse(f"extends goes more than {_MAX_EXTENDS} files deep. Merge some.", "extends")

    inherited_by_parent, written_in_parent = _read_file(parent, presets, files_so_far)
    return [*inherited_by_parent, *written_in_parent], written


def _locate(source: str, folder: Path, presets: Mapping[str, Path], extended_at: Origin | None) -> Path:
    """Return the file of the preset `source`, or else the file of that name, relative to `folder`."""
    if source in presets:
        return presets[source]
    path = user_path(source, folder)
    if path.is_file():
        return path

    problem = f"{source} is not a preset, and there is no file {path}. Did you mean {closest_match(source, presets)}?"
    if extended_at:
        raise extended_at.refuse(problem, "extends")
    raise BadInput(problem, file=path)


def _name_from(file: Path) -> str:
    """Make a valid name for an experiment out of its file's name."""
    unaccented = unicodedata.normalize("NFKD", file.stem).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.-]+", "-", unaccented).strip("._-")[:80] or _DEFAULT_NAME


def _require_no_password(assignments: Iterable[Assignment]) -> None:
    """Refuse a value that holds a password, since settings are stored, shown and shared.

    The schema doesn't do this, so that older checkpoints whose settings hold one still load.
    """
    for key, value, origin in assignments:
        if key == VARIANTS_KEY and isinstance(value, Mapping):
            for variant_assignments in value.values():
                _require_no_password(variant_assignments)
        elif isinstance(value, list | tuple):
            _require_no_password(Assignment(key, entry, origin) for entry in value)
        # The schema refuses a password in a `url` key, with a message that names the variable to use.
        elif isinstance(value, str) and has_password(value) and not key.endswith("url"):
            raise origin.refuse(
                f"{key} holds a password or a key, which would be stored with every result. Take it out, and read it "
                "from an environment variable.",
                key,
            )


# --- Merging assignments ---


def assemble(assignments: Iterable[Assignment]) -> Experiment:
    """Make an experiment out of assignments. A later one wins over an earlier one, and over a sweep of its key.

    Every variant of a sweep is validated. The result has the first variant's settings, and lists all in its `sweep`.
    """
    merged, named_variants = _merge(assignments)
    fixed = {key: assignment for key, assignment in merged.items() if not key.startswith(SWEEP_PREFIX)}
    swept = {
        key.removeprefix(SWEEP_PREFIX): _swept_values(merged[key]) for key in merged if key.startswith(SWEEP_PREFIX)
    }
    _require_valid_sweep(swept, named_variants)

    # A sweep without named variants is treated as having one, with no name and no settings.
    mixes = [dict(zip(swept, choices, strict=True)) for choices in itertools.product(*swept.values())]
    experiments_by_name = {}
    for name, variant in (named_variants or {"": {}}).items():
        experiments_by_name[name] = [_validate(fixed | variant | mix) for mix in mixes]

    # The values are read back from the experiments, where they have their types, so that `5` and `5.0` count as one.
    first_experiments = next(iter(experiments_by_name.values()))
    sweep: dict[str, Any] = {}
    if named_variants:
        sweep[VARIANTS] = _values_by_variant(named_variants, experiments_by_name)
    for key in swept:
        sweep[key] = tuple(dict.fromkeys(value_at(experiment, key) for experiment in first_experiments))
    return first_experiments[0].model_copy(update={"sweep": sweep})


def _merge(assignments: Iterable[Assignment]) -> tuple[_AssignmentsByKey, _NamedVariants]:
    """Return the last assignment of each key, in the order of those last mentions, and the named variants."""
    merged: _AssignmentsByKey = {}
    named_variants: _NamedVariants = {}
    for assignment in assignments:
        key = assignment.key
        if key == VARIANTS_KEY and isinstance(assignment.value, Mapping):
            named_variants = _define_variants(assignment)
        elif key == VARIANTS_KEY:
            named_variants = _choose_variants(assignment, named_variants)
        elif key == CONDITIONS_KEY:
            merged = _choose_conditions(assignment, merged)
        else:
            merged.pop(SWEEP_PREFIX + key, None)
            merged.pop(key, None)  # so that it moves to the end
            merged[key] = assignment
            for variant in named_variants.values():
                variant.pop(key, None)
    return merged, named_variants


def _define_variants(definition: Assignment) -> _NamedVariants:
    """Return the variants that a mapping under `sweep.variants` defines. They replace any earlier ones."""
    named_variants = {}
    for name, assignments in definition.value.items():
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
            problem = f"{VARIANTS_KEY}: {name!r} must be ASCII letters, digits, dots, dashes or underscores."
            raise definition.origin.refuse(problem, VARIANTS_KEY)
        for key, _, origin in assignments:
            if key in ("name", "extends") or key.startswith((SWEEP_PREFIX, CONDITIONS_KEY)):
                raise origin.refuse(f"a variant can't set {key}. Move it out of {name}.", key)
        named_variants[name] = {assignment.key: assignment for assignment in assignments}
    return named_variants


def _choose_variants(choice: Assignment, defined: _NamedVariants) -> _NamedVariants:
    """Return those of the `defined` variants that a name or a list under `sweep.variants` chooses."""
    names = _names_in(choice)
    for name in names:
        if not isinstance(name, str) or name not in defined:
            advice = f"Choose from {', '.join(defined)}" if defined else "Write NAME: {key: value} for each"
            raise choice.origin.refuse(f"{VARIANTS_KEY} has no variant {name}. {advice}.", VARIANTS_KEY)
    return {name: defined[name] for name in names}


def _choose_conditions(choice: Assignment, merged: _AssignmentsByKey) -> _AssignmentsByKey:
    """Return `merged` with only the conditions that a name or a list under `evaluation.conditions` chooses.

    It can choose those that are defined so far, and the ready-made ones, each of which only changes the labels.
    """
    chosen = _names_in(choice)
    condition_by_key = {key: key.split(".")[2] for key in merged if key.startswith(f"{CONDITIONS_KEY}.")}
    defined = list(condition_by_key.values())
    ready_made = [labels for labels in get_args(ConditionLabels) if labels != "live"]

    kept = dict(merged)
    for key, name in condition_by_key.items():
        if name not in chosen:
            del kept[key]

    for name in chosen:
        if name in defined:
            continue
        labels = str(name).lower()
        if labels not in ready_made:
            known = ", ".join(dict.fromkeys([*defined, *ready_made]))
            problem = f"{CONDITIONS_KEY} has no {name}. Choose from {known}, or write NAME: {{key: value}} for each."
            raise choice.origin.refuse(problem, CONDITIONS_KEY)
        key = f"{CONDITIONS_KEY}.{labels}.labels"
        kept[key] = Assignment(key, labels, choice.origin)
    return kept


def _names_in(choice: Assignment) -> list[Any]:
    """Return a value that is one name, a list of names, or empty, as a list."""
    if isinstance(choice.value, list | tuple):
        return list(choice.value)
    return [choice.value] if choice.value else []


def _swept_values(sweep: Assignment) -> list[Assignment]:
    """Turn `sweep.awr.beta = [1, 10]` into one assignment of `awr.beta` for each value."""
    key, values, origin = sweep
    if not isinstance(values, list | tuple) or not values:
        raise origin.refuse(f"{key} must be a list of values in brackets, such as [1, 10].", key)
    return [Assignment(key.removeprefix(SWEEP_PREFIX), value, origin) for value in values]


def _set_by_variants(named_variants: _NamedVariants) -> _AssignmentsByKey:
    """Return every key that a named variant sets, with its last assignment."""
    return {key: assignment for variant in named_variants.values() for key, assignment in variant.items()}


def _require_valid_sweep(swept: dict[str, list[Assignment]], named_variants: _NamedVariants) -> None:
    """Refuse a key that is both swept and set by a variant, and a sweep that is too large."""
    set_by_variants = _set_by_variants(named_variants)
    for key in swept:
        if key in set_by_variants:
            problem = f"{key} is both swept and set by a variant. Keep one of them."
            raise set_by_variants[key].origin.refuse(problem, key)

    mix_count = math.prod(len(choices) for choices in swept.values())
    if mix_count * max(len(named_variants), 1) <= _MAX_VARIANTS:
        return

    origin = Origin()
    if swept:
        last_choices = list(swept.values())[-1]
        origin = last_choices[0].origin
    elif set_by_variants:
        origin = next(iter(set_by_variants.values())).origin
    raise origin.refuse(f"sweep has more than {_MAX_VARIANTS} variants. List fewer values.", "sweep")


def _values_by_variant(
    named_variants: _NamedVariants, experiments_by_name: dict[str, list[Experiment]]
) -> dict[str, dict[str, Any]]:
    """Return each named variant's value for every key that any of them sets, so that none inherits from the first."""
    examples = {name: experiments[0] for name, experiments in experiments_by_name.items()}
    keys = list(_set_by_variants(named_variants))
    if "labeller.backend" in keys:  # `auto` may then stand for other arms in each variant
        for key in ("awr.arms", "online.arms"):
            if len({value_at(example, key) for example in examples.values()}) > 1:
                keys.append(key)

    values_by_variant = {}
    for name, example in examples.items():
        values_by_variant[name] = {key: value_at(example, key) for key in keys}
    return values_by_variant


# --- Validating one variant ---


def _validate(assignments: _AssignmentsByKey) -> Experiment:
    """Return the experiment that these assignments make, or refuse the assignment that is at fault."""
    nested: dict[str, Any] = {}
    for key, assignment in assignments.items():
        value = _with_absolute_paths(assignment)
        problem = plugins.problem_with_naming(value) if changed_key(key) in PLUGIN_KEYS else None
        if problem:
            raise assignment.origin.refuse(f"{key}: {problem}.", key)
        set_dotted_key(nested, key, value)
    try:
        experiment = FullExperiment.model_validate(nested)
    except ValidationError as error:
        raise _explain(error.errors()[0], assignments) from None

    for asset in experiment.execution.slurm.local_assets:
        if asset not in GRAPH:
            key = "execution.slurm.local_assets"
            problem = f"{key}: there is no asset {asset}. Did you mean {closest_match(asset, GRAPH)}?"
            raise assignments[key].origin.refuse(problem, key)

    clash = next(clashes(experiment), None)
    if clash:
        origins = [assignment.origin for key, assignment in assignments.items() if key in clash.keys]
        last_origin = origins[-1] if origins else Origin()
        raise last_origin.refuse(clash.problem, clash.keys[0])
    return experiment


def _with_absolute_paths(assignment: Assignment) -> Any:
    """Return an assignment's value, with any path in it made absolute."""
    key, value, origin = assignment
    if isinstance(value, list | tuple) and (key == "player.examples" or key in _STUDY_PATH_KEYS):
        return [_with_absolute_paths(Assignment(key, entry, origin)) for entry in value]
    if isinstance(value, str) and value:
        return _absolute_if_path(key, value, origin)
    return value


def _absolute_if_path(key: str, text: str, origin: Origin) -> str:
    """Make `text` absolute if it is a path. That is relative to its file, or in an override to the working folder."""
    folder = origin.file.parent if origin.file else Path.cwd()

    def existing_file(advice: str) -> str:
        path = user_path(text, folder, field=key)
        if not path.is_file():
            raise origin.refuse(f"{key}: there is no file {path}. {advice}.", key)
        return str(path)

    setting = changed_key(key)  # a condition's key is treated like the key that it changes
    if key == "player.examples" and is_file_name(text):
        return existing_file("Give a .jsonl file, or a recording's name")
    if key in _STUDY_PATH_KEYS:
        path = user_path(text, folder, field=key)
        is_path = _STUDY_PATH_KEYS[key]
        return str(path) if is_path(text, path) else text
    if setting in PLUGIN_KEYS and plugins.is_reference(text):
        return plugins.make_absolute(text, folder)
    if setting == "env.wordings":
        return existing_file("Give a YAML file, or leave it empty")
    if setting in TEMPLATE_KEYS and text not in (*BUILT_IN_TEMPLATES, AUTO):
        return existing_file(f"Give a Jinja file, or {' or '.join(BUILT_IN_TEMPLATES)}")
    if setting in BEHAVIOURS_KEYS and text != SHIPPED_BEHAVIOURS:
        return existing_file(f"Give a YAML file, or {SHIPPED_BEHAVIOURS}")
    if key == "execution.slurm.python":
        # Only its folder is resolved, since an environment's python is a link that leads out of the environment.
        return str(user_path(Path(text).parent, folder, field=key) / Path(text).name)
    return str(user_path(text, folder, field=key)) if key in _SLURM_FILE_KEYS else text


def _explain(error: Mapping[str, Any], assignments: _AssignmentsByKey) -> BadInput:
    """Turn one of pydantic's errors into a message that gives the key, its value, the rule and where it was set."""
    location = ".".join(part for part in error["loc"] if isinstance(part, str))
    # After the key of a union, pydantic's location goes on with the name of one of the union's members.
    key = next((assigned for assigned in assignments if location.startswith(f"{assigned}.")), location)
    value = error["input"]
    cause = error.get("ctx", {}).get("error")

    if isinstance(cause, Conflict):  # it comes from a whole section's validator, and names the key to change
        section = key
        key = f"{section}.{cause.key}"
        values = flatten(FullExperiment().model_dump()) | flatten({section: value})
        value = values.get(key)
        # That key may have its default, and be at fault only because of a neighbour.
        in_section = [assignment for assigned, assignment in assignments.items() if assigned.startswith(section)]
        blamed = assignments.get(key) or in_section[-1]
    else:
        blamed = assignments[key]

    if value is None:
        shown_value = "empty"
    elif isinstance(cause, Secret):
        shown_value = "set"
    else:
        shown_value = without_passwords(repr(value))[:80]

    rule = _broken_rule(error, value, cause)
    full_stop = "" if rule.endswith("?") else "."
    return blamed.origin.refuse(f"{key} is {shown_value}, but {rule}{full_stop}", key)


def _broken_rule(error: Mapping[str, Any], value: Any, cause: Exception | None) -> str:
    """Put the rule that a value broke into words that can follow `awr.beta is -1, but`."""
    if error["type"] == "tuple_type":
        return "must be a list in brackets, such as [0, 1] or [baseline, real]"
    if error["type"] == "literal_error" and isinstance(value, str):
        choices = re.findall(r"'([^']+)'", error["ctx"]["expected"])
        return f"must be one of {', '.join(choices)}. Did you mean {closest_match(value, choices)}?"
    if error["type"].startswith("bool"):
        return "must be true or false"
    if cause:
        return str(cause)
    return re.sub(r"^\w+ should", "must", error["msg"])
