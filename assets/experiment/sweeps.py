"""A sweep is an experiment that lists several values for some settings. It is expanded here into its variants.

A variant is made from a *mix*, which is one value for each swept key. The key `variants` is special: its values are
names that each set several keys, as in `variants: {second: {awr.beta: 10, seed: 1}}`.

Each variant is an experiment of its own. Results are stored by a hash of their settings and inputs, so variants share
whatever their differences don't affect.
"""

import itertools
import re
from pathlib import PurePath
from typing import Any

from assets.registry import FullExperiment
from assets.settings import VARIANT_MARK, VARIANTS, Experiment
from ops.settings import format_value, set_dotted_key
from resources.files import sha256_of_json

_MAX_NAME_LENGTH = 80
_HASH_LENGTH = 6


def variants_of(experiment: Experiment) -> list[Experiment]:
    """Return an experiment for each mix of the sweep, or just `experiment` if it has no sweep."""
    if not experiment.sweep:
        return [experiment]
    return [
        _variant(experiment, mix).with_source(experiment.source.of_variant(position))
        for position, mix in enumerate(mixes_of(experiment))
    ]


def mixes_of(experiment: Experiment) -> list[dict[str, Any]]:
    """Return the mixes in the order of `variants_of`. Under the key `variants`, a mix holds only the name."""
    combinations = itertools.product(*experiment.sweep.values())
    return [dict(zip(experiment.sweep, values, strict=True)) for values in combinations]


def value_at(experiment: Experiment, key: str) -> Any:
    """Return the value of a dotted key, such as `awr.beta`."""
    value: Any = experiment
    for word in key.split("."):
        value = dict(value)[word]
    return value


def _variant(experiment: Experiment, mix: dict[str, Any]) -> Experiment:
    changes = dict(mix)
    named_variants = experiment.sweep.get(VARIANTS)
    if isinstance(named_variants, dict):
        variant_name = changes.pop(VARIANTS)
        changes |= named_variants[variant_name]

    # The arms, or agents to compare, have defaults that depend on the back end. `auto` has them chosen again.
    base = experiment.with_auto_arms() if "labeller.backend" in changes else experiment
    settings = base.model_dump()
    settings["name"] = name_of(experiment.name, mix)
    settings["sweep"] = {}
    for key, value in changes.items():
        set_dotted_key(settings, key, value)
    return FullExperiment.model_validate(settings)


def name_of(family: str, values: dict[str, Any]) -> str:
    """Return a variant's name from the sweep's name, `family`, and its values, as in `study--beta-5_seed-1`.

    If a value or the whole name had to be shortened, a hash at the end tells it from the other variants.
    """
    if not values:
        return family

    texts = {key: format_value(value) for key, value in values.items()}
    name = family + VARIANT_MARK + "_".join(_part_of_name(key, text) for key, text in texts.items())
    shows_values_whole = all(
        key == VARIANTS or re.fullmatch(r"-?[\w.]+", text, re.ASCII) for key, text in texts.items()
    )
    if shows_values_whole and len(name) <= _MAX_NAME_LENGTH:
        return name

    suffix = "_" + sha256_of_json([family, texts])[:_HASH_LENGTH]
    return name[: _MAX_NAME_LENGTH - len(suffix)] + suffix


def _part_of_name(key: str, value: str) -> str:
    """Turn `awr.beta` and `5` into `beta-5`. A named variant gives only its name, and a path only its last part."""
    part = PurePath(value).name
    if key != VARIANTS:
        part = f"{key.rpartition('.')[2]}-{part}"
    return re.sub(r"[^\w.-]+", "-", part, flags=re.ASCII).strip("-")
