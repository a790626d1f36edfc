import numpy as np
import pytest
import zarr

from resources.errors import Damage
from resources.store.arrays import ArrayWriter, StoredArray
from resources.store.chunks import files_in_array
from tests.helpers import flip_a_bit, seal


def written(folder, rows, **options):
    writer = ArrayWriter(folder / "a.zarr", rows.shape[1:], rows.dtype, 3, **options)
    writer.append(rows)
    writer.close()
    return StoredArray(seal(folder), "a.zarr")


@pytest.mark.parametrize(
    ("shape", "options"),
    [((200,), {}), ((200, 5), {"by_column": True}), ((200, 2, 2, 3), {}), ((200, 0), {}), ((20, 5), {})],
)
def test_an_array_reads_in_zarr_itself_and_has_the_files_that_were_foreseen(tmp_path, shape, options):
    rows = np.random.default_rng(0).random(shape, np.float32)
    stored = written(tmp_path, rows, **options)
    assert np.array_equal(zarr.open_array(tmp_path / "a.zarr")[:], rows)
    assert np.array_equal(np.concatenate(list(stored.blocks())), rows)
    assert np.array_equal(stored[np.array([19, 0, 7])], rows[[19, 0, 7]])
    assert len(list(tmp_path.rglob("*"))) - 1 <= files_in_array(shape[0], 3, len(shape)) <= 17


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.write_bytes(b"short"), lambda path: path.unlink()])
@pytest.mark.parametrize("is_in_parts", [False, True])
def test_damage_to_a_large_array_is_named_and_never_read_as_zeros(tmp_path, harm, is_in_parts):
    stored = written(tmp_path, np.random.default_rng(0).random((200, 50)))
    path = tmp_path / "a.zarr/c/0/0"
    harm(path)
    with pytest.raises(Damage) as caught:
        list(stored.blocks()) if is_in_parts else stored[:]
    assert caught.value.file == str(path)
