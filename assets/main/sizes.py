"""These functions estimate the bytes and files that each of the main study's artifacts will take, for `--dry-run`.

An *artifact* is the stored output of one partition of an asset. A `Sizing` gives the experiment, the partition and its
settings. A *shard* is one piece of the dataset, with a number of episodes. A *label* is the vector, such as a hidden
state, that a model gives for one moment of a game. *Snapshots* are the earlier weights that a checkpoint keeps from
along its training.
"""

from typing import Any

from assets.settings import Experiment
from assets.spec import Partition, Sizing
from ops.envs.settings import CLASSIC, CRAFTAX_GAMES, FULL, INSTRUCTION_GAMES, OBSERVATION_SIZES, PIXEL_GAMES
from resources.store.chunks import FRAME_ROWS, LABEL_ROWS, OBSERVATION_ROWS, SCALAR_ROWS, files_in_array

# Typical compressed sizes for an early agent. Users' own environments are counted like the full game.
_BYTES_PER_STEP = {FULL: 30, CLASSIC: 26}
_BYTES_PER_FRAME = {FULL: 7000, CLASSIC: 2000}
_BYTES_PER_RETURN = 10
_BYTES_PER_PROMPT = 40
_BYTES_PER_TOKEN = 3
_BYTES_PER_VIDEO_STEP = 4000
TYPICAL_EPISODE_STEPS = 170

_BYTES_PER_FLOAT = 4
_COPIES_OF_A_CHECKPOINT = 2  # the store's and MLflow's


def steps_in(experiment: Experiment, shard: Partition) -> int:
    """Return the number of steps in a shard, whether it is played or imported."""
    imported = experiment.dataset.imported_shards.get(str(shard))
    return imported.recipe.steps if imported else experiment.dataset.steps_per_shard


def actor_critic_bytes(experiment: Experiment, network: dict[str, Any], more_inputs: int = 0) -> int:
    """Estimate the bytes of an actor's and a critic's weights.

    `network` gives the `width` and `depth` of each. Each reads an observation and `more_inputs` other values. An
    encoder's features are usually fewer, and the estimate is then too high.
    """
    inputs = OBSERVATION_SIZES[_similar_game(experiment)] + more_inputs
    width = network["width"]
    weights_per_tower = inputs * width + (network["depth"] - 1) * width * width
    return 2 * weights_per_tower * _BYTES_PER_FLOAT


def ppo_policy_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of a PPO agent, with its snapshots."""
    ppo = sizing.experiment.ppo
    snapshots = 1 if ppo.checkpoint else min(ppo.snapshots, ppo.updates)
    return _COPIES_OF_A_CHECKPOINT * snapshots * actor_critic_bytes(sizing.experiment, dict(ppo))


def trajectory_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of a shard of trajectories. An imported one takes none, since it shares the import's files."""
    experiment = sizing.experiment
    if sizing.partition in experiment.dataset.imported_shards:
        return 0
    step_bytes = _BYTES_PER_FRAME if experiment.env.name in PIXEL_GAMES else _BYTES_PER_STEP
    return experiment.dataset.steps_per_shard * step_bytes[_similar_game(experiment)]


def trajectory_files(sizing: Sizing) -> int:
    """Estimate the number of files and folders in a shard of trajectories."""
    steps = steps_in(sizing.experiment, sizing.partition)
    observations = steps + steps // TYPICAL_EPISODE_STEPS + 1  # each episode also has a last observation
    chunk_rows = FRAME_ROWS if sizing.experiment.env.name in PIXEL_GAMES else OBSERVATION_ROWS

    fixed_files = 3  # the index of episodes, and the Zarr group's folder and metadata
    observation_files = 2 * files_in_array(observations, chunk_rows, 2)  # bits and values
    scalar_files = 3 * files_in_array(steps, SCALAR_ROWS, 1)  # actions, rewards and log-probabilities
    return fixed_files + observation_files + scalar_files


