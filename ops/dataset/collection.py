"""Playing a fixed number of steps with a frozen policy, as whole episodes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_softmax

from ops.envs.environment import Environment
from ops.envs.worlds import Worlds
from ops.policies.policy import Policy
from ops.randomness import generator_for, key_for, sample_actions
from resources.progress import Advance
from resources.store.observations import ObservationCodec, Packed
from resources.store.trajectories import End, Episode, ending


@dataclass
class _Recording:
    """An episode in progress. Its observations wait packed, since an episode can be very long."""

    observations: list[Packed] = field(default_factory=list)
    actions: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    def finish(self, last: np.ndarray, end: End, key: np.ndarray, codec: ObservationCodec) -> Episode:
        return Episode(
            observations=np.vstack([codec.unpack(Packed.join(self.observations)), last]),
            actions=np.array(self.actions, np.int32),
            rewards=np.array(self.rewards, np.float32),
            log_probs=np.array(self.log_probs, np.float32),
            end=end,
            key=key.copy(),
        )


def collect_episodes(
    env: Environment, policy: Policy, steps: int, num_envs: int, stream: tuple[int, ...], advance: Advance
) -> Iterator[Episode]:
    """Exactly `steps` steps, shared evenly by the worlds. `stream` names the randomness."""
    budgets = np.full(num_envs, steps // num_envs) + (np.arange(num_envs) < steps % num_envs)
    worlds = Worlds(env, [key_for("dataset world", *stream, slot, 0) for slot in range(num_envs)])
    generators = [generator_for("dataset actions", *stream, slot) for slot in range(num_envs)]
    recordings, codec = [_Recording() for _ in range(num_envs)], env.spec.codec

    for step in range(1, budgets.max() + 1):
        observations = worlds.observations
        packed, logits = codec.pack(observations), policy.logits(observations)
        actions, log_probs = sample_actions(logits, generators), log_softmax(logits, axis=1)
        rewards, terminated, truncated = worlds.step(actions)
        playing = np.flatnonzero(step <= budgets).tolist()
        for slot in playing:
            recording = recordings[slot]
            recording.observations.append(packed.take(np.array([slot])))
            recording.actions.append(actions[slot])
            recording.rewards.append(rewards[slot])
            recording.log_probs.append(log_probs[slot, actions[slot]])
            if terminated[slot] or truncated[slot] or step == budgets[slot]:
                end = ending(terminated[slot], truncated[slot])
                yield recording.finish(worlds.observations[slot], end, worlds.keys[slot], codec)
                recordings[slot] = _Recording()
                if step < budgets[slot]:
                    worlds.restart(slot, key_for("dataset world", *stream, slot, step))
        advance(len(playing))
