import re
import shutil

import numpy as np
import polars as pl
import pytest
import torch

from ops.algorithms.offline.learner_trial import CANARY, TrialSizes, _LearnerTrial, require_same_learner
from ops.algorithms.offline.settings import AwrRecipe
from ops.policies.card import CURVES
from pipeline import BadInput, CraftlineError, load_policy
from resources.store.tables import read_table
from resources.store.tensors import WEIGHTS, write_tensors
from resources.store.trajectories import Trajectories
from tests.helpers import ONE_POLICY, ROOT, TOY, build, seal

[CQL] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/learners.md").read_text(), re.DOTALL)
STATEFUL = """
import collections, enum, itertools, random
import numpy as np

Phase = enum.Enum("Phase", "EARLY LATE")

class Average:
    def __init__(self, learner):
        self.learner, self.value = learner, np.float32(0)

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

class Hoarding(Cql):
    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.losses, self.recent, self.visits = [], collections.deque(maxlen=3), collections.Counter()
        self.average, self.phase, self.sums = Average(self), Phase.EARLY, np.zeros(2)
        self.optimisers = {"critic": torch.optim.Adam(network.critic.parameters())}
        self.generators = [np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)]
        self.half_sum = torch.zeros(1, dtype=torch.bfloat16)

    def update(self, batch):
        from_numpy, from_python, from_torch = self.generators
        noise = from_numpy.random() + from_python.random() + torch.rand(1, generator=from_torch)
        noise += np.random.rand() + random.random()
        past = sum(self.losses) + sum(self.recent) + self.visits[1, "a"] + self.average.value + self.sums[0]
        metrics = super().update(batch._replace(rewards=batch.rewards + noise + 0.01 * float(past)))
        self.optimisers["critic"].step()
        loss = metrics["gap"].item()
        self.losses.append(loss)
        self.recent.append(loss)
        self.visits[1, "a"] += 1
        self.average.value += np.float32(loss)
        self.sums += loss
        self.half_sum += 1
        metrics |= {"phase": self.phase.value, "half_sum": self.half_sum}
        self.phase = Phase.LATE
        return metrics

class Opaque(Cql):
    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.steps = itertools.count()

    def update(self, batch):
        return super().update(batch._replace(rewards=batch.rewards + next(self.steps)))

class Lazy(Cql):
    def update(self, batch):
        if not hasattr(self, "second"):
            self.second = torch.optim.Adam(self.network.parameters())
        metrics = super().update(batch)
        self.second.step()
        return metrics

class Scribbling(Cql):
    def update(self, batch):
        metrics = super().update(batch)
        for tensor in batch[:-1]:
            tensor.zero_()
        return metrics
"""
FITTED = """
class Fitted(Cql):
    def update(self, batch):
        shapes = (self.network.action_count, batch.observations.shape[1], batch.labels.shape[1])
        assert shapes == {shapes}, shapes
        assert batch.actions.max() < self.network.action_count
        return super().update(batch)
"""
RECORDER = """
import numpy as np

class Recorder(Cql):
    def update(self, batch):
        np.savez(__file__ + ".npz", **batch._asdict())
        return super().update(batch)
"""


@pytest.fixture
def learner(tmp_path):
    def save(source, name="Cql"):
        (tmp_path / "cql.py").write_text(source)
        return f"awr.learner={tmp_path / 'cql.py'}:{name}"

    return save


@pytest.mark.slow
def test_the_manuals_cql_learns_from_random_play_and_gets_a_verdict(cli, learner):
    def paying_share(source):
        settings = ["awr={arms: [baseline, real, bc], seeds: [0], steps: 300, learning_rate: 1e-2}", learner(source)]
        reply = cli("run", TOY, *(f"--set={setting}" for setting in settings), "--set=returns.gamma=0.5", "--json")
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


def train(home, *settings):
    return build(home, *ONE_POLICY, *settings, until="awr_policy")["awr_policy[real/0]"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "resumed_at"), [("Stateful", 5), ("Hoarding", 5), ("Opaque", 0), ("Lazy", 0)])
def test_an_interruption_changes_nothing_whatever_the_learner_keeps(toy_home, learner, interrupt, name, resumed_at):
    settings = ["awr.steps=12", learner(CQL + STATEFUL, name), "execution.checkpoint_seconds=0"]
    whole = train(shutil.copytree(toy_home, toy_home.with_name("whole")), *settings)
    interrupt("training", 5)
    with pytest.raises(KeyboardInterrupt):
        train(toy_home, *settings)
    resumed = train(toy_home, *settings)
    assert resumed.read_bytes(WEIGHTS) == whole.read_bytes(WEIGHTS)
    assert read_table(resumed, CURVES).equals(read_table(whole, CURVES))
    assert resumed.manifest.summary["resumed_at_step"] == resumed_at


