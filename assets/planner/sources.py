"""Finding an experiment's imported shards and recorded examples in a home.

Plain numbers go to played shards if there are any, and else to the first import's. The others are `NAME/number`. So
a source can grow without renaming another's shards.
"""

from collections.abc import Mapping

from pydantic import Field

from assets.settings import Experiment
from ops.data.imports.catalogue import Catalogue
from ops.data.imports.settings import ImportedShard, RecordedRecipe
from ops.data.recording.settings import EXAMPLES
from ops.data.settings import DatasetSettings
from ops.envs.settings import PIXEL_GAMES
from ops.llm.player.examples import FIELD, is_file_name
from resources.errors import BadInput
from resources.home.layout import Home


class _FoundDataset(DatasetSettings):
    found: dict[str, ImportedShard] = Field(exclude=True)

    @property
    def imported_shards(self) -> Mapping[str, ImportedShard]:
        return self.found


def with_imports(experiment: Experiment, home: Home) -> Experiment:
    """The experiment, ready to be planned."""
    experiment = _with_recorded_examples(experiment, home)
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
    if (environment := shards[0].recipe.environment) != experiment.env.name:
        raise BadInput(f"The import {name} is from {environment}. Set env.name to that.", field="env.name")
    has_frames = environment in PIXEL_GAMES or all(isinstance(shard.recipe, RecordedRecipe) for shard in shards)
    if experiment.dataset.labelled and experiment.labeller.reads_images and not has_frames:
        raise BadInput(
            f"The import {name} has no frames, and can't be replayed for them. Set labeller.inputs to text.",
            field="labeller.inputs",
        )
