import numpy as np
import pytest
import zarr

from resources.errors import Damage
from resources.store.arrays import ArrayWriter, StoredArray
from tests.helpers import flip_a_bit, seal

ROWS = np.arange(50, dtype=np.float32).reshape(25, 2)
ROWS[10:20] = 0  # a whole chunk of zeros, which Zarr would not write


@pytest.fixture
def artifact(tmp_path):
    writer = ArrayWriter(tmp_path / "rows", (2,), np.float32, chunk_rows=10, by_column=True)
    for part in np.split(ROWS, [3, 4, 24]):
        writer.append(part)
    writer.close()
    return seal(tmp_path)


def test_rows_come_back_as_written_here_and_in_plain_zarr(artifact):
    array = StoredArray(artifact, "rows")
    np.testing.assert_array_equal(np.concatenate(list(array.blocks())), ROWS)
    np.testing.assert_array_equal(array[np.array([1, 22])], ROWS[[1, 22]])
    np.testing.assert_array_equal(zarr.open_array(artifact.path / "rows")[:], ROWS)


@pytest.mark.parametrize("chunk", ["0", "1", "2"])
@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.unlink()])
def test_a_lost_or_altered_chunk_is_an_error_and_never_zeros(artifact, chunk, harm):
    path = artifact.path / "rows" / "c" / chunk / "0"
    harm(path)
    with pytest.raises(Damage) as caught:
        StoredArray(artifact, "rows")[:]
    assert str(path) in caught.value.message
