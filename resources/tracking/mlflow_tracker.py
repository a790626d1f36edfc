"""MLflow, as a view of the store: one run and one registered version for each checkpoint.

The run opens when training starts. Every call can be repeated, and finishes what an interrupted one began.
"""

import json
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

# MLflow reads these when it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its default waits minutes for a dead server
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

import mlflow.pyfunc
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from resources.errors import BadInput, DiskFull, is_disk_full, one_line
from resources.files import sha256_of_json
from resources.home.layout import PAGES, Home
from resources.runtime.addresses import HIDDEN, bypass_proxy_if_nearby, without_passwords
from resources.runtime.processes import has_died, this_process
from resources.store.artifact import Artifact
from resources.store.checkpoints import Point, in_group
from resources.store.manifest import ArtifactRef
from resources.tracking.mlflow_internals import follow_move
from resources.tracking.writer_lease import WriterLease

MAX_PARAMETER_LENGTH = 6000
DIGEST_LENGTH = 32  # MLflow's column holds no more
_BUILD_TAG = "craftline.build"  # only a run whose checkpoint was published has it
_FINGERPRINT_TAG, _INPUTS_TAG, _PROCESS_TAG = "craftline.fingerprint", "craftline.inputs", "craftline.process"


class Registered(NamedTuple):
    name: str
    version: str
    key: tuple[str, str]  # its checkpoint's asset and fingerprint
    is_pinned: bool  # by an alias, or by coming from another home


class Training(NamedTuple):
    """A checkpoint that is on its way."""

    experiment: str
    run_name: str
    asset: str
    partition: str | None
    fingerprint: str
    inputs: str  # their digest
    dagster_run_id: str | None


