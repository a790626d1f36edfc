"""These are the settings of the PPO agent and of PPG, beyond those of the update that every PPO shares.

A *recipe* holds the settings that shape one asset, here `ppo_policy`, and is hashed to tell when that must be rebuilt.
`AddedLater` gives a newer key's value for results that were stored before the key existed.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ops.algorithms.settings import UpdateSettings
from ops.envs.settings import EnvSettings
from ops.policies.settings import NO_ENCODER, EncoderName
from ops.settings import AddedLater, AnyCase, Conflict, Count, NonNegative, Positive, Settings, Whole


class PpoSettings(UpdateSettings):
    """`PpoSettings` is an experiment's `ppo` section: the update, the network and the exploration bonus."""

    width: Count = Field(512, description="Units in each layer of the actor and of the critic.")
    depth: Count = Field(3, description="Hidden layers in each of them.")
    encoder: EncoderName = Field(
        NO_ENCODER,
        description="What turns an observation into their inputs: `none`, `craftax`, or your own `module:function`. "
        "`auto` is `craftax` in the games that it fits, and otherwise `none`.",
    )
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
    checkpoint: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(
        None,
        min_length=1,
        description="An imported agent's name or folder. It plays the dataset, and no PPO is trained.",
    )

    @model_validator(mode="after")
    def _worlds_split_evenly(self) -> Self:
        if self.memory and self.num_envs % self.minibatches:
            raise Conflict("minibatches", f"must divide ppo.num_envs, which is {self.num_envs}, when there is memory")
        return self

    def unused_keys(self) -> list[str]:
        """Return the bonus's keys too, if there is no bonus."""
        unused = super().unused_keys()
        if self.bonus == "none":
            unused += ["bonus_weight", "bonus_learning_rate"]
        return unused


class PpoRecipe(Settings):
    """A `PpoRecipe` holds all that shapes a `ppo_policy` that is trained here."""

    seed: int
    env: EnvSettings
    ppo: PpoSettings


class GivenPolicyRecipe(Settings):
    """A `GivenPolicyRecipe` names an imported agent, which takes the place of one that is trained here."""

    env: EnvSettings
    checkpoint: str  # pinned to its content, by `start_name`

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"checkpoint": "ppo.checkpoint"}


class PpgSettings(Settings):
    """`PpgSettings` sets the auxiliary phase that phasic policy gradient adds to PPO."""

    policy_updates: Count = Field(32, description="PPO updates between auxiliary phases.")
    auxiliary_epochs: Count = Field(6, description="Passes over their rollouts in an auxiliary phase.")
    clone_weight: NonNegative = Field(1, description="Weight of the KL term that holds the policy still.")
