"""A user's encoder is tried on a few real observations before a run, so that a faulty one costs no training.

An *encoder* is a function from observations to the features that a network reads. JAX runs it for PPO, and NumPy for
offline training, in batches of any size. A policy is only right if all of those give the same features.
"""

import jax
import numpy as np

from ops.envs.loading import load_environment
from ops.envs.settings import EnvSettings
from ops.envs.worlds import JaxVectorEnv
from ops.policies.encoders import load_encoder
from ops.randomness import key_for
from resources.errors import BadInput
from resources.plugins import Locations

_WORLDS = 4


def try_encoder(name: str, field: str, game: EnvSettings, locations: Locations, device: str) -> None:
    """Refuse the encoder with this pinned name, unless it is one function of each observation alone."""
    env = load_environment(game, locations, device)
    if env.spec.frame_shape:
        raise BadInput(f"{field} is for vectors, and this game's observations are frames. Set it to none.", field=field)

    encoder = load_encoder(name, game, env.spec.observation_size, locations, field)
    assert encoder
    observations = JaxVectorEnv(env, [key_for("encoder trial", world) for world in range(_WORLDS)]).observations
    features = encoder.features(observations)

    if not np.isfinite(features).all():
        raise BadInput(f"{field} gives NaN or infinite features for a first observation. Fix it.", field=field)

    one_at_a_time = [encoder.features(observation) for observation in observations]
    if not _agree(features, one_at_a_time):
        raise BadInput(
            f"{field} gives an observation other features alone than in a batch. Make each row of features depend "
            "only on its own observation: not on other rows, earlier calls or chance.",
            field=field,
        )

    if not _agree(features, [jax.jit(encoder.features)(observation) for observation in observations]):
        raise BadInput(f"{field} gives other features with jax.numpy than with numpy. Make them agree.", field=field)


def _agree(features: np.ndarray, rows: list[np.ndarray]) -> bool:
    """Say whether rows that were computed in another way are these features, but for rounding."""
    same_width = all(row.shape == features.shape[1:] for row in rows)
    return same_width and np.allclose(features, np.stack(rows), rtol=1e-3, atol=1e-4)