class Tracker:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._uri = _move_login_to_variables(home.tracking_uri)
        bypass_proxy_if_nearby(self._uri)
        self._points: dict[str, set[tuple[str, int, float]]] = {}  # what each open run has
        home.mlflow.mkdir(parents=True, exist_ok=True)
        is_own = not os.environ.get("MLFLOW_TRACKING_URI")
        self._lease = WriterLease(home) if self._uri.startswith("sqlite") else None
        # Processes race to create the database, and to create a run that neither found.
        self._lock = FileLock(home.mlflow / "lock")
        try:
            with self._lock:
                if is_own:
                    _create_whole(home.mlflow_database)
                self._client = MlflowClient(self._uri, registry_uri=self._uri)
                self._client.search_experiments(max_results=1)
                if is_own:
                    follow_move(home)
                self.close_abandoned_runs()
        except Exception as error:  # MLflow passes on errors from SQLAlchemy and from HTTP
            if is_disk_full(error):
                raise DiskFull from error
            password = urlsplit(self._uri).password
            cause = without_passwords(one_line(error))
            if password:
                cause = cause.replace(password, HIDDEN)
            raise BadInput(
                f"MLflow can't be used ({cause}). Check MLFLOW_TRACKING_URI, or unset it to use the home. "
                "If the home's database is damaged, run `craftline reindex --fresh`.",
                field="MLFLOW_TRACKING_URI",
            ) from None  # its traceback, which Dagster would keep, may have a database's password

    def close(self) -> None:
        if self._lease:
            self._lease.close()

    def open_run(self, training: Training, settings: Mapping[str, Any]) -> str:
        """Returns its id. Training that was cut short gets the run that it had."""
        with self._lock:
            run = _unpublished(self._runs_of(training.fingerprint), training) or self._create_run(training, time.time())
            self._client.update_run(run.info.run_id, status="RUNNING")
            self._log_settings(run, settings, {_PROCESS_TAG: this_process(), "dagster.run_id": training.dagster_run_id})
        return run.info.run_id

    def log_curves(self, run_id: str, curves: Sequence[Point], milliseconds: int | None = None) -> None:
        """Points that the run has are left out, so a resumed step may give them again."""
        if run_id not in self._points:
            histories = (
                self._client.get_metric_history(run_id, key) for key in self._client.get_run(run_id).data.metrics
            )
            self._points[run_id] = {(old.key, old.step, old.value) for history in histories for old in history}
        new = [
            (name, int(point["step"] or 0), value)
            for point in map(in_group, curves)
            for name, value in point.items()
            if name != "step" and value is not None
        ]
        new = [point for point in dict.fromkeys(new) if point not in self._points[run_id]]
        when = milliseconds or int(time.time() * 1000)
        self._client.log_batch(run_id, metrics=[Metric(name, value, when, step) for name, step, value in new])
        self._points[run_id].update(new)

    def end_run(self, run_id: str, status: Literal["FINISHED", "FAILED", "KILLED"]) -> None:
        """For training that ended with no checkpoint."""
        with self._lock:
            self._points.pop(run_id, None)
            if _BUILD_TAG not in self._client.get_run(run_id).data.tags:  # unless another command got it done
                self._client.set_terminated(run_id, status)

    def close_abandoned_runs(self) -> None:
        """A killed command can't mark its own."""
        for run in self._search(f"attributes.status = 'RUNNING' and tags.`{_PROCESS_TAG}` != ''", ViewType.ACTIVE_ONLY):
            if has_died(run.data.tags[_PROCESS_TAG]):
                self.end_run(run.info.run_id, "KILLED")

    def log_checkpoint(
        self,
        training: Training,
        checkpoint: Artifact,
        *,
        settings: Callable[[], Mapping[str, Any]],
        curves: Sequence[Point],
        model_name: str,
        loader_module: str,
    ) -> str:
        """Returns the run's id. A checkpoint that experiments share keeps its one run."""
        with self._lock:
            run = self._run_for(training, checkpoint)
            run_id: str = run.info.run_id
            if run.info.lifecycle_stage == "deleted":
                self._restore(run)
            if not (is_finished := run.info.status == "FINISHED"):
                self._log_training(run, checkpoint, settings(), curves)
            if not is_finished or not self._has_file(run_id, "model/MLmodel"):
                self._log_model(run_id, checkpoint, loader_module)
            self._register(run, checkpoint, model_name)
            if not is_finished:
                self._client.set_terminated(run_id, end_time=_finished_at(checkpoint))
        return run_id

    def log_evaluation(
        self, run_id: str, evaluation: Artifact, measures: Mapping[str, Any], table: str, group: str = "evaluation"
    ) -> None:
        """Attach results to the run of the checkpoint that they measured. Its nth evaluation in a `group` is step n."""
        manifest = evaluation.manifest
        with self._lock:
            tags = [tag for tag in self._client.get_run(run_id).data.tags if tag.startswith(f"{group}.")]
            tag, folder = f"{group}.{_build_id(manifest.ref)}", f"evaluations/{manifest.fingerprint}"
            if tag not in tags or not self._has_file(run_id, f"{folder}/{table}"):
                self._files(run_id).log_artifact(str(evaluation.verified_path(table)), folder)
            if tag in tags:
                return
            metrics = [
                Metric(f"{group}/{name}", value, _finished_at(evaluation), len(tags))
                for name, value in measures.items()
                if value is not None
            ]
            about = json.dumps({"step": len(tags), **manifest.settings["evaluation"]})
            self._client.log_batch(run_id, metrics=metrics, tags=[RunTag(tag, about)])

    def registered(self) -> list[Registered]:
        """Every model version that Craftline registered."""
        models = _all_pages(lambda token: self._client.search_registered_models(page_token=token))
        aliased = {(model.name, str(version)) for model in models for version in model.aliases.values()}
        found = []
        for version in _all_pages(lambda token: self._client.search_model_versions(page_token=token)):
            if {"checkpoint", "fingerprint"} <= version.tags.keys():
                key = (version.tags["checkpoint"].partition("[")[0], version.tags["fingerprint"])
                is_pinned = (version.name, str(version.version)) in aliased or not self._is_from_here(version.run_id)
                found.append(Registered(version.name, str(version.version), key, is_pinned))
        return found

    def unregister(self, models: Sequence[Registered]) -> None:
        for model in models:
            self._client.delete_model_version(model.name, model.version)

    def _is_from_here(self, run_id: str) -> bool:
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            return True
        return Path(self._client.get_run(run_id).data.tags.get("craftline.path", "")).is_relative_to(self._home.root)

    def link(self, run_id: str) -> str:
        """To a tracking server, or else through `craftline ui`, which alone knows the port of the home's MLflow."""
        address = urlsplit(self._uri)
        page = f"experiments/{self._client.get_run(run_id).info.experiment_id}/runs/{run_id}"
        if address.scheme in ("http", "https"):
            return f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path.rstrip('/')}/#/{page}"
        return f"{PAGES}/mlflow/{page}"

    def _search(self, query: str, view: int) -> list[Run]:
        pages = _all_pages(lambda token: self._client.search_experiments(view, page_token=token))
        return self._client.search_runs([experiment.experiment_id for experiment in pages], query, view)

    def _runs_of(self, fingerprint: str) -> list[Run]:
        return self._search(f"tags.`{_FINGERPRINT_TAG}` = '{fingerprint}'", ViewType.ALL)

    def _run_for(self, training: Training, checkpoint: Artifact) -> Run:
        runs = self._runs_of(training.fingerprint)
        own = [run for run in runs if run.data.tags.get(_BUILD_TAG) == _build_id(checkpoint.manifest.ref)]
        opened = _unpublished(runs, training)
        if own and opened and opened.info.status == "RUNNING":  # a rebuild has given the same bytes
            self._client.delete_run(opened.info.run_id)
        run = min(own, key=lambda run: run.info.lifecycle_stage == "deleted", default=opened)
        return run or self._create_run(training, checkpoint.manifest.timings.started)

    def _restore(self, run: Run) -> None:
        """A checkpoint that is in use gets its run back, with its notes, and never a second one."""
        self._experiment_id(self._client.get_experiment(run.info.experiment_id).name)
        if self._client.get_run(run.info.run_id).info.lifecycle_stage == "deleted":
            self._client.restore_run(run.info.run_id)

    def _files(self, run_id: str) -> ArtifactRepository:
        """The client's own calls remember a run's folder, and so would write to the home that this one is a copy of."""
        return get_artifact_repository(self._client.get_run(run_id).info.artifact_uri, tracking_uri=self._uri)

    def _has_file(self, run_id: str, path: str) -> bool:
        return any(file.path == path for file in self._files(run_id).list_artifacts(path.rpartition("/")[0]))

    def _create_run(self, training: Training, started: float) -> Run:
        tags = {
            "craftline.asset": training.asset,
            "craftline.partition": training.partition,
            _FINGERPRINT_TAG: training.fingerprint,
            _INPUTS_TAG: training.inputs,
            "mlflow.source.name": "craftline",
        }
        return self._client.create_run(
            self._experiment_id(training.experiment),
            start_time=int(started * 1000),
            tags={key: value for key, value in tags.items() if value is not None},
            run_name=training.run_name,
        )

    def _experiment_id(self, name: str) -> str:
        if experiment := self._client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                self._client.restore_experiment(experiment.experiment_id)
            return experiment.experiment_id
        # With no server to keep them, files would go to ./mlruns, wherever the command was run.
        is_database = urlsplit(self._uri).scheme.startswith(("sqlite", "postgresql", "mysql", "mssql"))
        files = self._home.mlflow_files.as_uri() if is_database else None
        kind = {"mlflow.experimentKind": "custom_model_development"}  # opens the UI on runs, not on traces
        return self._client.create_experiment(name, artifact_location=files, tags=kind)

    def _log_training(
        self, run: Run, checkpoint: Artifact, settings: Mapping[str, Any], curves: Sequence[Point]
    ) -> None:
        manifest, run_id = checkpoint.manifest, run.info.run_id
        tags = {
            _BUILD_TAG: _build_id(manifest.ref),
            "craftline.digest": manifest.digest,
            "craftline.path": str(checkpoint.path),
            "dagster.run_id": manifest.provenance.dagster_run_id,
            "slurm.job_id": manifest.provenance.slurm_job_id,
            "mlflow.source.git.commit": manifest.provenance.git_commit,
        }
        self._log_settings(run, settings, tags)
        self.log_curves(run_id, curves, _finished_at(checkpoint))
        del self._points[run_id]
        if manifest.inputs:
            self._client.log_inputs(run_id, [self._dataset(ref) for ref in manifest.inputs])

    def _log_settings(self, run: Run, settings: Mapping[str, Any], tags: Mapping[str, str | None]) -> None:
        self._client.log_batch(
            run.info.run_id,
            params=[Param(key, _parameter(value)) for key, value in settings.items() if key not in run.data.params],
            tags=[RunTag(key, value) for key, value in tags.items() if value is not None],
        )

    def _dataset(self, ref: ArtifactRef) -> DatasetInput:
        source = json.dumps({"uri": str(self._home.store.path(ref.asset, ref.fingerprint))})
        dataset = Dataset(ref.name, ref.digest[:DIGEST_LENGTH], "local", source)
        tags = {"mlflow.data.context": "training", "fingerprint": ref.fingerprint, "digest": ref.digest}
        return DatasetInput(dataset, [InputTag(key, value) for key, value in tags.items()])

    def _log_model(self, run_id: str, checkpoint: Artifact, loader_module: str) -> None:
        if damage := checkpoint.damage():
            raise damage[0]
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "model"
            version = checkpoint.manifest.provenance.libraries["craftline"]
            mlflow.pyfunc.save_model(
                model,
                loader_module=loader_module,
                data_path=str(checkpoint.path),
                # Craftline is installed from a path or a wheel, so pip must not look its name up.
                pip_requirements=[],
                metadata={"craftline_version": version, "fingerprint": checkpoint.manifest.fingerprint},
            )
            self._files(run_id).log_artifacts(str(model), "model")

    def _register(self, run: Run, checkpoint: Artifact, name: str) -> None:
        if self._client.search_model_versions(f"run_id = '{run.info.run_id}'"):
            return
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        tags = {"fingerprint": checkpoint.manifest.fingerprint, "checkpoint": checkpoint.manifest.name}
        self._client.create_model_version(name, f"{run.info.artifact_uri}/model", run.info.run_id, tags=tags)


