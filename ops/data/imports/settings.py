"""What an imported shard or checkpoint is made from."""

from typing import Any

from ops.data.recording.settings import Played
from ops.policies.settings import Layout
from ops.settings import Settings

TEXTS = "texts.parquet"
TEXT_KEYS = ("text_obs", "text_generated")


class File(Settings):
    name: str
    sha256: str


class Source(File):
    num_envs: int
    is_continued: bool  # by the next file; otherwise its unfinished episodes are cut


class Skipped(Settings):
    name: str
    problem: str


class _FromFiles(Settings):
    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class ImportRecipe(_FromFiles):
    """A shard holds the episodes that end in its own files. Earlier ones are read for those episodes' beginnings."""

    environment: str
    files: tuple[Source, ...]
    first_own: int
    steps: int
    label_width: int | None
    texts: tuple[str, ...]
    skipped: tuple[Skipped, ...]


class RecordedRecipe(ImportRecipe):
    """A shard of one game that was played by hand. It has no files."""

    game: Played


class ImportedShard(Settings):
    partition: str  # NAME/number
    recipe: RecordedRecipe | ImportRecipe
    locations: dict[str, str]  # each file's path, by its digest


class ImportedPolicyRecipe(_FromFiles):
    files: tuple[File, ...]  # the weights, and maybe the hidden states' statistics
    layout: Layout | None  # if the user had to say
