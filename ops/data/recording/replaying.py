"""Turning a recorded game into an ordinary episode."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ops.data.recording.settings import Played
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.worlds import JaxVectorEnv
from resources.errors import CraftlineError
from resources.store.manifest import Summary
from resources.store.observations import Packed
from resources.store.trajectories import PackedEpisode, TrajectoryWriter, ending, summary_of


def digest_of(rewards: Sequence[float]) -> str:
    return hashlib.sha256(np.round(np.multiply(rewards, 1000)).astype("<i8").tobytes()).hexdigest()[:16]


def write_game(game: Played, folder: Path, device: str) -> Summary:
    env = load_environment(game.env, {}, device)
    writer = TrajectoryWriter(folder, game.env.name, env.spec.codec, env.spec.action_count)
    writer.add(_replayed(env, game))
    return summary_of(writer.close())


def _replayed(env: Environment, game: Played) -> PackedEpisode:
    key = np.array(game.key, np.uint32)
    actions = np.frombuffer(bytes.fromhex(game.actions), np.uint8).astype(np.int32)
    world, codec = JaxVectorEnv(env, [key]), env.spec.codec
    seen, rewards = [codec.pack(world.observations)], []
    for action in actions:
        stepped = world.step(action[None])
        seen.append(codec.pack(stepped.observations))
        rewards.append(float(stepped.rewards[0]))
    if digest_of(rewards) != game.rewards_digest:
        raise CraftlineError(
            "A recorded game replays differently here. Use the device and libraries that it was played with."
        )
    return PackedEpisode(
        observations=Packed.join(seen),
        actions=actions,
        rewards=np.array(rewards, np.float32),
        log_probs=np.full(len(actions), np.nan, np.float32),
        end=ending(stepped.terminated[0], stepped.truncated[0]),
        key=key,
    )
