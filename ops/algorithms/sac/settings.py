"""Settings of soft actor-critic."""

from pydantic import Field

from ops.settings import Count, Fraction, Positive, Settings, Whole


class SacSettings(Settings):
    learning_rate: Positive = Field(3e-4, description="Adam's rate for the actor, the critics and the temperature.")
    batch_size: Count = Field(256, description="Transitions in a gradient step.")
    replay_period: Count = Field(1, description="Environment steps for each gradient step.")
    capacity: Count = Field(1_000_000, description="Transitions kept.")
    warm_up: Whole = Field(1000, ge=0, description="Steps of random actions before learning starts.")
    tau: Fraction = Field(0.005, description="How far the target critics move at each gradient step.")
    temperature: Positive = Field(0.1, description="At the start. It is then learned.")
    gamma: Fraction = Field(0.99, description="Discount.")
