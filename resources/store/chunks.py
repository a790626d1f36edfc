"""How arrays are cut into chunks, and how many files that makes. Planning needs this without importing Zarr."""

OBSERVATION_ROWS, FRAME_ROWS, SCALAR_ROWS, LABEL_ROWS = 4096, 64, 65_536, 1024
MOST_CHUNK_FILES = 64  # an array with more has them all in one file, as a Zarr shard


def files_in_array(rows: int, chunk_rows: int, dimensions: int) -> int:
    """With folders, which quotas count too. Zarr makes one for each dimension of a chunk's place but the last."""
    chunks = -(-rows // chunk_rows)
    return 3 + dimensions * (1 if chunks > MOST_CHUNK_FILES else chunks)
