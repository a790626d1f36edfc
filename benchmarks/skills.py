"""These benchmarks measure how far the shipped skills get, how far a small model's get, and what idle experts cost."""

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import run_and_read_summary, run_craftline
from ops.evaluation.comparison import difference_of_tables, mean_of_table, mean_over_seeds
from ops.studies.skills.report import goals_met
from ops.studies.skills.settings import ATTEMPTS, CONTROLS, SkillTraining
from pipeline.commands.run import results_table
from resources.store.artifact import Artifact

_SEEDS = (0, 1, 2)
_STONE_PICKAXE = "4"  # its number among the skills of `skills-demo`
_TIMED_UPDATES = 10
_WARM_UP_UPDATES = 2


def skills(folder: Path) -> None:
    """Run `skills-classic` with each seed, and print each skill's steps and its rate of success.

    The rate is that of the game's own achievement, which a skill's code can't influence.
    """
    summaries = _run_with_each_seed("skills-classic", folder)
    for rows_by_seed in zip(*(summary["skills"] for summary in summaries), strict=True):
        steps = ", ".join(f"{row['steps_in_all']:,}" for row in rows_by_seed)
        rate = mean_over_seeds([row["achievement_rate"] for row in rows_by_seed])
        print(rows_by_seed[0]["name"], steps, rate)


def _run_with_each_seed(preset: str, folder: Path) -> list[Any]:
    """Run a preset with each seed, print the results, and return the reports' summaries."""
    summaries = [run_and_read_summary(preset, folder, f"seed={seed}") for seed in _SEEDS]
    for summary in summaries:
        print(results_table(summary))
    return summaries


def controls(folder: Path) -> None:
    """Compare the skill of making a stone pickaxe with PPO that is paid for the same.

    Three seeds together give intervals that cover the luck of training too.
    """
    partitions = [_STONE_PICKAXE, *(f"{control}/{_STONE_PICKAXE}" for control in CONTROLS)]
    successes: dict[str, list[np.ndarray]] = {partition: [] for partition in partitions}  # (worlds,) for each seed
    for seed in _SEEDS:
        options = ("--set=skills.against_ppo=false", f"--set=seed={seed}")
        document = run_craftline("run", "skills-demo", "--home", folder, *options).document
        print(results_table(Artifact.open(document["report"]).read_json("summary.json")), flush=True)
        for row in document["assets"]:
            if row["asset"].endswith("evaluation") and row["partition"] in successes:
                attempts = Artifact.open(row["path"]).read_json(ATTEMPTS)
                successes[row["partition"]].append(goals_met(attempts))

    skill = np.array(successes.pop(_STONE_PICKAXE))
    print("skill", mean_of_table(skill).as_json())
    for partition, successes_by_seed in successes.items():
        control = np.array(successes_by_seed)
        print(partition, mean_of_table(control).as_json(), "lead", difference_of_tables(skill, control).as_json())


def writer(folder: Path) -> None:
    """Print how many of the skills that a small model writes are learned, beside skills that are drawn at random."""
    summaries = _run_with_each_seed("skills-written", folder)
    by_model = np.array([_count_learned(summary["skills"]) for summary in summaries])
    at_random = np.array([_count_learned(summary["random_skills"]) for summary in summaries])
    for name, counts in (("model", by_model), ("random", at_random), ("lead", by_model - at_random)):
        print(name, mean_over_seeds(counts.tolist()))


def _count_learned(rows: list[Any]) -> int:
    return len([row for row in rows if row["status"] == "learned"])


def experts(_: Path) -> None:
    """Time a skill's update on Classic, with no idle expert and with 15."""
    trainers = {idle_experts: _trainer_with(idle_experts) for idle_experts in (0, 15)}
    seconds: dict[int, list[float]] = {idle_experts: [] for idle_experts in trainers}
    for _update in range(_WARM_UP_UPDATES + _TIMED_UPDATES):
        for idle_experts, trainer in trainers.items():
            started = time.perf_counter()
            trainer.train_once()
            seconds[idle_experts].append(time.perf_counter() - started)

    alone = statistics.median(seconds[0][_WARM_UP_UPDATES:])
    crowded = statistics.median(seconds[15][_WARM_UP_UPDATES:])
    print(f"An update takes {alone:.3f} s with no idle expert, and {crowded:.3f} s with 15: {crowded / alone:.2f}x.")


def _trainer_with(idle_experts: int) -> Any:
    """Return the trainer of a skill whose first task, a diamond, is never done. Its other tasks' experts stay idle."""
    from ops.envs.loading import load_environment
    from ops.studies.skills.chain import chain_of
    from ops.studies.skills.experts import ExpertsUpdate
    from ops.studies.skills.trainer import chain_trainer, expert_network
    from pipeline import load_experiment

    functions = "def done(before, after): return after.diamond > 0\ndef reward(before, after): return after.wood\n"
    tasks = ", ".join(f'Task("task_{number}", done=done, reward=reward)' for number in range(1 + idle_experts))
    chain = chain_of(f"{functions}TASKS = [{tasks}]")

    demo = load_experiment("skills-demo")
    env = load_environment(demo.env, {})
    update = ExpertsUpdate.of(expert_network(env, demo.env, demo.ppo, {}), chain, demo.ppo, {})
    return chain_trainer(env, demo.env.name, chain, demo.ppo, SkillTraining(), update, 0)
