"""MLflow is a view of the store, with one run and one registered model version for each checkpoint.

The *store* holds the folders that the pipeline has built, called *artifacts*, and a *checkpoint* is the artifact of a
trained policy. It is *published* once it is complete. Its *fingerprint* is a hash of its settings and inputs, and its
*digest* is a hash of its bytes, which identifies one *build*. The *home* is the folder around the store.

The run opens when training starts. Every call can be repeated, and finishes what an interrupted one began. Only
MLflow's public API is used here, and the rest is in `mlflow_internals.py`.
"""

import json
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

# MLflow reads these when it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")  # it logs a traceback of each error that it also raises
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its default waits minutes for a dead server
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

import mlflow.artifacts
import mlflow.pyfunc
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from resources.errors import BadInput, DiskFull, is_disk_full, one_line
from resources.files import sha256_of_json
from resources.home.layout import PAGES_ROUTE, Home
from resources.runtime.addresses import HIDDEN, bypass_proxy_if_nearby, without_passwords
from resources.runtime.processes import has_died, this_process
from resources.store.artifact import Artifact
from resources.store.checkpoints import CurvePoint, with_group_prefix
from resources.store.manifest import ArtifactRef
from resources.tracking import mlflow_internals
from resources.tracking.mlflow_internals import PATH_TAG, UnsupportedMlflow
from resources.tracking.writer_lease import WriterLease

# MLflow takes no longer ones.
_MAX_PARAMETER_LENGTH = 6000
_MAX_DIGEST_LENGTH = 32

