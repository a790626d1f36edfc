"""The benchmark `sooner` races the preset `classic-1m` against Craftax_Baselines' own `ppo.py`, on Classic.

That script runs unchanged for a million steps, which sets the return to reach. Both sides are timed from a new process
with nothing compiled. `CRAFTAX_BASELINES` may name a clone of its repository, and otherwise one is made from GitHub.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.speed.race import call_in_fresh_process

_REPOSITORY = "https://github.com/MichaelTMatthews/Craftax_Baselines"
_COMMIT = "7ce36fa05b84a2c9e758012f1e6da402e1e3a891"
_ITS_LIBRARIES = ("chex", "decorator", "distrax", "dm-tree", "gast", "tfp-nightly", "toolz")  # beyond Craftline's

# Its defaults are for a billion steps, and would make only 15 updates in a million.
_ITS_OPTIONS = ("--total_timesteps=1e6", "--num_envs=256", "--num_steps=16", "--lr=3e-4", "--seed=0")

# The script reports returns only to Weights & Biases. With this in that library's place, it prints them.
_PRINTING_WANDB = """
def init(**settings): pass
def log(metrics): print("return", float(metrics.get("episode_return", "nan")))
"""

_EPISODES_IN_A_MEAN = 200


def sooner(folder: Path) -> None:
    """Print the script's time and last return, and how much sooner Craftline has that return."""
    its_seconds, its_return = _run_their_script(folder)
    print(f"ppo.py: a return of {its_return:.2f}, after {its_seconds:.0f} s", flush=True)

    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")
    for state in ("nothing compiled", "the game compiled"):
        started = time.perf_counter()
        steps = call_in_fresh_process("benchmarks.sooner:train_until", its_return)
        seconds = time.perf_counter() - started
        print(f"classic-1m, with {state}: {steps:,} steps, {seconds:.0f} s, {its_seconds / seconds:.1f} times sooner")


def _run_their_script(folder: Path) -> tuple[float, float]:
    """Return the seconds that `ppo.py` takes, and the mean return of its last tenth of updates."""
    from ops.envs.settings import CLASSIC

    checkout = folder / "Craftax_Baselines"
    libraries = folder / "libraries"
    subprocess.run(["git", "clone", "--quiet", os.environ.get("CRAFTAX_BASELINES", _REPOSITORY), checkout], check=True)
    subprocess.run(["git", "checkout", "--quiet", _COMMIT], cwd=checkout, check=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(libraries)]
    subprocess.run([*install, *_ITS_LIBRARIES], check=True)
    (libraries / "wandb.py").write_text(_PRINTING_WANDB)

    command = [sys.executable, "ppo.py", f"--env_name={CLASSIC}", *_ITS_OPTIONS]
    started = time.perf_counter()
    output = subprocess.check_output(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(libraries)}, text=True)
    seconds = time.perf_counter() - started

    returns = [float(line.split()[1]) for line in output.splitlines() if line.startswith("return ")]
    return seconds, statistics.mean(returns[-len(returns) // 10 :])


def train_until(wanted_return: float) -> int:
    """Train the preset until its latest episodes have this mean return, and return the steps that took."""
    from ops.algorithms.ppo.ppo_policy import PpoTrainer
    from ops.envs.loading import load_environment
    from ops.policies.encoders import load_encoder
    from pipeline import load_experiment

    experiment = load_experiment("classic-1m")
    env = load_environment(experiment.env, {})
    encoder = load_encoder("craftax", experiment.env, env.spec.observation_size, {}, "ppo.encoder")
    trainer = PpoTrainer(env, experiment.ppo, experiment.seed, encoder=encoder)

    returns: list[float] = []  # for each episode, the mean of those that ended in the same rollout
    for update in range(1, experiment.ppo.updates + 1):
        trainer.train_once()
        point = trainer.curve[-1]
        if point["episodes"] and point["episode_return"] is not None:
            returns += [point["episode_return"]] * int(point["episodes"])
        if len(returns) >= _EPISODES_IN_A_MEAN and statistics.mean(returns[-_EPISODES_IN_A_MEAN:]) >= wanted_return:
            return update * experiment.ppo.steps_per_update
    sys.exit(f"classic-1m never reached a return of {wanted_return:.2f}.")
