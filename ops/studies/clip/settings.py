"""The CLIP-PPO study's settings, recipes, arms and file names are declared here.

The study asks whether *alignment* makes a policy robust to disturbed frames. That is an extra loss, which pulls its
latent towards a *target*: a frozen encoder's embedding of the true state. An *arm* is one agent of the comparison, and
a *condition* is one disturbance in evaluation. A *recipe* holds the settings that shape one asset.
"""

import math
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ops.algorithms.ppo.settings import PpgSettings
from ops.algorithms.settings import RainbowSettings, UpdateSettings, ppo_keys_other_than
from ops.envs.settings import EnvSettings, family_of
from ops.evaluation.settings import WorldsRecipe
from ops.settings import AnyCase, Count, Distinct, EntryOf, Fraction, Listed, Seed, Settings, format_value

CLIP = "clip"

# An arm with an alignment loss is named by a prefix and the loss's weight, as in `lambda_0.1`.
LAMBDA = "lambda_"
PERMUTED = "permuted_"
UNALIGNED = "lambda_0"  # plain PPO
OTHER_ARMS = ("frozen_clip", "frozen_random", "ppg", "rainbow")

# These two conditions of an evaluation have no disturbance.
CLEAN = "clean"
TRAINING_LEVELS = "training_levels"  # only on Procgen, where the others are on unseen levels

STATES = "states.safetensors"  # of `clip_states`: each state's observation and target
FACTS = "facts.parquet"  # of `clip_states`: each state's world, description and facts
LATENTS = "latents.safetensors"  # of `clip_latents`
MEASURES = "measures.json"  # of `clip_latents`
WORLDS = "worlds.parquet"  # of `clip_evaluation`: each world's first frame, hashed, and the return of random play
SEEN = "seen.safetensors"  # of `clip_evaluation`: hashes of what the policy saw in training

Kind = Literal["noise", "blur", "contrast", "cutout"]
Severity = Literal["mild", "moderate", "hard", "severe"]


def weight_of(arm: str) -> float:
    """Return the weight of an arm's alignment loss, which is 0 if it has none."""
    if arm.startswith((LAMBDA, PERMUTED)):
        return float(arm.partition("_")[2])
    return 0.0


def control_of(aligned_arm: str) -> str:
    """Return the arm with the same loss and weight as this one, whose targets belong to other states."""
    return PERMUTED + aligned_arm.removeprefix(LAMBDA)


def _canonical_arm(arm: str) -> str:
    """Check an arm's name, and spell its weight in one way, so that `lambda_0.10` is `lambda_0.1`."""
    if arm in OTHER_ARMS:
        return arm

    with suppress(ValueError):  # the weight is not a number
        weight = weight_of(arm)
        if weight == 0 and arm.startswith(LAMBDA):
            return UNALIGNED
        if 0 < weight < math.inf:
            prefix = PERMUTED if arm.startswith(PERMUTED) else LAMBDA
            return prefix + format_value(weight).replace("+", "")
    raise ValueError(
        "must be lambda_ with a weight, as in lambda_0.1, permuted_ with a weight above 0, "
        f"or one of {', '.join(OTHER_ARMS)}"
    )


def _unused_level_keys(env: EnvSettings) -> list[str]:
    """Return the recipes' keys about levels, unless the game is Procgen's, since only those have any."""
    return [] if family_of(env.name) == "procgen" else ["frames.training_levels", "unseen_levels"]


def _in_the_section(*keys: str) -> dict[str, str]:
    """Return the experiment's name for these keys of a recipe. `frames` and `alignment` are spread over the section."""
    return {"frames": CLIP, "alignment": CLIP, **{key: f"{CLIP}.{key}" for key in keys}}


class Disturbance(Settings):
    """A `Disturbance` spoils the frames that an agent sees, or its actions. The default spoils nothing."""

    kinds: Annotated[tuple[Annotated[Kind, AnyCase], ...], Listed] = Field(
        (), description="Any of `noise`, `blur`, `contrast` and `cutout`, applied together."
    )
    severity: Annotated[Severity, AnyCase] = Field("moderate", description="`mild`, `moderate`, `hard` or `severe`.")
    sticky: Fraction = Field(0, description="The chance that the last action is repeated instead.")
    frame_skip: Count = Field(1, description="Each action is held for a random number of steps, from 1 to this.")

    def unused_keys(self) -> list[str]:
        """Return the severity, if no frame is spoilt."""
        return [] if self.kinds else ["severity"]


class Robustness(Settings):
    """`Robustness` lists the disturbances that each policy is evaluated under."""

    kinds: Annotated[tuple[Annotated[Kind | Literal["all"], AnyCase], ...], Listed, Distinct] = Field(
        ("noise", "blur", "contrast", "cutout", "all"),
        description="Each is evaluated alone. `all` is the four together.",
    )
    severities: Annotated[tuple[Annotated[Severity, AnyCase], ...], Listed, Distinct] = Field(
        ("mild", "moderate", "hard", "severe"), description="At each of these."
    )
    sticky: Fraction = Field(0.25, description="Also evaluate with sticky actions. 0 doesn't.")
    frame_skip: Count = Field(3, description="Also evaluate with random frame skip up to this. 1 doesn't.")


