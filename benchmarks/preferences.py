"""The methods on Pendulum and on cartpole, a small model as the teacher, and SAC beside Stable-Baselines3's."""

from pathlib import Path

import numpy as np

from benchmarks.clip import as_baselines_env, steps_per_second
from benchmarks.measuring import summary_of
from ops.studies.preferences.report import gap_closed
from pipeline import load_experiment
from pipeline.cli.output import results_table

EVERY_METHOD = "preferences.methods=[ppo, sac, pref_ppo, pebble, direct_pref_ppo, direct_pebble]"
FLIPPED = "preferences={teacher: mistaken, mistake_rate: 1}"


def pendulum(folder: Path) -> None:
    for setting in (EVERY_METHOD, FLIPPED):
        print(results_table(summary := summary_of("preferences-demo", folder, setting)))
        for method, row in summary["arms"].items():
            print(method, [round(mean) for mean in row["seed_means"]], flush=True)


def judge(folder: Path) -> None:
    print(results_table(summary := summary_of("preferences-judged", folder)))
    print("pref_ppo - random", summary["differences"]["pref_ppo - random"])


def cartpole(folder: Path) -> None:
    print(results_table(summary_of("preferences-cartpole", folder)))


def gap(_: Path, studies: int = 2000) -> None:
    """How often the interval of the gap closed holds the truth, 0.8, in simulated studies of 64 worlds."""
    normal = np.random.default_rng(0).normal
    for seed_spread in (0.1, 1):
        for seeds in (3, 5, 10):
            found = []
            for _study in range(studies):
                luck = normal(0, 2, 64)
                method, true, random = (
                    mean + luck + normal(0, 2, 64) + normal(0, spread, (rows, 1)) + normal(size=(rows, 64))
                    for mean, spread, rows in ((8, seed_spread, seeds), (10, seed_spread, seeds), (0, 0, 1))
                )
                found.append(gap_closed(method, true, random[0]))
            covered = [own["interval"][0] < 0.8 < own["interval"][1] for own in found if own and own["interval"]]
            print(f"{seeds} seeds that spread by {seed_spread}: {np.mean(covered):.1%} of {len(covered)}", flush=True)


def sac(_: Path) -> None:
    """On Pendulum, with a gradient step for each step: at Stable-Baselines3's default sizes, and at the demo's."""
    for width, batch_size in ((256, 256), (64, 128)):
        print(f"width {width}, batch {batch_size}: ", end="")
        _race(width, batch_size)


def _race(width: int, batch_size: int, rollout_steps: int = 100) -> None:
    from stable_baselines3 import SAC

    from ops.algorithms.host_envs import HostEnvs
    from ops.algorithms.rewards import GameReward
    from ops.algorithms.sac import SacTrainer
    from ops.algorithms.settings import SacSettings, UpdateSettings
    from ops.envs.make import make_vector_env
    from ops.policies.vector_networks import SacNetwork

    ours, theirs = (HostEnvs(make_vector_env(load_experiment("preferences-demo").env, {}, [0]), 1) for _ in "ab")
    steps = UpdateSettings(num_envs=1, rollout_steps=rollout_steps, minibatches=1)
    learner = SacTrainer(
        ours, SacNetwork(1, width, 2), steps, SacSettings(batch_size=batch_size, warm_up=0), GameReward(), 0
    )
    same = {"batch_size": batch_size, "learning_starts": 0, "train_freq": rollout_steps, "gradient_steps": -1}
    baseline = SAC("MlpPolicy", as_baselines_env(theirs), policy_kwargs={"net_arch": [width] * 2}, **same)
    steps_per_second(
        rollout_steps,
        craftline=learner.train_once,
        baseline=lambda: baseline.learn(rollout_steps, reset_num_timesteps=False),
    )
