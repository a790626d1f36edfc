"""`craftline results` finds a home's evaluations, with the settings behind each, and makes one table of them.

The *home* is the folder that holds the store of *artifacts*, which are the built partitions of assets. An artifact's
*manifest* records its inputs and its *recipe*, the settings that shaped it. An experiment's *last plan* lists the
artifacts that it needs, and one is *fresh* if it is up to date. A *player* is the agent that was evaluated. A *variant*
is one combination of the values that a sweep tries.
"""

import io
import pkgutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from assets.experiment.sweeps import variants_of
from assets.planner.status import statuses_of
from assets.registry import KINDS
from assets.settings import VARIANT_MARK, Experiment
from ops.display.table_files import as_csv, as_latex, as_markdown
from ops.evaluation.results import Results, condition_of
from ops.policies.arms import MODEL, ORACLE, LabelSource, labels_of, player_of
from ops.report.settings import SUMMARY
from ops.report.tidy import EvaluationRecord, StoredReport, tidy_table
from ops.report.writing import merged_settings
from ops.settings import AddedLater, Settings, closest_match
from pipeline.experiments import ExperimentLike, as_experiment
from resources.errors import BadInput
from resources.files import sha256_of_json
from resources.home.kept_runs import is_numbered_name
from resources.home.last_plan import LastPlan
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.lineage import Ancestor, lineage
from resources.store.manifest import ArtifactRef
from resources.store.store import CachedStore

_REPORT = "report"  # the asset that has the main study's verdict
_TEXT_FORMATS = {"csv": as_csv, "markdown": as_markdown, "latex": as_latex}


def results(home: Path | str | None = None, *experiments: ExperimentLike, over_seeds: bool = False) -> pl.DataFrame:
    """Return a table with a row for each evaluation in the home, or for each of `experiments`, which must be fresh.

    `over_seeds` merges each player's training seeds into one row, whose interval covers them too. A control's row then
    has the `lead` of `real` over it, and the row of `real` has the `verdict`.
    """
    if isinstance(home, Experiment | Mapping) or is_numbered_name(str(home)):
        raise BadInput("`results` takes the home first, as in results(None, experiment) for the default one.")
    opened_home = Home.at(home)
    opened_home.require_present()
    loaded = [as_experiment(experiment, home) for experiment in experiments]
    names_by_folder = _folders_of(loaded, opened_home) if loaded else _all_folders(opened_home)

    lineages = _Lineages(opened_home)
    evaluations = []
    reports = {}
    for folder, experiment_names in names_by_folder.items():
        distinct_names = list(dict.fromkeys(experiment_names))
        if folder.parent.name != _REPORT:
            evaluations.append(_read_record(Artifact.open(folder), distinct_names, lineages))
        elif over_seeds and distinct_names:
            reports.update(dict.fromkeys(distinct_names, _read_report(Artifact.open(folder))))
    _fill_in_implied_settings(evaluations)
    return tidy_table(_with_players_together(evaluations), reports, over_seeds=over_seeds)


def _all_folders(home: Home) -> dict[Path, list[str]]:
    """Return the folder of every stored evaluation and report, with the experiments whose last plans have it."""
    names_by_folder = defaultdict(list)
    for name in home.experiments():
        for planned in LastPlan(home.last_plan(name)).current:
            names_by_folder[home.store.path(planned.asset, planned.fingerprints[0])].append(name)

    folders = dict.fromkeys([*names_by_folder, *home.store.folders()])  # the planned ones come first, in their order
    wanted = [folder for folder in folders if _is_evaluation(folder.parent.name) or folder.parent.name == _REPORT]
    return {folder: names_by_folder[folder] for folder in wanted if folder.is_dir()}


def _folders_of(experiments: Sequence[Experiment], home: Home) -> dict[Path, list[str]]:
    """Return the folder of each of the experiments' evaluations and fresh reports, with the variants that have it."""
    variants = [variant for experiment in experiments for variant in variants_of(experiment)]
    names_by_folder = defaultdict(list)
    for variant, status in zip(variants, statuses_of(variants, home), strict=True):
        for state in status.states.values():
            if state.asset == _REPORT and state.state == "fresh" and state.path:
                names_by_folder[state.path].append(variant.shown_name)
            if not _is_evaluation(state.asset):
                continue
            if state.state != "fresh" or not state.path:
                advice = "Run it first, or name no experiment, for all that the home has"
                raise BadInput(f"{variant.shown_name}: {state.name} is {state.state}. {advice}.")
            names_by_folder[state.path].append(variant.shown_name)
    return names_by_folder


def _is_evaluation(asset: str) -> bool:
    return asset in KINDS and KINDS[asset].episodes_file is not None


def _read_report(report: Artifact) -> StoredReport:
    return StoredReport(report.read_json(SUMMARY), {ref.fingerprint for ref in report.manifest.inputs})


