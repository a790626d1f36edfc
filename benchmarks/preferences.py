"""These benchmarks give the results of the preferences study, and time SAC beside Stable-Baselines3's."""

from pathlib import Path

import numpy as np

from benchmarks.measuring import run_and_read_summary
from benchmarks.stable_baselines import as_stable_baselines_env, race_stable_baselines
from ops.studies.preferences.report import gap_closed
from pipeline import load_experiment
from pipeline.commands.run import results_table

_EVERY_METHOD = "preferences.methods=[ppo, sac, pref_ppo, pebble, direct_pref_ppo, direct_pebble]"
_TEACHER_ALWAYS_WRONG = "preferences={teacher: mistaken, mistake_rate: 1}"

_SIMULATED_WORLDS = 64
_TRUE_GAP_CLOSED = 0.8  # the simulated method earns 8, where the true reward earns 10 and random play 0


def pendulum(folder: Path) -> None:
    """Run the preset `preferences-demo` with every method, and then with a teacher who is always wrong."""
    for override in (_EVERY_METHOD, _TEACHER_ALWAYS_WRONG):
        summary = run_and_read_summary("preferences-demo", folder, override)
        print(results_table(summary))
        for method, row in summary["arms"].items():
            print(method, [round(mean) for mean in row["seed_means"]], flush=True)


def judge(folder: Path) -> None:
    """Run the preset `preferences-judged`, whose teacher is a small model."""
    summary = run_and_read_summary("preferences-judged", folder)
    print(results_table(summary))
    print("pref_ppo - random", summary["differences"]["pref_ppo - random"])


def cartpole(folder: Path) -> None:
    """Run the preset `preferences-cartpole`."""
    print(results_table(run_and_read_summary("preferences-cartpole", folder)))


def gap(_: Path, studies: int = 2000) -> None:
    """Print how often the interval of the share of the gap closed holds the truth, in simulated studies."""
    generator = np.random.default_rng(0)
    for seed_spread in (0.1, 1):
        for seeds in (3, 5, 10):
            intervals = [_simulate_gap_interval(generator, seeds, seed_spread) for _study in range(studies)]
            covered = [interval[0] < _TRUE_GAP_CLOSED < interval[1] for interval in intervals if interval]
            print(f"{seeds} seeds that spread by {seed_spread}: {np.mean(covered):.1%} of {len(covered)}", flush=True)


def _simulate_gap_interval(generator: np.random.Generator, seeds: int, seed_spread: float) -> list[float] | None:
    """Draw one study, and return its interval for the share of the gap closed, if it has one."""
    shared_world_luck = generator.normal(0, 2, _SIMULATED_WORLDS)

    def draw_returns(mean: float, seed_spread: float, seeds: int) -> np.ndarray:
        world_luck = generator.normal(0, 2, _SIMULATED_WORLDS)
        seed_luck = generator.normal(0, seed_spread, (seeds, 1))
        episode_luck = generator.normal(size=(seeds, _SIMULATED_WORLDS))
        return mean + shared_world_luck + world_luck + seed_luck + episode_luck

    method = draw_returns(8, seed_spread, seeds)
    on_true_reward = draw_returns(10, seed_spread, seeds)
    [random_play] = draw_returns(0, seed_spread=0, seeds=1)
    estimate = gap_closed(method, on_true_reward, random_play)
    return estimate["interval"] if estimate else None


def sac(_: Path) -> None:
    """Time SAC on Pendulum, with a gradient step for each step: at Stable-Baselines3's sizes, and at the demo's."""
    for width, batch_size in ((256, 256), (64, 128)):
        print(f"width {width}, batch {batch_size}: ", end="")
        _race_sac(width, batch_size)


def _race_sac(width: int, batch_size: int, rollout_steps: int = 100) -> None:
    from stable_baselines3 import SAC

    from ops.algorithms.host_envs import HostEnvs
    from ops.algorithms.rewards import GameReward
    from ops.algorithms.sac import SacTrainer
    from ops.algorithms.settings import SacSettings, UpdateSettings
    from ops.envs.make import make_vector_env
    from ops.policies.vector_networks import SacNetwork

    def open_world() -> HostEnvs:
        return HostEnvs(make_vector_env(load_experiment("preferences-demo").env, {}, [0]), 1)

    craftline_world = open_world()
    baseline_world = open_world()
    update_settings = UpdateSettings(num_envs=1, rollout_steps=rollout_steps, minibatches=1)
    sac_settings = SacSettings(batch_size=batch_size, warm_up=0)
    trainer = SacTrainer(craftline_world, SacNetwork(1, width, 2), update_settings, sac_settings, GameReward(), 0)
    baseline = SAC(
        "MlpPolicy",
        as_stable_baselines_env(baseline_world),
        policy_kwargs={"net_arch": [width, width]},
        batch_size=batch_size,
        learning_starts=0,
        train_freq=rollout_steps,
        gradient_steps=-1,  # as many as it took steps
    )
    race_stable_baselines(trainer.train_once, baseline, rollout_steps)
