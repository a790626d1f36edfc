"""These are the settings of the algorithms that play as they learn: PPO's update, SAC and Rainbow."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ops.settings import AnyCase, Conflict, Count, Fraction, NonNegative, Positive, Real, Settings, Whole

# These keys of `UpdateSettings` apply to every algorithm that plays, and not only to PPO.
STEP_KEYS = ("total_steps", "num_envs", "rollout_steps", "snapshots")


class UpdateSettings(Settings):
    """`UpdateSettings` sets the length of a run and PPO's update, wherever PPO is used.

    The defaults are the standard ones for Craftax, with a short budget.
    """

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
        """One rollout has this many environment steps, over all its worlds."""
        return self.num_envs * self.rollout_steps

    @property
    def updates(self) -> int:
        """The whole run has this many updates."""
        return self.total_steps // self.steps_per_update

    @property
    def optimistic_ratio(self) -> int | None:
        """The reset ratio is None where worlds are made on demand."""
        return self.reset_ratio if self.resets == "optimistic" else None

    def with_only_step_keys(self, *more_keys: str) -> "UpdateSettings":
        """Return settings that keep only `STEP_KEYS` and `more_keys`, for an algorithm other than PPO.

        It shares PPO's worlds and steps, and the other keys must not change its fingerprint.
        """
        kept = {key: value for key, value in self if key in (*STEP_KEYS, *more_keys)}
        return UpdateSettings(minibatches=1, **kept)  # one minibatch divides any rollout

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        rollout = f"{self.section}.num_envs × {self.section}.rollout_steps, which is {self.steps_per_update}"
        if self.updates < 1:
            raise Conflict("total_steps", f"must be at least {rollout}")
        if self.steps_per_update % self.minibatches:
            raise Conflict("minibatches", f"must divide {rollout}")
        return self

    def unused_keys(self) -> list[str]:
        """Return the reset ratio, unless resets are optimistic."""
        return [] if self.resets == "optimistic" else ["reset_ratio"]


def ppo_keys_other_than(*used_keys: str) -> list[str]:
    """Return the dotted keys of `ppo` that another algorithm ignores. It uses `STEP_KEYS` and `used_keys`."""
    return [f"ppo.{key}" for key in UpdateSettings.model_fields if key not in (*STEP_KEYS, *used_keys)]


class SacSettings(Settings):
    """`SacSettings` sets how soft actor-critic learns. `UpdateSettings` sets how long it plays."""

    learning_rate: Positive = Field(3e-4, description="Adam's rate for the actor, the critics and the temperature.")
    batch_size: Count = Field(256, description="Transitions in a gradient step.")
    replay_period: Count = Field(1, description="Environment steps for each gradient step.")
    capacity: Count = Field(1_000_000, description="Transitions kept.")
    warm_up: Whole = Field(1000, ge=0, description="Steps of random actions before learning starts.")
    tau: Fraction = Field(0.005, description="How far the target critics move at each gradient step.")
    temperature: Positive = Field(0.1, description="At the start. It is then learned.")
    gamma: Fraction = Field(0.99, description="Discount.")


class RainbowSettings(Settings):
    """`RainbowSettings` sets how Rainbow learns. `UpdateSettings` sets how long it plays, and its discount."""

    learning_rate: Positive = Field(1e-4, description="Adam's rate.")
    batch_size: Count = Field(32, description="Transitions in a gradient step.")
    replay_period: Count = Field(1, description="Environment steps for each gradient step.")
    capacity: Count = Field(100_000, description="Transitions kept.")
    warm_up: Count = Field(1600, description="Steps before learning starts.")
    target_period: Count = Field(2000, description="Gradient steps between copies to the target network.")
    multi_step: Count = Field(20, description="Steps in a return.")
    atoms: Annotated[Count, Field(ge=2)] = Field(51, description="Points of the value distribution.")
    value_range: Positive = Field(10, description="They run from minus this to plus this.")
    noise: NonNegative = Field(0.1, description="The noisy layers' starting scale.")
    priority_exponent: NonNegative = Field(0.5, description="0 samples uniformly.")
    importance_exponent: Annotated[Real, Field(ge=0, le=1)] = Field(0.4, description="At the start. It rises to 1.")