class EncoderSettings(Settings):
    """`EncoderSettings` name the frozen model that embeds descriptions and frames."""

    model: str = Field(
        "openai/clip-vit-base-patch32", min_length=1, description="A CLIP or SigLIP model, by name or as a folder."
    )
    revision: str | None = Field(None, description="A branch, tag or commit. Empty follows `main`.")


class Targets(Settings):
    """`Targets` say what is embedded for each state, and which share of the states the loss never sees."""

    target: Annotated[Literal["text", "image"], AnyCase] = Field(
        "text", description="Align to the embedding of the true state's description, or of the clean frame."
    )
    held_out_share: Annotated[Fraction, Field(lt=1)] = Field(
        0.1, description="Frames, chosen by a hash, that the loss never uses. Retrieval is measured on them."
    )


class Alignment(Targets):
    """`Alignment` adds the form of the loss to the choice of its targets."""

    loss: Annotated[Literal["infonce", "cosine"], AnyCase] = Field("infonce", description="`infonce` or `cosine`.")


class Frames(Settings):
    """`Frames` say how a game is shown to the agent, and on how many of its levels the agent trains."""

    frame_size: Annotated[Count, Field(ge=36, le=512)] = Field(84, description="Frames are resized to this square.")
    frame_stack: Annotated[Count, Field(le=16)] = Field(1, description="Recent frames in an observation.")
    training_levels: Count = Field(200, description="Procgen's levels for training.")


class ClipSettings(Frames, Alignment):
    """`ClipSettings` is the `clip` section of an experiment file."""

    arms: Annotated[tuple[Annotated[str, AnyCase, AfterValidator(_canonical_arm)], ...], Listed, Distinct] = Field(
        (UNALIGNED, "lambda_0.1", "permuted_0.1"),
        description="`lambda_` with any weight of the alignment loss, `permuted_` with a weight for the same loss on "
        f"other states' targets, and {', '.join(f'`{arm}`' for arm in OTHER_ARMS)}.",
    )
    seeds: Annotated[tuple[Seed, ...], Listed, Distinct] = Field((0, 1, 2), description="Training seeds of each arm.")
    encoder: EncoderSettings = Field(EncoderSettings(), description="The frozen encoder.")
    clip_rewards: bool = Field(False, description="Learn from each reward's sign, as is usual on Atari.")
    unseen_levels: Count = Field(10_000, description="Procgen's levels for evaluation, which follow the others.")
    probe_states: Annotated[Count, Field(ge=8)] = Field(
        1024, description="Steps of random play that latents are measured on."
    )
    resume: str | None = Field(
        None, description="A file in a `clip_policy`'s `resume` folder, to train on from. For one arm and one seed."
    )
    training: Disturbance = Field(Disturbance(), description="Disturbances during training.")
    robustness: Robustness = Field(Robustness(), description="Disturbances in evaluation.")
    ppg: PpgSettings = Field(PpgSettings(), description="Phasic policy gradient. Its policy phase uses `ppo`.")
    rainbow: RainbowSettings = Field(RainbowSettings(), description="Of `ppo`, it uses the steps, worlds and discount.")


class ClipRecipe(Settings):
    """A `ClipRecipe` holds all that shapes one `clip_policy`. A part that the arm doesn't use is None."""

    env: EnvSettings
    arm: str
    training_seed: int
    ppo: UpdateSettings
    frames: Frames
    training: Disturbance
    clip_rewards: bool
    alignment: Alignment | None
    encoder: EncoderSettings | None
    ppg: PpgSettings | None
    rainbow: RainbowSettings | None
    resume: str | None  # the name, in the job's locations, of a saved state to train on from

    def unused_keys(self) -> list[str]:
        """Return the keys that this arm and this game ignore."""
        unused = [*_unused_level_keys(self.env), "ppo.resets"]
        if self.rainbow:
            unused += ppo_keys_other_than("gamma")
        return unused

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        keys = _in_the_section("training", "clip_rewards", "encoder", "ppg", "rainbow", "resume")
        return {**keys, "arm": EntryOf("clip.arms"), "training_seed": EntryOf("clip.seeds")}


class RobustnessRecipe(WorldsRecipe):
    """A `RobustnessRecipe` holds all that shapes one `clip_evaluation`."""

    robustness: Robustness
    unseen_levels: int

    def unused_keys(self) -> list[str]:
        """Return also the keys that this game ignores."""
        return [*super().unused_keys(), *_unused_level_keys(self.env)]

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return _in_the_section("robustness", "unseen_levels")


class StatesRecipe(Settings):
    """A `StatesRecipe` holds all that shapes `clip_states`."""

    env: EnvSettings
    frames: Frames
    alignment: Targets
    encoder: EncoderSettings
    probe_states: int
    unseen_levels: int

    def unused_keys(self) -> list[str]:
        """Return the keys that this game ignores."""
        return _unused_level_keys(self.env)

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return _in_the_section("encoder", "probe_states", "unseen_levels")
