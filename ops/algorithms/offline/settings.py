"""Settings of the offline learner."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ops.envs.settings import EnvSettings
from ops.policies.arms import ARMS, ArmName
from ops.policies.settings import Fusion
from ops.settings import (
    AUTO,
    AddedLater,
    AnyCase,
    Conflict,
    Count,
    Distinct,
    Listed,
    Positive,
    PositiveOrAuto,
    Seed,
    Settings,
)


class TrainingSettings(Settings):
    """What shapes one policy. The lists of arms and seeds are not here, so they can grow."""

    steps: Count = Field(100_000, description="Gradient steps, at most.")
    batch_size: Count = Field(256, description="Transitions in each step.")
    learning_rate: Positive = Field(3e-4, description="Adam's rate.")
    beta: PositiveOrAuto = Field(
        "auto",
        description="Temperature: a transition weighs exp(advantage / beta). `auto` standardises each batch's "
        "advantages, so that the weights matter whatever the rewards' scale.",
    )
    max_weight: Positive = Field(20, description="Weights are clipped to this.")
    width: Count = Field(512, description="Units in each layer of the actor and of the critic.")
    depth: Count = Field(3, description="Hidden layers in each of them.")
    fusion: Annotated[Fusion, AnyCase, AddedLater(old_behaviour="dual_concat")] = Field(
        "dual_concat",
        description="How a hidden state joins the first layer's features: `dual_concat`, `concat_raw`, `gated_proj` "
        "or `residual_gated`.",
    )
    buffer_steps: Count = Field(131_072, description="About how many steps are in memory and shuffled at once.")
    validation_share: Positive = Field(0.1, lt=1, description="Share of episodes held out, whole.")
    early_stopping: Annotated[bool, AddedLater(old_behaviour=False)] = Field(
        True, description="Once the loss on those episodes has measurably risen, stop and keep the best weights."
    )

    @model_validator(mode="after")
    def _buffer_fills_a_batch(self) -> Self:
        if self.buffer_steps < self.batch_size:
            raise Conflict("buffer_steps", f"must be at least awr.batch_size, which is {self.batch_size}")
        return self


class ShuffledSettings(TrainingSettings):
    shuffle_bank: Count = Field(2048, ge=2, description="Training labels that the `shuffled` arm draws from.")


class AwrSettings(ShuffledSettings):
    arms: Annotated[tuple[ArmName, ...], Listed, Distinct] = Field(
        (AUTO,),
        description=f"Any of {', '.join(f'`{arm}`' for arm in ARMS)}. `auto` stands for all that the back end "
        f"can make, except {', '.join(f'`{arm.name}`' for arm in ARMS.values() if not arm.is_default)}.",
    )
    seeds: Annotated[tuple[Seed, ...], Distinct] = Field(
        (0, 1, 2), description="Training seeds. Each arm is trained once for each."
    )


class AwrRecipe(Settings):
    env: EnvSettings
    awr: TrainingSettings | ShuffledSettings
    arm: ArmName
    training_seed: int
    label_width: int | None
    snapshots: Annotated[int, AddedLater(old_behaviour=0)] = 0
