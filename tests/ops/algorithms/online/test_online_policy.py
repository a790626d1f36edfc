from typing import get_args

import jax
import numpy as np
import pytest
import torch

from assets.planner.run_state import RunState
from ops.algorithms.online.labelled_worlds import LabelledWorlds
from ops.algorithms.online.online_policy import flax_params
from ops.evaluation.agents import LiveFeed, ShuffledFeed
from ops.policies.card import PolicyCard
from ops.policies.flax_actor import network_of
from ops.policies.flax_network import forward
from ops.policies.settings import Fusion
from ops.policies.torch_network import OfflineNetwork
from ops.randomness import key_for
from pipeline import BadInput, load_experiment, load_policy
from resources.home.layout import Home
from tests.helpers import ONE_POLICY, TOY, TOYS, build, toy_environment

SHORT = "online={total_steps: 256, num_envs: 8, rollout_steps: 8, snapshots: 2}"
FRAME = {"observation_size": 54 * 81 * 3, "frame_shape": (54, 81, 3)}


@pytest.mark.parametrize(
    "parts", [{}, FRAME | {"label_width": 5}, *({"label_width": 5, "fusion": fusion} for fusion in get_args(Fusion))]
)
def test_weights_cross_from_torch_to_flax_with_the_same_logits_and_values(parts):
    card = PolicyCard(
        **{"player": "real", "env": None, "observation_size": 7, "action_count": 3, "width": 8, "depth": 3} | parts
    )
    network, generator = OfflineNetwork(card).requires_grad_(False), np.random.default_rng(0)
    for tensor in network.state_dict().values():  # so that no gate, scale or statistic is at its default
        tensor *= torch.tensor(generator.uniform(0.2, 1.5, tensor.shape))
        tensor += 0.01
    seen, labels = (generator.random((4, size), "f") for size in (card.observation_size, card.label_width or 0))
    inputs = torch.tensor(seen), torch.tensor(labels) if card.label_width else None

    params = flax_params({name: tensor.numpy() for name, tensor in network.state_dict().items()})
    outputs = forward(network_of(card), params, np.hstack([seen, labels]))
    np.testing.assert_allclose(outputs.logits, network.logits(*inputs), atol=1e-5)
    np.testing.assert_allclose(outputs.values, network.values(*inputs), atol=1e-5)


@pytest.mark.slow
def test_only_the_real_arm_learns_what_only_the_labels_tell(tmp_path):
    online = "online={arms: [baseline, real, zero, shuffled], total_steps: 2560, num_envs: 32, rollout_steps: 8}"
    tuning = "online={learning_rate: 1e-2, gamma: 0}"
    study = (f"env.name={TOYS}:Riddle", "labeller.every=1", "awr={arms: [baseline], seeds: [0]}")
    built = build(tmp_path, *study, online, tuning, "evaluation={episodes: 32, num_envs: 32}")
    summary = built["report"].read_json("summary.json")
    assert summary["arms"]["online_real"]["mean"] > 5.5
    assert all(summary["arms"][f"online_{arm}"]["mean"] < 4 for arm in ("baseline", "zero", "shuffled"))
    assert summary["differences"]["online_real - online_shuffled"]["mean"] > 2


def test_labels_are_refreshed_every_n_steps_of_an_episode_and_held_through_its_last_observation():
    class Echo(LiveFeed):
        def labels(self, request):
            assert [len(past.actions) for past in request.pasts] == [min(step, 2) for step in request.steps]
            assert all(
                (past.observations[-1:, 3] * 10).round().tolist() in ([], [step - 1])
                for past, step in zip(request.pasts, request.steps, strict=True)
            )
            return np.column_stack([request.steps, request.worlds])

    env = toy_environment("Signs", time_limit=6)
    source = LabelledWorlds(env, Echo(env, None, every=3, history=2), 2, None)
    worlds, episodes = source.start([key_for("test", slot) for slot in range(8)]), set()
    for number in range(20):
        advanced = source.advance(worlds, np.zeros(8, "i4"), key_for("step", number))
        np.testing.assert_array_equal(advanced.next_observations[:, 4:], worlds.observations[:, 4:])
        worlds = advanced.worlds
        steps, labelled_at, episode = np.asarray(worlds.observations[:, 3:]).T
        np.testing.assert_array_equal(labelled_at, (steps * 10).round() // 3 * 3)
        episodes |= set(episode)
    assert len(episodes) >= 8 * 4


@pytest.mark.parametrize("arm", ["baseline", "shuffled", "real"])
def test_only_observations_that_a_model_reads_cross_to_the_host(monkeypatch, arm):
    class Reader(LiveFeed):
        def labels(self, request):
            read.extend(request.observations)
            return np.ones((len(request.worlds), 2))

    def counting(convert, kind):
        def counted(tree, *arguments, **options):
            for leaf in jax.tree.leaves(tree):
                if isinstance(leaf, kind):
                    moved[id(leaf)] = leaf  # once, though one of these functions calls another
            return convert(tree, *arguments, **options)

        return counted

    env = toy_environment("WideSigns", time_limit=12)
    feeds = {"shuffled": ShuffledFeed(np.ones((3, 2)), 0, every=10), "real": Reader(env, None, every=10, history=0)}
    source = LabelledWorlds(env, feeds.get(arm), 2 if arm in feeds else 0, None)
    read, moved = [], {}
    worlds = source.start([key_for("test", slot) for slot in range(8)])

    read.clear()
    for module, name in [(jax, "device_get"), (np, "asarray"), (np, "array")]:
        monkeypatch.setattr(module, name, counting(getattr(module, name), jax.Array))
    monkeypatch.setattr(jax, "device_put", counting(jax.device_put, np.ndarray))
    for number in range(12):
        worlds = source.advance(worlds, np.zeros(8, "i4"), key_for("step", number)).worlds

    bytes_in_a_row = 4 * env.spec.observation_size
    assert bool(read) == (arm == "real")
    rows_moved = sum(array.nbytes for array in moved.values()) / bytes_in_a_row
    assert len(read) <= rows_moved < 2 * len(read) + 1  # of 96 that were played


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["real", "shuffled"])
def test_an_interrupted_run_ends_with_the_same_bytes(toy_home, tmp_path, interrupt, arm):
    study = (SHORT, f"online.arms=[{arm}]", "awr.seeds=[0]", "labeller.history=2")
    whole = build(toy_home, *study, assets=["online_policy"])[f"online_policy[{arm}/0]"].manifest
    build(tmp_path / "other", *study, until="hidden_stats")
    interrupt("training", 3)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "other", *study, "execution.checkpoint_seconds=0", assets=["online_policy"])
    resumed = build(tmp_path / "other", *study, assets=["online_policy"])[f"online_policy[{arm}/0]"].manifest
    assert (resumed.summary["resumed_at_step"], resumed.digest) == (192, whole.digest)


