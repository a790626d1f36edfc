"""Settings of Rainbow."""

from typing import Annotated

from pydantic import Field

from ops.settings import Count, NonNegative, Positive, Real, Settings


class RainbowSettings(Settings):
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
