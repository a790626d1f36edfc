"""Settings of the offline learner, and the arms of the comparison."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ops.envs.settings import EnvSettings
from ops.settings import AddedLater, AnyCase, Conflict, Count, Distinct, Positive, Seed, Settings

Arm = Literal["baseline", "real", "zero", "shuffled", "bc"]
Fusion = Literal["dual_concat", "concat_raw", "gated_proj", "residual_gated"]

CLOSED_GATE = -4.0  # a gate's logit at the start, which lets 2% through
LAYER_NORM_EPSILON = 1e-5
ARMS_WITH_LABELS = ("real", "shuffled")
ARMS_WITH_HIDDEN_INPUT = (*ARMS_WITH_LABELS, "zero")


class TrainingSettings(Settings):
    """What shapes one policy. The lists of arms and seeds are not here, so they can grow."""

    steps: Count = Field(100_000, description="Gradient steps.")
    batch_size: Count = Field(256, description="Transitions in each step.")
    learning_rate: Positive = Field(3e-4, description="Adam's rate.")
    beta: Positive = Field(10, description="Temperature: a transition weighs exp(advantage / beta).")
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

    @model_validator(mode="after")
    def _buffer_fills_a_batch(self) -> Self:
        if self.buffer_steps < self.batch_size:
            raise Conflict("buffer_steps", f"must be at least awr.batch_size, which is {self.batch_size}")
        return self


class ShuffledSettings(TrainingSettings):
    shuffle_bank: Count = Field(2048, ge=2, description="Training labels that the `shuffled` arm draws from.")


class AwrSettings(ShuffledSettings):
    arms: Annotated[tuple[Annotated[Arm, AnyCase], ...], Distinct] = Field(
        ("baseline", "real", "zero", "shuffled"), description="Any of `baseline`, `real`, `zero`, `shuffled` and `bc`."
    )
    seeds: Annotated[tuple[Seed, ...], Distinct] = Field(
        (0, 1, 2), description="Training seeds. Each arm is trained once for each."
    )


class AwrRecipe(Settings):
    env: EnvSettings
    awr: TrainingSettings | ShuffledSettings
    arm: Arm
    training_seed: int
    label_width: int | None
    snapshots: Annotated[int, AddedLater(old_behaviour=0)] = 0