_FINGERPRINT_TAG = "craftline.fingerprint"
_INPUTS_TAG = "craftline.inputs"  # the digest of the checkpoint's inputs
_PROCESS_TAG = "craftline.process"  # the process that opened the run, to tell whether it has died
_BUILD_TAG = "craftline.build"  # only a run whose checkpoint was published has it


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
        self._uses_home_database = not os.environ.get("MLFLOW_TRACKING_URI")
        self._uri = _move_login_to_variables(home.tracking_uri)
        bypass_proxy_if_nearby(self._uri)
        self._logged_points: dict[str, set[_CurvePoint]] = {}  # by the id of each open run

        home.mlflow.mkdir(parents=True, exist_ok=True)
        # The lease keeps other machines from writing to the SQLite files meanwhile.
        self._lease = WriterLease(home) if self._uri.startswith("sqlite") else None
        # Processes race to create the database, and to create a run that neither found.
        self._lock = FileLock(home.mlflow / "lock")

        try:
            with self._lock:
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
            return f"{address.scheme}://{host}{address.path.rstrip('/')}/#/{page}"
        return f"{PAGES_ROUTE}/mlflow/{page}"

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
            if _BUILD_TAG not in self._client.get_run(run_id).data.tags:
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
        model_name: str,
        loader_module: str,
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
            if not is_finished or not self._has_file(run_id, "model", "MLmodel"):
                self._log_model(run_id, checkpoint, loader_module)
            self._register(run, checkpoint, model_name)
            if not is_finished:  # last, so that an interrupted call is taken up again
                self._client.set_terminated(run_id, end_time=_finish_milliseconds(checkpoint))
        return run_id

    def _find_or_create_run(self, training: TrackedTraining, checkpoint: Artifact) -> Run:
        """Return the run that already has this very build, or else the one that was opened for it, or a new one."""
        runs = self._runs_with(training.fingerprint)
        build_id = _build_id(checkpoint.manifest.ref)
        runs_of_build = [run for run in runs if run.data.tags.get(_BUILD_TAG) == build_id]
        opened = _run_awaiting_checkpoint(runs, training)
        if not runs_of_build:
            return opened or self._create_run(training, checkpoint.manifest.timings.started)

        if opened and opened.info.status == "RUNNING":  # a rebuild has given the same bytes
            self._client.delete_run(opened.info.run_id)
        not_deleted = [run for run in runs_of_build if run.info.lifecycle_stage != "deleted"]
        return not_deleted[0] if not_deleted else runs_of_build[0]

    def _restore(self, run: Run) -> None:
        """Undelete a run, so that a checkpoint in use gets it back with its notes, and never gets a second one."""
        self._ensure_experiment(self._client.get_experiment(run.info.experiment_id).name)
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
            _BUILD_TAG: _build_id(manifest.ref),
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

    def _log_model(self, run_id: str, checkpoint: Artifact, loader_module: str) -> None:
        """Copy a checkpoint to its run, as a pyfunc model that `loader_module` loads."""
        damage = checkpoint.damage()
        if damage:
            raise damage[0]

        with tempfile.TemporaryDirectory() as folder:
            model_folder = Path(folder) / "model"
            version = checkpoint.manifest.provenance.libraries["craftline"]
            mlflow.pyfunc.save_model(
                model_folder,
                loader_module=loader_module,
                data_path=str(checkpoint.path),
                # Craftline is installed from a path or a wheel, so pip must not look its name up.
                pip_requirements=[],
                metadata={"craftline_version": version, "fingerprint": checkpoint.manifest.fingerprint},
            )
            mlflow_internals.upload_folder(model_folder, "model", self._artifact_uri(run_id), self._uri)

    def log_evaluation(
        self, run_id: str, evaluation: Artifact, measures: Mapping[str, Any], table: str, group: str = "evaluation"
    ) -> None:
        """Attach an evaluation's `measures`, and its file `table`, to the run of the checkpoint that it measured.

        The run's first evaluation in a `group` is logged as step 0 of that group's metrics, the next as step 1, and so
        on. A tag says which evaluation each step is.
        """
        manifest = evaluation.manifest
        tag = f"{group}.{_build_id(manifest.ref)}"
        folder = f"evaluations/{manifest.fingerprint}"
        with self._lock:
            group_tags = [key for key in self._client.get_run(run_id).data.tags if key.startswith(f"{group}.")]
            is_logged = tag in group_tags
            if not is_logged or not self._has_file(run_id, folder, table):
                mlflow_internals.upload_file(
                    evaluation.verified_path(table), folder, self._artifact_uri(run_id), self._uri
                )
            if is_logged:
                return

            step = len(group_tags)
            metrics = [
                Metric(f"{group}/{name}", value, _finish_milliseconds(evaluation), step)
                for name, value in measures.items()
                if value is not None
            ]
            description = json.dumps({"step": step, **manifest.settings["evaluation"]})
            self._client.log_batch(run_id, metrics=metrics, tags=[RunTag(tag, description)])

    # --- The model registry ---

    def _register(self, run: Run, checkpoint: Artifact, name: str) -> None:
        """Register a run's model as the next version of `name`, unless it is registered already."""
        if self._client.search_model_versions(f"run_id = '{run.info.run_id}'"):
            return
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        tags = {"fingerprint": checkpoint.manifest.fingerprint, "checkpoint": checkpoint.manifest.name}
        self._client.create_model_version(name, f"{run.info.artifact_uri}/model", run.info.run_id, tags=tags)

    def registered_versions(self) -> list[RegisteredVersion]:
        """Return every model version that Craftline registered."""
        models = _all_pages(self._client.search_registered_models)
        aliased = {(model.name, str(number)) for model in models for number in model.aliases.values()}

        versions = []
        for version in _all_pages(self._client.search_model_versions):
            if "checkpoint" not in version.tags or "fingerprint" not in version.tags:
                continue  # somebody else registered it
            number = str(version.version)
            asset = version.tags["checkpoint"].partition("[")[0]
            is_pinned = (version.name, number) in aliased or not self._is_from_this_home(version.run_id)
            versions.append(RegisteredVersion(version.name, number, (asset, version.tags["fingerprint"]), is_pinned))
        return versions

    def unregister(self, models: Sequence[RegisteredVersion]) -> None:
        """Delete these versions from the registry. Their runs stay."""
        for model in models:
            self._client.delete_model_version(model.name, model.version)

    def _is_from_this_home(self, run_id: str) -> bool:
        if self._uses_home_database:
            return True
        checkpoint_path = self._client.get_run(run_id).data.tags.get(PATH_TAG, "")
        return Path(checkpoint_path).is_relative_to(self._home.root)

    # --- Runs and experiments ---

    def _search_runs(self, query: str, view: int) -> list[Run]:
        """Return the runs of any experiment that match a filter. `view` is a `ViewType`."""
        experiments = _all_pages(self._client.search_experiments, view)
        return self._client.search_runs([experiment.experiment_id for experiment in experiments], query, view)

    def _runs_with(self, fingerprint: str) -> list[Run]:
        return self._search_runs(f"tags.`{_FINGERPRINT_TAG}` = '{fingerprint}'", ViewType.ALL)

    def _create_run(self, training: TrackedTraining, start_seconds: float) -> Run:
        tags = {
            "craftline.asset": training.asset,
            "craftline.partition": training.partition,
            _FINGERPRINT_TAG: training.fingerprint,
            _INPUTS_TAG: training.inputs_digest,
            "mlflow.source.name": "craftline",
        }
        return self._client.create_run(
            self._ensure_experiment(training.experiment),
            start_time=int(start_seconds * 1000),
            tags={key: value for key, value in tags.items() if value is not None},
            run_name=training.run_name,
        )

    def _ensure_experiment(self, name: str) -> str:
        """Return the id of the MLflow experiment `name`, which is restored or created if need be."""
        experiment = self._client.get_experiment_by_name(name)
        if experiment:
            if experiment.lifecycle_stage == "deleted":
                self._client.restore_experiment(experiment.experiment_id)
            return experiment.experiment_id

        # With no server to keep them, files would go to ./mlruns, wherever the command was run.
        is_database = urlsplit(self._uri).scheme.startswith(("sqlite", "postgresql", "mysql", "mssql"))
        artifact_location = self._home.mlflow_files.as_uri() if is_database else None
        tags = {"mlflow.experimentKind": "custom_model_development"}  # opens the UI on runs, not on traces
        return self._client.create_experiment(name, artifact_location=artifact_location, tags=tags)

    def _log_settings(self, run: Run, settings: Mapping[str, Any], tags: Mapping[str, str | None]) -> None:
        """Log the settings that a run doesn't have yet as its parameters, and the tags that are not None."""
        self._client.log_batch(
            run.info.run_id,
            params=[Param(key, _as_parameter(value)) for key, value in settings.items() if key not in run.data.params],
            tags=[RunTag(key, value) for key, value in tags.items() if value is not None],
        )

    def _artifact_uri(self, run_id: str) -> str:
        return self._client.get_run(run_id).info.artifact_uri

    def _has_file(self, run_id: str, folder: str, name: str) -> bool:
        # The client's own `list_artifacts` remembers a run's folder, and so may look in the original of a copied home.
        files = mlflow.artifacts.list_artifacts(f"{self._artifact_uri(run_id)}/{folder}", tracking_uri=self._uri)
        return any(PurePosixPath(file.path).name == name for file in files)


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
        is_waiting = _BUILD_TAG not in run.data.tags and run.info.status != "FINISHED"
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
                points.append(_CurvePoint(metric, int(values["step"] or 0), value))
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
