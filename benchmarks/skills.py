"""How far the shipped skills get, how far a small model's get, and what idle experts cost."""

import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import measure, summary_of
from ops.evaluation.comparison import difference_of_tables, mean_of_table, over_seeds
from ops.studies.skills.report import goals_met
from ops.studies.skills.settings import ATTEMPTS, CONTROLS, SkillTraining
from pipeline.cli.output import results_table
from resources.store.artifact import Artifact

PICKAXE = "skills.against_ppo=false"
SEEDS = (0, 1, 2)


def skills(folder: Path) -> None:
    """Each skill's rate is that of the game's own achievement, which a module can't influence."""
    runs = [summary_of("skills-classic", folder, f"seed={seed}") for seed in SEEDS]
    print(*map(results_table, runs), sep="\n")
    for rows in zip(*(run["skills"] for run in runs), strict=True):
        steps = ", ".join(f"{row['steps_in_all']:,}" for row in rows)
        print(rows[0]["name"], steps, over_seeds([row["achievement_rate"] for row in rows]))


def controls(folder: Path) -> None:
    """The stone pickaxe, against PPO paid for it. Three seeds together give intervals that cover training too."""
    met: dict[str, list[np.ndarray]] = {"4": [], **{f"{control}/4": [] for control in CONTROLS}}
    for seed in SEEDS:
        run = measure("run", "skills-demo", "--home", folder, f"--set={PICKAXE}", f"--set=seed={seed}").document
        print(results_table(Artifact.open(run["report"]).read_json("summary.json")), flush=True)
        for row in run["assets"]:
            if row["asset"].endswith("evaluation") and row["partition"] in met:
                met[row["partition"]].append(goals_met(Artifact.open(row["path"]).read_json(ATTEMPTS)))
    skill = np.array(met.pop("4"))
    print("skill", mean_of_table(skill).as_json())
    for name, control in met.items():
        print(
            name,
            mean_of_table(np.array(control)).as_json(),
            "lead",
            difference_of_tables(skill, np.array(control)).as_json(),
        )


def writer(folder: Path) -> None:
    runs = [summary_of("skills-written", folder, f"seed={seed}") for seed in SEEDS]
    print(*map(results_table, runs), sep="\n")
    by_model, by_chance = (
        np.array([sum(row["status"] == "learned" for row in run[key]) for run in runs])
        for key in ("skills", "random_skills")
    )
    for name, counts in (("model", by_model), ("random", by_chance), ("lead", by_model - by_chance)):
        print(name, over_seeds(counts.tolist()))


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
    from ops.studies.skills.chain import chain_of
    from ops.studies.skills.experts import ExpertsUpdate
    from ops.studies.skills.trainer import expert_network, trainer_on
    from pipeline import load_experiment

    functions = "def done(before, after): return after.diamond > 0\ndef reward(before, after): return after.wood\n"
    tasks = ", ".join(f'Task("task_{number}", done=done, reward=reward)' for number in range(idle + 1))
    demo = load_experiment("skills-demo")
    chain = chain_of(f"{functions}TASKS = [{tasks}]")
    env = load_environment(demo.env, {})
    update = ExpertsUpdate.of(expert_network(env, demo.ppo), chain, demo.ppo, {})
    return trainer_on(env, demo.env.name, chain, demo.ppo, SkillTraining(), update, 0)
