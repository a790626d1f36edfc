"""These are the settings of offline training, which an experiment file has as its `awr` section.

An *arm* is one of the agents that a study compares. Each is trained once for each seed. Some read a *label* beside the
observation: a vector such as a language model's hidden state.

A *recipe* is the settings that shape one trained policy. They are hashed into its *fingerprint*, so changing one trains
it again. A key marked `AddedLater` stays out of that hash while it has its `old_behaviour` value.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ops.envs.settings import EnvSettings
from ops.policies.arms import ARMS, Arm, ArmName, SecondInput
from ops.policies.settings import NO_ENCODER, EncoderName, Fusion
from ops.settings import (
    AUTO,
    AddedLater,
    AnyCase,
    Conflict,
    Count,
    Distinct,
    EntryOf,
    Fraction,
    Listed,
    Positive,
    PositiveOrAuto,
    Seed,
    Settings,
)
from resources import plugins

# Behaviour cloning reads no values. It still trains them once in this many steps, for videos and fine-tuning.
CLONING_VALUES_EVERY = 8

CriticName = Literal["monte_carlo", "td_lambda", "iql", "none"]

_KEYS_BY_CRITIC = {"td_lambda": ("td_lambda",), "iql": ("expectile", "target_rate")}  # those that only it reads

KEYS_OF_THE_UPDATE = ("learning_rate", "beta", "max_weight", "td_lambda", "expectile", "target_rate")
"""With a user's learner, these keys have an effect only if its code reads them."""


class TrainingSettings(Settings):
    """`TrainingSettings` holds what shapes one offline policy.

    The lists of arms and seeds are not here, so they can grow without changing any policy's fingerprint.
    """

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
    encoder: EncoderName = Field(NO_ENCODER, description="As `ppo.encoder`, for every arm, offline and online.")
    fusion: Annotated[Fusion, AnyCase, AddedLater(old_behaviour="dual_concat")] = Field(
        "dual_concat",
        description="How a hidden state joins the first layer's features: `dual_concat`, `concat_raw`, `gated_proj` "
        "or `residual_gated`.",
    )
    buffer_steps: Count = Field(131_072, description="About how many steps are in memory and shuffled at once.")
    validation_share: Positive = Field(0.1, lt=1, description="Share of episodes held out, whole.")
    best_share: Annotated[Positive, AddedLater(old_behaviour=1)] = Field(
        1, le=1, description="Below 1, every arm learns from only this share of the whole episodes: the best by return."
    )
    label_dropout: Annotated[Fraction, AddedLater(old_behaviour=0)] = Field(
        0,
        lt=1,
        description="Share of training steps whose label is blanked, which `evaluation.guidance` works best with.",
    )
    early_stopping: Annotated[bool, AddedLater(old_behaviour=False)] = Field(
        True, description="Once the loss on those episodes has measurably risen, stop and keep the best weights."
    )
    critic: Annotated[CriticName, AnyCase, AddedLater(old_behaviour="monte_carlo")] = Field(
        "monte_carlo",
        description="Where advantages come from: `monte_carlo` returns, `td_lambda` returns, or `iql`. With `none`, "
        "every arm copies each step alike.",
    )
    td_lambda: Annotated[Fraction, AddedLater(old_behaviour=0.95)] = Field(
        0.95, description="The lambda of `td_lambda`. 0 looks one step ahead, and 1 to the episode's end."
    )
    expectile: Annotated[Positive, AddedLater(old_behaviour=0.7)] = Field(
        0.7, ge=0.5, lt=1, description="Of `iql`. 0.5 values the dataset's own play, and nearly 1 its best actions."
    )
    target_rate: Annotated[Positive, AddedLater(old_behaviour=0.005)] = Field(
        0.005, le=1, description="How far `iql`'s target networks move in each step."
    )
    learner: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(
        None, description="Your own torch learner as `module:Class`, in place of AWR. The `bc` arm still clones."
    )

    @model_validator(mode="after")
    def _buffer_fills_a_batch(self) -> Self:
        if self.buffer_steps < self.batch_size:
            raise Conflict("buffer_steps", f"must be at least awr.batch_size, which is {self.batch_size}")
        return self

    @model_validator(mode="after")
    def _has_one_learner(self) -> Self:
        if self.learner is not None and not (plugins.is_reference(self.learner) or plugins.is_pinned(self.learner)):
            raise Conflict("learner", "must name a class, as in my_learner:Cql")
        if self.learner and self.critic != "monte_carlo":
            raise Conflict("critic", "must be left out with awr.learner, which takes the critic's place too")
        return self

    def is_weighted(self, arm: Arm) -> bool:
        """Say whether an arm weighs each step by its advantage. Otherwise it clones behaviour."""
        return arm.is_weighted and self.critic != "none"

    def in_effect(self) -> Self:
        """Return these settings with the other critics' keys at their defaults, so that they change no fingerprint."""
        if self.learner:
            return self  # a user's learner is given every key, and may read any
        return self.without(*self._keys_of_other_critics())

    def _keys_of_other_critics(self) -> list[str]:
        return [key for critic, keys in _KEYS_BY_CRITIC.items() if critic != self.critic for key in keys]

    def unused_keys(self) -> list[str]:
        """Return the keys that this critic ignores, or those that a user's learner replaces."""
        if self.learner:
            return ["critic", "early_stopping"]
        unused = self._keys_of_other_critics()
        if self.critic == "none":
            unused += ["beta", "max_weight"]
        return unused


