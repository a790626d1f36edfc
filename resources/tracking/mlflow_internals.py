"""Everything that Craftline needs from MLflow, and can't get through its public API, is reached from here.

- Its SQL tables are written after a home has moved, since no call changes where a run's files are.
- They are written to give a model its earlier version number, which no call can choose.
- They are also read by `status` and by a run with nothing to do, which can't wait for MLflow to be imported.
- Its artifact repositories upload a run's files, since the client would send those of a copied home to the original.
- A signature is marked as one that the model checks itself, since MLflow's check refuses float64 for float32.
- Its server's app is served behind a login and with the menus for training. `mlflow server` has no setting for either.

MLflow may change any of these in a minor release, so `pyproject.toml` pins it to `SUPPORTED_VERSIONS`, and each is
looked for before it is used. Importing this module must not import MLflow.

The *home* is the folder that holds Craftline's results, with MLflow's SQLite database and files. A *checkpoint* is a
trained policy's folder there.
"""

import inspect
import pkgutil
import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing
from importlib import metadata
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from resources.errors import CraftlineError
from resources.home.layout import Home

if TYPE_CHECKING:
    from mlflow.models import ModelSignature
    from starlette.types import ASGIApp

SUPPORTED_VERSIONS = ">=3.18,<3.19"

PATH_TAG = "craftline.path"
"""A checkpoint's run has the checkpoint's folder under this tag."""

BUILD_TAG = "craftline.build"
"""A checkpoint's run names the checkpoint's bytes under this tag, once it is published."""

IS_CURRENT_TAG = "craftline.is_current"
"""Only a report's run has this tag, which says whether the report is its experiment's latest."""

FILES_IN_A_HOME = "/mlflow/artifacts"
"""The path of the folder in which a home keeps its runs' files ends like this."""

MODEL_TRAINING_VIEW = "workflowType=machine_learning"
"""Without this query, a page of MLflow's UI has the menus for GenAI, which don't lead to runs."""

MODULES_TO_PRELOAD = ("mlflow.store.tracking.sqlalchemy_store",)
"""MLflow imports these slow modules only when it first opens a database. A process that forks can do so ahead."""

_GET_REPOSITORY = "mlflow.store.artifact.artifact_repository_registry:get_artifact_repository"
_REPOSITORY = "mlflow.store.artifact.artifact_repo:ArtifactRepository"
_SIGNATURE_IS_UNCHECKED = "mlflow.models:ModelSignature._is_signature_from_type_hint"
_SERVER_APP = "mlflow.server.fastapi_app:app"
_INITIALIZE_SERVER = "mlflow.server.handlers:initialize_backend_stores"
_UI_PAGE = "server/js/build/index.html"

# The UI keeps its choice of menus in the browser, and returns to GenAI's at the first click unless one is there.
_UI_DEFAULTS = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
</script>"""

# Every column that the SQL below reads or writes.
_COLUMNS_BY_TABLE = {
    "experiments": ("experiment_id", "name", "artifact_location"),
    "runs": ("run_uuid", "experiment_id", "artifact_uri", "lifecycle_stage", "status"),
    "tags": ("run_uuid", "key", "value"),
    "model_versions": (
        *("name", "version", "creation_time", "last_updated_time", "status"),
        *("run_id", "current_stage", "source", "storage_location"),
    ),
    "model_version_tags": ("name", "version", "key", "value"),
    "registered_model_aliases": ("name", "version", "alias"),
}
_COLUMNS_WITH_FILE_URIS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_DELETED = "Deleted_Internal"  # the stage of a deleted version, whose row stays so that its number is not used again
_ACTIVE_RUNS_WITH_A_MODEL = f"""
    SELECT run_uuid, artifact_uri FROM runs WHERE lifecycle_stage = 'active' AND run_uuid IN
    (SELECT run_id FROM model_versions WHERE current_stage != '{_DELETED}')
"""
_ACTIVE_RUNS_OF_REPORTS = f"""
    SELECT run_uuid FROM runs JOIN tags USING (run_uuid)
    WHERE lifecycle_stage = 'active' AND status = 'FINISHED' AND key = '{IS_CURRENT_TAG}'
"""
# Only the versions that Craftline registered have a checkpoint's name as a tag.
_MODEL_ADDRESSES = f"""
    SELECT versions.name, versions.version, tags.value, experiments.name FROM model_versions AS versions
    LEFT JOIN model_version_tags AS ours
        ON ours.name = versions.name AND ours.version = versions.version AND ours.key = 'checkpoint'
    LEFT JOIN tags ON tags.run_uuid = versions.run_id AND tags.key = '{BUILD_TAG}' AND ours.key IS NOT NULL
    LEFT JOIN runs ON runs.run_uuid = tags.run_uuid
    LEFT JOIN experiments ON experiments.experiment_id = runs.experiment_id
