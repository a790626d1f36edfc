import numpy as np
import polars as pl
import pytest

from pipeline import open_trajectories
from tests.helpers import build


@pytest.mark.parametrize("gamma", [0, 0.9, 1])
def test_returns_match_the_sums_that_define_them(toy_home, gamma):
    built = build(toy_home, f"returns.gamma={gamma}", until="returns")
    expected = []
    for number, episode in enumerate(open_trajectories(built["trajectories[1]"].path).episodes()):
        for step in range(len(episode)):
            total = sum(gamma**later * float(reward) for later, reward in enumerate(episode.rewards[step:]))
            remaining = 0 if episode.end == "terminated" else gamma ** (len(episode) - step)
            expected.append((number, step, total, remaining))

    table = pl.read_parquet(built["returns[1]"].path / "returns.parquet")
    assert table.columns == ["episode", "step", "return_to_go", "bootstrap_discount"]
    np.testing.assert_allclose(table.to_numpy(), expected, rtol=1e-12)
