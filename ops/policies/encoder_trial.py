"""A user's encoder is tried on a few real observations before a run, so that a faulty one costs no training.

An *encoder* is a function from observations to the features that a network reads. JAX runs it for PPO, and NumPy for
offline training, in batches of any size. A policy is only right if all of those give the same features.
"""

import jax
import numpy as np

from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.settings import EnvSettings
from ops.envs.worlds import JaxVectorEnv
from ops.policies.encoders import are_same_features, load_encoder
from ops.randomness import generator_for, key_for
from resources.errors import BadInput
from resources.plugins import Locations

_WORLDS = 4
_STEPS = 4  # since in many games, all worlds start alike


def try_encoder(name: str, field: str, game: EnvSettings, locations: Locations, device: str) -> None:
    """Refuse the encoder with this pinned name, unless it is one function of each observation alone."""
    env = load_environment(game, locations, device)
    if env.spec.frame_shape:
        raise BadInput(f"{field} is for vectors, and this game's observations are frames. Set it to none.", field=field)

    encoder = load_encoder(name, game, env.spec.observation_size, locations, field)
    assert encoder
    observations = observations_of_random_play(env)
    features = encoder.finite_features(observations)

    one_at_a_time = [encoder.features(observation) for observation in observations]
    if not all(map(are_same_features, features, one_at_a_time)):
        raise BadInput(
            f"{field} gives an observation other features alone than in a batch. Make each row of features depend "
            "only on its own observation: not on other rows, earlier calls or chance.",
            field=field,
        )

    if not are_same_features(features, np.asarray(jax.jit(encoder.features)(observations))):
        raise BadInput(f"{field} gives other features with jax.numpy than with numpy. Make them agree.", field=field)


def observations_of_random_play(env: Environment) -> np.ndarray:
    """Return (N, size) observations from the first few steps of a few worlds."""
    worlds = JaxVectorEnv(env, [key_for("encoder trial", world) for world in range(_WORLDS)])
    generator = generator_for("encoder trial")
    observations = [worlds.observations]
    for _ in range(_STEPS):
        stepped = worlds.step(generator.integers(env.spec.action_count, size=_WORLDS))
        observations.append(stepped.observations)
        worlds.reset(np.flatnonzero(stepped.terminated | stepped.truncated))
    return np.concatenate(observations)
