"""Everything that Craftline needs from MLflow, and can't get through its public API, is reached from here.

- Its SQL tables are written after a home has moved, since no call changes where a run's files are.
- They are also read by `status` and by a run with nothing to do, which can't wait for MLflow to be imported.
- Its artifact repositories upload a run's files, since the client would send those of a copied home to the original.
- Its server's app is served behind a login, for which `mlflow server` has no setting.

MLflow may change any of these in a minor release, so `pyproject.toml` pins it to `SUPPORTED_VERSIONS`, and each is
looked for before it is used. Importing this module must not import MLflow.

The *home* is the folder that holds Craftline's results, with MLflow's SQLite database and files. A *checkpoint* is a
trained policy's folder there.
"""

import inspect
import pkgutil
import sqlite3
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resources.errors import CraftlineError
from resources.home.layout import Home

if TYPE_CHECKING:
    from starlette.types import ASGIApp

SUPPORTED_VERSIONS = ">=3.18,<3.19"

PATH_TAG = "craftline.path"
"""A checkpoint's run has the checkpoint's folder under this tag."""

MODULES_TO_PRELOAD = ("mlflow.store.tracking.sqlalchemy_store",)
"""MLflow imports these slow modules only when it first opens a database. A process that forks can do so ahead."""

_GET_REPOSITORY = "mlflow.store.artifact.artifact_repository_registry:get_artifact_repository"
_REPOSITORY = "mlflow.store.artifact.artifact_repo:ArtifactRepository"
_SERVER_APP = "mlflow.server.fastapi_app:app"
_INITIALIZE_SERVER = "mlflow.server.handlers:initialize_backend_stores"

# Every column that the SQL below reads or writes.
_COLUMNS_BY_TABLE = {
    "experiments": ("artifact_location",),
    "runs": ("run_uuid", "artifact_uri", "lifecycle_stage"),
    "tags": ("run_uuid", "key", "value"),
    "model_versions": ("run_id", "current_stage", "source", "storage_location"),
}
_COLUMNS_WITH_FILE_URIS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_ACTIVE_RUNS_WITH_A_MODEL = """
    SELECT run_uuid, artifact_uri FROM runs WHERE lifecycle_stage = 'active' AND run_uuid IN
    (SELECT run_id FROM model_versions WHERE current_stage != 'Deleted_Internal')
"""
_FILES_IN_A_HOME = "/mlflow/artifacts"
_SECONDS_TO_WAIT_FOR_LOCK = 60


# --- Checking that the internals are there ---


class UnsupportedMlflow(CraftlineError):
    """The installed MLflow lacks a table, a column or a function that Craftline needs."""

    def __init__(self, missing: str, other_cause: str = "") -> None:
        super().__init__(
            f"MLflow {metadata.version('mlflow')} is installed, and Craftline can't find its {missing}. Craftline "
            f"supports mlflow{SUPPORTED_VERSIONS}. Run `pip install 'mlflow{SUPPORTED_VERSIONS}'`.{other_cause}"
        )


def require_upload_functions() -> None:
    """Raise `UnsupportedMlflow` unless MLflow has the functions that `upload_file` and `upload_folder` call."""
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
    """Return the ids of the runs that are not deleted, and whose model is registered and lies in this home.

    If the database is absent, damaged or has other tables, there are none. A run then goes on to open a `Tracker`,
    which makes the database or says what is wrong with it.
    """
    try:
        with closing(_open_read_only(home)) as database:
            runs = database.execute(_ACTIVE_RUNS_WITH_A_MODEL).fetchall()
    except sqlite3.Error:
        return set()

    all_files = home.mlflow_files
    run_ids = set()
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
        old_uris = {uri for uri in locations if uri and uri.endswith(_FILES_IN_A_HOME) and uri != new_uri}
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


def _open_read_only(home: Home) -> sqlite3.Connection:
    return sqlite3.connect(f"{home.mlflow_database.as_uri()}?mode=ro", uri=True, timeout=_SECONDS_TO_WAIT_FOR_LOCK)


# --- A run's files ---


def upload_file(file: Path, folder_in_run: str, artifact_uri: str, tracking_uri: str) -> None:
    """Copy a file into a folder of the run whose files are at `artifact_uri`."""
    _repository(artifact_uri, tracking_uri).log_artifact(str(file), folder_in_run)


def upload_folder(folder: Path, folder_in_run: str, artifact_uri: str, tracking_uri: str) -> None:
    """Copy a folder's contents into a folder of the run whose files are at `artifact_uri`."""
    _repository(artifact_uri, tracking_uri).log_artifacts(str(folder), folder_in_run)


def _repository(artifact_uri: str, tracking_uri: str) -> Any:
    # The client's own `log_artifact` remembers each run's folder by the run's id, which a copy of a home shares.
    return _import(_GET_REPOSITORY)(artifact_uri, tracking_uri=tracking_uri)


# --- The UI's server ---


def server_app(home: Home) -> "ASGIApp":
    """Return MLflow's UI and API as an ASGI app, which shows the home's runs and models."""
    app = _import(_SERVER_APP)
    initialize = _import_function(
        _INITIALIZE_SERVER, "backend_store_uri", "registry_store_uri", "default_artifact_root"
    )
    initialize(
        backend_store_uri=home.tracking_uri,
        registry_store_uri=home.tracking_uri,
        default_artifact_root=home.mlflow_files.as_uri(),
    )
    return app
