"""Real Craftax play, saved as Craftax_Baselines saves it, and the episodes that it held."""

import functools
from typing import NamedTuple

import numpy as np

from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, CRAFTAX_GAMES, EnvSettings
from ops.envs.worlds import JaxVectorEnv
from ops.randomness import key_for

ENVS, STEPS = 4, 32  # in a file


class Play(NamedTuple):
    """Each is (steps, ENVS, ...). There is one more step of observations."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    log_prob: np.ndarray


@functools.cache
def real_play(game=CLASSIC, files=12):
    """Random play, where a world that ends is replaced at once."""
    env, generator = load_environment(EnvSettings(name=game), {}), np.random.default_rng(0)
    worlds = JaxVectorEnv(env, [key_for("old files", slot) for slot in range(ENVS)])
    seen, steps = [worlds.observations], []
    for step in range(files * STEPS):
        actions = generator.integers(env.spec.action_count, size=ENVS)
        _, rewards, terminated, truncated = worlds.step(actions)
        done = terminated | truncated
        for slot in np.flatnonzero(done):
            worlds.reset([slot], [key_for("old files", slot, step)])
        seen.append(worlds.observations)
        steps.append((actions, rewards, done, -generator.random(ENVS, np.float32)))
    return Play(np.stack(seen).reshape(-1, ENVS, *CRAFTAX_GAMES[game].shape), *map(np.stack, zip(*steps, strict=True)))


def rows_of(array, number, shift=0):
    return np.concatenate(array[number * STEPS + shift : (number + 1) * STEPS + shift])


def arrays_of(play, number):
    return {key: rows_of(array, number) for key, array in play._asdict().items()} | {
        "next_obs": rows_of(play.obs, number, shift=1)
    }


def save(folder, play, numbers, form=lambda arrays: arrays, **per_step):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        arrays = arrays_of(play, number) | {key: rows_of(array, number) for key, array in per_step.items()}
        np.savez_compressed(folder / f"trajectories_batch_{number:06}.npz", **form(arrays))
    return folder


def without(arrays, *keys):
    return {key: array for key, array in arrays.items() if key not in keys}


def episodes_in(play, numbers):
    """Each as its environment and its steps, found by walking through time."""
    saved, episodes = {number * STEPS + offset for number in numbers for offset in range(STEPS)}, []
    for env in range(ENVS):
        steps = []
        for step in sorted(saved):
            steps.append(step)
            if play.done[step, env] or step + 1 not in saved:
                episodes.append((env, steps))
                steps = []
    return episodes


def health_labels(play, width=6):
    """Noise, with health added along one direction."""
    noise = np.random.default_rng(1).normal(size=(*play.done.shape, width))
    return (noise + 30 * play.obs[:-1, :, CRAFTAX_GAMES[CLASSIC].map_size + 12, None]).astype(np.float16)
