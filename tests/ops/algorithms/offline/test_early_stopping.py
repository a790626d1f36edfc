import numpy as np
import polars as pl
import pytest

from ops.algorithms.offline.training import EarlyStopping
from tests.helpers import TOYS, build

EPISODES, POLICY = np.repeat(np.arange(20), 5), "awr_policy[baseline/0]"
# The teacher is random and every scene is new, so all that can be learned is by heart.
NOISE = (
    f"env.name={TOYS}:Static",
    "dataset={shards: 1, steps_per_shard: 600, labelled: false}",
    "awr={arms: [baseline], seeds: [0], steps: 1500, validation_share: 0.5, width: 32, learning_rate: 3e-3}",
)


def test_earlier_weights_are_preferred_only_if_the_latest_are_measurably_worse():
    stopping, noise = EarlyStopping(EPISODES), np.random.default_rng(0).normal(size=100)

    def check(step, log_probs):
        stopping.check(step, log_probs, np.ones(100), lambda: {"weight": np.array(step)})
        return stopping.best_weights["weight"], stopping.is_overfit

    assert check(10, np.full(100, -2.0)) == (10, False)
    assert check(20, np.full(100, -1.0)) == (20, False)
    assert check(30, -1.01 + noise - noise.mean()) == (20, False)
    assert check(40, -2 + noise) == (20, True)
    assert (stopping.should_stop(40), stopping.should_stop(2000)) == (False, True)
    assert check(50, np.full(100, -0.5)) == (50, False)


@pytest.mark.slow
def test_overfitting_is_stopped_and_without_the_rule_it_is_not(tmp_path, interrupt):
    stopped = build(tmp_path, *NOISE, until="awr_policy")[POLICY]
    overfit = build(tmp_path, *NOISE, "awr.early_stopping=false", until="awr_policy")[POLICY]
    assert stopped.manifest.summary["validation_negative_log_likelihood"] < np.log(3) + 0.15
    assert overfit.manifest.summary["validation_negative_log_likelihood"] > 2 * np.log(3)
    assert pl.read_parquet(stopped.path / "curves.parquet")["step"].max() < 1500

    steps = stopped.manifest.summary["kept_step"]
    shorter = build(tmp_path, *NOISE, f"awr={{steps: {steps}, early_stopping: false}}", until="awr_policy")[POLICY]
    assert stopped.read_bytes("weights.safetensors") == shorter.read_bytes("weights.safetensors")

    build(tmp_path / "other", *NOISE, until="returns")
    interrupt("training", 100)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "other", *NOISE, "execution.checkpoint_seconds=0", until="awr_policy")
    resumed = build(tmp_path / "other", *NOISE, until="awr_policy")[POLICY].manifest
    assert (resumed.summary["resumed_at_step"], resumed.digest) == (100, stopped.manifest.digest)


@pytest.mark.slow
def test_a_tiny_dataset_is_learned_to_the_end(tmp_path):
    built = build(tmp_path, *NOISE, "dataset.steps_per_shard=64", "awr.steps=200", until="awr_policy")
    summary = built[POLICY].manifest.summary
    assert (summary["kept_step"], summary["negative_log_likelihood"] < 0.1) == (200, True)
