"""Reading an experiment: follow `extends`, apply overrides, and validate."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from assets.experiment.assignments import (
    CONDITIONS,
    NAMED,
    SWEEP,
    Assignment,
    Origin,
    changed_key,
    from_file_text,
    from_override_text,
    from_override_value,
)
from assets.experiment.sweeps import value_at
from assets.registry import GRAPH, STUDIES, FullExperiment, clashes
from assets.settings import VARIANTS, Experiment, Source
from ops.evaluation.settings import Labels
from ops.llm.player.examples import is_file_name
from ops.llm.text.template import BUILT_IN_TEMPLATES
from ops.settings import AUTO, Conflict, Secret, flatten, nearest, put_at
from resources import plugins
from resources.errors import BadInput
from resources.files import read_typed_text, user_path
from resources.runtime.addresses import has_password, without_passwords

Overrides = Mapping[str, Any] | Sequence[str]
"""`{"awr.beta": 5}`, or `["awr.beta=5"]` as on the command line."""

Variants = dict[str, dict[str, Assignment]]

MAX_EXTENDS, MAX_VARIANTS = 16, 256
PLUGINS = ("env.name", "env.describe", "labeller.backend", "labeller.template", "awr.learner")
_PATHS = {key: is_path for study in STUDIES.values() for key, is_path in study.paths.items()}


def read_experiment(source: Path | str, overrides: Overrides, presets: Mapping[str, Path]) -> Experiment:
    file = _locate(str(source), Path.cwd(), presets, None)
    # A name is never inherited: two files that extend one preset are two experiments.
    name = Assignment("name", _name_from(file), Origin(file))
    inherited, own = _read_chain(file, presets, ())
    experiment = assemble([*inherited, name, *own, *read_overrides(overrides)])
    return experiment.read_from(Source(file.stem if file in presets.values() else str(file), bool(overrides)))


def read_overrides(overrides: Overrides) -> list[Assignment]:
    if isinstance(overrides, Mapping):
        found = [a for key, value in overrides.items() for a in from_override_value(key, value)]
    else:
        found = [a for text in overrides for a in from_override_text(text)]
    if any(assignment.key == "extends" for assignment in found):
        raise Origin().refuse("extends can't be overridden. Write it in an experiment file.", "extends")
    _require_no_password(found)
    return found


def _require_no_password(assignments: Iterable[Assignment]) -> None:
    """Settings are stored, shown and shared. Only typed ones are refused, so that older checkpoints still load."""
    for key, value, origin in assignments:
        if key == NAMED and isinstance(value, Mapping):
            for settings in value.values():
                _require_no_password(settings)
        elif isinstance(value, list | tuple):
            _require_no_password(Assignment(key, entry, origin) for entry in value)
        elif isinstance(value, str) and has_password(value) and not key.endswith("url"):  # those name their variable
            raise origin.refuse(
                f"{key} holds a password or a key, which would be stored with every result. Take it out, and read it "
                "from an environment variable.",
                key,
            )


def assemble(assignments: Iterable[Assignment]) -> Experiment:
    """Later assignments win, also over a sweep of their key."""
    final: dict[str, Assignment] = {}
    named: Variants = {}
    for assignment in assignments:
        if assignment.key == NAMED:
            named = _named(assignment, named)
            continue
        if assignment.key == CONDITIONS:
            final = _with_conditions(assignment, final)
            continue
        final.pop(SWEEP + assignment.key, None)
        final.pop(assignment.key, None)  # so that the order is that of the last mentions
        final[assignment.key] = assignment
        for own in named.values() if not assignment.key.startswith(SWEEP) else ():
            own.pop(assignment.key, None)
    swept = [_choices(final.pop(key)) for key in list(final) if key.startswith(SWEEP)]
    together = {key: assignment for own in named.values() for key, assignment in own.items()}
    if twice := next((together[key] for (key, _, _), *_ in swept if key in together), None):
        raise twice.origin.refuse(f"{twice.key} is both swept and set by a variant. Keep one of them.", twice.key)
    if math.prod(map(len, swept)) * max(len(named), 1) > MAX_VARIANTS:
        last = swept[-1][0] if swept else next(iter(together.values()), Assignment("", None, Origin()))
        raise last.origin.refuse(f"sweep has more than {MAX_VARIANTS} variants. List fewer values.", "sweep")
    mixes = [{choice.key: choice for choice in mix} for mix in itertools.product(*swept)]
    variants = {name: [_validated(final | own | mix) for mix in mixes] for name, own in (named or {"": {}}).items()}
    first = next(iter(variants.values()))
    sweep: dict[str, Any] = {key: tuple(dict.fromkeys(value_at(v, key) for v in first)) for key in mixes[0]}
    if named:  # each with every key that any sets, so that none inherits from the first
        keys = [*together]
        if "labeller.backend" in keys and "labeller.backend" not in sweep:  # `auto` stands for other arms in each
            keys += [
                key for key in ("awr.arms", "online.arms") if len({value_at(v[0], key) for v in variants.values()}) > 1
            ]
        sweep = {VARIANTS: {name: {key: value_at(variants[name][0], key) for key in keys} for name in named}} | sweep
    return first[0].model_copy(update={"sweep": sweep})


def _with_conditions(stated: Assignment, earlier: dict[str, Assignment]) -> dict[str, Assignment]:
    """A name or a list chooses among the `earlier` conditions and the ready-made ones."""
    _, value, origin = stated
    own = {key: key.split(".")[2] for key in earlier if key.startswith(f"{CONDITIONS}.")}
    names = [value] if isinstance(value, str) else list(value or ())
    kept = {key: assignment for key, assignment in earlier.items() if key not in own or own[key] in names}
    for name in (name for name in names if name not in own.values()):
        if (labels := str(name).lower()) not in (ready := get_args(Labels)[1:]):
            known = ", ".join(dict.fromkeys([*own.values(), *ready]))
            problem = f"{CONDITIONS} has no {name}. Choose from {known}, or write NAME: {{key: value}} for each."
            raise origin.refuse(problem, CONDITIONS)
        key = f"{CONDITIONS}.{labels}.labels"
        kept[key] = Assignment(key, labels, origin)
    return kept


def _named(stated: Assignment, earlier: Variants) -> Variants:
    """A mapping defines them, and a name or a list chooses among the `earlier`."""
    _, value, origin = stated
    if not isinstance(value, Mapping):
        names = [value] if isinstance(value, str) else value or ()
        if unknown := [name for name in names if not isinstance(name, str) or name not in earlier]:
            advice = f"Choose from {', '.join(earlier)}" if earlier else "Write NAME: {key: value} for each"
            raise origin.refuse(f"{NAMED} has no variant {unknown[0]}. {advice}.", NAMED)
        return {name: earlier[name] for name in names}
    for name, own in value.items():
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
            raise origin.refuse(f"{NAMED}: {name!r} must be ASCII letters, digits, dots, dashes or underscores.", NAMED)
        for key, _, place in own:
            if key in ("name", "extends") or key.startswith((SWEEP, CONDITIONS)):
                raise place.refuse(f"a variant can't set {key}. Move it out of {name}.", key)
    return {name: {assignment.key: assignment for assignment in own} for name, own in value.items()}


def _choices(swept: Assignment) -> list[Assignment]:
    key, values, origin = swept
    if not isinstance(values, list | tuple) or not values:
        raise origin.refuse(f"{key} must be a list of values in brackets, such as [1, 10].", key)
    return [Assignment(key.removeprefix(SWEEP), value, origin) for value in values]


def _validated(final: dict[str, Assignment]) -> Experiment:
    nested: dict[str, Any] = {}
    for key, assignment in final.items():
        put_at(nested, key, _anchored(assignment))
    try:
        experiment = FullExperiment.model_validate(nested)
    except ValidationError as error:
        raise _explain(error.errors()[0], final) from None
    key = "execution.slurm.local_assets"
    unknown = next((asset for asset in experiment.execution.slurm.local_assets if asset not in GRAPH), None)
    if unknown is not None:
        raise final[key].origin.refuse(
            f"{key}: there is no asset {unknown}. Did you mean {nearest(unknown, GRAPH)}?", key
        )
    for problem, keys in clashes(experiment):
        origin = next((assignment.origin for stated, assignment in reversed(final.items()) if stated in keys), Origin())
        raise origin.refuse(problem, keys[0])
    return experiment


def _read_chain(
    file: Path, presets: Mapping[str, Path], children: tuple[Path, ...]
) -> tuple[list[Assignment], list[Assignment]]:
    """What `file` inherits, and what it says itself."""
    # Within a file, a sweep wins over its key's plain value.
    stated = sorted(
        from_file_text(read_typed_text(file), file), key=lambda assignment: assignment.key.startswith(SWEEP)
    )
    _require_no_password(stated)
    own = {assignment.key: assignment for assignment in stated}
    extends = own.pop("extends", None)
    if extends is None or extends.value is None:
        return [], list(own.values())
    if not isinstance(extends.value, str):
        raise extends.origin.refuse("extends takes one preset or file, not a list.", "extends")
    parent = _locate(extends.value, file.parent, presets, extends.origin)
    if parent in (file, *children):
        raise extends.origin.refuse(f"extends leads in a circle, back to {parent}. Remove one link.", "extends")
    if len(children) >= MAX_EXTENDS:
        raise extends.origin.refuse(f"extends goes more than {MAX_EXTENDS} files deep. Merge some.", "extends")
    inherited, parents_own = _read_chain(parent, presets, (*children, file))
    return [*inherited, *parents_own], list(own.values())


def _locate(source: str, folder: Path, presets: Mapping[str, Path], extended_at: Origin | None) -> Path:
    if source in presets:
        return presets[source]
    path = user_path(source, folder)
    if path.is_file():
        return path
    problem = f"{source} is not a preset, and there is no file {path}. Did you mean {nearest(source, presets)}?"
    raise extended_at.refuse(problem, "extends") if extended_at else BadInput(problem, file=path)


def _name_from(file: Path) -> str:
    unaccented = unicodedata.normalize("NFKD", file.stem).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.-]+", "-", unaccented).strip("._-")[:80] or "experiment"


def _anchored(assignment: Assignment) -> Any:
    """A path is relative to the file that states it; in an override, to the working directory."""
    key, value, origin = assignment
    if (key == "player.examples" or key in _PATHS) and isinstance(value, list | tuple):
        return [_anchored(Assignment(key, entry, origin)) for entry in value]
    if not isinstance(value, str) or not value:
        return value
    folder = origin.file.parent if origin.file else Path.cwd()
    if key == "player.examples" and is_file_name(value):
        if not (path := user_path(value, folder, field=key)).is_file():
            raise origin.refuse(f"{key}: there is no file {path}. Give a .jsonl file, or a recording's name.", key)
        return str(path)
    if key in _PATHS:
        path = user_path(value, folder, field=key)
        return str(path) if _PATHS[key](value, path) else value
    if changed_key(key) in PLUGINS and plugins.is_reference(value):
        return plugins.anchor(value, folder)
    if changed_key(key) == "env.wordings":
        if not (path := user_path(value, folder, field=key)).is_file():
            raise origin.refuse(f"{key}: there is no file {path}. Give a YAML file, or leave it empty.", key)
        return str(path)
    if changed_key(key) == "labeller.template" and value not in (*BUILT_IN_TEMPLATES, AUTO):
        path = user_path(value, folder, field=key)
        if not path.is_file():
            choices = " or ".join(BUILT_IN_TEMPLATES)
            raise origin.refuse(f"{key}: there is no file {path}. Give a Jinja file, or {choices}.", key)
        return str(path)
    if key == "execution.slurm.python":  # not resolved: an environment's python is a link out of the environment
        return str(user_path(Path(value).parent, folder, field=key) / Path(value).name)
    if key in ("execution.slurm.setup", "execution.slurm.key_file", "execution.slurm.known_hosts"):
        return str(user_path(value, folder, field=key))
    return value


def _explain(error: Any, assignments: Mapping[str, Assignment]) -> BadInput:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    key = next((known for known in assignments if key.startswith(f"{known}.")), key)  # less a union's own labels
    cause, value = error.get("ctx", {}).get("error"), error["input"]
    if isinstance(cause, Conflict):
        section, key = key, f"{key}.{cause.key}"
        value = (flatten(FullExperiment().model_dump()) | flatten({section: value})).get(key)
        # The key to change may be a default, which is at fault only because of a neighbour.
        blamed = assignments.get(key) or [a for k, a in assignments.items() if k.startswith(section)][-1]
    else:
        blamed = assignments[key]
    if error["type"] == "tuple_type":
        rule = "must be a list in brackets, such as [0, 1] or [baseline, real]"
    elif error["type"] == "literal_error" and isinstance(value, str):
        choices = re.findall(r"'([^']+)'", error["ctx"]["expected"])
        rule = f"must be one of {', '.join(choices)}. Did you mean {nearest(value, choices)}?"
    elif error["type"].startswith("bool"):
        rule = "must be true or false"
    else:
        rule = str(cause) if cause else re.sub(r"^\w+ should", "must", error["msg"])
    shown = "empty" if value is None else "set" if isinstance(cause, Secret) else without_passwords(repr(value))[:80]
    return blamed.origin.refuse(f"{key} is {shown}, but {rule}" + ("" if rule.endswith("?") else "."), key)
