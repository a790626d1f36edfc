"""Frames of stored episodes, made by replaying them. The replay is checked against every stored observation."""

from collections.abc import Sequence

import numpy as np

from ops.envs.environment import Environment
from ops.envs.worlds import JaxVectorEnv
from ops.llm.text.schedule import is_labelled
from resources.errors import CraftlineError
from resources.store.trajectories import Episode

ROUNDING = 1e-5  # other hardware can round the light level differently


def as_pixels(frames: np.ndarray) -> np.ndarray:
    """From floats between 0 and 1."""
    return np.round(frames * 255).clip(0, 255).astype(np.uint8)


def frames_of(env: Environment, episodes: Sequence[Episode], every: int, slots: int) -> list[np.ndarray]:
    """As `replay_frames`, but episodes that were observed as frames need no replay."""
    if env.spec.frame_shape:
        return [as_pixels(episode.observations[:-1:every]) for episode in episodes]
    return replay_frames(env, episodes, every, slots)


def replay_frames(env: Environment, episodes: Sequence[Episode], every: int, slots: int) -> list[np.ndarray]:
    """For each of at most `slots` episodes, the (labelled steps, H, W, 3) frames."""
    keys = [episode.key for episode in episodes if episode.key is not None]
    assert len(keys) == len(episodes), "imported episodes can't be replayed"
    worlds = JaxVectorEnv(env, [keys[slot % len(keys)] for slot in range(slots)])
    frames: list[list[np.ndarray]] = [[] for _ in episodes]
    for step in range(max(map(len, episodes))):
        observations = worlds.observations
        actions = np.zeros(slots, np.int32)
        pictures = worlds.frames() if is_labelled(step, every) else None
        for slot, episode in enumerate(episodes):
            if step >= len(episode):
                continue
            if not np.allclose(observations[slot], episode.observations[step], rtol=0, atol=ROUNDING):
                raise CraftlineError(
                    f"A replayed episode differs from the stored one at step {step}, so its frames would be wrong. "
                    "Run with the kind of device and the libraries in the shard's manifest, or delete the shard "
                    "so that it is collected again."
                )
            actions[slot] = episode.actions[step]
            if pictures is not None:
                frames[slot].append(pictures[slot])
        worlds.step(actions)
    return [np.stack(pictures) for pictures in frames]
