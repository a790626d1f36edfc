"""The benchmark `importing` measures the peak memory of `craftline import`, on 10 files of Classic play and on 100."""

import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.measuring import run_craftline
from ops.display.text import table
from ops.envs.settings import CLASSIC, EnvSettings
from ops.randomness import key_for

_WORLDS = 128
_STEPS_PER_WORLD = 64  # in each file
_LABEL_WIDTH = 576
_FILE_COUNTS = (10, 100)


def importing(folder: Path) -> None:
    """Write the files, import the first few and then all of them, and print what each import took."""
    # A child's peak memory is never reported as less than its parent's, so this process must stay small.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
        files = writer.submit(_write_files, folder / "old").result()

    rows = []
    peaks_gb = []
    for count in _FILE_COUNTS:
        run = run_craftline("import", *files[:count], "--name=old", "--home", folder / str(count))
        rows.append((str(count), f"{run.document['steps']:,}", f"{run.seconds:.0f} s", f"{run.peak_gb:.2f} GB"))
        peaks_gb.append(run.peak_gb)

    print(table(("files", "steps", "time", "peak memory"), rows))
    print(f"Memory grew {peaks_gb[1] / peaks_gb[0]:.2f}×.")


def _write_files(folder: Path) -> list[Path]:
    """Write one unbroken run of random play as NPZ files, with random numbers for hidden states. Return their paths."""
    from ops.envs.loading import load_environment
    from ops.envs.worlds import JaxVectorEnv

    folder.mkdir()
    env = load_environment(EnvSettings(name=CLASSIC), {})
    generator = np.random.default_rng(0)
    worlds = JaxVectorEnv(env, [key_for("import benchmark", slot) for slot in range(_WORLDS)])
    rows_per_file = _WORLDS * _STEPS_PER_WORLD

    for file_number in range(max(_FILE_COUNTS)):
        columns = defaultdict(list)
        for step in range(_STEPS_PER_WORLD):
            observations = worlds.observations
            actions = generator.integers(env.spec.action_count, size=_WORLDS)
            _, rewards, terminated, truncated = worlds.step(actions)
            done = terminated | truncated
            for slot in np.flatnonzero(done):
                worlds.reset([slot], [key_for("import benchmark", slot, file_number, step)])

            columns["obs"].append(observations)
            columns["next_obs"].append(worlds.observations)
            columns["action"].append(actions)
            columns["reward"].append(rewards)
            columns["done"].append(done)

        np.savez_compressed(
            folder / f"trajectories_batch_{file_number:06}.npz",
            **{name: np.concatenate(parts) for name, parts in columns.items()},
            log_prob=np.full(rows_per_file, -np.log(env.spec.action_count)),
            hidden_state=generator.standard_normal((rows_per_file, _LABEL_WIDTH)).astype(np.float16),
        )
    return sorted(folder.iterdir())