class ShuffledSettings(TrainingSettings):
    """`ShuffledSettings` adds the one key that shapes only the `shuffled` arm."""

    shuffle_bank: Count = Field(2048, ge=2, description="Training labels that the `shuffled` arm draws from.")


_ALL_ARMS = ", ".join(f"`{name}`" for name in ARMS)
_OPTIONAL_ARMS = ", ".join(f"`{arm.name}`" for arm in ARMS.values() if not arm.is_default)


class AwrSettings(ShuffledSettings):
    """`AwrSettings` is an experiment's whole `awr` section: how to train a policy, and which ones to train."""

    arms: Annotated[tuple[ArmName, ...], Listed, Distinct] = Field(
        (AUTO,),
        description=f"Any of {_ALL_ARMS}. `auto` stands for all that the back end can make, except {_OPTIONAL_ARMS}.",
    )
    seeds: Annotated[tuple[Seed, ...], Distinct] = Field(
        (0, 1, 2), description="Training seeds. Each arm is trained once for each."
    )


class AwrRecipe(Settings):
    """An `AwrRecipe` holds all that shapes one `awr_policy`, apart from its inputs."""

    env: EnvSettings
    awr: TrainingSettings | ShuffledSettings
    arm: ArmName
    training_seed: int
    label_width: int | None  # None for an arm that has no labels, and no zeros in their place
    snapshots: Annotated[int, AddedLater(old_behaviour=0)] = 0  # how many to keep, counting the final weights
    values_every: Annotated[int, AddedLater(old_behaviour=1)] = 1  # the steps between train the actor alone

    def unused_keys(self) -> list[str]:
        """Return the keys that this arm ignores."""
        arm = ARMS[self.arm]
        unused = [] if self.snapshots else ["snapshots"]
        if not arm.is_weighted:
            unused += ["awr.critic", "awr.beta", "awr.max_weight"]
        if arm.second_input is SecondInput.NONE:
            unused.append("awr.fusion")
        if arm.labels is None:
            unused.append("awr.label_dropout")
        if arm.second_input is not SecondInput.ZEROS:  # the other arms' labels come with their labeller
            unused.append("label_width")
        return unused

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {
            "arm": EntryOf("awr.arms"),
            "training_seed": EntryOf("awr.seeds"),
            "label_width": "labeller.width",
            "snapshots": "evaluation.curve",
        }
