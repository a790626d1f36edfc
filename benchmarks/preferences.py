"""The six methods on Pendulum, a small model as the teacher, and SAC beside Stable-Baselines3's."""

from pathlib import Path

from benchmarks.clip import as_baselines_env, steps_per_second
from benchmarks.measuring import summary_of
from pipeline import load_experiment
from pipeline.cli.tables import results_table

EVERY_METHOD = "preferences.methods=[ppo, sac, pref_ppo, pebble, direct_pref_ppo, direct_pebble]"
FLIPPED = "preferences={teacher: mistaken, mistake_rate: 1}"
ON_CRAFTAX = (
    "env={name: Craftax-Classic-Symbolic-v1, time_limit: 200}",
    "ppo={total_steps: 12288, epochs: 4}",
    "preferences={methods: pref_ppo, seeds: [0], teacher: model, pairs: 60, budget: 60, segment_steps: 40}",
    "preferences.model={moments: 2, dtype: bfloat16}",
)


def pendulum(folder: Path) -> None:
    for setting in (EVERY_METHOD, FLIPPED):
        print(results_table(summary := summary_of("preferences-demo", folder, setting)))
        for method, row in summary["arms"].items():
            print(method, [round(mean) for mean in row["seed_means"]], flush=True)


def judge(folder: Path) -> None:
    print(summary_of("preferences-demo", folder, *ON_CRAFTAX)["arms"]["pref_ppo"]["teacher"])


def sac(_: Path) -> None:
    """On Pendulum, with a gradient step for each step: at Stable-Baselines3's default sizes, and at the demo's."""
    for width, batch_size in ((256, 256), (64, 128)):
        print(f"width {width}, batch {batch_size}: ", end="")
        _race(width, batch_size)


def _race(width: int, batch_size: int, rollout_steps: int = 100) -> None:
    from stable_baselines3 import SAC

    from ops.pools.opening import open_pool
    from ops.pools.worlds import PoolWorlds
    from ops.ppo.settings import UpdateSettings
    from ops.preferences.network import SacNetwork
    from ops.preferences.rewarder import GameReward
    from ops.preferences.sac_learner import SacLearner
    from ops.preferences.settings import SacSettings

    ours, theirs = (PoolWorlds(open_pool(load_experiment("preferences-demo").env, {}, [0]), 1) for _ in "ab")
    steps = UpdateSettings(num_envs=1, rollout_steps=rollout_steps, minibatches=1)
    learner = SacLearner(
        ours, SacNetwork(1, width, 2), steps, SacSettings(batch_size=batch_size, warm_up=0), GameReward(), 0
    )
    same = {"batch_size": batch_size, "learning_starts": 0, "train_freq": rollout_steps, "gradient_steps": -1}
    baseline = SAC("MlpPolicy", as_baselines_env(theirs), policy_kwargs={"net_arch": [width] * 2}, **same)
    steps_per_second(
        rollout_steps,
        craftline=learner.train_once,
        baseline=lambda: baseline.learn(rollout_steps, reset_num_timesteps=False),
    )
