"""The home's MLflow database, for what MLflow has no call for, or what must be known without importing it."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from resources.home.layout import Home

_FILES = "/mlflow/artifacts"
_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_REGISTERED_RUNS = """
    SELECT run_uuid, artifact_uri FROM runs WHERE lifecycle_stage = 'active' AND run_uuid IN
    (SELECT run_id FROM model_versions WHERE current_stage != 'Deleted_Internal')
"""


def follow_move(home: Home) -> None:
    """The database holds absolute paths, which in a copy lead to the original. Points them at the home as it now is."""
    here = home.mlflow_files.as_uri()
    with closing(sqlite3.connect(home.mlflow_database, timeout=60)) as database, database:
        places = {place for (place,) in database.execute("SELECT artifact_location FROM experiments") if place}
        if not (earlier := {place for place in places if place.endswith(_FILES)} - {here}):
            return
        for table, column in _URI_COLUMNS:
            rest, start = f"substr({column}, length(:old) + 1)", f"substr({column}, 1, length(:old))"
            moves = [{"old": old, "here": here} for old in earlier]
            database.executemany(f"UPDATE {table} SET {column} = :here || {rest} WHERE {start} = :old", moves)
        for run, path in database.execute("SELECT run_uuid, value FROM tags WHERE key = 'craftline.path'").fetchall():
            if (moved := home.root.joinpath(*Path(path).parts[-3:])).exists():
                update = "UPDATE tags SET value = ? WHERE run_uuid = ? AND key = 'craftline.path'"
                database.execute(update, (str(moved), run))


def whole_runs(home: Home) -> set[str]:
    """The ids of those that are not deleted, and whose model is registered and lies in this home."""
    address, files = f"{home.mlflow_database.as_uri()}?mode=ro", home.mlflow_files
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True, timeout=60)) as database:
        return {
            run
            for run, uri in database.execute(_REGISTERED_RUNS)
            if uri == (files / run / "artifacts").as_uri() and (files / run / "artifacts/model/MLmodel").exists()
        }
    return set()
