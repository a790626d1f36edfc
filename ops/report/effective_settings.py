"""The settings that shaped a result are worked out here, from the recipes of the artifacts that it was made from.

A report lists them, and so does `craftline methods`. An *artifact* is the stored output of one partition of an asset,
and its *recipe* is the settings that were hashed for it. A stored recipe is not yet the answer. It omits a newer key
that has its old value, it holds keys that its other keys switch off, and it has names of its own for some. Each class
of settings says these things about itself, with `AddedLater`, `unused_keys` and `experiment_keys`.

A *labeller* is a model that makes *labels*, the vectors that some agents read. Some controls have their own.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from ops.algorithms.offline.settings import KEYS_OF_THE_UPDATE
from ops.policies.arms import LABEL_SOURCES, MODEL, labels_of
from ops.settings import AddedLater, CountedIn, EntryOf, Settings, format_value
from resources import plugins
from resources.runtime.addresses import without_passwords
from resources.store.manifest import Manifest
from resources.store.store import ArtifactStore

_SEED = "seed"  # the one setting that is in no section

# These assets' recipes name the layer and pooling that they save. Those that read them name the ones in use.
_STORED_LABELS = ("generations", *(source.states for source in LABEL_SOURCES))
_KEYS_THAT_CONTROLS_REPLACE = ("labeller.backend", "labeller.width", "labeller.random_weights")


class _Setting(NamedTuple):
    key: str  # dotted, and an `EntryOf` or a `CountedIn` if the value is one of several
    value: Any
    is_default: bool = False


def effective_settings(
    manifests: Iterable[Manifest], recipe_types: Mapping[str, Any], store: ArtifactStore, report: Settings
) -> dict[str, Any]:
    """Return the settings that shaped these artifacts, by their keys in an experiment file, section by section.

    `recipe_types` has each asset's class of recipe, and `report` is the recipe of the report that is made from them.
    A setting that is empty is left out.
    """
    all_settings: list[_Setting] = []
    for manifest in manifests:
        all_settings += _settings_of(manifest, recipe_types[manifest.asset], store)
    all_settings += _settings_in(report)

    by_key: dict[str, dict[str, _Setting]] = defaultdict(dict)  # and then by value, so that each counts once
    for setting in all_settings:
        is_in_an_experiment = "." in setting.key or setting.key == _SEED
        if is_in_an_experiment and setting.value not in (None, [], {}):
            by_key[setting.key].setdefault(format_value(setting.value), setting)

    values = {str(key): _combined(list(by_value.values())) for key, by_value in by_key.items()}
    if values.get("dataset.checkpoints") != "spread" and "evaluation.curve" not in values:
        values = {key: value for key, value in values.items() if not key.endswith(".snapshots")}  # nothing read them

    sections = list(dict.fromkeys([_SEED, "env", *map(section_of, values)]))
    return dict(sorted(values.items(), key=lambda item: sections.index(section_of(item[0]))))


def section_of(key: str) -> str:
    """Return the first word of a dotted key."""
    return key.partition(".")[0]


def format_setting(value: Any) -> str:
    """Format a setting's whole value as text, with a list as in an experiment file."""
    if isinstance(value, list):
        return f"[{', '.join(map(format_setting, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {format_setting(entry)}" for key, entry in value.items()) + "}"
    return format_value(value)


def _combined(settings: list[_Setting]) -> Any:
    """Return one key's value, given the distinct values that the recipes have for it."""
    key = settings[0].key
    if isinstance(key, CountedIn):
        return len(settings)
    if isinstance(key, EntryOf):
        return [setting.value for setting in settings]

    # A recipe has the default where the key has no effect on its partition.
    values = [setting.value for setting in settings if not setting.is_default] or [settings[0].value]
    return values[0] if len(values) == 1 else values


def _settings_of(manifest: Manifest, recipe_type: Any, store: ArtifactStore) -> Iterator[_Setting]:
    """Yield the settings that shaped one artifact, leaving aside its inputs."""
    if manifest.asset == "imported":
        yield _Setting(EntryOf("dataset.imported"), str(manifest.partition).rpartition("/")[0])
        return

    recipe = _restored(recipe_type, manifest.settings)
    if not isinstance(recipe, Settings):  # no class of today has the keys that an old release stored
        return
    for setting in _settings_in(recipe):
        if not _is_misleading(setting, manifest, store):
            yield setting

    if manifest.asset == "trajectories" and "shard" in manifest.settings:
        yield _Setting("dataset.played_by", _player_of_shard(manifest))


