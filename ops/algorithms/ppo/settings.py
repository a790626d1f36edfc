"""PPO's settings. The defaults are the standard ones for Craftax, with a short budget."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ops.envs.settings import EnvSettings
from ops.settings import AddedLater, AnyCase, Conflict, Count, Fraction, NonNegative, Positive, Settings, Whole

STEP_KEYS = ("total_steps", "num_envs", "rollout_steps", "snapshots")


class UpdateSettings(Settings):
    """What every use of PPO has."""

    section: ClassVar[str] = "ppo"  # in the experiment file; it also names the randomness

    total_steps: Count = Field(1_000_000, description="Environment steps, rounded down to whole updates.")
    num_envs: Count = Field(64, description="Worlds played side by side.")
    rollout_steps: Count = Field(64, description="Steps in each world between updates.")
    epochs: Count = Field(4, description="Passes over each rollout.")
    minibatches: Count = Field(8, description="Gradient steps in each pass.")
    learning_rate: Positive = Field(2e-4, description="Adam's starting rate.")
    anneal: bool = Field(True, description="Lower the rate to zero in a straight line.")
    gamma: Fraction = Field(0.99, description="Discount.")
    gae_lambda: Fraction = Field(0.8, description="λ of generalised advantage estimation.")
    clip: Positive = Field(0.2, description="Clipping range of the policy ratio and of the value.")
    entropy_weight: NonNegative = Field(0.01, description="Weight of the entropy bonus.")
    value_weight: NonNegative = Field(0.5, description="Weight of the value loss.")
    max_grad_norm: Positive = Field(1.0, description="Gradients are clipped to this global norm.")
    resets: Annotated[Literal["on_demand", "optimistic"], AnyCase] = Field(
        "on_demand",
        description="`on_demand` makes a world when an episode ends. `optimistic` makes a few at every step, "
        "which suits thousands of worlds on a GPU.",
    )
    reset_ratio: Count = Field(16, description="With optimistic resets, environments for each new world.")
    snapshots: Count = Field(8, description="Policies kept, evenly spaced over training. The last is final.")

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def updates(self) -> int:
        return self.total_steps // self.steps_per_update

    @property
    def optimistic_ratio(self) -> int | None:
        return self.reset_ratio if self.resets == "optimistic" else None

    def only_steps(self, *more: str) -> "UpdateSettings":
        """For another learner, which shares the worlds and the steps. The rest must not change its fingerprint."""
        return UpdateSettings(minibatches=1, **{key: value for key, value in self if key in (*STEP_KEYS, *more)})

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        rollout = f"{self.section}.num_envs × {self.section}.rollout_steps, which is {self.steps_per_update}"
        if self.updates < 1:
            raise Conflict("total_steps", f"must be at least {rollout}")
        if self.steps_per_update % self.minibatches:
            raise Conflict("minibatches", f"must divide {rollout}")
        return self


class PpoSettings(UpdateSettings):
    width: Count = Field(512, description="Units in each layer of the actor and of the critic.")
    depth: Count = Field(3, description="Hidden layers in each of them.")
    memory: Annotated[Whole, AddedLater(old_behaviour=0)] = Field(
        0, ge=0, description="Units of a GRU that clears when an episode starts. 0 is no memory."
    )
    bonus: Annotated[Literal["none", "rnd", "icm", "e3b"], AnyCase, AddedLater(old_behaviour="none")] = Field(
        "none", description="A reward for exploring: `none`, `rnd`, `icm` or `e3b`. It is never stored or reported."
    )
    bonus_weight: Annotated[NonNegative, AddedLater(old_behaviour=0.01)] = Field(
        0.01, description="The bonus's root mean square over a rollout, in the game's units of reward."
    )
    bonus_learning_rate: Annotated[Positive, AddedLater(old_behaviour=3e-4)] = Field(
        3e-4, description="Adam's rate for the bonus's own networks."
    )

    @model_validator(mode="after")
    def _worlds_split_evenly(self) -> Self:
        if self.memory and self.num_envs % self.minibatches:
            raise Conflict("minibatches", f"must divide ppo.num_envs, which is {self.num_envs}, when there is memory")
        return self


class PpoRecipe(Settings):
    seed: int
    env: EnvSettings
    ppo: PpoSettings


class PpgSettings(Settings):
    policy_updates: Count = Field(32, description="PPO updates between auxiliary phases.")
    auxiliary_epochs: Count = Field(6, description="Passes over their rollouts in an auxiliary phase.")
    clone_weight: NonNegative = Field(1, description="Weight of the KL term that holds the policy still.")
