"""These are the settings of the offline dataset and of its returns, and the recipes that are made from them.

The dataset is made of *shards*, each a number of episodes that are built as one partition of an asset. A shard is
either played here, or *adopted* from data that `craftline import` took in. A *label* is a language model's hidden state
for one step. A *recipe* holds the settings that shape one partition, and is hashed to tell when it is stale.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from ops.data.imports.settings import ImportedShard, OtherGame
from ops.envs.settings import EnvSettings
from ops.llm.player.settings import PlayerSpec
from ops.settings import AddedLater, AnyCase, Conflict, Count, CountedIn, Fraction, Settings, safe_name

RETURNS = "returns.parquet"
GAME_REWARD = "game"  # the value of `returns.reward` for the game's own reward, as opposed to a learned one


class ShardSettings(Settings):
    """These settings shape one played shard. The number of shards is not here, so adding one rebuilds no other."""

    steps_per_shard: Count = Field(8192, description="Steps in a shard, exactly.")
    num_envs: Count = Field(8, description="Worlds played side by side. Each one's last episode is `cut`.")
    checkpoints: Annotated[Literal["final", "spread"], AnyCase] = Field(
        "final", description="Play PPO's `final` policy, or `spread` the shards over its snapshots."
    )

    @model_validator(mode="after")
    def _require_a_step_for_every_world(self) -> Self:
        if self.steps_per_shard < self.num_envs:
            raise Conflict("steps_per_shard", f"must be at least dataset.num_envs, which is {self.num_envs}")
        return self


class DatasetSettings(ShardSettings):
    """The `dataset` section says which shards an experiment trains on: played ones, imported ones, or both."""

    shards: Count = Field(4, le=100_000, description="Number of shards to play.")
    played_by: Annotated[Literal["ppo", "player", "skills"], AnyCase] = Field(
        "ppo", description="Who plays them: `ppo`, the language model `player`, or the last of the `skills` learned."
    )
    labelled: bool = Field(True, description="Label the shards. Turn it off where no arm reads hidden states.")
    imported: str | tuple[str, ...] | None = Field(
        None, description="The name of an import or a recording, or a list of them, to use instead."
    )
    with_ppo: bool = Field(False, description="Use played shards as well as the imported ones.")
    keep_labels: bool = Field(
        False, description="Use the hidden states that came with an import. `labeller` must say what made them."
    )

    @field_validator("imported")
    @classmethod
    def _require_safe_names(cls, names: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        """Check each import's name, and drop those that are repeated."""
        if names is None:
            return None
        if isinstance(names, tuple):
            return tuple(dict.fromkeys(safe_name(name) for name in names))
        return safe_name(names)

    @property
    def import_names(self) -> tuple[str, ...]:
        """The names in `imported` are given as a tuple, whether it has none, one or several."""
        if isinstance(self.imported, str):
            return (self.imported,)
        return self.imported or ()

    @property
    def is_played(self) -> bool:
        """A dataset has played shards if it imports none, or if `with_ppo` asks for both kinds."""
        return self.with_ppo or not self.imported

    def is_played_by(self, player: str) -> bool:
        """Say whether the dataset has played shards, and `player` is who plays them."""
        return self.is_played and self.played_by == player

    @property
    def imported_shards(self) -> Mapping[str, ImportedShard]:
        """The imported shards are listed by partition, in the subclass that the planner makes once it has a home."""
        assert not self.imported, "assets.planner.sources.with_imports finds them in the home"
        return {}

    @property
    def partitions(self) -> list[str]:
        """The partitions are the numbers of the played shards, followed by the keys of the imported ones."""
        played_count = self.shards if self.is_played else 0
        return [*map(str, range(played_count)), *self.imported_shards]

    def keeps_labels_of(self, partition: str | None) -> bool:
        """Say whether this shard uses the hidden states that were imported with it, in place of new labels."""
        shard = self.imported_shards.get(str(partition))
        return self.keep_labels and shard is not None and shard.recipe.label_width is not None


class ReturnsSettings(Settings):
    """The `returns` section says which reward is summed, and how it is discounted."""

    gamma: Fraction = Field(0.99, description="Discount of the returns that AWR learns from.")
    reward: Annotated[str, AnyCase, AddedLater(old_behaviour=GAME_REWARD)] = Field(
        GAME_REWARD,
        description="`game`, or the one that a method of `preferences` learns with a seed, as in `pref_ppo/0`.",
    )

    @field_validator("reward")
    @classmethod
    def _require_known_reward(cls, reward: str) -> str:
        if not re.fullmatch(rf"{GAME_REWARD}|(direct_)?pref_ppo/(0|[1-9][0-9]{{0,8}})", reward):
            raise ValueError(f"must be {GAME_REWARD}, or pref_ppo or direct_pref_ppo with a seed, as in pref_ppo/0")
        return reward


class TrajectoriesRecipe(Settings):
    """The recipe of a played shard has all that shapes it, apart from the checkpoint that plays."""

    seed: int
    env: EnvSettings
    dataset: ShardSettings
    shard: int
    llm: Annotated[PlayerSpec | None, AddedLater(old_behaviour=None)] = None  # if it plays instead of PPO

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"shard": CountedIn("dataset.shards"), "llm": "player"}


class AdoptedRecipe(Settings):
    """The recipe of an adopted shard names the game that an imported shard is to be used with."""

    env: EnvSettings
    other_game: Annotated[OtherGame | None, AddedLater(old_behaviour=None)] = None  # None for Craftax

    def unused_keys(self) -> list[str]:
        """Return the description of the imported files, which is no setting."""
        return ["other_game"]


class ReturnsRecipe(Settings):
    """The recipe of a shard's returns is the experiment's `returns` section."""

    returns: ReturnsSettings
