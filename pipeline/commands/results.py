"""`craftline results`: finding a home's evaluations, with the settings behind each."""

import io
import pkgutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl
from pydantic.fields import FieldInfo

from assets.experiment.sweeps import variants_of
from assets.planner.status import status_of
from assets.registry import KINDS
from assets.settings import VARIANT_MARK, Experiment
from ops.display.table_files import as_csv, as_latex, as_markdown
from ops.evaluation.results import condition_of
from ops.policies.arms import MODEL, ORACLE, labels_of, player_of
from ops.report.tidy import Evaluated, tidy_table
from ops.report.writing import merged_settings
from ops.settings import AddedLater, Settings, nearest
from resources.errors import BadInput
from resources.files import sha256_of_json
from resources.home.last_plan import LastPlan
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.lineage import lineage

_TEXT_FORMATS = {"csv": as_csv, "markdown": as_markdown, "latex": as_latex}


def results(home: Path | str | None = None, *experiments: Experiment, over_seeds: bool = False) -> pl.DataFrame:
    """A row for each evaluation in the home, or for each that is fresh in `experiments`.

    `over_seeds` merges each player's training seeds into one row, whose interval covers them too.
    """
    (place := Home.at(home)).require_present()
    planners = _fresh_in(place, experiments) if experiments else _all_in(place)
    evaluations = [_read(Artifact.open(path), list(dict.fromkeys(names)), place) for path, names in planners.items()]
    _fill_in_implied_settings(evaluations)
    order = list(dict.fromkeys(map(_block, evaluations)))
    return tidy_table(sorted(evaluations, key=lambda one: order.index(_block(one))), over_seeds=over_seeds)


def chosen_columns(table: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    if unknown := next((name for name in names if name not in table), None):
        problem = f"--columns: these results have no {unknown}. Did you mean {nearest(unknown, table.columns)}?"
        raise BadInput(problem, field="columns")
    return table.select(*dict.fromkeys(names))


def encoded(table: pl.DataFrame, form: str) -> bytes:
    if form in _TEXT_FORMATS:
        return _TEXT_FORMATS[form](table).encode()
    table.write_parquet(file := io.BytesIO())
    return file.getvalue()


def _block(one: Evaluated) -> tuple[str, str]:
    """A player's rows stay together, across a sweep."""
    return " ".join(one.experiments).partition(VARIANT_MARK)[0], one.player


def _is_evaluation(asset: str) -> bool:
    return asset in KINDS and KINDS[asset].episodes_file is not None


def _all_in(home: Home) -> dict[Path, list[str]]:
    """With the experiments whose last plans have each."""
    planners = defaultdict(list)
    for name in home.experiments():
        for entry in LastPlan(home.last_plan(name)).current:
            planners[home.store.path(entry.asset, entry.fingerprints[0])].append(name)
    folders = dict.fromkeys([*planners, *home.store.folders()])
    return {folder: planners[folder] for folder in folders if _is_evaluation(folder.parent.name) and folder.is_dir()}


def _fresh_in(home: Home, experiments: Sequence[Experiment]) -> dict[Path, list[str]]:
    planners = defaultdict(list)
    for variant in (variant for experiment in experiments for variant in variants_of(experiment)):
        for state in (state for state in status_of(variant, home).states.values() if _is_evaluation(state.asset)):
            if state.state != "fresh" or not state.path:
                advice = "Run it first, or name no experiment, for all that the home has"
                raise BadInput(f"{variant.name}: {state.name} is {state.state}. {advice}.")
            planners[state.path].append(variant.name)
    return planners


def _read(evaluation: Artifact, experiments: Sequence[str], home: Home) -> Evaluated:
    manifest, ancestors = evaluation.manifest, lineage(home.store, [evaluation])
    player, _, number = str(manifest.partition).partition("/")
    reader = KINDS[manifest.asset].results
    found = pkgutil.resolve_name(reader)(evaluation) if reader else None
    behind = merged_settings(reversed(ancestors), labels_of(player) or MODEL)
    seed = behind.get("training_seed", int(number) if number.isdecimal() and found else 0)
    settings = {
        key: value for key, value in behind.items() if ("." in key or key == "seed") and key != "condition.name"
    }
    if behind.get("label_width") and player != ORACLE.name:  # `zero` has the labeller's width, and no labeller
        settings["labeller.width"] = behind["label_width"]
    shards = sorted(ref.digest for ref, _ in ancestors if ref.asset == "trajectories")
    if shards:
        settings["dataset.shards"] = len(shards)
    measures = found.measures() if found else manifest.summary
    return Evaluated(
        experiments=experiments,
        player=player_of(manifest.partition) if found else manifest.name,
        condition=condition_of(evaluation),
        seed=seed,
        dataset=sha256_of_json(shards)[:12] if shards else None,
        asset=manifest.asset,
        checkpoint=manifest.inputs[0].fingerprint if manifest.inputs else None,
        settings=settings,
        measures=measures | {"fingerprint": manifest.fingerprint, "digest": manifest.digest},
        results=found,
    )


def _fill_in_implied_settings(evaluations: Sequence[Evaluated]) -> None:
    """A manifest omits a newer setting at its old value. Show that value where the player has another elsewhere."""
    implied = {
        f"{section}.{key}": value
        for section, field in Experiment.model_fields.items()
        for key, value in _old_values(field)
    }
    stated: dict[str, set[str]] = defaultdict(set)
    for evaluation in evaluations:
        stated[evaluation.player] |= evaluation.settings.keys() & implied.keys()
    for evaluation in evaluations:
        for key in stated[evaluation.player]:
            evaluation.settings.setdefault(key, implied[key])


def _old_values(section: FieldInfo) -> Iterator[tuple[str, Any]]:
    if isinstance(section.default, Settings):
        for key, field in type(section.default).model_fields.items():
            yield from ((key, mark.old_behaviour) for mark in field.metadata if isinstance(mark, AddedLater))