@pytest.mark.parametrize("start", ["scratch", "awr"])
def test_a_labeller_that_has_drifted_is_refused(toy_home, monkeypatch, start):
    monkeypatch.setenv("TOY_FAULT", "drift")
    with pytest.raises(BadInput, match="canary"):
        build(toy_home, SHORT, "online.arms=[real]", f"online.start={start}", until="online_policy")


@pytest.mark.slow
def test_fine_tuning_starts_from_the_offline_policy_and_improves_on_it(toy_home, cli):
    study = (*ONE_POLICY, SHORT, "online={arms: [real], start: awr}", "evaluation.episodes=64")
    unmoved = build(toy_home, *study, "online.learning_rate=1e-12", until="online_policy")
    before, after = (load_policy(unmoved[f"{asset}[real/0]"].path) for asset in ("awr_policy", "online_policy"))
    inputs = np.eye(4), np.random.default_rng(0).normal(size=(4, 6))
    np.testing.assert_allclose(after.logits(*inputs), before.logits(*inputs), atol=1e-5)

    tuned = build(toy_home, *study, "online={total_steps: 1280, learning_rate: 1e-2, gamma: 0}")
    summary = tuned["report"].read_json("summary.json")
    assert summary["differences"]["online_real - real"]["mean"] > 2
    reply = cli(
        "evaluate", tuned["online_policy[real/0]"].path, "--episodes=64", "--set=evaluation.num_envs=4", "--json"
    )
    assert reply.json["path"] == str(tuned["evaluation[online_real/0]"].path)


@pytest.mark.slow
def test_a_checkpoint_from_elsewhere_is_fine_tuned_unless_it_does_not_fit(cli, toy_home, tmp_path):
    start = build(toy_home)["awr_policy[real/1]"]
    study = (SHORT, "online.arms=[real]", f"online.start={start.path}", "awr.seeds=[0]")
    built = build(tmp_path / "other", *study, assets=["online_policy"])
    tuned = built["online_policy[real/0]"]
    assert start.manifest.fingerprint in tuned.manifest.settings["online"]["start"]
    [_, *behind], behind_start = (cli("lineage", policy.path, "--json").json["artifacts"] for policy in (tuned, start))
    assert behind == behind_start
    start.path.rename(tmp_path / "moved")
    [_, lost] = cli("lineage", tuned.path, "--json").json["artifacts"]
    assert (lost["fingerprint"], lost["path"]) == (start.manifest.fingerprint, None)
    (tmp_path / "moved").rename(start.path)

    for change, problem in ((f"env.name={TOYS}:Riddle", "same environment"), ("online.arms=[zero]", r"to \[real\]")):
        with pytest.raises(BadInput, match=problem):
            load_experiment(TOY, [*study, change])
    with pytest.raises(BadInput, match=r"labeller\.every changed"):
        build(tmp_path / "other", *study, "labeller.every=2")


@pytest.mark.slow
@pytest.mark.parametrize("is_finished", [True, False])
def test_gc_keeps_the_checkpoint_that_an_experiment_starts_from(toy_home, cli, is_finished):
    start = build(toy_home)["awr_policy[baseline/1]"]
    study = (SHORT, "name=tuning", "online.arms=[baseline]", f"online.start={start.path}", "awr.seeds=[0]")
    if is_finished:
        build(toy_home, *study)
    else:
        RunState(load_experiment(TOY, study), Home.at(toy_home)).close()
    reply = cli("gc", "--forget=toy", "--unregister", "--home", toy_home, "--json")
    garbage = {item["path"] for item in reply.json["garbage"]}
    assert str(start.path) not in garbage
    assert any("awr_policy" in path for path in garbage)
