"""These classes record what `craftline import` made each shard or checkpoint from.

A *shard* is one piece of a dataset, and a *recipe* holds all that is needed to build one. A recipe's hash is its
*fingerprint*, which names the result. Recipes are saved in users' working folders, so their fields' names must not
change. A *label* is a model's hidden state for one step, and a *codec* says how observations are packed.
"""

import math
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from ops.data.recording.settings import RecordedGame
from ops.envs.settings import CRAFTAX_GAMES
from ops.policies.settings import ImportedLayout
from ops.settings import AddedLater, Settings
from resources.store.observations import ObservationCodec

TEXTS = "texts.parquet"  # in a shard, each step's prompt and generated text
STARTS = "starts.json"  # in a shard from Minari, each episode's `ResetArguments`
TEXT_KEYS = ("text_obs", "text_generated")  # the names of those texts, in NPZ files and in `TEXTS`
UNKNOWN_GAME = "an unknown game"


class HashedFile(Settings):
    """A file or folder is known by its content. Its path is kept apart from the recipe, so that it can move."""

    name: str
    sha256: str


class SourceFile(HashedFile):
    """A source file holds the steps of one or more environments, interleaved."""

    num_envs: int
    is_continued: bool  # by the next file; otherwise its unfinished episodes are cut
    first_row: int = Field(0, exclude_if=lambda row: row == 0)  # those before it were imported from a shorter file


class SkippedFile(Settings):
    """A skipped file is one that `--skip-bad` left out."""

    name: str
    problem: str


class ContentHashes(Settings):
    """These hashes identify the steps in an NPZ file, however the file was saved."""

    rows: int
    first_seen: str  # of the first step's observations
    steps: str
    labels: str  # of the hidden states and texts


class ResetArguments(NamedTuple):
    """A Gymnasium game's `reset` was given these arguments for one episode."""

    seed: int
    options: dict[str, Any] | None


class OtherGame(Settings):
    """A game that is not Craftax is described by what its files tell of it."""

    shape: tuple[int, ...]  # of an observation, as it is stored
    binary_size: int = 0
    is_bytes: bool = False
    actions: int  # a lower bound, where only those that were taken are known
    tells_truncation: bool = True  # whether the files tell it from termination
    time_limit: int | None = None  # unless it is the game's usual one
    # Each is left out while it is unset, so that shards imported before it existed keep their fingerprints.
    is_jpeg: Annotated[bool, AddedLater(old_behaviour=False)] = Field(False, exclude_if=lambda is_jpeg: not is_jpeg)
    # The sides of an observation in the files, where it has several and is stored flat.
    sides: Annotated[tuple[int, ...], AddedLater(old_behaviour=())] = Field((), exclude_if=lambda sides: not sides)

    @classmethod
    def of(cls, codec: ObservationCodec, shape_in_files: tuple[int, ...] | None, **fields: Any) -> Self:
        """Describe a game whose observations are stored with this codec."""
        sides = sides_of(shape_in_files) if codec.frame_shape is None else ()
        return cls(shape=codec.shape, binary_size=codec.binary_size, is_bytes=codec.is_bytes, sides=sides, **fields)


def sides_of(shape: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the sides that decide the order of an array's values. A flat row has none."""
    sides = tuple(side for side in shape or () if side != 1)
    return sides if len(sides) > 1 else ()


def codec_of(environment: str, other_game: OtherGame | None = None) -> ObservationCodec:
    """Return how the observations of `other_game` are stored, or else those of the Craftax game `environment`."""
    if other_game:
        shape = other_game.shape
        binary_size = other_game.binary_size
        is_bytes = other_game.is_bytes
    else:
        shape = CRAFTAX_GAMES[environment].shape
        binary_size = CRAFTAX_GAMES[environment].map_size
        is_bytes = False
    frame_shape = shape if len(shape) > 1 else None
    return ObservationCodec(math.prod(shape), binary_size, frame_shape, is_bytes)


class _RecipeWithFiles(Settings):
    def identity(self) -> dict[str, Any]:
        """Return what the fingerprint covers. The usual way doesn't turn a tuple of files into plain JSON."""
        return self.model_dump(mode="json")


class ImportRecipe(_RecipeWithFiles):
    """An imported shard holds the episodes that end in its own files.

    The files before those belong to earlier shards, and are read only for the beginnings of its episodes.
    """

    environment: str
    files: tuple[SourceFile, ...]
    first_own: int  # the position in `files` of the shard's first own file
    steps: int
    label_width: int | None  # of the hidden states that come with it
    texts: tuple[str, ...]  # those of `TEXT_KEYS` that come with it
    skipped: tuple[SkippedFile, ...]
    other_game: OtherGame | None = Field(None, exclude_if=lambda game: game is None)

    @property
    def codec(self) -> ObservationCodec:
        """The codec says how the shard's observations are stored."""
        return codec_of(self.environment, self.other_game)

    @property
    def action_count(self) -> int:
        """The game has at least this many actions."""
        if self.other_game:
            return self.other_game.actions
        return CRAFTAX_GAMES[self.environment].actions


class MinariRecipe(ImportRecipe):
    """A Minari shard holds consecutive episodes of one dataset. Its one file stands for the dataset's whole folder."""

    episodes: tuple[int, int]  # the first, and the one after the last
    has_starts: bool = Field(False, exclude_if=lambda has_starts: not has_starts)  # in STARTS, to replay them from


class RecordedRecipe(ImportRecipe):
    """A recorded shard holds one game that was played by hand. It has no files."""

    game: RecordedGame


class ImportedShard(Settings):
    """An import's catalogue has one of these entries for each of its shards."""

    partition: str  # NAME/number
    recipe: RecordedRecipe | MinariRecipe | ImportRecipe
    locations: dict[str, str]  # each file's path, by its digest
    contents: dict[str, ContentHashes] = Field({}, exclude_if=lambda contents: not contents)  # of NPZ files, likewise


class ImportedPolicyRecipe(_RecipeWithFiles):
    """An imported policy is made from a checkpoint, and from its hidden states' statistics if it reads any."""

    files: tuple[HashedFile, ...]  # the weights or Orbax's folder, and maybe the statistics
    layout: ImportedLayout | None  # if the user had to say
