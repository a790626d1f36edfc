"""What an imported shard or checkpoint is made from."""

import math
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from ops.data.recording.settings import Played
from ops.envs.settings import GAMES
from ops.policies.settings import Layout
from ops.settings import AddedLater, Settings
from resources.store.observations import ObservationCodec

TEXTS = "texts.parquet"
STARTS = "starts.json"
TEXT_KEYS = ("text_obs", "text_generated")
UNKNOWN_GAME = "an unknown game"


class File(Settings):
    name: str
    sha256: str


class Source(File):
    num_envs: int
    is_continued: bool  # by the next file; otherwise its unfinished episodes are cut
    first_row: int = Field(0, exclude_if=lambda row: row == 0)  # those before it were imported from a shorter file


class Contents(Settings):
    """Hashes of what an NPZ file holds, which don't depend on how it was saved."""

    rows: int
    first_seen: str  # the first step's observations
    steps: str
    labels: str  # hidden states and texts


class Start(NamedTuple):
    """What a Gymnasium game's `reset` was given for one episode."""

    seed: int
    options: dict[str, Any] | None


class Skipped(Settings):
    name: str
    problem: str


class OtherGame(Settings):
    """What the files tell of a game that is not Craftax."""

    shape: tuple[int, ...]  # of an observation, as it is stored
    binary_size: int = 0
    is_bytes: bool = False
    actions: int  # at least, where only those that were taken are known
    tells_truncation: bool = True  # from termination
    time_limit: int | None = None  # unless it is the game's usual one
    # Each is left out while it is unset, so that stores stay fresh.
    is_jpeg: Annotated[bool, AddedLater(old_behaviour=False)] = Field(False, exclude_if=lambda is_jpeg: not is_jpeg)
    # The sides of an observation in the files, where it has several and is stored flat.
    sides: Annotated[tuple[int, ...], AddedLater(old_behaviour=())] = Field((), exclude_if=lambda sides: not sides)

    @classmethod
    def of(cls, codec: ObservationCodec, shape_in_files: tuple[int, ...] | None, **others: Any) -> Self:
        """Describe a game whose observations are stored with this codec."""
        sides = sides_of(shape_in_files) if codec.frame_shape is None else ()
        return cls(shape=codec.shape, binary_size=codec.binary_size, is_bytes=codec.is_bytes, sides=sides, **others)


def sides_of(shape: tuple[int, ...] | None) -> tuple[int, ...]:
    """Give the sides that decide the order of an array's values. A flat row has none."""
    sides = tuple(side for side in shape or () if side != 1)
    return sides if len(sides) > 1 else ()


def codec_of(environment: str, other: OtherGame | None = None) -> ObservationCodec:
    game = other or OtherGame(shape=GAMES[environment].shape, binary_size=GAMES[environment].map_size, actions=0)
    frame_shape = game.shape if len(game.shape) > 1 else None
    return ObservationCodec(math.prod(game.shape), game.binary_size, frame_shape, game.is_bytes)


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
    other_game: OtherGame | None = Field(None, exclude_if=lambda game: game is None)

    @property
    def codec(self) -> ObservationCodec:
        return codec_of(self.environment, self.other_game)

    @property
    def action_count(self) -> int:
        return (self.other_game or GAMES[self.environment]).actions


class MinariRecipe(ImportRecipe):
    """Some of a Minari dataset's episodes. Its one file stands for the dataset's whole folder."""

    episodes: tuple[int, int]  # the first, and the one after the last
    has_starts: bool = Field(False, exclude_if=lambda has_starts: not has_starts)  # in STARTS, to replay them from


class RecordedRecipe(ImportRecipe):
    """A shard of one game that was played by hand. It has no files."""

    game: Played


class ImportedShard(Settings):
    partition: str  # NAME/number
    recipe: RecordedRecipe | MinariRecipe | ImportRecipe
    locations: dict[str, str]  # each file's path, by its digest
    contents: dict[str, Contents] = Field({}, exclude_if=lambda contents: not contents)  # each NPZ file's, likewise


class ImportedPolicyRecipe(_FromFiles):
    files: tuple[File, ...]  # the weights or Orbax's folder, and maybe the hidden states' statistics
    layout: Layout | None  # if the user had to say
