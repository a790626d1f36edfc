"""MLflow is a view of the store, with one run and one registered model version for each checkpoint.

An experiment's *comparison* is a further run for its report, and one for each *player* that the report compares.

The *store* holds the folders that the pipeline has built, called *artifacts*, and a *checkpoint* is the artifact of a
trained policy. It is *published* once it is complete. Its *fingerprint* is a hash of its settings and inputs, and its
*digest* is a hash of its bytes, which identifies one *build*. The *home* is the folder around the store.

The run opens when training starts. Every call can be repeated, and finishes what an interrupted one began. Only
MLflow's public API is used here, and the rest is in `mlflow_internals.py`.
"""

import json
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote, urlsplit

# MLflow reads these when it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")  # it logs a traceback of each error that it also raises
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its default waits minutes for a dead server
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

import mlflow.artifacts
import mlflow.pyfunc
import numpy as np
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Experiment, InputTag, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from resources.errors import BadInput, DiskFull, is_disk_full, one_line
from resources.files import sha256_of_json
from resources.home.layout import PAGES_ROUTE, Home
from resources.runtime.addresses import HIDDEN, bypass_proxy_if_nearby, without_passwords
from resources.runtime.processes import has_died, this_process
from resources.store.artifact import Artifact
from resources.store.checkpoints import CurvePoint, with_group_prefix
from resources.store.manifest import ArtifactRef, split_step_name
from resources.tracking import mlflow_internals
from resources.tracking.home_id import id_of
from resources.tracking.mlflow_internals import (
    BUILD_TAG,
    IS_CURRENT_TAG,
    MODEL_TRAINING_VIEW,
    PATH_TAG,
    ModelAddress,
    ModelAlias,
    UnsupportedMlflow,
)
from resources.tracking.model_addresses import ModelAddresses
from resources.tracking.names import accepted_name
from resources.tracking.writer_lease import WriterLease

# MLflow takes no longer ones.
_MAX_PARAMETER_LENGTH = 6000
_MAX_TAG_LENGTH = 8000
_MAX_DIGEST_LENGTH = 32

_FINGERPRINT_TAG = "craftline.fingerprint"
_INPUTS_TAG = "craftline.inputs"  # the digest of the checkpoint's inputs
_PROCESS_TAG = "craftline.process"  # the process that opened the run, to tell whether it has died
_HOME_TAG = "craftline.home"  # the id of the run's home, unless the run is in that home's own database
_SIGNATURE_TAG = "craftline.has_signature"  # a run without it has its model logged again
_REPORT_TAG = "craftline.report"  # on each run of a comparison: the build of the report that it shows
_PLAYER_TAG = "craftline.player"  # on a player's run in a comparison
_DESCRIPTION_TAG = "mlflow.note.content"

_BUILD_ID = re.compile("[0-9a-f]+-[0-9a-f]+")


class RegisteredVersion(NamedTuple):
    """A `RegisteredVersion` is a version of a model in MLflow's registry, which stands for one checkpoint."""

    name: str
    version: str
    key: tuple[str, str]  # its checkpoint's asset and fingerprint
    is_pinned: bool  # whether `gc` must leave it, since it has an alias or comes from another home


class TrackedTraining(NamedTuple):
    """A `TrackedTraining` identifies one checkpoint's training, even before it is published, and names its run."""

    experiment: str
    run_name: str
    asset: str
    partition: str | None
    fingerprint: str
    inputs_digest: str  # a hash of the content of the artifacts that it trains on
    dagster_run_id: str | None


class TrackedModel(NamedTuple):
    """A `TrackedModel` says how a checkpoint is registered."""

    name: str  # for a checkpoint that has no address yet
    loader_module: str
    input_widths: Mapping[str, int]  # by the input's name
    output_width: int


class TrackedEvaluation(NamedTuple):
    """A `TrackedEvaluation` is what a checkpoint's run is told of one evaluation."""

    artifact: Artifact
    measures: Mapping[str, Any]
    table: str  # the name of its file of episodes
    group: str  # of metrics, such as `evaluation`
    settings_hash: str  # which is equal for evaluations that can be compared
    planned_by: str | None  # the experiment, or None if it was asked for by hand


