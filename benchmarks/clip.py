"""The CLIP-PPO demo's result, and PPO on frames beside Stable-Baselines3's."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.measuring import summary_of
from pipeline import load_experiment
from pipeline.cli.output import results_table


def robustness(folder: Path) -> None:
    summary = summary_of("clip-demo", folder)
    print(results_table(summary), summary["states"], f"{summary['distinct_starts']} distinct starts", sep="\n")
    for arm, row in summary["arms"].items():
        print(arm, "seen in training", row["overlap"])
        print(arm, {name: round(found["mean"], 2) for name, found in row["returns"].items()})
        print(
            arm, "clean", row["clean"]["seed_means"], "retrieval", row["retrieval"], "probe", row["probes"]["embedding"]
        )


def steps_per_second(steps: int, **contestants: Callable[[], object]) -> None:
    """Each call makes `steps` steps. They take turns, and the first round is left out."""
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(5):
        for name, contestant in contestants.items():
            started = time.perf_counter()
            contestant()
            rates[name].append(steps / (time.perf_counter() - started))
    ours, theirs = (statistics.median(own[1:]) for own in rates.values())
    print(f"Craftline {ours:,.0f} steps a second, Stable-Baselines3 {theirs:,.0f}: {ours / theirs:.2f}x", flush=True)


def frames(_: Path) -> None:
    """`clip-minigrid`'s settings and network, on the very same worlds."""
    from stable_baselines3 import PPO

    from ops.algorithms.host_envs import HostEnvs
    from ops.algorithms.ppo.host_trainer import FrameTrainer
    from ops.envs.make import make_vector_env
    from ops.policies.frame_networks import FramePolicy
    from resources.jax_runtime import prepare_jax

    prepare_jax()
    study = load_experiment("clip-minigrid")
    ppo = study.ppo
    ours, theirs = (
        HostEnvs(make_vector_env(study.env, {}, range(ppo.num_envs), frame_size=84), ppo.num_envs) for _ in "ab"
    )
    trainer = FrameTrainer(ours, FramePolicy(ours.envs.actions.count, (84, 84, 3)), ppo, 0)
    sizes = {
        "n_steps": ppo.rollout_steps,
        "batch_size": ppo.steps_per_update // ppo.minibatches,
        "n_epochs": ppo.epochs,
    }
    baseline = PPO("CnnPolicy", as_baselines_env(theirs), ppo.learning_rate, ent_coef=ppo.entropy_weight, **sizes)
    steps_per_second(
        ppo.steps_per_update,
        craftline=trainer.train_once,
        baseline=lambda: baseline.learn(ppo.steps_per_update, reset_num_timesteps=False),
    )


def as_baselines_env(worlds):
    from gymnasium import spaces
    from stable_baselines3.common.vec_env import VecEnv

    seen, actions = worlds.observations, worlds.envs.actions

    class Adapter(VecEnv):
        def reset(self):
            return worlds.observations

        def step_async(self, chosen):
            self._stepped = worlds.step(chosen)

        def step_wait(self):
            stepped = self._stepped
            infos = [
                {"terminal_observation": last, "TimeLimit.truncated": is_late} if ended else {}
                for last, is_late, ended in zip(stepped.observations, stepped.truncated, stepped.ended, strict=True)
            ]
            return worlds.observations, stepped.rewards, stepped.ended, infos

        def get_attr(self, *_):
            return [None] * len(seen)

        close = set_attr = env_method = env_is_wrapped = get_attr

    low, high = (0, 255) if seen.dtype == np.uint8 else (-np.inf, np.inf)
    action_space = spaces.Box(-1, 1, (actions.count,)) if actions.bounds else spaces.Discrete(actions.count)
    return Adapter(len(seen), spaces.Box(low, high, seen.shape[1:], seen.dtype), action_space)
