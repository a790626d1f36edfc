"""An artifact's tables are stored as Parquet.

An *artifact* is the folder of files that one step of the pipeline has built.
"""

from pathlib import Path

import polars as pl

from resources.store.artifact import Artifact

_ROW_GROUP_SIZE = 16_384  # small enough that reading a slice doesn't decode the whole table


def write_table(path: Path, table: pl.DataFrame) -> None:
    """Write a table as Parquet, with bytes that don't depend on how the table was put together."""
    table.rechunk().write_parquet(path, compression="zstd", row_group_size=_ROW_GROUP_SIZE)


def read_table(artifact: Artifact, name: str, rows: slice | None = None) -> pl.DataFrame:
    """Read a table in an artifact, or only the `rows` from a start to a stop, after checking its checksum."""
    table = pl.scan_parquet(artifact.verified_path(name), glob=False, hive_partitioning=False)
    if rows is not None:
        table = table.slice(rows.start, rows.stop - rows.start)
    return table.collect()