def _player_of_shard(shard: Manifest) -> str:
    if not shard.inputs:
        return "player"
    return "skills" if shard.inputs[0].asset == "skill_policy" else "ppo"


def _is_misleading(setting: _Setting, manifest: Manifest, store: ArtifactStore) -> bool:
    """Say whether a recipe's value is not the experiment's, or had no effect for a reason that lies outside it."""
    if setting.key == "dataset.checkpoints":
        return _player_of_shard(manifest) != "ppo"
    section, _, key = setting.key.partition(".")
    if section == "awr" and key in KEYS_OF_THE_UPDATE and setting.is_default:
        return _learner_never_mentions(key, manifest, store)
    if section != "labeller":
        return False

    if manifest.asset in _STORED_LABELS:
        return True
    labels = labels_of(manifest.settings.get("arm") or manifest.settings.get("player") or "")
    for source in LABEL_SOURCES:
        if manifest.asset == source.stats:
            labels = source
    return labels not in (None, MODEL) and setting.key in _KEYS_THAT_CONTROLS_REPLACE


def _learner_never_mentions(key: str, manifest: Manifest, store: ArtifactStore) -> bool:
    """Say whether a user's learner trained this policy, and the store's copy of its code lacks the word `key`."""
    learner = manifest.settings["awr"].get("learner")
    source = plugins.kept_source(learner, manifest.locations, store.kept_code) if learner else None
    return source is not None and not re.search(rf"\b{key}\b", source)


def _restored(annotation: Any, stored: Any) -> Any:
    """Turn stored JSON back into settings, if `annotation` allows a class that has its keys. Nothing is validated.

    A key that was added later gets the value at which it is left out, which need not be today's default.
    """
    if not isinstance(stored, dict):
        return stored
    classes = [kind for kind in _classes_in(annotation) if stored.keys() & kind.model_fields.keys() or not stored]
    if not classes:
        return stored
    # Of a union, take the class that has the most of the keys, and then the fewest others.
    best = min(classes, key=lambda kind: (len(stored.keys() - kind.model_fields.keys()), len(kind.model_fields)))

    values = {}
    for key, field in best.model_fields.items():
        old_values = [mark.old_behaviour for mark in field.metadata if isinstance(mark, AddedLater)]
        if key in stored:
            values[key] = _restored(field.annotation, stored[key])
        elif old_values:
            values[key] = old_values[0]
        elif field.is_required():
            values[key] = None
    return best.model_construct(**values)


def _classes_in(annotation: Any) -> Iterator[type[Settings]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    elif get_origin(annotation) is Annotated:
        yield from _classes_in(get_args(annotation)[0])
    elif get_origin(annotation) is not dict:
        for member in get_args(annotation):
            yield from _classes_in(member)


def _settings_in(settings: Settings) -> Iterator[_Setting]:
    """Yield the values that have an effect, by dotted keys that are renamed as their classes say."""
    unused_keys = settings.unused_keys()
    experiment_keys = settings.experiment_keys()
    for setting in _all_values_in(settings):
        if not any(_is_within(setting.key, unused) for unused in unused_keys):
            yield setting._replace(key=_renamed(setting.key, experiment_keys))


def _all_values_in(settings: Settings) -> Iterator[_Setting]:
    for key, field in type(settings).model_fields.items():
        value = getattr(settings, key)
        if isinstance(value, Settings):
            for inner in _settings_in(value):
                yield inner._replace(key=f"{key}.{inner.key}")
        else:
            yield _Setting(key, _as_json(value), is_default=_as_json(value) == _as_json(field.default))


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return without_passwords(value) if isinstance(value, str) else value  # older homes may hold a password


def _is_within(key: str, section: str) -> bool:
    return key == section or key.startswith(f"{section}.")


def _renamed(key: str, experiment_keys: Mapping[str, str]) -> str:
    if key in experiment_keys:
        return experiment_keys[key]
    for section, new_section in experiment_keys.items():
        if _is_within(key, section):
            return new_section + key.removeprefix(section)
    return key
