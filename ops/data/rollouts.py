"""A frozen policy or a language model plays a fixed number of steps, which are gathered into whole episodes.

The `trajectories` asset calls this to make its part of the dataset. A *world* is one copy of the game, started from a
random key, and a *slot* is its position among those that play side by side. Observations are kept *packed*, which is
the compact form that they are stored in.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_softmax

from ops.envs.environment import Environment
from ops.envs.worlds import JaxVectorEnv
from ops.llm.player.language_agent import LanguageModelPolicy
from ops.policies.policy import Policy
from ops.randomness import generator_for, key_for, sample_actions
from resources.runtime.progress import Advance
from resources.store.observations import PackedObservations
from resources.store.trajectories import End, PackedEpisode, episode_end

ChooseActions = Callable[[JaxVectorEnv, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""It takes the N worlds, their (N, size) observations and an (N,) mask of those in play.

It returns their (N,) actions, and the actions' log-probabilities.
"""


def choose_with_policy(policy: Policy, num_envs: int, stream: tuple[int, ...]) -> ChooseActions:
    """Return a function that samples actions from the policy. `stream` seeds the sampling."""
    acting = policy.start(num_envs)
    generators = [generator_for("dataset actions", *stream, slot) for slot in range(num_envs)]

    def choose(worlds: JaxVectorEnv, observations: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        acting.forget(worlds.steps == 0)  # a recurrent policy begins each episode with an empty memory
        logits = acting.logits(observations)
        actions = sample_actions(logits, generators)
        return actions, log_softmax(logits, axis=1)[np.arange(num_envs), actions]

    return choose


def choose_with_language_model(player: LanguageModelPolicy) -> ChooseActions:
    """Return a function that asks the language model for actions. Their log-probabilities are unknown, and so NaN."""

    def choose(worlds: JaxVectorEnv, _: np.ndarray, is_playing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return player.choose(worlds, is_playing), np.full(len(is_playing), np.nan)

    return choose


def collect_episodes(
    env: Environment, choose: ChooseActions, steps: int, num_envs: int, stream: tuple[int, ...], advance: Advance
) -> Iterator[PackedEpisode]:
    """Play exactly `steps` steps, shared evenly by `num_envs` worlds, and yield each episode as it ends.

    An episode that is still going when its world has used up its share is `cut`. `stream` seeds the worlds.
    """
    step_budgets = np.full(num_envs, steps // num_envs)
    step_budgets[: steps % num_envs] += 1

    worlds = JaxVectorEnv(env, [key_for("dataset world", *stream, slot, 0) for slot in range(num_envs)])
    buffers = [_EpisodeBuffer() for _ in range(num_envs)]
    codec = env.spec.codec
    observations = worlds.observations

    for step in range(1, step_budgets.max() + 1):
        is_playing = step <= step_budgets
        packed_before = codec.pack(observations)
        actions, log_probs = choose(worlds, observations, is_playing)
        observations, rewards, terminated, truncated = worlds.step(actions)

        playing_slots = np.flatnonzero(is_playing).tolist()
        for slot in playing_slots:
            buffer = buffers[slot]
            buffer.add_observation(packed_before, slot)
            buffer.actions.append(actions[slot])
            buffer.rewards.append(rewards[slot])
            buffer.log_probs.append(log_probs[slot])

            if terminated[slot] or truncated[slot] or step == step_budgets[slot]:
                buffer.add_observation(codec.pack(observations[slot : slot + 1]), 0)
                yield buffer.to_episode(
                    episode_end(terminated[slot], truncated[slot]), worlds.keys[slot], codec.value_type
                )

                buffers[slot] = _EpisodeBuffer()
                if step < step_budgets[slot]:
                    next_key = key_for("dataset world", *stream, slot, step)
                    observations[slot] = worlds.reset([slot], [next_key])[0]
        advance(len(playing_slots))


@dataclass
class _EpisodeBuffer:
    """The buffer holds the steps of an episode in progress, with its observations packed."""

    bits: bytearray = field(default_factory=bytearray)
    values: bytearray = field(default_factory=bytearray)
    actions: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    def add_observation(self, observations: PackedObservations, row: int) -> None:
        """Append one row of a batch of observations."""
        self.bits += observations.bits[row].tobytes()
        self.values += observations.values[row].tobytes()

    def to_episode(self, end: End, key: np.ndarray, value_type: np.dtype) -> PackedEpisode:
        """Return the finished episode. Its last observation must have been added."""
        rows = len(self.actions) + 1
        bits = np.frombuffer(self.bits, np.uint8)
        values = np.frombuffer(self.values, value_type)
        return PackedEpisode(
            observations=PackedObservations(
                bits.reshape(rows, len(bits) // rows), values.reshape(rows, len(values) // rows)
            ),
            actions=np.array(self.actions, np.int32),
            rewards=np.array(self.rewards, np.float32),
            log_probs=np.array(self.log_probs, np.float32),
            end=end,
            key=key.copy(),
        )