"""
_SECONDS_TO_WAIT_FOR_LOCK = 60


class ModelAddress(NamedTuple):
    """A `ModelAddress` is one version of a registered model, with the checkpoint that it stands for."""

    name: str
    version: int
    build_id: str | None  # None if it was deleted, or if somebody else registered it
    experiment: str | None  # which has the checkpoint's run

    @property
    def text(self) -> str:
        """MLflow loads the model by this text."""
        return f"models:/{self.name}/{self.version}"


class ModelAlias(NamedTuple):
    """A `ModelAlias` is a name that a user has given to one version of a model."""

    name: str  # the model's
    alias: str
    version: int


# --- Checking that the internals are there ---


class UnsupportedMlflow(CraftlineError):
    """The installed MLflow lacks a table, a column or a function that Craftline needs."""

    def __init__(self, missing: str, other_cause: str = "") -> None:
        super().__init__(
            f"MLflow {metadata.version('mlflow')} is installed, and Craftline can't find its {missing}. Craftline "
            f"supports mlflow{SUPPORTED_VERSIONS}. Run `pip install 'mlflow{SUPPORTED_VERSIONS}'`.{other_cause}"
        )


def require_upload_functions() -> None:
    """Raise `UnsupportedMlflow` unless MLflow has what it takes to upload a run's files and its model."""
    _import(_SIGNATURE_IS_UNCHECKED)
    _import_function(_GET_REPOSITORY, "artifact_uri", "tracking_uri")
    _import_function(f"{_REPOSITORY}.log_artifact", "local_file", "artifact_path")
    _import_function(f"{_REPOSITORY}.log_artifacts", "local_dir", "artifact_path")


def require_tables(home: Home) -> None:
    """Raise `UnsupportedMlflow` unless the home's database has every table and column that this module uses."""
    other_cause = f" If that is what you have, {home.mlflow_database} is damaged. Run `craftline reindex --fresh`."
    with closing(_open_read_only(home)) as database:
        for table, needed_columns in _COLUMNS_BY_TABLE.items():
            columns = {name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", (table,))}
            if not columns:
                raise UnsupportedMlflow(f"table {table}", other_cause)
            for column in needed_columns:
                if column not in columns:
                    raise UnsupportedMlflow(f"column {table}.{column}", other_cause)


def _import(reference: str) -> Any:
    """Return what `module:name` names, or raise `UnsupportedMlflow`."""
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise UnsupportedMlflow(reference) from error


def _import_function(reference: str, *parameters: str) -> Any:
    """Return the function that `module:name` names, or raise `UnsupportedMlflow` unless it has these parameters."""
    function = _import(reference)
    for parameter in parameters:
        if parameter not in inspect.signature(function).parameters:
            raise UnsupportedMlflow(f"parameter {parameter} of {reference}")
    return function


# --- The home's database ---


def complete_runs(home: Home) -> set[str]:
    """Return the ids of the runs that are not deleted, and are a report's or have a registered model in this home.

    If the database is absent, damaged or has other tables, there are none. A run then goes on to open a `Tracker`,
    which makes the database or says what is wrong with it.
    """
    try:
        with closing(_open_read_only(home)) as database:
            runs = database.execute(_ACTIVE_RUNS_WITH_A_MODEL).fetchall()
            run_ids = {run_id for (run_id,) in database.execute(_ACTIVE_RUNS_OF_REPORTS)}
    except sqlite3.Error:
        return set()

    all_files = home.mlflow_files
    for run_id, artifact_uri in runs:
        run_files = all_files / run_id / "artifacts"
        if artifact_uri == run_files.as_uri() and (run_files / "model/MLmodel").exists():
            run_ids.add(run_id)
    return run_ids


def follow_move(home: Home) -> None:
    """Point the database at the home as it now is. It holds absolute paths, which in a copy lead to the original."""
    new_uri = home.mlflow_files.as_uri()
    database = sqlite3.connect(home.mlflow_database, timeout=_SECONDS_TO_WAIT_FOR_LOCK)
    with closing(database), database:  # the second makes it one transaction
        locations = {location for (location,) in database.execute("SELECT artifact_location FROM experiments")}
        old_uris = {uri for uri in locations if uri and uri.endswith(FILES_IN_A_HOME) and uri != new_uri}
        if old_uris:
            _replace_uri_prefixes(database, old_uris, new_uri)
            _update_path_tags(database, home)


def _replace_uri_prefixes(database: sqlite3.Connection, old_uris: set[str], new_uri: str) -> None:
    moves = [{"old": old_uri, "new": new_uri} for old_uri in old_uris]
    for table, column in _COLUMNS_WITH_FILE_URIS:
        database.executemany(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column}, 1, length(:old)) = :old",
            moves,
        )


def _update_path_tags(database: sqlite3.Connection, home: Home) -> None:
    """Point each run at its checkpoint in this home. The client's `set_tag` refuses a deleted run, which may return."""
    tags = database.execute("SELECT run_uuid, value FROM tags WHERE key = ?", (PATH_TAG,)).fetchall()
    for run_id, old_path in tags:
        new_path = home.root.joinpath(*Path(old_path).parts[-3:])  # `store/ASSET/FINGERPRINT`
        if new_path.exists():
            update = "UPDATE tags SET value = ? WHERE run_uuid = ? AND key = ?"
            database.execute(update, (str(new_path), run_id, PATH_TAG))


