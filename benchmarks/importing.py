"""Peak memory of `craftline import` on 10 files and on 100, from one consecutive run of real Classic play."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.measuring import measure
from ops.display.text import table
from ops.envs.settings import CLASSIC, EnvSettings
from ops.randomness import key_for

ENVS, STEPS, LABEL_WIDTH = 128, 64, 576
COUNTS = (10, 100)


def importing(folder: Path) -> None:
    # In a process of its own: a child's peak memory is never reported as less than its parent's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
        measure_imports(writer.submit(_write_files, folder / "old").result(), folder)


def measure_imports(files: list[Path], folder: Path) -> None:
    runs = [measure("import", *files[:count], "--name=old", "--home", folder / str(count)) for count in COUNTS]
    rows = [
        (str(count), f"{run.document['steps']:,}", f"{run.seconds:.0f} s", f"{run.peak_gb:.2f} GB")
        for count, run in zip(COUNTS, runs, strict=True)
    ]
    print(table(("files", "steps", "time", "peak memory"), rows))
    print(f"Memory grew {runs[1].peak_gb / runs[0].peak_gb:.2f}×.")


def _write_files(folder: Path) -> list[Path]:
    """Random play, with random numbers for hidden states."""
    from ops.envs.loading import load_environment
    from ops.envs.worlds import JaxVectorEnv

    folder.mkdir()
    env = load_environment(EnvSettings(name=CLASSIC), {})
    generator = np.random.default_rng(0)
    worlds = JaxVectorEnv(env, [key_for("import benchmark", slot) for slot in range(ENVS)])
    for number in range(max(COUNTS)):
        steps = []
        for step in range(STEPS):
            before = worlds.observations
            actions = generator.integers(env.spec.action_count, size=ENVS)
            _, rewards, terminated, truncated = worlds.step(actions)
            for slot in np.flatnonzero(done := terminated | truncated):
                worlds.reset([slot], [key_for("import benchmark", slot, number, step)])
            steps.append((before, worlds.observations, actions, rewards, done))
        columns = map(np.concatenate, zip(*steps, strict=True))
        np.savez_compressed(
            folder / f"trajectories_batch_{number:06}.npz",
            **dict(zip(("obs", "next_obs", "action", "reward", "done"), columns, strict=True)),
            log_prob=np.full(ENVS * STEPS, -np.log(env.spec.action_count)),
            hidden_state=generator.standard_normal((ENVS * STEPS, LABEL_WIDTH)).astype(np.float16),
        )
    return sorted(folder.iterdir())