class _Lineages:
    """`_Lineages` reads what evaluations were made from. It reads each ancestor once, however many share it."""

    def __init__(self, home: Home) -> None:
        self._store = CachedStore(home.root)
        self._settings: dict[tuple[ArtifactRef, str], dict[str, Any]] = {}  # by ancestor and source of labels

    def ancestors_of(self, evaluation: Artifact) -> list[Ancestor]:
        """Return an evaluation and then its ancestors, nearest first."""
        return lineage(self._store, [evaluation])

    def recipes_of(self, ancestors: Sequence[Ancestor], labels: LabelSource) -> dict[str, Any]:
        """Merge the ancestors' recipes into flat settings, where a nearer one's value wins."""
        recipes: dict[str, Any] = {}
        for ancestor in reversed(ancestors):
            key = (ancestor.ref, labels.states)
            if key not in self._settings:
                self._settings[key] = merged_settings([ancestor], labels)
            recipes |= self._settings[key]
        return recipes


def _read_record(evaluation: Artifact, experiments: Sequence[str], lineages: _Lineages) -> EvaluationRecord:
    manifest = evaluation.manifest
    reader_name = KINDS[manifest.asset].results
    episodes: Results | None = pkgutil.resolve_name(reader_name)(evaluation) if reader_name else None

    player, _, after_player = str(manifest.partition).partition("/")
    ancestors = lineages.ancestors_of(evaluation)
    recipes = lineages.recipes_of(ancestors, labels_of(player) or MODEL)
    seed_in_partition = int(after_player) if episodes and after_player.isdecimal() else 0

    settings = _experiment_settings_in(recipes, player)
    shard_digests = sorted(ref.digest for ref, _ in ancestors if ref.asset == "trajectories")
    if shard_digests:
        settings["dataset.shards"] = len(shard_digests)

    return EvaluationRecord(
        experiments=experiments,
        player=player_of(manifest.partition) if episodes else manifest.name,
        condition=condition_of(evaluation),
        training_seed=recipes.get("training_seed", seed_in_partition),
        dataset=sha256_of_json(shard_digests)[:12] if shard_digests else None,
        asset=manifest.asset,
        fingerprint=manifest.fingerprint,
        digest=manifest.digest,
        checkpoint=manifest.inputs[0].fingerprint if manifest.inputs else None,
        settings=settings,
        measures=episodes.measures() if episodes else manifest.summary,
        results=episodes,
    )


def _experiment_settings_in(recipes: dict[str, Any], player: str) -> dict[str, Any]:
    """Keep those of the recipes' flat keys that read as an experiment's settings: `seed`, and any in a section."""
    settings = {key: value for key, value in recipes.items() if "." in key or key == "seed"}
    settings.pop("condition.name", None)  # which has a column of its own
    if recipes.get("label_width") and player != ORACLE.name:  # `zero` has the labeller's width, and no labeller
        settings["labeller.width"] = recipes["label_width"]
    return settings


def _fill_in_implied_settings(evaluations: Sequence[EvaluationRecord]) -> None:
    """Fill in the settings that a row omits and another row of the same player states.

    A setting that was added to Craftline later stays out of manifests while it has the value of the old behaviour.
    """
    old_values = _old_values_of_newer_settings()
    stated_by_player: dict[str, set[str]] = defaultdict(set)
    for evaluation in evaluations:
        stated_by_player[evaluation.player] |= evaluation.settings.keys() & old_values.keys()

    for evaluation in evaluations:
        for key in stated_by_player[evaluation.player]:
            evaluation.settings.setdefault(key, old_values[key])


def _old_values_of_newer_settings() -> dict[str, Any]:
    """Return, by flat key, the value at which each setting that is marked `AddedLater` stays out of manifests."""
    old_values = {}
    for section_name, section in Experiment.model_fields.items():
        if not isinstance(section.default, Settings):
            continue
        for key, field in type(section.default).model_fields.items():
            for mark in field.metadata:
                if isinstance(mark, AddedLater):
                    old_values[f"{section_name}.{key}"] = mark.old_behaviour
    return old_values


def _with_players_together(evaluations: Sequence[EvaluationRecord]) -> list[EvaluationRecord]:
    """Reorder evaluations so that each player's stay together, across all the variants of a sweep."""
    blocks: dict[tuple[str, str], list[EvaluationRecord]] = defaultdict(list)
    for evaluation in evaluations:
        sweep_name, _, _ = " ".join(evaluation.experiments).partition(VARIANT_MARK)
        blocks[sweep_name, evaluation.player].append(evaluation)
    return [evaluation for block in blocks.values() for evaluation in block]


def select_columns(table: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Keep the columns that `--columns` names, and refuse a name that the table lacks."""
    for name in names:
        if not name:
            raise BadInput("--columns has an empty name. Write them as in player,mean.", field="columns")
        if name not in table:
            problem = f"--columns: these results have no {name}. Did you mean {closest_match(name, table.columns)}?"
            raise BadInput(problem, field="columns")
    return table.select(*dict.fromkeys(names))


def encode_table(table: pl.DataFrame, file_format: str) -> bytes:
    """Return a table as the content of a file: "csv", "markdown", "latex" or "parquet"."""
    if file_format in _TEXT_FORMATS:
        return _TEXT_FORMATS[file_format](table).encode()
    file = io.BytesIO()
    table.write_parquet(file)
    return file.getvalue()
