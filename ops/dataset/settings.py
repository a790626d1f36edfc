"""Settings of the offline dataset and of its returns."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ops.envs.settings import EnvSettings
from ops.settings import AnyCase, Conflict, Count, Fraction, Settings

RETURNS = "returns.parquet"


class ShardSettings(Settings):
    """What shapes one shard. Their number is not here, so adding a shard leaves the others alone."""

    steps_per_shard: Count = Field(8192, description="Steps in a shard, exactly.")
    num_envs: Count = Field(8, description="Worlds played side by side. Each one's last episode is `cut`.")
    checkpoints: Annotated[Literal["final", "spread"], AnyCase] = Field(
        "final", description="Play PPO's `final` policy, or `spread` the shards over its snapshots."
    )

    @model_validator(mode="after")
    def _every_world_steps(self) -> Self:
        if self.steps_per_shard < self.num_envs:
            raise Conflict("steps_per_shard", f"must be at least dataset.num_envs, which is {self.num_envs}")
        return self


class DatasetSettings(ShardSettings):
    shards: Count = Field(4, le=100_000, description="Number of shards.")


class ReturnsSettings(Settings):
    gamma: Fraction = Field(0.99, description="Discount of the returns that AWR learns from.")


class TrajectoriesRecipe(Settings):
    seed: int
    env: EnvSettings
    dataset: ShardSettings
    shard: int


class ReturnsRecipe(Settings):
    returns: ReturnsSettings
