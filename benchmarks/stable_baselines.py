"""These helpers race Stable-Baselines3 on the same worlds as Craftline."""

import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ops.algorithms.host_envs import HostEnvs

_ROUNDS = 5


def race_stable_baselines(train_once: Callable[[], object], baseline: Any, steps: int) -> None:
    """Print the steps a second of Craftline's `train_once`, and of the Stable-Baselines3 model `baseline`.

    They take turns of `steps` steps, and the first round is left out.
    """

    def rate_of(train: Callable[[], object]) -> float:
        started = time.perf_counter()
        train()
        return steps / (time.perf_counter() - started)

    craftline_rates = []
    baseline_rates = []
    for _ in range(_ROUNDS):
        craftline_rates.append(rate_of(train_once))
        baseline_rates.append(rate_of(lambda: baseline.learn(steps, reset_num_timesteps=False)))

    craftline_rate = statistics.median(craftline_rates[1:])
    baseline_rate = statistics.median(baseline_rates[1:])
    print(
        f"Craftline {craftline_rate:,.0f} steps a second, Stable-Baselines3 {baseline_rate:,.0f}: "
        f"{craftline_rate / baseline_rate:.2f}x",
        flush=True,
    )


def as_stable_baselines_env(worlds: "HostEnvs") -> Any:
    """Wrap Craftline's worlds as a `VecEnv` of Stable-Baselines3."""
    from gymnasium import spaces
    from stable_baselines3.common.vec_env import VecEnv

    first_observations = worlds.observations
    world_count = len(first_observations)

    class Adapter(VecEnv):
        def reset(self):
            return worlds.observations

        def step_async(self, actions):
            self._stepped = worlds.step(actions)

        def step_wait(self):
            stepped = self._stepped
            infos = []
            for last, truncated, ended in zip(stepped.observations, stepped.truncated, stepped.ended, strict=True):
                infos.append({"terminal_observation": last, "TimeLimit.truncated": truncated} if ended else {})
            return worlds.observations, stepped.rewards, stepped.ended, infos

        def get_attr(self, *_):
            return [None] * world_count

        # `VecEnv` requires these, though training has no use for them.
        close = set_attr = env_method = env_is_wrapped = get_attr

    low, high = (0, 255) if first_observations.dtype == np.uint8 else (-np.inf, np.inf)
    observation_space = spaces.Box(low, high, first_observations.shape[1:], first_observations.dtype)
    actions = worlds.envs.actions
    action_space = spaces.Box(-1, 1, (actions.count,)) if actions.bounds else spaces.Discrete(actions.count)
    return Adapter(world_count, observation_space, action_space)
