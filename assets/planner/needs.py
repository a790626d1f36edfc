"""How many labels and how much disk the missing part of a plan will take."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from assets.planner.plan import Plan, Slot, Step
from assets.planner.status import Survey
from ops.envs.settings import CLASSIC, FULL, GAMES, OBSERVATION_SIZES, PIXEL_GAMES
from ops.policies.arms import LABEL_SOURCES, UNTRAINED, live_labels_of

# Typical compressed sizes for an early agent. Users' own environments are counted like the full game.
BYTES_PER_STEP = {FULL: 30, CLASSIC: 26}
BYTES_PER_FRAME = {FULL: 7000, CLASSIC: 2000}
BYTES_PER_RETURN, BYTES_PER_PROMPT, BYTES_PER_TOKEN = 10, 40, 3
BYTES_OF_SMALL_FILES, BYTES_PER_VIDEO_STEP = 20_000, 4000
TYPICAL_EPISODE = 170


@dataclass(frozen=True)
class Needs:
    """Labels are counted where they take a pass of the model, trained or not."""

    labels: int  # exact where the prompts exist; repeats are not taken off
    evaluation_labels_at_most: int  # if every episode ran to the cap
    disk_bytes: int  # in the store, with MLflow's copies of checkpoints, and without the label cache
    online_labels: int = 0
    untrained_labels: int = 0  # the part of `labels` that is for that control


def estimate_needs(survey: Survey, counted: Collection[str] = ()) -> Needs:
    """Leaves out the steps whose fingerprints are `counted` already."""
    plan, experiment = survey.plan, survey.plan.experiment
    steps = [step for slot, step in plan.steps.items() if survey.states[slot].state != "fresh"]
    steps = [step for step in steps if step.fingerprint not in counted]
    live = sum(
        step.settings.get("points", 1)
        for step in steps
        if step.asset.startswith("evaluation") and _runs_model(step.settings["player"])
    )
    longest = min(experiment.evaluation.max_steps, experiment.env.time_limit or experiment.evaluation.max_steps)
    computed = [step for step in steps if not step.settings.get("kept")]
    stored = {
        labels: sum(_labels(plan, survey, step.slot.partition) for step in computed if step.asset == labels.states)
        for labels in LABEL_SOURCES
        if labels.runs_model
    }
    return Needs(
        labels=sum(stored.values()),
        untrained_labels=stored[UNTRAINED],
        evaluation_labels_at_most=live * experiment.evaluation.episodes * -(-longest // experiment.labeller.every),
        disk_bytes=sum(BYTES_OF_SMALL_FILES + _bytes(plan, survey, step) for step in steps),
        online_labels=sum(step.asset == "online_policy" and _runs_model(step.settings["arm"]) for step in steps)
        * (experiment.online.total_steps // experiment.labeller.every),
    )


def _runs_model(player: str) -> bool:
    return (labels := live_labels_of(player)) is not None and labels.runs_model


def _steps(plan: Plan, shard: str | None) -> int:
    imported = plan.experiment.dataset.imported_shards.get(str(shard))
    return imported.recipe.steps if imported else plan.experiment.dataset.steps_per_shard


def _labels(plan: Plan, survey: Survey, shard: str | None) -> int:
    if prompts := survey.present.get(Slot("prompts", shard)):
        return int(prompts.manifest.summary["prompts"] or 0)
    dataset, every = plan.experiment.dataset, plan.experiment.labeller.every
    episodes = _steps(plan, shard) / TYPICAL_EPISODE + dataset.num_envs / 2
    # Each episode starts with a label, which adds half of one on average.
    return round((_steps(plan, shard) + episodes * (every - 1) / 2) / every)


def _bytes(plan: Plan, survey: Survey, step: Step) -> int:
    experiment, labeller = plan.experiment, plan.experiment.labeller
    game = GAMES.get(experiment.env.name, GAMES[FULL]).symbolic
    generation = BYTES_PER_TOKEN * labeller.generate_tokens
    match step.asset:
        case "ppo_policy":
            snapshots = min(experiment.ppo.snapshots, experiment.ppo.updates)
            return 2 * snapshots * _weight_bytes(OBSERVATION_SIZES[game], step.settings["ppo"])
        case "trajectories" if step.slot.partition not in experiment.dataset.imported_shards:
            per_step = BYTES_PER_FRAME if experiment.env.name in PIXEL_GAMES else BYTES_PER_STEP
            return experiment.dataset.steps_per_shard * per_step[game]
        case "online_policy":
            snapshots = min(experiment.online.snapshots, experiment.online.updates)
            return 2 * snapshots * _weight_bytes(OBSERVATION_SIZES[game], dict(experiment.awr))
        case "skill":  # with every earlier expert, and one snapshot
            return 2 * (step.settings["number"] + 1) * _weight_bytes(OBSERVATION_SIZES[game], step.settings["ppo"])
        case "skill_control":
            return _weight_bytes(OBSERVATION_SIZES[game], step.settings["ppo"])
        case "clip_policy":  # each snapshot with its optimiser
            weights = 4 * (80_000 + 512 * 64 * (experiment.clip.frame_size // 8 - 3) ** 2)
            return 2 * 4 * min(experiment.ppo.snapshots, experiment.ppo.updates) * weights
        case "video":
            return BYTES_PER_VIDEO_STEP * min(TYPICAL_EPISODE, experiment.evaluation.max_steps)
        case "returns":
            return _steps(plan, step.slot.partition) * BYTES_PER_RETURN
        case "prompts":
            return _labels(plan, survey, step.slot.partition) * (
                BYTES_PER_PROMPT + labeller.reads_images * BYTES_PER_FRAME[game]
            )
        case "generations":
            return _labels(plan, survey, step.slot.partition) * generation
        case asset if any(asset == labels.states for labels in LABEL_SOURCES):
            spec = step.settings["labeller"]
            return _labels(plan, survey, step.slot.partition) * (
                4 * spec["width"] * max(len(spec.get("layers", ())), 1)
                + BYTES_PER_TOKEN * spec.get("generate_tokens", 0)
            )
        case "awr_policy":
            awr, width = step.settings["awr"], step.settings["label_width"] or 0
            bank = min(awr.get("shuffle_bank", 0), len(experiment.dataset.partitions) * _labels(plan, survey, "0"))
            weights = _weight_bytes(OBSERVATION_SIZES[game] + width + awr["width"] * (width > 0), awr)
            return 2 * (weights * max(experiment.evaluation.curve, 1) + 4 * width * bank)
    return 0


def _weight_bytes(inputs: int, network: dict[str, Any]) -> int:
    """Two float32 towers."""
    return 2 * 4 * network["width"] * (inputs + (network["depth"] - 1) * network["width"])
