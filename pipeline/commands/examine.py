"""`craftline examine` finds the states that were asked for, and loads a checkpoint and its labeller to run on them.

It shows the policy's value and action probabilities in each state, with and without the user's edits to the state. A
*checkpoint* is a stored policy, and its *card* says which game it plays and what it reads. The *labeller* is the model
whose hidden states some policies read beside the observation. A *shard* is one piece of the dataset, with a number of
episodes. The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's records.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from assets.experiment.loading import assemble, read_overrides
from assets.registry import KINDS, MAIN_STUDY, POLICY_LOADERS
from ops.data.viewer.viewer import episode_frames, parse_number_ranges
from ops.data.views import ShardView
from ops.envs.loading import load_environment
from ops.llm.text.prompting import Past
from ops.policies.arms import SecondInput
from ops.policies.card import SHUFFLE_BANK, PolicyCard
from ops.policies.loading import PolicyLoader
from ops.policies.trained_labeller import TrainedLabeller
from ops.randomness import evenly_spaced
from ops.report.examination import (
    ChosenState,
    Examination,
    examination_page,
    examine_state,
    summarise_states,
    with_edits,
)
from pipeline.commands.describe import read_observations
from pipeline.commands.shards import find_shards
from resources.errors import BadInput
from resources.files import user_path
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors

_DEFAULT_STATES = 5
_MOST_STATES = 200
_MOST_SHUFFLED_LABELS = 256  # that the `shuffled` arm's outputs are averaged over


def examine_checkpoint(
    path: Path,
    source: str | None,
    home: Home,
    overrides: Sequence[str],
    episode: int,
    steps: str | None,
    edits: Sequence[str],
) -> tuple[Examination, str]:
    """Run the checkpoint at `path` on some `steps` of an `episode`, and return what it shows, with the HTML of a page.

    `source` names the episodes, or a .npy file of observations. Without it, they are the checkpoint's training data.
    """
    main_study_policies = [asset for asset in POLICY_LOADERS if KINDS[asset].study_name == MAIN_STUDY.name]
    checkpoint = Artifact.open(path, *main_study_policies)
    name = checkpoint.manifest.name
    loader = PolicyLoader(checkpoint)
    card = loader.card
    if card.env is None or (card.reads_live_labels and not card.labeller):
        raise BadInput(f"{name} doesn't record its game or its labeller. Use it through load_policy.", file=path)

    states = _find_states(checkpoint, card, source, home, overrides, episode, steps)
    states = with_edits(states, edits, card)

    assignments = [assignment for assignment in read_overrides(overrides) if assignment.key.startswith("execution.")]
    execution = assemble(assignments).execution
    action_names = load_environment(card.env, checkpoint.manifest.locations, execution.device).spec.names_of_actions
    labeller = TrainedLabeller.of(checkpoint, execution) if card.reads_live_labels else None
    bank = _shuffled_labels(checkpoint) if card.second_input is SecondInput.SHUFFLED else None
    policy = loader.policy(execution.device)

    examined = [examine_state(policy, labeller, bank, state, action_names) for state in states]
    prompts_from = card.labeller.play_field if labeller and card.labeller else None
    examination = Examination(
        checkpoint=name,
        prompts_from=prompts_from,
        shuffled_labels=0 if bank is None else len(bank),
        edits=list(edits),
        summary=summarise_states(examined),
        states=examined,
    )
    return examination, examination_page(examination, states, card)


def _shuffled_labels(checkpoint: Artifact) -> np.ndarray:
    """Return some of the (labels, width) bank of other episodes' labels that the `shuffled` arm draws from."""
    bank = read_tensors(checkpoint, SHUFFLE_BANK)["vectors"]
    return bank[evenly_spaced(len(bank), _MOST_SHUFFLED_LABELS)]


