"""How far the shipped skills get, how far a small model's get, and what idle experts cost."""

import statistics
import time
from pathlib import Path

from benchmarks.measuring import summary_of
from pipeline.cli.tables import results_table

MILLION = ("skills={modules: classic, steps_per_skill: 1e6, on_failure: stop}", "ppo.total_steps=1e6")
WRITTEN = (
    "skills={modules: [], proposals: 3, retries: 2, trial_steps: 20480, steps_per_skill: 61440, against_ppo: false}",
    "skills.writer={max_tokens: 256, dtype: bfloat16}",
)
WRITERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")


def skills(folder: Path) -> None:
    for seed in range(3):
        print(results_table(summary_of("skills-demo", folder, *MILLION, f"seed={seed}")), flush=True)


def writer(folder: Path) -> None:
    for model in WRITERS:
        print(results_table(summary_of("skills-demo", folder, *WRITTEN, f"skills.writer.model={model}")), flush=True)


def experts(_: Path) -> None:
    """Real Classic. The first task is never done, so the other experts are idle."""
    trainers = {idle: _trainer(idle) for idle in (0, 15)}
    seconds: dict[int, list[float]] = {idle: [] for idle in trainers}
    for _round in range(12):
        for idle, trainer in trainers.items():
            started = time.perf_counter()
            trainer.train_once()
            seconds[idle].append(time.perf_counter() - started)
    alone, crowded = (statistics.median(own[2:]) for own in seconds.values())
    print(f"An update takes {alone:.3f} s with no idle expert, and {crowded:.3f} s with 15: {crowded / alone:.2f}x.")


def _trainer(idle: int):
    from ops.envs.loading import load_environment
    from ops.skills.chain import chain_of
    from ops.skills.practice import chain_trainer
    from pipeline import load_experiment

    functions = "def done(before, after): return after.diamond > 0\ndef reward(before, after): return after.wood\n"
    tasks = ", ".join(f'Task("task_{number}", done=done, reward=reward)' for number in range(idle + 1))
    demo = load_experiment("skills-demo")
    chain = chain_of(f"{functions}TASKS = [{tasks}]")
    return chain_trainer(load_environment(demo.env, {}), demo.env.name, chain, demo.ppo, 500, {}, 0)
