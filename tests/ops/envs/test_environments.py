import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, FULL, OBSERVATION_SIZES, EnvSettings
from ops.envs.worlds import JaxVectorEnv, replace_ended
from ops.randomness import key_for
from pipeline import BadInput
from tests.helpers import toy_environment


@pytest.mark.parametrize(("name", "actions", "achievements"), [(FULL, 43, 67), (CLASSIC, 17, 22)])
def test_the_spec_matches_the_game(name, actions, achievements):
    env = load_environment(EnvSettings(name=name), {})
    observation, _ = jax.eval_shape(env.reset, key_for("test"))
    assert observation.shape == (env.spec.observation_size,) == (OBSERVATION_SIZES[name],)
    assert (env.spec.action_count, len(env.spec.achievements)) == (actions, achievements)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "limit"), [(CLASSIC, 10_000), pytest.param(FULL, 100_000, marks=pytest.mark.slow)])
def test_death_and_victory_terminate_and_the_time_limit_truncates(name, limit):
    worlds = JaxVectorEnv(load_environment(EnvSettings(name=name), {}), [key_for("test")] * 4)
    states = worlds.batch.states
    game = states.world.replace(  # playing on, dead, out of time, and dead or victorious at the limit
        player_health=states.world.player_health * jnp.array([1, 0, 1, int(name == FULL)]),
        timestep=jnp.array([5, 5, limit - 1, limit - 1]),
    )
    if name == FULL:
        game = game.replace(boss_progress=jnp.array([0, 0, 0, 8]))
    worlds.batch = worlds.batch._replace(states=states._replace(world=game))
    stepped = worlds.step(np.zeros(4, int))
    assert stepped.terminated.tolist() == [False, True, False, True]
    assert stepped.truncated.tolist() == [False, False, True, False]


@pytest.mark.parametrize(("ratio", "distinct"), [(None, 5), (2, 5), (6, 2)])
def test_only_ended_worlds_are_replaced(ratio, distinct):
    env = toy_environment("Riddle")
    worlds = JaxVectorEnv(env, [key_for("test", slot) for slot in range(12)])
    worlds.step(np.zeros(12, int))
    ended = np.isin(np.arange(12), [0, 3, 4, 9, 11])
    after = jax.jit(replace_ended, static_argnums=(0, 1))(env, ratio, key_for("reset"), worlds.batch, ended)

    np.testing.assert_array_equal(after.observations[~ended], worlds.observations[~ended])
    np.testing.assert_array_equal(after.states.world["room"], ~ended)
    assert len(np.unique(after.states.world["ticket"][ended])) == distinct


def test_an_environment_with_observations_of_the_wrong_width_is_refused():
    with pytest.raises(BadInput, match=r"\(4,\), but the spec says float32 \(5,\)"):
        toy_environment("WrongWidth")
