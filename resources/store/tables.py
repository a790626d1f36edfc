"""Parquet tables in artifacts."""

from pathlib import Path

import polars as pl

from resources.store.artifact import Artifact

ROW_GROUP = 16_384  # small enough that reading a slice doesn't decode the whole table


def write_table(path: Path, table: pl.DataFrame) -> None:
    # One chunk, so that the bytes don't depend on how the table was put together.
    table.rechunk().write_parquet(path, compression="zstd", row_group_size=ROW_GROUP)


def read_table(artifact: Artifact, name: str, rows: slice | None = None) -> pl.DataFrame:
    table = pl.scan_parquet(artifact.verified_path(name), glob=False, hive_partitioning=False)
    return (table if rows is None else table.slice(rows.start, rows.stop - rows.start)).collect()