def model_addresses(home: Home) -> list[ModelAddress]:
    """Return every version in the home's registry, deleted ones too. An absent or damaged database has none."""
    return [ModelAddress(*row) for row in _rows_if_readable(home, _MODEL_ADDRESSES)]


def model_aliases(home: Home) -> list[ModelAlias]:
    """Return every alias in the home's registry. An absent or damaged database has none."""
    rows = _rows_if_readable(home, "SELECT name, alias, version FROM registered_model_aliases")
    return [ModelAlias(*row) for row in rows]


def reserve_versions(home: Home, name: str, highest: int) -> None:
    """Have the next version of a registered model get a number above `highest`."""
    database = sqlite3.connect(home.mlflow_database, timeout=_SECONDS_TO_WAIT_FOR_LOCK)
    with closing(database), database:
        insert = "INSERT OR IGNORE INTO model_versions (name, version, current_stage) VALUES (?, ?, ?)"
        database.execute(insert, (name, highest, _DELETED))


def restore_version(home: Home, address: ModelAddress, source: str, run_id: str, tags: Mapping[str, str]) -> bool:
    """Register a run's model at this very address, unless another model is there. Say whether it was registered."""
    key = (address.name, address.version)
    now = int(time.time() * 1000)
    database = sqlite3.connect(home.mlflow_database, timeout=_SECONDS_TO_WAIT_FOR_LOCK)
    with closing(database), database:
        delete = "DELETE FROM model_versions WHERE name = ? AND version = ? AND current_stage = ?"
        database.execute(delete, (*key, _DELETED))
        inserted = database.execute(
            "INSERT OR IGNORE INTO model_versions (name, version, creation_time, last_updated_time, current_stage, "
            "status, source, storage_location, run_id) VALUES (?, ?, ?, ?, 'None', 'READY', ?, ?, ?)",
            (*key, now, now, source, source, run_id),
        )
        if not inserted.rowcount:
            return False
        insert_tag = "INSERT OR REPLACE INTO model_version_tags (name, version, key, value) VALUES (?, ?, ?, ?)"
        database.executemany(insert_tag, [(*key, *tag) for tag in tags.items()])
    return True


def _rows_if_readable(home: Home, query: str) -> list[Any]:
    try:
        with closing(_open_read_only(home)) as database:
            return database.execute(query).fetchall()
    except sqlite3.Error:
        return []


def _open_read_only(home: Home) -> sqlite3.Connection:
    return sqlite3.connect(f"{home.mlflow_database.as_uri()}?mode=ro", uri=True, timeout=_SECONDS_TO_WAIT_FOR_LOCK)


# --- A run's files ---


def upload_file(file: Path, folder_in_run: str, artifact_uri: str, tracking_uri: str) -> None:
    """Copy a file into a folder of the run whose files are at `artifact_uri`."""
    _repository(artifact_uri, tracking_uri).log_artifact(str(file), folder_in_run)


def upload_folder(folder: Path, folder_in_run: str, artifact_uri: str, tracking_uri: str) -> None:
    """Copy a folder's contents into a folder of the run whose files are at `artifact_uri`."""
    _repository(artifact_uri, tracking_uri).log_artifacts(str(folder), folder_in_run)


def leave_checks_to_the_model(signature: "ModelSignature") -> None:
    """Have MLflow show a signature, and pass inputs to the model as they are. A policy converts and checks its own."""
    signature._is_signature_from_type_hint = True


def _repository(artifact_uri: str, tracking_uri: str) -> Any:
    # The client's own `log_artifact` remembers each run's folder by the run's id, which a copy of a home shares.
    return _import(_GET_REPOSITORY)(artifact_uri, tracking_uri=tracking_uri)


# --- The UI's server ---


def server_app(home: Home) -> "ASGIApp":
    """Return MLflow's UI and API as an ASGI app, which shows the home's runs and models."""
    from starlette.responses import HTMLResponse
    from starlette.routing import Route

    app = _import(_SERVER_APP)
    page_file = files("mlflow") / _UI_PAGE
    if not page_file.is_file():
        raise UnsupportedMlflow(_UI_PAGE)
    page = page_file.read_text("utf-8").replace("</head>", f"{_UI_DEFAULTS}</head>")
    app.routes.insert(0, Route("/", lambda _: HTMLResponse(page)))

    initialize = _import_function(
        _INITIALIZE_SERVER, "backend_store_uri", "registry_store_uri", "default_artifact_root"
    )
    initialize(
        backend_store_uri=home.tracking_uri,
        registry_store_uri=home.tracking_uri,
        default_artifact_root=home.mlflow_files.as_uri(),
    )
    return app
