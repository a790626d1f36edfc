"""A stored episode's frames are drawn by replaying it, and the replay is checked against every stored observation.

A dataset of vector observations holds no pictures, but a vision model and the viewer need them. An episode's random key
and its actions replay it exactly. A *labelled* step is one that the model is shown: steps 0, `every`, and so on.
"""

from collections.abc import Sequence

import numpy as np

from ops.envs.environment import Environment
from ops.envs.worlds import JaxVectorEnv
from ops.llm.text.schedule import is_labelled
from resources.errors import CraftlineError
from resources.store.trajectories import Episode

_REPLAY_TOLERANCE = 1e-5  # other hardware can round the light level differently


def as_pixels(frames: np.ndarray) -> np.ndarray:
    """Convert frames from floats between 0 and 1 to uint8."""
    return np.round(frames * 255).clip(0, 255).astype(np.uint8)


def frames_of(env: Environment, episodes: Sequence[Episode], every: int, slots: int) -> list[np.ndarray]:
    """Return each episode's (labelled steps, H, W, 3) uint8 frames, replaying it unless it was observed as frames."""
    if env.spec.frame_shape:
        return [as_pixels(episode.observations[:-1:every]) for episode in episodes]
    return replay_frames(env, episodes, every, slots)


def replay_frames(env: Environment, episodes: Sequence[Episode], every: int, slots: int) -> list[np.ndarray]:
    """Replay episodes side by side, and return the frames of each one's steps 0, `every`…, as (steps, H, W, 3) uint8.

    There may be at most `slots` episodes. That many worlds are always played, so that one compiled shape serves.
    """
    keys = [episode.key for episode in episodes if episode.key is not None]
    assert len(keys) == len(episodes), "imported episodes can't be replayed"
    worlds = JaxVectorEnv(env, [keys[slot % len(keys)] for slot in range(slots)])

    frames_by_episode: list[list[np.ndarray]] = [[] for _ in episodes]
    longest = max(len(episode) for episode in episodes)
    for step in range(longest):
        observations = worlds.observations
        frames = worlds.frames() if is_labelled(step, every) else None
        actions = np.zeros(slots, np.int32)
        for slot, episode in enumerate(episodes):
            if step >= len(episode):
                continue
            _require_as_stored(observations[slot], episode, step)
            actions[slot] = episode.actions[step]
            if frames is not None:
                frames_by_episode[slot].append(frames[slot])
        worlds.step(actions)
    return [np.stack(episode_frames) for episode_frames in frames_by_episode]


def _require_as_stored(observation: np.ndarray, episode: Episode, step: int) -> None:
    if not np.allclose(observation, episode.observations[step], rtol=0, atol=_REPLAY_TOLERANCE):
        raise CraftlineError(
            f"A replayed episode differs from the stored one at step {step}, so its frames would be wrong. "
            "Run with the kind of device and the libraries in the shard's manifest, or delete the shard "
            "so that it is collected again."
        )
