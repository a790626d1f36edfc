"""Playing a fixed number of steps with a frozen policy or a language model, as whole episodes."""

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
from resources.store.observations import Packed
from resources.store.trajectories import End, PackedEpisode, ending


@dataclass
class _Recording:
    """An episode in progress, with its observations packed."""

    bits: bytearray = field(default_factory=bytearray)
    values: bytearray = field(default_factory=bytearray)
    actions: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    def see(self, observations: Packed, slot: int) -> None:
        self.bits += observations.bits[slot].tobytes()
        self.values += observations.values[slot].tobytes()

    def finish(self, end: End, key: np.ndarray, value_type: np.dtype) -> PackedEpisode:
        rows = len(self.actions) + 1
        bits = np.frombuffer(self.bits, np.uint8)
        values = np.frombuffer(self.values, value_type)
        return PackedEpisode(
            observations=Packed(bits.reshape(rows, len(bits) // rows), values.reshape(rows, len(values) // rows)),
            actions=np.array(self.actions, np.int32),
            rewards=np.array(self.rewards, np.float32),
            log_probs=np.array(self.log_probs, np.float32),
            end=end,
            key=key.copy(),
        )


Choose = Callable[[JaxVectorEnv, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""(worlds, their observations, a mask of those in play) -> actions and their log-probabilities"""


def policy_choices(policy: Policy, num_envs: int, stream: tuple[int, ...]) -> Choose:
    acting = policy.start(num_envs)
    generators = [generator_for("dataset actions", *stream, n) for n in range(num_envs)]

    def choose(worlds: JaxVectorEnv, observations: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        acting.forget(worlds.steps == 0)
        actions = sample_actions(logits := acting.logits(observations), generators)
        return actions, log_softmax(logits, axis=1)[np.arange(num_envs), actions]

    return choose


def player_choices(player: LanguageModelPolicy) -> Choose:
    return lambda worlds, _, playing: (player.choose(worlds, playing), np.full(len(playing), np.nan))


def collect_episodes(
    env: Environment, choose: Choose, steps: int, num_envs: int, stream: tuple[int, ...], advance: Advance
) -> Iterator[PackedEpisode]:
    """Exactly `steps` steps, shared evenly by the worlds. `stream` names the randomness."""
    budgets = np.full(num_envs, steps // num_envs) + (np.arange(num_envs) < steps % num_envs)
    worlds = JaxVectorEnv(env, [key_for("dataset world", *stream, slot, 0) for slot in range(num_envs)])
    recordings = [_Recording() for _ in range(num_envs)]
    codec, reached = env.spec.codec, worlds.observations

    for step in range(1, budgets.max() + 1):
        packed = codec.pack(reached)
        actions, log_probs = choose(worlds, reached, step <= budgets)
        reached, rewards, terminated, truncated = worlds.step(actions)
        playing = np.flatnonzero(step <= budgets).tolist()
        for slot in playing:
            recording = recordings[slot]
            recording.see(packed, slot)
            recording.actions.append(actions[slot])
            recording.rewards.append(rewards[slot])
            recording.log_probs.append(log_probs[slot])
            if terminated[slot] or truncated[slot] or step == budgets[slot]:
                recording.see(codec.pack(reached[slot : slot + 1]), 0)
                yield recording.finish(ending(terminated[slot], truncated[slot]), worlds.keys[slot], codec.value_type)
                recordings[slot] = _Recording()
                if step < budgets[slot]:
                    reached[slot] = worlds.reset([slot], [key_for("dataset world", *stream, slot, step)])[0]
        advance(len(playing))
