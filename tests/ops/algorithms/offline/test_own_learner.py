import re

import numpy as np
import polars as pl
import pytest

from ops.policies.card import CURVES
from pipeline import load_policy
from resources.store.tables import read_table
from resources.store.tensors import WEIGHTS
from resources.store.trajectories import Trajectories
from tests.helpers import ONE_POLICY, ROOT, TOY, build

[CQL] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/learners.md").read_text(), re.DOTALL)
STATEFUL = """
class Stateful(Cql):
    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimiser, 3, 0.5)
        self.count = 0

    def update(self, batch):
        self.count += 1
        metrics = super().update(batch._replace(rewards=batch.rewards + torch.rand(1) * self.count))
        self.schedule.step()
        return metrics
"""
RECORDER = """
import numpy as np

class Recorder(Learner):
    def update(self, batch):
        np.savez(__file__ + ".npz", **batch._asdict())
        return {}
"""


@pytest.fixture
def learner(tmp_path):
    def save(source, name="Cql"):
        (tmp_path / "cql.py").write_text(source)
        return f"awr.learner={tmp_path / 'cql.py'}:{name}"

    return save


def test_the_manuals_cql_learns_from_random_play_and_gets_a_verdict(cli, learner):
    def paying_share(source):
        settings = ["awr={arms: [baseline, real, bc], seeds: [0], steps: 300, learning_rate: 1e-2}", learner(source)]
        reply = cli("run", TOY, *(f"--set={own}" for own in settings), "--set=returns.gamma=0.5", "--json")
        assert reply.json["report"], reply.err
        paths = {(row["asset"], row["partition"]): row["path"] for row in reply.json["assets"]}
        episodes = pl.read_parquet(paths["evaluation", "baseline/0"] + "/episodes.parquet")
        assert "td_loss" in pl.read_parquet(paths["awr_policy", "real/0"] + "/curves.parquet")
        assert not load_policy(paths["awr_policy", "bc/0"]).card.is_greedy
        return episodes["return"].sum() / episodes["length"].sum()

    assert paying_share(CQL) == 1
    assert paying_share(CQL.replace("batch.rewards + ", "-batch.rewards + ")) == 0


def test_a_batch_holds_the_stores_whole_transitions(tmp_path, learner):
    settings = [*ONE_POLICY, "awr={steps: 1, batch_size: 1000}", "dataset.shards=1", "labeller.every=1"]
    built = build(tmp_path, *settings, learner(CQL + RECORDER, "Recorder"), until="awr_policy")
    batch, stored = dict(np.load(tmp_path / "cql.py.npz")), set()
    for step in Trajectories(built["trajectories[0]"]).to_torch():
        late = step["truncated"] | step["cut"]
        parts = (
            step["observation"],
            step["action"],
            step["reward"],
            step["next_observation"],
            step["terminated"],
            late,
        )
        stored.add(tuple(np.hstack(parts).tolist()))
    names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
    given = set(map(tuple, np.column_stack([batch[name] for name in names]).tolist()))
    assert len(given) > 0.8 * len(stored)
    assert given <= stored
    assert (batch["terminated"].any(), batch["truncated"].any(), batch["gamma"]) == (True, True, 0.99)
    labels = {tuple(seen): tuple(label) for seen, label in zip(batch["observations"], batch["labels"], strict=True)}
    goes_on = ~batch["terminated"] & ~batch["truncated"]
    assert all(
        labels[tuple(seen)] == tuple(label)
        for seen, label in zip(batch["next_observations"][goes_on], batch["next_labels"][goes_on], strict=True)
    )


def test_its_optimiser_schedule_counters_and_randomness_resume(tmp_path, learner, interrupt):
    settings = [*ONE_POLICY, "awr.steps=40", learner(CQL + STATEFUL, "Stateful"), "execution.checkpoint_seconds=0"]
    build(tmp_path / "resumed", until="hidden_stats")
    interrupt("training", 5)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "resumed", *settings, until="awr_policy")
    resumed, whole = (
        build(tmp_path / own, *settings, until="awr_policy")["awr_policy[real/0]"] for own in ("resumed", "whole")
    )
    assert resumed.manifest.summary["resumed_at_step"] == 5
    assert resumed.read_bytes(WEIGHTS) == whole.read_bytes(WEIGHTS)
    assert read_table(resumed, CURVES).equals(read_table(whole, CURVES))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("class Cql: pass", "must be a subclass of ops.algorithms.offline.learner.Learner"),
        (CQL.replace("batch.gamma", "batch.discount"), "has no attribute 'discount'"),
        (CQL.replace("return {", "_ = {"), "update must return a dict of numbers"),
    ],
    ids=["base", "field", "metrics"],
)
def test_a_faulty_one_is_refused_before_ppo(cli, tmp_path, learner, source, cause):
    reply = cli("run", TOY, "--set", learner(source))
    assert (reply.status, cause in reply.err) == (2, True), reply.err
    assert not list(tmp_path.glob(".craftline/store/*/*"))
