import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ops.algorithms.ppo.ppo import Minibatch, PpoUpdate, Rollout, RolloutState, ScanCollector, estimate_advantages
from ops.algorithms.ppo.ppo_policy import PpoTrainer
from ops.algorithms.ppo.settings import PpoSettings
from ops.envs.worlds import JaxVectorEnv
from ops.policies.flax_network import ActorCritic, forward
from ops.randomness import key_for
from pipeline import CraftlineError
from tests.helpers import build, toy_environment

SMALL = {"num_envs": 16, "rollout_steps": 16, "total_steps": 15_360, "width": 16, "learning_rate": 3e-3}
SIGNS = np.hstack([np.eye(3), np.zeros((3, 1))])


def train(env, observations, **settings):
    """The trained policy's probabilities and values for `observations`."""
    settings = PpoSettings(**SMALL | settings)
    trainer = PpoTrainer(env, settings, seed=0)
    for _ in range(settings.updates):
        trainer.train_once()
    logits, values, *_ = forward(trainer.network, trainer.train_state.params, jnp.array(observations))
    return np.array(jax.nn.softmax(logits)), np.array(values)


@pytest.mark.slow
@pytest.mark.parametrize("resets", ["on_demand", "optimistic"])
def test_ppo_learns_to_follow_the_sign(resets):
    probabilities, _ = train(toy_environment("Signs"), SIGNS, resets=resets, gamma=0.5)
    assert probabilities.diagonal().min() > 0.9


def test_without_reward_it_does_not():
    probabilities, _ = train(toy_environment("UnpaidSigns"), SIGNS, gamma=0.5)
    assert probabilities.diagonal().min() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [("Treadmill", 1 / (1 - 0.8)), ("DeadlyTreadmill", 1)])
def test_a_truncated_episode_bootstraps_and_a_terminated_one_does_not(name, value):
    _, values = train(toy_environment(name, time_limit=1), [[1.0]], gamma=0.8, learning_rate=1e-2)
    assert values[0] == pytest.approx(value, rel=0.05)


@pytest.mark.slow
def test_a_truncated_episode_bootstraps_from_its_last_observation_not_the_next_ones_first():
    env, network = toy_environment("Signs", time_limit=2), ActorCritic(3, 8, 1)
    worlds = JaxVectorEnv(env, [key_for("test", slot) for slot in range(8)]).batch
    params = network.init(key_for("weights"), worlds.observations)["params"]
    params["critic"]["hidden_0"]["kernel"] = params["critic"]["hidden_0"]["kernel"].at[:3].set(0)  # sees only time
    _, rollout, _ = ScanCollector(env, network, 9, None).collect(
        params, RolloutState(worlds, jnp.zeros(8)), key_for("go")
    )

    one_step_later = forward(network, params, rollout.observations.at[..., 3].add(0.1))[1]
    assert rollout.truncated.sum() > 10
    alive = ~rollout.terminated
    np.testing.assert_allclose(rollout.next_values[alive], one_step_later[alive], atol=1e-5)


def test_advantages_match_the_sum_that_defines_them():
    generator = np.random.default_rng(0)
    rewards, values, next_values = generator.normal(size=(3, 30, 4))
    ends = generator.choice(3, size=(30, 4), p=[0.8, 0.1, 0.1])
    rollout = Rollout(None, None, None, values, rewards, next_values, terminated=ends == 1, truncated=ends == 2)

    expected = np.zeros((30, 4))
    for start, world in np.ndindex(30, 4):
        for t in range(start, 30):
            future = 0 if ends[t, world] == 1 else next_values[t, world]
            expected[start, world] += (0.9 * 0.7) ** (t - start) * (rewards[t, world] + 0.9 * future - values[t, world])
            if ends[t, world]:
                break
    np.testing.assert_allclose(estimate_advantages(rollout, 0.9, 0.7), expected, atol=1e-5)


@pytest.mark.slow
def test_the_loss_matches_a_calculation_by_hand():
    generator, network = np.random.default_rng(0), ActorCritic(3, 8, 1)
    observations, actions = generator.normal(size=(20, 4)), generator.integers(3, size=20)
    old_log_probs, (old_values, advantages) = np.log(generator.uniform(0.1, 0.7, 20)), generator.normal(size=(2, 20))
    params = network.init(key_for("weights"), observations)["params"]
    batch = Minibatch(*map(jnp.array, (observations, actions, old_log_probs, old_values, advantages)))

    terms = []
    for i, (logits, value) in enumerate(
        zip(*map(np.array, forward(network, params, batch.observations)[:2]), strict=True)
    ):
        probabilities = np.exp(logits) / np.exp(logits).sum()
        ratio = probabilities[actions[i]] / np.exp(old_log_probs[i])
        advantage = (advantages[i] - advantages.mean()) / advantages.std()
        gain = advantage * (min(ratio, 1.2) if advantage > 0 else max(ratio, 0.8))
        target, held_back = old_values[i] + advantages[i], np.clip(value, old_values[i] - 0.2, old_values[i] + 0.2)
        error = max((value - target) ** 2, (held_back - target) ** 2) / 2
        terms.append(-gain + 0.5 * error + 0.01 * (probabilities * np.log(probabilities)).sum())
    assert PpoUpdate(network, PpoSettings()).loss(params, batch)[0] == pytest.approx(np.mean(terms), abs=1e-5)


@pytest.mark.parametrize(("lose_a_snapshot", "resumed_at"), [(False, 3 * 64), (True, 0)])
def test_an_interrupted_run_ends_with_the_same_bytes(tmp_path, toy_home, interrupt, lose_a_snapshot, resumed_at):
    interrupt("training", 3)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, "execution.checkpoint_seconds=0", until="ppo_policy")
    if lose_a_snapshot:
        next(tmp_path.glob("checkpoints/**/snapshot-128.safetensors")).unlink()
    resumed = build(tmp_path, until="ppo_policy")["ppo_policy"].manifest

    assert resumed.summary["resumed_at_step"] == resumed_at
    assert resumed.digest == build(toy_home)["ppo_policy"].manifest.digest
    assert list(tmp_path.glob("checkpoints/*/*")) == []


def test_divergence_is_an_error_not_a_checkpoint(tmp_path):
    with pytest.raises(CraftlineError, match="not finite"):
        build(tmp_path, "ppo.learning_rate=9e17", until="ppo_policy")