def _move_login_to_variables(uri: str) -> str:
    """Return a server's address without its login, since MLflow quotes the address in its errors."""
    address = urlsplit(uri)
    if address.scheme not in ("http", "https") or not address.username or not address.password:
        return uri
    os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(address.username)
    os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(address.password)
    return address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()


def _unpublished(runs: Sequence[Run], training: Training) -> Run | None:
    """The one that was opened for this training, and waits for its checkpoint."""
    waiting = (run for run in runs if _BUILD_TAG not in run.data.tags and run.info.status != "FINISHED")
    own = (run for run in waiting if run.data.tags.get(_INPUTS_TAG) == training.inputs)
    return next((run for run in own if run.info.lifecycle_stage == "active"), None)


def _create_whole(database: Path) -> None:
    """Under another name first. MLflow can never open one whose creation was cut short."""
    if database.exists():
        return
    for left in database.parent.glob(".unfinished-*"):
        left.unlink()
    unfinished = database.with_name(f".unfinished-{uuid.uuid4().hex}.db")
    MlflowClient(f"sqlite:///{unfinished}")
    unfinished.rename(database)


def _all_pages(search: Callable[[str | None], Any]) -> list[Any]:
    found = list(page := search(None))
    while page.token:
        found += (page := search(page.token))
    return found


def _build_id(ref: ArtifactRef) -> str:
    return f"{ref.fingerprint}-{ref.digest[:16]}"


def _finished_at(artifact: Artifact) -> int:
    timings = artifact.manifest.timings
    return int((timings.started + timings.seconds) * 1000)


def _parameter(value: Any) -> str:
    text = str(value)
    return text if len(text) <= MAX_PARAMETER_LENGTH else f"sha256:{sha256_of_json(text)} {text[:1000]}…"
