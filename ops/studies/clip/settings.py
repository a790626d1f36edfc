"""Settings of the CLIP-PPO study."""

import math
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ops.algorithms.ppo.settings import PpgSettings
from ops.algorithms.settings import RainbowSettings, UpdateSettings
from ops.envs.settings import EnvSettings
from ops.evaluation.settings import WorldsRecipe
from ops.settings import AnyCase, Count, Distinct, Fraction, Listed, Seed, Settings, shown

CLIP = "clip"
LAMBDA, PERMUTED, UNALIGNED = "lambda_", "permuted_", "lambda_0"
OTHER_ARMS = ("frozen_clip", "frozen_random", "ppg", "rainbow")
CLEAN, TRAINING_LEVELS = "clean", "training_levels"
STATES, LATENTS, MEASURES = "states.safetensors", "latents.safetensors", "measures.json"
WORLDS, SEEN = "worlds.parquet", "seen.safetensors"

Kind = Literal["noise", "blur", "contrast", "cutout"]
Severity = Literal["mild", "moderate", "hard", "severe"]


def weight_of(arm: str) -> float:
    """λ, of an aligned arm or of its control."""
    return float(arm.partition("_")[2]) if arm.startswith((LAMBDA, PERMUTED)) else 0.0


def control_of(aligned: str) -> str:
    """The arm with the same loss and weight, whose targets belong to other states."""
    return PERMUTED + aligned.removeprefix(LAMBDA)


def _arm(arm: str) -> str:
    if arm in OTHER_ARMS:
        return arm
    prefix = PERMUTED if arm.startswith(PERMUTED) else LAMBDA
    with suppress(ValueError):
        if 0 < (weight := weight_of(arm) + 0.0) < math.inf or (weight == 0 and arm.startswith(LAMBDA)):
            return prefix + shown(weight).replace("+", "")
    raise ValueError(
        "must be lambda_ with a weight, as in lambda_0.1, permuted_ with a weight above 0, "
        f"or one of {', '.join(OTHER_ARMS)}"
    )


class Disturbance(Settings):
    kinds: Annotated[tuple[Annotated[Kind, AnyCase], ...], Listed] = Field(
        (), description="Any of `noise`, `blur`, `contrast` and `cutout`, applied together."
    )
    severity: Annotated[Severity, AnyCase] = Field("moderate", description="`mild`, `moderate`, `hard` or `severe`.")
    sticky: Fraction = Field(0, description="The chance that the last action is repeated instead.")
    frame_skip: Count = Field(1, description="Each action is held for a random number of steps, from 1 to this.")


class Robustness(Settings):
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
    model: str = Field(
        "openai/clip-vit-base-patch32", min_length=1, description="A CLIP or SigLIP model, by name or as a folder."
    )
    revision: str | None = Field(None, description="A branch, tag or commit. Empty follows `main`.")


class Targets(Settings):
    target: Annotated[Literal["text", "image"], AnyCase] = Field(
        "text", description="Align to the embedding of the true state's description, or of the clean frame."
    )
    held_out_share: Annotated[Fraction, Field(lt=1)] = Field(
        0.1, description="Frames, chosen by a hash, that the loss never uses. Retrieval is measured on them."
    )


class Alignment(Targets):
    loss: Annotated[Literal["infonce", "cosine"], AnyCase] = Field("infonce", description="`infonce` or `cosine`.")


class Frames(Settings):
    frame_size: Annotated[Count, Field(ge=36, le=512)] = Field(84, description="Frames are resized to this square.")
    frame_stack: Annotated[Count, Field(le=16)] = Field(1, description="Recent frames in an observation.")
    training_levels: Count = Field(200, description="Procgen's levels for training.")


class ClipSettings(Frames, Alignment):
    arms: Annotated[tuple[Annotated[str, AnyCase, AfterValidator(_arm)], ...], Listed, Distinct] = Field(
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
    """A part that the arm doesn't use is None."""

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
    resume: str | None


class RobustnessRecipe(WorldsRecipe):
    robustness: Robustness
    unseen_levels: int


class StatesRecipe(Settings):
    env: EnvSettings
    frames: Frames
    alignment: Targets
    encoder: EncoderSettings
    probe_states: int
    unseen_levels: int
