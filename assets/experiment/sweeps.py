"""A sweep's variants. Each is an experiment of its own, so they share whatever has the same fingerprint."""

import itertools
import re
from functools import reduce
from pathlib import PurePath
from typing import Any

from assets.registry import FullExperiment
from assets.settings import VARIANT_MARK, VARIANTS, Experiment
from ops.settings import put_at, shown
from resources.files import sha256_of_json

MAX_NAME = 80


def variants_of(experiment: Experiment) -> list[Experiment]:
    """With no sweep, the experiment alone."""
    return [_variant(experiment, mix) for mix in mixes_of(experiment)] if experiment.sweep else [experiment]


def mixes_of(experiment: Experiment) -> list[dict[str, Any]]:
    """A value for each swept key, and a name for `variants`, in the order of `variants_of`."""
    return [dict(zip(experiment.sweep, mix, strict=True)) for mix in itertools.product(*experiment.sweep.values())]


def value_at(experiment: Experiment, key: str) -> Any:
    return reduce(lambda outer, word: dict(outer)[word], key.split("."), experiment)


def _variant(experiment: Experiment, mix: dict[str, Any]) -> Experiment:
    values = dict(mix)
    if isinstance(named := experiment.sweep.get(VARIANTS), dict):
        values |= named[values.pop(VARIANTS)]
    stated = experiment.with_auto_arms() if "labeller.backend" in values else experiment
    settings: dict[str, Any] = stated.model_dump() | {"name": name_of(experiment.name, mix), "sweep": {}}
    for key, value in values.items():
        put_at(settings, key, value)
    return FullExperiment.model_validate(settings).read_from(experiment.source)


def name_of(family: str, values: dict[str, Any]) -> str:
    """As in `study--beta-5_seed-1`. A hash tells apart those that had to be shortened."""
    if not values:
        return family
    words = {key: shown(value) for key, value in values.items()}
    parts = [f"{key.rpartition('.')[2]}-" * (key != VARIANTS) + PurePath(word).name for key, word in words.items()]
    name = f"{family}{VARIANT_MARK}" + "_".join(
        re.sub(r"[^\w.-]+", "-", part, flags=re.ASCII).strip("-") for part in parts
    )
    is_plain = all(key == VARIANTS or re.fullmatch(r"-?[\w.]+", word, re.ASCII) for key, word in words.items())
    if len(name) <= MAX_NAME and is_plain:
        return name
    return f"{name[: MAX_NAME - 7]}_{sha256_of_json([family, words])[:6]}"
