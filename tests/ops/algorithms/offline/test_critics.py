import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from ops.algorithms.offline.awr import lambda_returns
from ops.policies.card import CURVES
from pipeline import load_policy
from pipeline.commands.importing import import_minari
from resources.home.layout import Home
from resources.store.tables import read_table
from resources.store.tensors import WEIGHTS
from tests.gym_toys import Junction
from tests.helpers import ROOT, TOYS, build

TEMPORAL = ["td_lambda", "iql"]


@pytest.mark.parametrize("decay", [0, 0.8, 1])
def test_lambda_returns_are_the_weighted_mean_of_n_step_returns(decay):
    generator, gamma, expected = np.random.default_rng(0), 0.9, []
    lengths, terminated = np.array([1, 5, 4, 1]), np.array([True, False, True, False])
    rewards, values = generator.normal(size=(2, lengths.sum()))
    for end, length, has_ended in zip(np.cumsum(lengths), lengths, terminated, strict=True):
        for step in range(end - length, end):
            total, left = 0, end - step
            for n in range(1, left + 1):
                later = 0 if n == left and has_ended else values[step + n - 1]
                n_step = sum(gamma**k * rewards[step + k] for k in range(n)) + gamma**n * later
                total += decay ** (n - 1) * (1 if n == left else 1 - decay) * n_step
            expected.append(total)
    np.testing.assert_allclose(lambda_returns(rewards, values, lengths, terminated, gamma, decay), expected)


def played(place, *actions):
    env = Junction()
    first = env.reset(options={"place": place})[0]
    seen, rewards, ended, late, _ = map(list, zip(*map(env.step, actions), strict=True))
    return EpisodeBuffer(None, None, None, [first, *seen], list(actions), rewards, ended, late)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_iql_stitches_two_halves_of_episodes_and_monte_carlo_does_not(tmp_path, monkeypatch):
    """No episode from the start ever earns 1. Those from the side door show how."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [played(Junction.START, 0), played(Junction.START, 1, 0), played(Junction.SIDE_DOOR, 1, 1)] * 20
    spaces = {"observation_space": Junction.observation_space, "action_space": Junction.action_space}
    minari.create_dataset_from_buffers("junction-v0", episodes, **spaces)
    import_minari([tmp_path / "junction-v0" / "data"], "junction", Home.at(tmp_path / "home"), 1000, replays=True)
    settings = [f"env.name={ROOT}/tests/gym_toys.py:Junction", "dataset={imported: junction, labelled: false}"]
    settings += ["awr={arms: [baseline], seeds: [0, 1], steps: 400, learning_rate: 3e-3, target_rate: 0.05}"]

    def returns(critic):
        built = build(
            tmp_path / "home", *settings, "evaluation.actions=greedy", f"awr.critic={critic}", until="evaluation"
        )
        return [built[f"evaluation[baseline/{seed}]"].manifest.summary["mean"] for seed in (0, 1)]

    assert returns("iql") == [1, 1]
    assert returns("monte_carlo") == pytest.approx([0.3, 0.3])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("critics")


QUICK = ["awr={seeds: [0], arms: [baseline], learning_rate: 1e-2, target_rate: 0.2, early_stopping: false}"]


@pytest.mark.slow
@pytest.mark.parametrize("critic", TEMPORAL)
def test_from_random_play_each_learns_what_pays_unless_advantages_are_ignored(home, critic):
    def chance_of_paying(*settings):
        built = build(
            home, *QUICK, f"awr.critic={critic}", "returns.gamma=0.5", "awr.steps=300", *settings, until="awr_policy"
        )
        odds = np.exp(load_policy(built["awr_policy[baseline/0]"].path).logits(np.eye(3, 4)))
        return (odds.diagonal() / odds.sum(axis=1)).mean()

    assert chance_of_paying() > 0.7
    assert chance_of_paying("awr.beta=1e6") < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("critic", TEMPORAL)
@pytest.mark.parametrize(("game", "value"), [("Treadmill", 2), ("DeadlyTreadmill", 1)])
def test_a_truncated_episode_bootstraps_and_a_terminated_one_does_not(home, critic, game, value):
    settings = [
        f"env={{name: '{TOYS}:{game}', time_limit: 1}}",
        "dataset={labelled: false, shards: 1}",
        "returns.gamma=0.5",
    ]
    built = build(home, *QUICK, *settings, f"awr.critic={critic}", "awr.steps=200", until="awr_policy")
    assert load_policy(built["awr_policy[baseline/0]"].path).values([1]) == pytest.approx(value, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("critic", TEMPORAL)
@pytest.mark.parametrize("fusion", ["dual_concat", "concat_raw", "gated_proj", "residual_gated"])
def test_every_arm_and_fusion_trains_with_each(home, critic, fusion):
    arms = "awr={arms: [real, zero, shuffled, lexical], seeds: [0], steps: 4}"
    built = build(home, arms, f"awr.critic={critic}", f"awr.fusion={fusion}", until="awr_policy")
    policy = load_policy(built["awr_policy[real/0]"].path)
    assert np.ptp(policy.values(np.eye(4)[[0, 0]], np.eye(6)[:2])) > 0
    assert len({built[name].read_bytes(WEIGHTS) for name in built if name.startswith("awr_policy")}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("settings", [["awr.critic=td_lambda"], ["awr.critic=iql"], ["awr.arms=[bc]"]], ids=str)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, home, interrupt, settings):
    settings = [*QUICK, *settings, "awr={steps: 60, buffer_steps: 100}", "execution.checkpoint_seconds=0"]
    build(tmp_path, until="returns")
    interrupt("training", 23)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, *settings, until="awr_policy")
    resumed, whole = (list(build(folder, *settings, until="awr_policy").values())[-1] for folder in (tmp_path, home))
    assert resumed.manifest.summary["resumed_at_step"] == 23
    assert resumed.read_bytes(WEIGHTS) == whole.read_bytes(WEIGHTS)
    assert read_table(resumed, CURVES).equals(read_table(whole, CURVES))
