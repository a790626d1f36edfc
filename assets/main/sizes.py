"""About how many bytes and files each asset takes. A checkpoint counts twice, since MLflow keeps a copy."""

from typing import Any

from assets.settings import Experiment
from assets.spec import Partition, Sizing
from ops.envs.settings import CLASSIC, FULL, GAMES, INSTRUCTION_GAMES, OBSERVATION_SIZES, PIXEL_GAMES
from resources.store.chunks import FRAME_ROWS, LABEL_ROWS, OBSERVATION_ROWS, SCALAR_ROWS, files_in_array

# Typical compressed sizes for an early agent. Users' own environments are counted like the full game.
BYTES_PER_STEP = {FULL: 30, CLASSIC: 26}
BYTES_PER_FRAME = {FULL: 7000, CLASSIC: 2000}
BYTES_PER_RETURN, BYTES_PER_PROMPT, BYTES_PER_TOKEN, BYTES_PER_VIDEO_STEP = 10, 40, 3, 4000
TYPICAL_EPISODE = 170


def steps_in(experiment: Experiment, shard: Partition) -> int:
    imported = experiment.dataset.imported_shards.get(str(shard))
    return imported.recipe.steps if imported else experiment.dataset.steps_per_shard


def towers(experiment: Experiment, network: dict[str, Any], more_inputs: int = 0) -> int:
    """An actor's and a critic's weights, as float32."""
    inputs = OBSERVATION_SIZES[_game(experiment)] + more_inputs
    return 2 * 4 * network["width"] * (inputs + (network["depth"] - 1) * network["width"])


def ppo_policy(of: Sizing) -> int:
    ppo = of.experiment.ppo
    return 2 * (1 if ppo.checkpoint else min(ppo.snapshots, ppo.updates)) * towers(of.experiment, dict(ppo))


def trajectories(of: Sizing) -> int:
    experiment, dataset = of.experiment, of.experiment.dataset
    per_step = BYTES_PER_FRAME if experiment.env.name in PIXEL_GAMES else BYTES_PER_STEP
    return 0 if of.partition in dataset.imported_shards else dataset.steps_per_shard * per_step[_game(experiment)]


def prompts(of: Sizing) -> int:
    frame = of.experiment.labeller.reads_images * BYTES_PER_FRAME[_game(of.experiment)]
    return of.labels(of.partition) * (BYTES_PER_PROMPT + frame)


def states(of: Sizing) -> int:
    spec = of.settings["labeller"]
    vectors = 4 * spec["width"] * max(len(spec.get("layers", ())), 1)
    return of.labels(of.partition) * (vectors + BYTES_PER_TOKEN * spec.get("generate_tokens", 0))


def trajectory_files(of: Sizing) -> int:
    steps = steps_in(of.experiment, of.partition)
    rows = FRAME_ROWS if of.experiment.env.name in PIXEL_GAMES else OBSERVATION_ROWS
    return (
        3
        + 2 * files_in_array(steps + steps // TYPICAL_EPISODE + 1, rows, 2)
        + 3 * files_in_array(steps, SCALAR_ROWS, 1)
    )


def prompt_files(of: Sizing) -> int:
    return 1 + of.experiment.labeller.reads_images * files_in_array(of.labels(of.partition), FRAME_ROWS, 4)


def state_files(of: Sizing) -> int:
    layers = max(len(of.settings["labeller"].get("layers", ())), 1)
    return layers * (2 + files_in_array(of.labels(of.partition), LABEL_ROWS, 2))


def awr_policy(of: Sizing) -> int:
    awr, width = of.settings["awr"], of.settings["label_width"] or 0
    bank = min(awr.get("shuffle_bank", 0), len(of.experiment.dataset.partitions) * of.labels("0"))
    weights = towers(of.experiment, awr, width + awr["width"] * (width > 0))
    return 2 * (weights * max(of.experiment.evaluation.curve, 1) + 4 * width * bank)


def online_policy(of: Sizing) -> int:
    online = of.experiment.online
    return 2 * min(online.snapshots, online.updates) * towers(of.experiment, dict(of.experiment.awr))


def _game(experiment: Experiment) -> str:
    name = experiment.env.name
    return GAMES.get(INSTRUCTION_GAMES.get(name, name), GAMES[FULL]).symbolic