def _find_states(
    checkpoint: Artifact,
    card: PolicyCard,
    source: str | None,
    home: Home,
    overrides: Sequence[str],
    episode: int,
    steps: str | None,
) -> list[ChosenState]:
    """Read the states from `source`. Overrides outside `execution` can only choose an experiment's data."""
    data_overrides = [override for override in overrides if not override.startswith("execution.")]
    if source and not source.lower().endswith(".npy"):
        return _states_in_episode(find_shards([source], home, data_overrides), episode, steps, card)

    if data_overrides:
        problem = f"--set {data_overrides[0]} is fixed by the checkpoint. Set keys of execution, or name an experiment."
        raise BadInput(problem)
    if source:
        return _states_in_file(user_path(source), steps, card)
    return _states_in_episode(_training_shards(checkpoint, home), episode, steps, card)


def _training_shards(checkpoint: Artifact, home: Home) -> list[ShardView]:
    shards = [home.store.find_build(ref) for ref in checkpoint.manifest.inputs if ref.asset == "trajectories"]
    if not shards or None in shards:
        problem = f"{checkpoint.manifest.name} has no dataset in {home.root}"
        raise BadInput(f"{problem}. Name an experiment, a recording, a shard's folder or a .npy file after it.")
    return [ShardView(shard) for shard in shards if shard]


def _states_in_file(path: Path, steps: str | None, card: PolicyCard) -> list[ChosenState]:
    """Read the chosen rows of a .npy file, which holds one observation or a stack of them."""
    stored = read_observations(path)
    shape = card.frame_shape or (card.observation_size,)
    if stored.shape[-len(shape) :] != shape or not stored.size:
        problem = f"{path} has shape {stored.shape}, and this policy's observations {shape}"
        raise BadInput(f"{problem}. Save one of them, or a stack.", file=path, field="observation")

    rows = stored.reshape(-1, card.observation_size)
    scale = 255 if card.frame_shape and stored.dtype == np.uint8 else 1  # a policy takes pixels from 0 to 1
    states = []
    for row in _chosen_steps(steps, len(rows)):
        observation = rows[row].astype(np.float32) / scale
        if not np.isfinite(observation).all():
            problem = f"{path} holds a NaN or an infinity, in row {row}. Save it again."
            raise BadInput(problem, file=path, field="observation")
        frame = (255 * observation).round().astype(np.uint8).reshape(shape) if card.frame_shape else None
        states.append(ChosenState(f"row {row}", observation, frame=frame))
    return states


def _states_in_episode(
    views: Sequence[ShardView], episode_number: int, steps: str | None, card: PolicyCard
) -> list[ChosenState]:
    """Read the chosen steps of one episode, each with the steps before it."""
    size = views[0].shard.codec.size
    if size != card.observation_size:
        problem = f"These episodes have {size} values in an observation, and this policy takes {card.observation_size}"
        raise BadInput(f"{problem}. Give episodes of its own game.")

    view, number_in_shard = _locate_episode(views, episode_number)
    [episode] = view.shard.episodes(range(number_in_shard, number_in_shard + 1))
    chosen_steps = _chosen_steps(steps, len(episode))
    observations = episode.observations.reshape(-1, size)
    frames, _ = episode_frames(view, episode)
    return [
        ChosenState(
            name=f"episode {episode_number}, step {step}",
            observation=observations[step],
            past=Past(observations[:step], episode.actions[:step], episode.rewards[:step]),
            frame=None if frames is None else frames[step],
        )
        for step in chosen_steps
    ]


def _locate_episode(views: Sequence[ShardView], episode_number: int) -> tuple[ShardView, int]:
    """Return an episode's shard and its number there. Episodes are counted across the shards, as in the viewer."""
    first_episodes = np.cumsum([0, *(len(view.shard) for view in views)])
    episode_count = int(first_episodes[-1])
    parse_number_ranges(str(episode_number), episode_count, "episode")  # which refuses a number that is too large

    shard_number = int(np.searchsorted(first_episodes, episode_number, side="right")) - 1
    return views[shard_number], episode_number - int(first_episodes[shard_number])


def _chosen_steps(typed_range: str | None, step_count: int) -> list[int]:
    """Return the steps that `--steps` names, or else a few that are evenly spaced."""
    if typed_range is None:
        return evenly_spaced(step_count, _DEFAULT_STATES).tolist()
    steps = parse_number_ranges(typed_range, step_count, "steps")
    if len(steps) > _MOST_STATES:
        raise BadInput(f"--steps names {len(steps):,} states. Choose {_MOST_STATES} at most.", field="steps")
    return steps