@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        ([], (3, 4, 6)),
        (["awr.arms=[oracle]"], (3, 4, 3)),
        (["awr.encoder=encoders.py:twice"], (3, 8, 6)),
    ],
    ids=["labels", "oracle", "encoder"],
)
def test_the_trial_has_the_games_actions_and_inputs(cli, tmp_path, toy_home, learner, settings, shapes):
    (tmp_path / "encoders.py").write_text("def twice(seen, xp):\n    return xp.concatenate([seen, seen], axis=1)")
    settings = [*ONE_POLICY, learner(CQL + FITTED.format(shapes=shapes), "Fitted"), *settings]
    reply = cli("run", TOY, "--dry-run", "--home", toy_home, *(f"--set={setting}" for setting in settings))
    assert reply.status == 0, reply.err
    built = build(toy_home, *settings, until="awr_policy")
    [policy] = [built[name] for name in built.rebuilt]
    require_same_learner(policy, policy.manifest.locations, torch.device("cpu"))


def test_a_learner_that_assumes_four_actions_is_refused_before_ppo(cli, learner):
    source = CQL.replace("q_values.logsumexp", "(q_values + torch.zeros(4)).logsumexp")
    reply = cli("run", TOY, "--dry-run", "--set", learner(source))
    assert (reply.status, "awr.learner fails at step 1" in reply.err) == (2, True), reply.err


def test_a_batch_may_be_changed_in_place(toy_home, learner):
    plain, scribbling = (
        train(toy_home, "awr.steps=40", learner(CQL + STATEFUL, name)) for name in ("Cql", "Scribbling")
    )
    assert scribbling.read_bytes(WEIGHTS) == plain.read_bytes(WEIGHTS)


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("__init__(network, settings)", "__init__(network := copy.deepcopy(network), settings)", "never changed"),
        (
            "        self.target =",
            "        network.actor.frames = torch.nn.ReLU()\n        self.target =",
            "the layers",
        ),
        ('"gap": gap', '"gap": gap * torch.nan', "its gap is not finite at step 1"),
        ("return {", "self.network.actor.output.bias.data += torch.nan\n        return {} and {", "output is not"),
        ('"gap": gap', '"gap": taken', "'gap' that is not one number"),
        ("self.optimiser.step()", "raise SystemExit('diverged')", r"diverged, in \S+cql.py, line 37"),
    ],
    ids=["copy", "layers", "metric", "weights", "vector", "exit"],
)
def test_a_policy_that_is_not_what_the_learner_meant_is_not_published(toy_home, learner, right, wrong, words):
    before = set(toy_home.glob("store/awr_policy/*"))
    with pytest.raises(CraftlineError, match=words):
        train(toy_home, learner(CQL.replace(right, wrong)))
    assert set(toy_home.glob("store/awr_policy/*")) == before


def test_a_learner_is_given_the_critics_keys_as_they_were_set(toy_home, learner):
    usual = train(toy_home, learner(CQL))
    quick = train(toy_home, learner(CQL), "awr.target_rate=0.3")
    assert quick.manifest.settings["awr"]["target_rate"] == 0.3
    assert quick.read_bytes(WEIGHTS) != usual.read_bytes(WEIGHTS)


def test_a_learner_that_reads_a_changed_setting_from_outside_fails_its_canary(toy_home, learner, monkeypatch):
    setting = learner("import os\n" + CQL.replace("self.conservatism", "float(os.environ['CONSERVATISM'])"))
    monkeypatch.setenv("CONSERVATISM", "1")
    policy = train(toy_home, setting)
    require_same_learner(policy, policy.manifest.locations, torch.device("cpu"))
    monkeypatch.setenv("CONSERVATISM", "1.1")
    with pytest.raises(BadInput, match="--rebuild awr_policy"):
        require_same_learner(policy, policy.manifest.locations, torch.device("cpu"))


def test_the_canary_of_release_b3a6a69_which_had_four_actions_is_still_passed(toy_home, tmp_path, learner):
    manifest, cpu = train(toy_home, learner(CQL)).manifest, torch.device("cpu")
    canary = _LearnerTrial(AwrRecipe(**manifest.settings), TrialSizes(4, 4, 6), manifest.locations, cpu).run()
    assert len(canary) == 264
    assert canary[[0, 1, -2, -1]] == pytest.approx([0.166182, 1.437391, -0.344917, 0.137654], abs=1e-4)
    (tmp_path / "old").mkdir()
    write_tensors(tmp_path / "old" / CANARY, {"cpu": canary})
    require_same_learner(seal(tmp_path / "old", settings=manifest.settings), manifest.locations, cpu)


def test_a_changed_learner_trains_no_further_policy_beside_the_earlier_ones(toy_home, learner, monkeypatch):
    setting = learner("import os\n" + CQL.replace("self.conservatism", "float(os.environ['CONSERVATISM'])"))
    settings = (setting, "awr.arms=[bc, real]")  # `bc` comes first, and has no learner to compare with
    monkeypatch.setenv("CONSERVATISM", "1")
    build(toy_home, *settings, "awr.seeds=[0]", until="awr_policy")
    monkeypatch.setenv("CONSERVATISM", "1.1")
    with pytest.raises(BadInput, match="--rebuild awr_policy"):
        build(toy_home, *settings, "awr.seeds=[0, 1]", until="awr_policy")
    monkeypatch.setenv("CONSERVATISM", "1")
    assert build(toy_home, *settings, "awr.seeds=[0, 1]", until="awr_policy").rebuilt == {"awr_policy[real/1]"}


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