def return_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of a shard's discounted returns."""
    return steps_in(sizing.experiment, sizing.partition) * _BYTES_PER_RETURN


def prompt_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of a shard's prompts, with their frames if the labeller reads images."""
    bytes_per_prompt = _BYTES_PER_PROMPT
    if sizing.experiment.labeller.reads_images:
        bytes_per_prompt += _BYTES_PER_FRAME[_similar_game(sizing.experiment)]
    return sizing.labels_in(sizing.partition) * bytes_per_prompt


def prompt_files(sizing: Sizing) -> int:
    """Estimate the number of files and folders in a shard's prompts: a table, and perhaps an array of frames."""
    if not sizing.experiment.labeller.reads_images:
        return 1
    return 1 + files_in_array(sizing.labels_in(sizing.partition), FRAME_ROWS, 4)


def writing_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of the writer's replies to a shard's prompts, which the home also keeps as they arrive."""
    bytes_per_reply = sizing.experiment.labeller.writer.max_tokens * _BYTES_PER_TOKEN
    return sizing.labels_in(sizing.partition) * bytes_per_reply


def generation_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of what the model writes in reply to a shard's prompts."""
    return sizing.labels_in(sizing.partition) * sizing.experiment.labeller.generate_tokens * _BYTES_PER_TOKEN


def state_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of a shard's hidden states, with any text that was generated for them."""
    labeller = sizing.settings["labeller"]
    vector_bytes = _saved_layers(sizing) * labeller["width"] * _BYTES_PER_FLOAT
    text_bytes = labeller.get("generate_tokens", 0) * _BYTES_PER_TOKEN
    return sizing.labels_in(sizing.partition) * (vector_bytes + text_bytes)


def state_files(sizing: Sizing) -> int:
    """Estimate the number of files and folders in a shard's hidden states."""
    files_per_layer = 2 + files_in_array(sizing.labels_in(sizing.partition), LABEL_ROWS, 2)
    return _saved_layers(sizing) * files_per_layer


def _saved_layers(sizing: Sizing) -> int:
    return max(len(sizing.settings["labeller"].get("layers", ())), 1)


def awr_policy_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of an offline policy, with its snapshots and any bank of shuffled labels."""
    experiment = sizing.experiment
    awr = sizing.settings["awr"]
    label_width = sizing.settings["label_width"] or 0

    # A label passes through a layer of its own, whose output joins the observation's.
    more_inputs = label_width + awr["width"] if label_width > 0 else 0
    snapshots = max(experiment.evaluation.curve, 1)
    weight_bytes = snapshots * actor_critic_bytes(experiment, awr, more_inputs)

    labels_in_dataset = len(experiment.dataset.partitions) * sizing.labels_in("0")
    bank_bytes = min(awr.get("shuffle_bank", 0), labels_in_dataset) * label_width * _BYTES_PER_FLOAT
    return _COPIES_OF_A_CHECKPOINT * (weight_bytes + bank_bytes)


def online_policy_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of an online policy, with its snapshots."""
    online = sizing.experiment.online
    snapshots = min(online.snapshots, online.updates)
    return _COPIES_OF_A_CHECKPOINT * snapshots * actor_critic_bytes(sizing.experiment, dict(sizing.experiment.awr))


def video_bytes(sizing: Sizing) -> int:
    """Estimate the bytes of one episode's GIF."""
    return min(TYPICAL_EPISODE_STEPS, sizing.experiment.evaluation.max_steps) * _BYTES_PER_VIDEO_STEP


def _similar_game(experiment: Experiment) -> str:
    """Return the symbolic Craftax game whose sizes stand for those of the experiment's game."""
    name = INSTRUCTION_GAMES.get(experiment.env.name, experiment.env.name)
    return CRAFTAX_GAMES.get(name, CRAFTAX_GAMES[FULL]).symbolic
