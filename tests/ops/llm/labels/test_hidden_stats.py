import functools

import numpy as np
import safetensors.numpy
import zarr
from hypothesis import given
from hypothesis import strategies as st

from ops.llm.labels.moments import Moments


@given(st.sets(st.integers(1, 199), max_size=8))
def test_merging_any_split_gives_the_statistics_of_the_whole(cuts):
    # A mean this far above the spread ruins the textbook formula, even in float64.
    rows = np.random.default_rng(0).normal([0, 1e9], [5, 0.1], size=(200, 2))
    merged = functools.reduce(Moments.merge, map(Moments.of, np.split(rows, sorted(cuts))))
    np.testing.assert_allclose(merged.mean, rows.mean(axis=0))
    np.testing.assert_allclose(merged.variance, rows.var(axis=0), rtol=1e-4)


def test_constant_dimensions_get_a_std_of_one_and_small_ones_keep_theirs():
    rounding = np.nextafter(np.float32(3000), np.float32(4000))
    rows = np.array([[0, 0.1, 3000, -1e-8], [0, 0.1, rounding, 1e-8]], np.float32)
    np.testing.assert_allclose(Moments.of(rows).safe_std, [1, 1, 1, 1e-8], rtol=1e-6)


def test_the_asset_covers_every_shard(toy_run):
    result = toy_run[1]
    labels = np.vstack([zarr.open_array(result.path("hidden_states", shard) / "vectors.zarr") for shard in (0, 1)])
    stats = safetensors.numpy.load_file(result.path("hidden_stats") / "stats.safetensors")
    np.testing.assert_allclose(stats["mean"], labels.mean(axis=0, dtype=np.float64))
    np.testing.assert_allclose(stats["std"], labels.std(axis=0, dtype=np.float64))
