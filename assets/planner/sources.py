"""Finding an experiment's imported shards, imported agent and recorded examples in a home.

Plain numbers go to played shards if there are any, and else to the first import's. The others are `NAME/number`. So
a source can grow without renaming another's shards.
"""

from collections.abc import Mapping
from pathlib import Path

from pydantic import Field

from assets.settings import Experiment
from ops.data.imports.catalogue import Catalogue
from ops.data.imports.settings import UNKNOWN_GAME, ImportedShard, RecordedRecipe
from ops.data.recording.settings import EXAMPLES
from ops.data.settings import DatasetSettings
from ops.envs.settings import GAMES
from ops.llm.player.examples import FIELD, is_file_name
from ops.policies.card import PolicyCard
from resources import plugins
from resources.errors import BadInput
from resources.home.layout import Home
from resources.store.artifact import Artifact


class _FoundDataset(DatasetSettings):
    found: dict[str, ImportedShard] = Field(exclude=True)

    @property
    def imported_shards(self) -> Mapping[str, ImportedShard]:
        return self.found


def with_imports(experiment: Experiment, home: Home) -> Experiment:
    """The experiment, ready to be planned."""
    experiment = _with_checkpoint(_with_recorded_examples(experiment, home), home)
    dataset = experiment.dataset
    found: dict[str, ImportedShard] = {}
    if not dataset.imported:
        return experiment
    for name in dataset.import_names:
        shards = Catalogue.read(home, name).shards
        _require_usable(experiment, home, name, shards)
        is_first = not found and not dataset.is_played
        found |= {str(number) if is_first else shard.partition: shard for number, shard in enumerate(shards)}
    if dataset.keep_labels and not any(shard.recipe.label_width for shard in found.values()):
        raise BadInput("dataset.keep_labels: no hidden states were imported. Turn it off.", field="dataset.keep_labels")
    return experiment.model_copy(update={"dataset": _FoundDataset.part_of(dataset, found=found)})


def _with_checkpoint(experiment: Experiment, home: Home) -> Experiment:
    def refuse(problem: str, field: str = "ppo.checkpoint") -> BadInput:
        return BadInput(f"ppo.checkpoint: {problem}.", field=field)

    if (name := experiment.ppo.checkpoint) is None:
        return experiment
    if Path(name).is_absolute():
        found = [Artifact.open(Path(name), "imported_policy")]
    else:
        imported = (Artifact.open(folder) for folder in home.store.folders() if folder.parent.name == "imported_policy")
        found = [checkpoint for checkpoint in imported if checkpoint.manifest.partition == f"{name}/0"]
    if not found:
        raise refuse(f"{home.root} has no agent {name}. Run `craftline import CHECKPOINT --name {name}`")
    if len({checkpoint.manifest.digest for checkpoint in found}) > 1:
        raise refuse(f"several were imported as {name}. Give one's folder: {', '.join(str(own.path) for own in found)}")
    if (card := PolicyCard.read(found[0])).label_width or not card.env:
        raise refuse(f"{name} {'reads hidden states' if card.label_width else 'fits no Craftax game'}. Choose another")
    if card.env.name != experiment.env.name:
        raise refuse(f"{name} plays {card.env.name}. Set env.name to that", "env.name")
    return experiment.model_copy(update={"ppo": experiment.ppo.model_copy(update={"checkpoint": str(found[0].path)})})


def _with_recorded_examples(experiment: Experiment, home: Home) -> Experiment:
    def file_of(name: str) -> str:
        if not (path := home.recording(name) / EXAMPLES).is_file():
            raise BadInput(
                f"{FIELD}: {home.root} has no examples under the name {name}. "
                f"Mark some in `craftline record --name {name}`, or give a .jsonl file.",
                field=FIELD,
            )
        return str(path)

    if not experiment.uses_language_model:
        return experiment
    files = tuple(source if is_file_name(source) else file_of(source) for source in experiment.player.examples)
    return experiment.model_copy(update={"player": experiment.player.model_copy(update={"examples": files})})


def _require_usable(experiment: Experiment, home: Home, name: str, shards: list[ImportedShard]) -> None:
    if not shards:
        there = (
            f"It has {', '.join(home.imports())}" if home.imports() else f"Run `craftline import FILES --name {name}`"
        )
        raise BadInput(f"dataset.imported: {home.root} has no dataset {name}. {there}.", field="dataset.imported")
    environment, game = shards[0].recipe.environment, experiment.env.name
    # For another game than Craftax, the run then checks that the shapes fit.
    is_factory = plugins.is_reference(game) and not plugins.is_game_id(game)
    is_open = is_factory or (environment.startswith(UNKNOWN_GAME) and game not in GAMES)
    if environment != game.rpartition(":")[2] and not (shards[0].recipe.other_game and is_open):
        fix = "that game's id, or your own module:factory for it" if " " in environment else "that"
        raise BadInput(f"The import {name} is from {environment}. Set env.name to {fix}.", field="env.name")
    has_frames = shards[0].recipe.codec.frame_shape or all(isinstance(shard.recipe, RecordedRecipe) for shard in shards)
    if experiment.dataset.labelled and experiment.labeller.reads_images and not has_frames:
        raise BadInput(
            f"The import {name} has no frames, and can't be replayed for them. Set labeller.inputs to text.",
            field="labeller.inputs",
        )
