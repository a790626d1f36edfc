"""MLflow's database holds absolute paths, and has no call to change them. In a copy they lead to the original."""

import sqlite3
from contextlib import closing
from urllib.parse import unquote, urlsplit

from resources.home import Home

_FILES = "/mlflow/artifacts"
_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def follow_move(home: Home) -> None:
    """Points the home's own database at the home, wherever that now is."""
    here = home.root.as_uri()
    with closing(sqlite3.connect(home.mlflow / "mlflow.db", timeout=60)) as database, database:
        places = {place for (place,) in database.execute("SELECT artifact_location FROM experiments") if place}
        for old in {place.removesuffix(_FILES) for place in places if place.endswith(_FILES)} - {here}:
            moves = [(table, column, old + _FILES, here + _FILES) for table, column in _URI_COLUMNS]
            moves.append(("tags", "value", unquote(urlsplit(old).path) + "/store/", f"{home.root}/store/"))
            for table, column, before, after in moves:
                rest, start = f"substr({column}, :length + 1)", f"substr({column}, 1, :length)"
                values = {"length": len(before), "before": before, "after": after}
                database.execute(f"UPDATE {table} SET {column} = :after || {rest} WHERE {start} = :before", values)