class ComparisonRun(NamedTuple):
    """A `ComparisonRun` is the content of one run of a comparison."""

    name: str
    metrics: Mapping[str, float]
    settings: Mapping[str, Any]
    tags: Mapping[str, str | None]
    description: str  # in Markdown


class CheckpointPages(NamedTuple):
    """`CheckpointPages` says where in MLflow a checkpoint is."""

    run_page: str  # a link that works within MLflow's UI
    model_address: str | None


class _CurvePoint(NamedTuple):
    metric: str
    step: int
    value: float


class Tracker:
    """A `Tracker` tells MLflow about checkpoints and their evaluations.

    It writes to `MLFLOW_TRACKING_URI` if that is set, and otherwise to a SQLite database in the home.
    """

    def __init__(self, home: Home) -> None:
        mlflow_internals.require_upload_functions()
        self._home = home
        self._uses_home_database = _is_home_database(home.tracking_uri, home)
        self._uri = _move_login_to_variables(home.tracking_uri)
        self._addresses = ModelAddresses(home)  # of the home's database only, since a server keeps its own
        bypass_proxy_if_nearby(self._uri)
        self._logged_points: dict[str, set[_CurvePoint]] = {}  # by the id of each open run

        home.mlflow.mkdir(parents=True, exist_ok=True)
        # The lease keeps other machines from writing to the SQLite files meanwhile.
        self._lease = WriterLease(home) if self._uri.startswith("sqlite") else None
        # Processes race to create the database, and to create a run that neither found.
        self._lock = FileLock(home.mlflow / "lock")

        try:
            with self._lock:
                self._home_id = id_of(home)
                self._client = self._connect()
                self.close_abandoned_runs()
        except UnsupportedMlflow:
            raise
        except Exception as error:  # MLflow passes on errors from SQLAlchemy and from HTTP
            if is_disk_full(error):
                raise DiskFull from error
            # The cause is dropped, since its traceback, which Dagster would keep, may have a database's password.
            raise _connection_error(error, self._uri) from None

    def _connect(self) -> MlflowClient:
        if self._uses_home_database:
            _create_database(self._home.mlflow_database)
        client = MlflowClient(self._uri, registry_uri=self._uri)
        client.search_experiments(max_results=1)  # so that a dead server or a damaged database fails now
        if self._uses_home_database:
            mlflow_internals.require_tables(self._home)
            mlflow_internals.follow_move(self._home)
            self._addresses.add_from_database()
        return client

    def close(self) -> None:
        """Let another machine write to the home's database."""
        if self._lease:
            self._lease.close()

    def link(self, run_id: str) -> str:
        """Return the address of a run's page.

        Without a tracking server, it leads through `craftline ui`, which alone knows the port of the home's MLflow.
        """
        address = urlsplit(self._uri)
        page = f"experiments/{self._client.get_run(run_id).info.experiment_id}/runs/{run_id}"
        if address.scheme in ("http", "https"):
            host = address.netloc.rpartition("@")[2]
            return f"{address.scheme}://{host}{address.path.rstrip('/')}/#/{page}?{MODEL_TRAINING_VIEW}"
        return f"{PAGES_ROUTE}/mlflow/{page}"

    def runs_page(self, experiments: Sequence[str]) -> str:
        """Return the end of a link, from its `#`, that opens on these experiments' runs, even before they have any."""
        with self._lock:
            ids = [self._ensure_experiment(name) for name in experiments]
        if len(ids) == 1:
            return f"#/experiments/{ids[0]}/runs?{MODEL_TRAINING_VIEW}"
        return (
            f"#/compare-experiments/s?experiments={quote(json.dumps(ids, separators=(',', ':')))}&{MODEL_TRAINING_VIEW}"
        )

    # --- While a checkpoint is trained ---

    def open_run(self, training: TrackedTraining, settings: Mapping[str, Any]) -> str:
        """Mark a training's run as running, and return its id. Training that was cut short gets the run that it had."""
        with self._lock:
            run = _run_awaiting_checkpoint(self._runs_with(training.fingerprint), training)
            if run is None:
                run = self._create_run(training, time.time())
            self._client.update_run(run.info.run_id, status="RUNNING")
            self._log_settings(run, settings, {_PROCESS_TAG: this_process(), "dagster.run_id": training.dagster_run_id})
        return run.info.run_id

    def log_curves(self, run_id: str, curves: Sequence[CurvePoint], milliseconds: int | None = None) -> None:
        """Add points to a run's learning curves, stamped with the time `milliseconds`, or else with the present.

        Points that the run has are left out, so a resumed step may give them again.
        """
        if run_id not in self._logged_points:
            self._logged_points[run_id] = self._read_points(run_id)
        new_points = [point for point in _distinct_points(curves) if point not in self._logged_points[run_id]]

        timestamp = milliseconds or int(time.time() * 1000)
        metrics = [Metric(point.metric, point.value, timestamp, point.step) for point in new_points]
        self._client.log_batch(run_id, metrics=metrics)
        self._logged_points[run_id].update(new_points)

    def _read_points(self, run_id: str) -> set[_CurvePoint]:
        points = set()
        for name in self._client.get_run(run_id).data.metrics:
            for metric in self._client.get_metric_history(run_id, name):
                points.add(_CurvePoint(metric.key, metric.step, metric.value))
        return points

    def end_run(self, run_id: str, status: Literal["FINISHED", "FAILED", "KILLED"]) -> None:
        """End the run of a training that gave no checkpoint, unless another command has published one meanwhile."""
        with self._lock:
            self._logged_points.pop(run_id, None)
            if BUILD_TAG not in self._client.get_run(run_id).data.tags:
                self._client.set_terminated(run_id, status)

    def close_abandoned_runs(self) -> None:
        """Mark as killed each open run whose process has died, since a killed command can't do so itself."""
        query = f"attributes.status = 'RUNNING' and tags.`{_PROCESS_TAG}` != ''"
        for run in self._search_runs(query, ViewType.ACTIVE_ONLY):
            if has_died(run.data.tags[_PROCESS_TAG]):
                self.end_run(run.info.run_id, "KILLED")

    # --- Once a checkpoint is published ---

    def log_checkpoint(
        self,
        training: TrackedTraining,
        checkpoint: Artifact,
        *,
        settings: Callable[[], Mapping[str, Any]],
        curves: Sequence[CurvePoint],
        model: TrackedModel,
    ) -> str:
        """Give a checkpoint a finished run and a registered model, as far as it lacks them. Return the run's id.

        A checkpoint that experiments share keeps its one run. `settings` is called only if the run is not finished.
        """
        with self._lock:
            run = self._find_or_create_run(training, checkpoint)
            run_id: str = run.info.run_id
            if run.info.lifecycle_stage == "deleted":
                self._restore(run)

            is_finished = run.info.status == "FINISHED"
            if not is_finished:
                self._log_training(run, checkpoint, settings(), curves)
            if _SIGNATURE_TAG not in run.data.tags or not self._has_file(run_id, "model", "MLmodel"):
                self._log_model(run_id, checkpoint, model)
            self._register(run, checkpoint, model.name, training.experiment)
            if not is_finished:  # last, so that an interrupted call is taken up again
                self._client.set_terminated(run_id, end_time=_finish_milliseconds(checkpoint))
        return run_id

    def _find_or_create_run(self, training: TrackedTraining, checkpoint: Artifact) -> Run:
        """Return the run that already has this very build, or else the one that was opened for it, or a new one."""
        runs = self._runs_with(training.fingerprint)
        build_id = _build_id(checkpoint.manifest.ref)
        runs_of_build = [run for run in runs if run.data.tags.get(BUILD_TAG) == build_id]
        opened = _run_awaiting_checkpoint(runs, training)
        if not runs_of_build:
            return opened or self._create_run(training, checkpoint.manifest.timings.started)

        if opened and opened.info.status == "RUNNING":  # a rebuild has given the same bytes
            self._client.delete_run(opened.info.run_id)
        not_deleted = [run for run in runs_of_build if run.info.lifecycle_stage != "deleted"]
        return not_deleted[0] if not_deleted else runs_of_build[0]

    def _restore(self, run: Run) -> None:
        """Undelete a run, so that a checkpoint in use gets it back with its notes, and never gets a second one."""
        if self._client.get_experiment(run.info.experiment_id).lifecycle_stage == "deleted":
            self._client.restore_experiment(run.info.experiment_id)
        # Restoring its experiment may have restored the run too.
        if self._client.get_run(run.info.run_id).info.lifecycle_stage == "deleted":
            self._client.restore_run(run.info.run_id)

    def _log_training(
        self, run: Run, checkpoint: Artifact, settings: Mapping[str, Any], curves: Sequence[CurvePoint]
    ) -> None:
        """Log a checkpoint's settings, provenance, learning curves and inputs."""
        manifest = checkpoint.manifest
        run_id = run.info.run_id
        tags = {
            BUILD_TAG: _build_id(manifest.ref),
            "craftline.digest": manifest.digest,
            PATH_TAG: str(checkpoint.path),
            "dagster.run_id": manifest.provenance.dagster_run_id,
            "slurm.job_id": manifest.provenance.slurm_job_id,
            "mlflow.source.git.commit": manifest.provenance.git_commit,
        }
        self._log_settings(run, settings, tags)

        self.log_curves(run_id, curves, _finish_milliseconds(checkpoint))
        del self._logged_points[run_id]

        if manifest.inputs:
            self._client.log_inputs(run_id, [self._as_dataset(ref) for ref in manifest.inputs])

    def _as_dataset(self, ref: ArtifactRef) -> DatasetInput:
        source = json.dumps({"uri": str(self._home.store.path(ref.asset, ref.fingerprint))})
        dataset = Dataset(ref.name, ref.digest[:_MAX_DIGEST_LENGTH], "local", source)
        tags = {"mlflow.data.context": "training", "fingerprint": ref.fingerprint, "digest": ref.digest}
        return DatasetInput(dataset, [InputTag(key, value) for key, value in tags.items()])

    def _log_model(self, run_id: str, checkpoint: Artifact, model: TrackedModel) -> None:
        """Copy a checkpoint to its run, as a pyfunc model."""
        damage = checkpoint.damage()
        if damage:
            raise damage[0]

        with tempfile.TemporaryDirectory() as folder:
            model_folder = Path(folder) / "model"
            version = checkpoint.manifest.provenance.libraries.get("craftline")  # a bare checkout has none
            mlflow.pyfunc.save_model(
                model_folder,
                loader_module=model.loader_module,
                # The argument `signature` would warn of a missing example, and an example would load the policy.
                mlflow_model=Model(signature=_signature_of(model)),
                data_path=str(checkpoint.path),
                # Craftline is installed from a path or a wheel, so pip must not look its name up.
                pip_requirements=[],
                metadata={"craftline_version": version, "fingerprint": checkpoint.manifest.fingerprint},
            )
            mlflow_internals.upload_folder(model_folder, "model", self._artifact_uri(run_id), self._uri)
        self._client.set_tag(run_id, _SIGNATURE_TAG, "true")

    def log_evaluation(self, run_id: str, evaluation: TrackedEvaluation) -> None:
        """Attach an evaluation's measures and its episodes to the run of the checkpoint that it measured.

        A group such as `evaluation` ends with what the run's own experiment last planned, so that the runs of one
        experiment can be ranked by it. No other evaluation displaces that: it goes to a group that is named for its
        settings. Each is the next step of its group's metrics, and a tag says which evaluation each step is.
        """
        artifact = evaluation.artifact
        build_id = _build_id(artifact.manifest.ref)
        folder = f"evaluations/{artifact.manifest.fingerprint}"
        with self._lock:
            run = self._client.get_run(run_id)
            is_attached = any(key.endswith(build_id) for key in run.data.tags)
            if not is_attached or not self._has_file(run_id, folder, evaluation.table):
                table = artifact.verified_path(evaluation.table)
                mlflow_internals.upload_file(table, folder, run.info.artifact_uri, self._uri)

            group = evaluation.group
            steps = _evaluation_steps(run, group)
            must_be_last = evaluation.planned_by == self._experiment_name_of(run)
            if steps and build_id not in steps and not must_be_last:
                group = f"{group}-{evaluation.settings_hash}"
                steps = _evaluation_steps(run, group)

            last_step = max(steps.values(), default=-1)
            if build_id in steps and (steps[build_id] == last_step or not must_be_last):
                return

            step = last_step + 1
            metrics = [
                Metric(accepted_name(f"{group}/{name}"), value, _finish_milliseconds(artifact), step)
                for name, value in evaluation.measures.items()
                if value is not None
            ]
            description = json.dumps({"step": step, **artifact.manifest.settings["evaluation"]})
            tag = RunTag(f"{accepted_name(group)}.{build_id}", description)
            self._client.log_batch(run_id, metrics=metrics, tags=[tag])

    # --- An experiment's comparison ---

    def log_comparison(
        self, experiment: str, report: Artifact, overall: ComparisonRun, players: Mapping[str, ComparisonRun]
    ) -> str:
        """Make a report the experiment's comparison, and return the id of the report's own run.

        The players' runs of any other report are deleted, so that no table mixes two reports. That report's own run
        stays, and its players come back if the experiment returns to it.
        """
        build_id = _build_id(report.manifest.ref)
        with self._lock:
            experiment_id = self._ensure_experiment(experiment)
            for run in self._search_runs(f"tags.`{_REPORT_TAG}` != '{build_id}'", ViewType.ACTIVE_ONLY, experiment_id):
                if _PLAYER_TAG in run.data.tags:
                    self._client.delete_run(run.info.run_id)
                elif run.data.tags.get(IS_CURRENT_TAG) == "true":
                    self._client.set_tag(run.info.run_id, IS_CURRENT_TAG, "false")

            existing = self._search_runs(f"tags.`{_REPORT_TAG}` = '{build_id}'", ViewType.ALL, experiment_id)
            by_player = {run.data.tags.get(_PLAYER_TAG): run for run in existing}
            # The UI lists the newest run first, so a millisecond each puts them in the report's order.
            start = _finish_milliseconds(report)
            for place, (player, content) in enumerate(players.items(), start=1):
                tags = {_REPORT_TAG: build_id, _PLAYER_TAG: player}
                run = by_player.get(player) or self._new_run(experiment_id, content.name, start - place, tags)
                self._finish_comparison_run(run, content)

            run = by_player.get(None) or self._new_run(experiment_id, overall.name, start, {_REPORT_TAG: build_id})
            self._finish_comparison_run(run, overall)
            self._log_settings(run, {}, {IS_CURRENT_TAG: "true", PATH_TAG: str(report.path)})
        return run.info.run_id

    def _finish_comparison_run(self, run: Run, content: ComparisonRun) -> None:
        if run.info.lifecycle_stage == "deleted":
            self._restore(run)
        if run.info.status == "FINISHED":
            return
        start = run.info.start_time
        self._log_settings(run, content.settings, {**content.tags, _DESCRIPTION_TAG: content.description})
        metrics = [Metric(accepted_name(name), value, start, 0) for name, value in content.metrics.items()]
        self._client.log_batch(run.info.run_id, metrics=metrics)
        self._client.set_terminated(run.info.run_id, end_time=start)

    def pages_of(self, checkpoint: ArtifactRef) -> CheckpointPages | None:
        """Return where a checkpoint is, in whichever experiment has its run. Return None if it has no run."""
        runs = self._search_runs(f"tags.`{BUILD_TAG}` = '{_build_id(checkpoint)}'", ViewType.ACTIVE_ONLY)
        if not runs:
            return None
        info = runs[0].info
        versions = self._client.search_model_versions(f"run_id = '{info.run_id}'")
        address = f"models:/{versions[0].name}/{versions[0].version}" if versions else None
        return CheckpointPages(f"#/experiments/{info.experiment_id}/runs/{info.run_id}?{MODEL_TRAINING_VIEW}", address)

    # --- The model registry ---

    def first_experiment_of(self, checkpoint: ArtifactRef) -> str | None:
        """Return the experiment under which the home's database has ever registered a checkpoint, if it has."""
        addresses = self._earlier_addresses(checkpoint)
        return addresses[0].experiment if addresses else None

    def _earlier_addresses(self, checkpoint: ArtifactRef) -> list[ModelAddress]:
        return self._addresses.of_build(_build_id(checkpoint)) if self._uses_home_database else []

    def _register(self, run: Run, checkpoint: Artifact, name: str, experiment: str) -> None:
        """Register a run's model, unless it is already: at any address that it has had, or as `name`'s next version."""
        run_id = run.info.run_id
        if self._client.search_model_versions(f"run_id = '{run_id}'"):
            return
        manifest = checkpoint.manifest
        source = f"{run.info.artifact_uri}/model"
        tags = {"fingerprint": manifest.fingerprint, "checkpoint": manifest.name}

        is_restored = False
        for address in self._earlier_addresses(manifest.ref):
            self._ensure_model(address.name)
            is_restored |= mlflow_internals.restore_version(self._home, address, source, run_id, tags)
        if is_restored:
            return

        self._ensure_model(name)
        version = self._client.create_model_version(name, source, run_id, tags=tags)
        if self._uses_home_database:
            self._addresses.add(ModelAddress(name, int(version.version), _build_id(manifest.ref), experiment))

    def _ensure_model(self, name: str) -> None:
        """Create a registered model if need be, and keep its new versions from the numbers that it has had before."""
        with _tolerating("RESOURCE_ALREADY_EXISTS"):
            self._client.create_registered_model(name)
        highest = self._addresses.highest_version(name) if self._uses_home_database else 0
        if highest:
            mlflow_internals.reserve_versions(self._home, name, highest)

    def restore_aliases(self, aliases: Sequence[ModelAlias]) -> None:
        """Set the aliases that an earlier database of the home had, as far as their versions are registered again."""
        if not self._uses_home_database:
            return
        registered = {(version.name, int(version.version)) for version in self.registered_versions()}
        for name, alias, version in aliases:
            if (name, version) in registered:
                self._client.set_registered_model_alias(name, alias, str(version))

    def registered_versions(self) -> list[RegisteredVersion]:
        """Return every model version that Craftline registered."""
        models = _all_pages(self._client.search_registered_models)
        aliased = {(model.name, str(number)) for model in models for number in model.aliases.values()}

        versions = []
        for version in _all_pages(self._client.search_model_versions):
            if "checkpoint" not in version.tags or "fingerprint" not in version.tags:
                continue  # somebody else registered it
            number = str(version.version)
            asset, _ = split_step_name(version.tags["checkpoint"])
            is_from_this_home = self._uses_home_database or self._is_ours(self._client.get_run(version.run_id))
            is_pinned = (version.name, number) in aliased or not is_from_this_home
            versions.append(RegisteredVersion(version.name, number, (asset, version.tags["fingerprint"]), is_pinned))
        return versions

    def unregister(self, models: Sequence[RegisteredVersion]) -> None:
        """Delete these versions from the registry. Their runs stay."""
        for model in models:
            self._client.delete_model_version(model.name, model.version)

    # --- Runs and experiments ---

    def _is_ours(self, run: Run) -> bool:
        """Tell whether a run is this home's. On a server, those of other homes are never changed or reused."""
        tags = run.data.tags
        if _HOME_TAG in tags:
            return tags[_HOME_TAG] == self._home_id
        if self._uses_home_database:
            return True
        return Path(tags.get(PATH_TAG, "")).is_relative_to(self._home.root)  # an earlier release made it

    def _search_runs(self, query: str, view: int, experiment_id: str | None = None) -> list[Run]:
        """Return this home's runs that match a filter, in one experiment or in all. `view` is a `ViewType`."""
        if experiment_id:
            ids = [experiment_id]
        else:
            ids = [experiment.experiment_id for experiment in _all_pages(self._client.search_experiments, view)]
        return [run for run in _all_pages(self._client.search_runs, ids, query, view) if self._is_ours(run)]

    def _runs_with(self, fingerprint: str) -> list[Run]:
        return self._search_runs(f"tags.`{_FINGERPRINT_TAG}` = '{fingerprint}'", ViewType.ALL)

    def _create_run(self, training: TrackedTraining, start_seconds: float) -> Run:
        tags = {
            "craftline.asset": training.asset,
            "craftline.partition": training.partition,
            _FINGERPRINT_TAG: training.fingerprint,
            _INPUTS_TAG: training.inputs_digest,
        }
        experiment_id = self._ensure_experiment(training.experiment)
        return self._new_run(experiment_id, training.run_name, int(start_seconds * 1000), tags)

    def _new_run(self, experiment_id: str, name: str, start_milliseconds: int, tags: Mapping[str, str | None]) -> Run:
        home_id = None if self._uses_home_database else self._home_id  # a copy of a home owns its copied runs
        tags = {**tags, _HOME_TAG: home_id, "mlflow.source.name": "craftline"}
        present_tags = {key: value for key, value in tags.items() if value is not None}
        return self._client.create_run(experiment_id, start_time=start_milliseconds, tags=present_tags, run_name=name)

    def _ensure_experiment(self, name: str) -> str:
        """Return the id of the MLflow experiment for `name`, which is restored or created if need be."""
        experiment = self._find_or_create_experiment(name)
        if self._keeps_files_in_another_home(experiment):
            experiment = self._find_or_create_experiment(f"{name} {self._home_id}")
        if experiment.lifecycle_stage == "deleted":
            self._client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id

    def _find_or_create_experiment(self, name: str) -> Experiment:
        experiment = self._client.get_experiment_by_name(name)
        if experiment:
            return experiment

        # With no server to keep them, files would go to ./mlruns, wherever the command was run.
        is_database = urlsplit(self._uri).scheme.startswith(("sqlite", "postgresql", "mysql", "mssql"))
        artifact_location = self._home.mlflow_files.as_uri() if is_database else None
        tags = {"mlflow.experimentKind": "custom_model_development"}  # opens the UI on runs, not on traces
        with _tolerating("RESOURCE_ALREADY_EXISTS"):  # another home may be just ahead
            self._client.create_experiment(name, artifact_location=artifact_location, tags=tags)
        experiment = self._client.get_experiment_by_name(name)
        assert experiment
        return experiment

    def _keeps_files_in_another_home(self, experiment: Experiment) -> bool:
        """Homes may share a database with no server. An experiment's files then lie in the home that created it."""
        location = experiment.artifact_location or ""
        is_in_a_home = location.startswith("file:") and location.endswith(mlflow_internals.FILES_IN_A_HOME)
        return is_in_a_home and not self._uses_home_database and location != self._home.mlflow_files.as_uri()

    def _experiment_name_of(self, run: Run) -> str:
        return self._client.get_experiment(run.info.experiment_id).name.removesuffix(f" {self._home_id}")

    def _log_settings(self, run: Run, settings: Mapping[str, Any], tags: Mapping[str, str | None]) -> None:
        """Log the settings that a run doesn't have yet as its parameters, and the tags that are not None."""
        parameters = [Param(accepted_name(key), _as_parameter(value)) for key, value in settings.items()]
        self._client.log_batch(
            run.info.run_id,
            params=[parameter for parameter in parameters if parameter.key not in run.data.params],
            tags=[RunTag(key, value[:_MAX_TAG_LENGTH]) for key, value in tags.items() if value is not None],
        )

    def _artifact_uri(self, run_id: str) -> str:
        return self._client.get_run(run_id).info.artifact_uri

    def _has_file(self, run_id: str, folder: str, name: str) -> bool:
        # The client's own `list_artifacts` remembers a run's folder, and so may look in the original of a copied home.
        files = mlflow.artifacts.list_artifacts(f"{self._artifact_uri(run_id)}/{folder}", tracking_uri=self._uri)
        return any(PurePosixPath(file.path).name == name for file in files)


