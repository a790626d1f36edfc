"""An experiment may name imported shards, an imported agent and recorded examples. `with_imports` looks them up.

Partitions that are plain numbers go to the played shards if there are any, and otherwise to the first import's shards.
Other shards are `NAME/number`. So one source can grow without renaming another's shards.

The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's records. An *import* is
data that `craftline import` added to it under a name, and its *catalogue* lists its *shards*, the pieces of a dataset.
*Played* shards are those that the experiment collects itself. *Examples* are steps that a person marked in
`craftline record`, to show to a language model that plays.
"""

from collections.abc import Mapping
from pathlib import Path

from pydantic import Field

from assets.settings import Experiment
from ops.data.imports.catalogue import Catalogue
from ops.data.imports.settings import UNKNOWN_GAME, ImportedShard, RecordedRecipe
from ops.data.recording.settings import EXAMPLES
from ops.data.settings import DatasetSettings
from ops.envs.settings import CRAFTAX_GAMES
from ops.llm.player.examples import FIELD, is_file_name
from ops.policies.card import PolicyCard
from resources import plugins
from resources.errors import BadInput
from resources.home.layout import Home
from resources.store.artifact import Artifact


class _DatasetWithImports(DatasetSettings):
    """A dataset's settings come here with the imported shards that its names stand for in one home."""

    shards_by_partition: dict[str, ImportedShard] = Field(exclude=True)

    @property
    def imported_shards(self) -> Mapping[str, ImportedShard]:
        return self.shards_by_partition


def with_imports(experiment: Experiment, home: Home) -> Experiment:
    """Return the experiment with its examples, agent and shards looked up in the home. Only then can it be planned."""
    if experiment.uses_language_model:
        experiment = _with_example_files(experiment, home)
    if experiment.ppo.checkpoint is not None:
        experiment = _with_checkpoint_folder(experiment, home, experiment.ppo.checkpoint)
    if experiment.dataset.imported:
        experiment = _with_imported_shards(experiment, home)
    return experiment


# --- `player.examples` ---


def _with_example_files(experiment: Experiment, home: Home) -> Experiment:
    """Replace each recording's name in `player.examples` with its file of examples."""
    files = tuple(
        source if is_file_name(source) else _recorded_examples(home, source) for source in experiment.player.examples
    )
    player = experiment.player.model_copy(update={"examples": files})
    return experiment.model_copy(update={"player": player})


def _recorded_examples(home: Home, name: str) -> str:
    path = home.recording(name) / EXAMPLES
    if not path.is_file():
        raise BadInput(
            f"{FIELD}: {home.root} has no examples under the name {name}. "
            f"Mark some in `craftline record --name {name}`, or give a .jsonl file.",
            field=FIELD,
        )
    return str(path)


# --- `ppo.checkpoint` ---


def _with_checkpoint_folder(experiment: Experiment, home: Home, name: str) -> Experiment:
    """Replace the name in `ppo.checkpoint` with the folder of that imported agent, if it can play the dataset."""
    checkpoint = _find_imported_agent(home, name)
    card = PolicyCard.read(checkpoint)
    if card.label_width:
        raise _checkpoint_error(f"{name} reads hidden states. Choose another")
    if not card.env:
        raise _checkpoint_error(f"{name} fits no Craftax game. Choose another")
    if card.env.name != experiment.env.name:
        raise _checkpoint_error(f"{name} plays {card.env.name}. Set env.name to that", field="env.name")

    ppo = experiment.ppo.model_copy(update={"checkpoint": str(checkpoint.path)})
    return experiment.model_copy(update={"ppo": ppo})


def _find_imported_agent(home: Home, name: str) -> Artifact:
    """Return the agent that was imported under `name`, which may also be its folder."""
    if Path(name).is_absolute():
        return Artifact.open(Path(name), "imported_policy")

    agents = [Artifact.open(folder) for folder in home.store.folders() if folder.parent.name == "imported_policy"]
    matches = [agent for agent in agents if agent.manifest.partition == f"{name}/0"]
    if not matches:
        raise _checkpoint_error(f"{home.root} has no agent {name}. Run `craftline import CHECKPOINT --name {name}`")
    if len({agent.manifest.digest for agent in matches}) > 1:
        folders = ", ".join(str(agent.path) for agent in matches)
        raise _checkpoint_error(f"several were imported as {name}. Give one's folder: {folders}")
    return matches[0]


def _checkpoint_error(problem: str, field: str = "ppo.checkpoint") -> BadInput:
    return BadInput(f"ppo.checkpoint: {problem}.", field=field)


# --- `dataset.imported` ---


def _with_imported_shards(experiment: Experiment, home: Home) -> Experiment:
    dataset = experiment.dataset
    shards_by_partition: dict[str, ImportedShard] = {}
    for name in dataset.import_names:
        shards = _read_import(home, name)
        _require_same_game(experiment, name, shards)
        _require_frames_if_read(experiment, name, shards)

        takes_plain_numbers = not dataset.is_played and name == dataset.import_names[0]
        for number, shard in enumerate(shards):
            partition = str(number) if takes_plain_numbers else shard.partition
            shards_by_partition[partition] = shard

    if dataset.keep_labels and not any(shard.recipe.label_width for shard in shards_by_partition.values()):
        raise BadInput("dataset.keep_labels: no hidden states were imported. Turn it off.", field="dataset.keep_labels")

    with_shards = _DatasetWithImports.part_of(dataset, shards_by_partition=shards_by_partition)
    return experiment.model_copy(update={"dataset": with_shards})


def _read_import(home: Home, name: str) -> list[ImportedShard]:
    shards = Catalogue.read(home, name).shards
    if not shards:
        others = home.imports()
        advice = f"It has {', '.join(others)}" if others else f"Run `craftline import FILES --name {name}`"
        raise BadInput(f"dataset.imported: {home.root} has no dataset {name}. {advice}.", field="dataset.imported")
    return shards


def _require_same_game(experiment: Experiment, name: str, shards: list[ImportedShard]) -> None:
    game = experiment.env.name
    imported_game = shards[0].recipe.environment
    if imported_game == game.rpartition(":")[2]:
        return

    # The name can't settle it for a user's factory, or for data that doesn't say where it is from. Unless the data is
    # Craftax's, the run then checks that the shapes fit.
    is_factory = plugins.is_reference(game) and not plugins.is_game_id(game)
    is_unnamed = imported_game.startswith(UNKNOWN_GAME) and game not in CRAFTAX_GAMES
    if shards[0].recipe.other_game and (is_factory or is_unnamed):
        return

    # With a space in it, the import's game is a description and no id.
    fix = "that game's id, or your own module:factory for it" if " " in imported_game else "that"
    raise BadInput(f"The import {name} is from {imported_game}. Set env.name to {fix}.", field="env.name")


def _require_frames_if_read(experiment: Experiment, name: str, shards: list[ImportedShard]) -> None:
    if not experiment.dataset.labelled or not experiment.labeller.reads_images:
        return
    can_be_replayed = all(isinstance(shard.recipe, RecordedRecipe) for shard in shards)
    if not shards[0].recipe.codec.frame_shape and not can_be_replayed:
        raise BadInput(
            f"The import {name} has no frames, and can't be replayed for them. Set labeller.inputs to text.",
            field="labeller.inputs",
        )