def _is_home_database(uri: str, home: Home) -> bool:
    """Tell whether an address is the home's own database, however it is spelt. `set_tracking_uri` may have named it."""
    if not uri.startswith("sqlite:///"):
        return False
    return Path(uri.removeprefix("sqlite:///")).resolve() == home.mlflow_database.resolve()


@contextmanager
def _tolerating(error_code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise


def _signature_of(model: TrackedModel) -> ModelSignature:
    float32 = np.dtype(np.float32)
    inputs = Schema([TensorSpec(float32, (-1, width), name) for name, width in model.input_widths.items()])
    signature = ModelSignature(inputs, Schema([TensorSpec(float32, (-1, model.output_width))]))
    mlflow_internals.leave_checks_to_the_model(signature)
    return signature


def _evaluation_steps(run: Run, group: str) -> dict[str, int]:
    """Return the step of each evaluation in a group of a run's metrics, by the evaluation's build."""
    steps = {}
    for key, description in run.data.tags.items():
        tagged_group, _, build_id = key.rpartition(".")
        if tagged_group == accepted_name(group) and _BUILD_ID.fullmatch(build_id):
            steps[build_id] = json.loads(description)["step"]
    return steps


def _move_login_to_variables(uri: str) -> str:
    """Return a server's address without its login, which goes to MLflow's environment variables instead.

    MLflow quotes the address in its errors.
    """
    address = urlsplit(uri)
    if address.scheme not in ("http", "https") or not address.username or not address.password:
        return uri
    os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(address.username)
    os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(address.password)
    return address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()


def _connection_error(error: Exception, uri: str) -> BadInput:
    cause = without_passwords(one_line(error))
    password = urlsplit(uri).password
    if password:
        cause = cause.replace(password, HIDDEN)
    return BadInput(
        f"MLflow can't be used ({cause}). Check MLFLOW_TRACKING_URI, or unset it to use the home. "
        "If the home's database is damaged, run `craftline reindex --fresh`.",
        field="MLFLOW_TRACKING_URI",
    )


def _create_database(database: Path) -> None:
    """Create MLflow's database if there is none.

    It is made under another name and then renamed, since MLflow can never open one whose creation was cut short.
    """
    if database.exists():
        return
    for leftover in database.parent.glob(".unfinished-*"):
        leftover.unlink()
    unfinished = database.with_name(f".unfinished-{uuid.uuid4().hex}.db")
    MlflowClient(f"sqlite:///{unfinished}")  # a client creates the tables
    unfinished.rename(database)


def _run_awaiting_checkpoint(runs: Sequence[Run], training: TrackedTraining) -> Run | None:
    """Return the run that was opened for this training and has no checkpoint yet, if there is one."""
    for run in runs:
        is_waiting = BUILD_TAG not in run.data.tags and run.info.status != "FINISHED"
        has_same_inputs = run.data.tags.get(_INPUTS_TAG) == training.inputs_digest
        if is_waiting and has_same_inputs and run.info.lifecycle_stage == "active":
            return run
    return None


def _distinct_points(curves: Sequence[CurvePoint]) -> list[_CurvePoint]:
    """Split rows of a step and its metrics into one point for each value, without repeats."""
    points = []
    for row in curves:
        values = with_group_prefix(row)
        for metric, value in values.items():
            if metric != "step" and value is not None:
                points.append(_CurvePoint(accepted_name(metric), int(values["step"] or 0), float(value)))
    return list(dict.fromkeys(points))


def _all_pages(search: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call one of the client's `search_` methods until it has given all its pages, and return their items."""
    page = search(*arguments, page_token=None)
    items = list(page)
    while page.token:
        page = search(*arguments, page_token=page.token)
        items += page
    return items


def _build_id(ref: ArtifactRef) -> str:
    """Name one build of an artifact. Two builds with one fingerprint may have other bytes."""
    return f"{ref.fingerprint}-{ref.digest[:16]}"


def _finish_milliseconds(artifact: Artifact) -> int:
    timings = artifact.manifest.timings
    return int((timings.started + timings.seconds) * 1000)


def _as_parameter(value: Any) -> str:
    """Return a value as text. One that is too long for MLflow, such as a template, becomes its hash and its start."""
    text = str(value)
    if len(text) <= _MAX_PARAMETER_LENGTH:
        return text
    return f"sha256:{sha256_of_json(text)} {text[:1000]}…"
