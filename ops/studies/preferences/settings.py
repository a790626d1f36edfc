"""The preferences study's settings, recipes and file names are declared here, with the schedule of its rounds.

The study learns a reward from comparisons. In each *round*, training pauses, and a *teacher* says which of two
*segments* of play is better in each of several pairs. A *method* is a *learner*, PPO or SAC, on that reward or on the
game's *true* one. A *recipe* holds the settings that shape one partition of an asset.
"""

import math
from typing import Annotated, Literal

from pydantic import Field

from ops.algorithms.settings import SacSettings, UpdateSettings, ppo_keys_other_than
from ops.envs.settings import EnvSettings
from ops.evaluation.settings import WorldsRecipe
from ops.llm.chat.settings import ChatSettings
from ops.settings import (
    AddedLater,
    AnyCase,
    Count,
    Distinct,
    EntryOf,
    Fraction,
    Listed,
    NonNegative,
    Positive,
    Seed,
    Settings,
    Whole,
)

PREFERENCES = "preferences"

# A `preference_policy` that has a teacher holds these files.
QUERIES = "queries.parquet"  # a row for each pair that was asked about
ROUNDS = "rounds.json"  # a `RoundRecord` for each round
REWARD_MODEL = "reward_model.safetensors"  # after the last fit

Method = Literal["ppo", "sac", "pref_ppo", "pebble", "direct_pref_ppo", "direct_pebble"]
ON_TRUE_REWARD = ("ppo", "sac")  # the methods that have no teacher
DECIDED = ("left", "right")  # the answers that choose a side


def learner_of(method: str) -> str:
    """Return `ppo` or `sac`: the method that has the same learner as this one, and the true reward."""
    return "ppo" if method.endswith("ppo") else "sac"


class RewardModelSettings(Settings):
    """`RewardModelSettings` give the size of the ensemble that learns the reward, and how it is fitted."""

    members: Count = Field(3, description="Networks in the ensemble. The reward is their mean.")
    width: Count = Field(256, description="Units in each layer.")
    depth: Count = Field(3, description="Hidden layers.")
    learning_rate: Positive = Field(3e-4, description="Adam's rate.")
    batch_size: Count = Field(32, description="Pairs in a gradient step.")
    accuracy: Fraction = Field(0.97, description="A fit stops at this accuracy on its own pairs.")
    epochs: Count = Field(200, description="Or else after this many passes.")


class DirectSettings(Settings):
    """`DirectSettings` are for DIRECT's discriminator, which rewards steps like those of the best episodes."""

    episodes: Count = Field(8, description="The best episodes kept, by the learned reward.")
    weight: Fraction = Field(0.1, description="The discriminator's share of the reward.")
    period: Count = Field(128, description="Environment steps for each of its gradient steps.")


class JudgeSettings(ChatSettings):
    """`JudgeSettings` choose the model that acts as the teacher, and what it is shown of each clip."""

    temperature: NonNegative = Field(0, description="0 is greedy.")
    inputs: Annotated[Literal["text", "image"], AnyCase] = Field(
        "text", description="It reads descriptions as `text`, or a vision-language model sees an `image` of both clips."
    )
    moments: Count = Field(
        3,
        description="Evenly spaced steps shown of each clip. On Craftax, text says what changed instead.",
    )
    goal: str = Field(
        "The player should gather new resources, make tools and stay healthy.",
        min_length=1,
        description="What the model is told that good behaviour is.",
    )


class Teaching(Settings):
    """`Teaching` chooses the teacher, and says how a scripted one errs."""

    teacher: Annotated[
        Literal["oracle", "stochastic", "mistaken", "skipping", "equal", "myopic", "model", "person"], AnyCase
    ] = Field(
        "oracle",
        description="Scripted: `oracle`, `stochastic`, `mistaken`, `skipping`, `equal` or `myopic`. Or a `model`, "
        "or a `person` in `craftline prefer`.",
    )
    mistake_rate: Fraction = Field(0.1, description="The share of answers that `mistaken` flips.")
    margin: NonNegative = Field(
        0.1, description="For `skipping` and `equal`, as a share of a recent segment's average return."
    )
    myopic_gamma: Fraction = Field(0.9, description="How much less `myopic` counts each earlier step.")


class Feedback(Teaching):
    """`Feedback` says when the teacher is asked, about which pairs, and how its answers become a reward."""

    pretraining_steps: Whole = Field(32_000, ge=0, description="First steps, on a state-entropy reward. 0 is none.")
    neighbours: Count = Field(5, description="That reward is the distance to the kth nearest state.")
    round_steps: Count = Field(32_000, description="Steps between rounds. The first follows pre-training.")
    budget: Count = Field(2000, description="Pairs asked about in all, with those that are skipped.")
    schedule: Annotated[Literal["constant", "linear", "exponential", "piecewise"], AnyCase] = Field(
        "constant", description="How a round's size changes: `constant`, `linear`, `exponential` or `piecewise`."
    )
    pairs: Count = Field(200, description="Pairs in the first round.")
    last_pairs: Count = Field(50, description="Pairs in the last round that fits, when `linear` or `exponential`.")
    pieces: Annotated[tuple[Count, ...], Listed, Field(min_length=1)] = Field(
        (200, 100, 50), description="When `piecewise`, the sizes over equal stretches of the rounds that fit."
    )
    segment_steps: Count = Field(50, description="Steps in each of a pair's segments.")
    recent_episodes: Annotated[Count, Field(ge=2)] = Field(100, description="Segments come from the last so many.")
    sampler: Annotated[Literal["uniform", "disagreement", "entropy"], AnyCase] = Field(
        "entropy", description="`uniform`, or the pairs with the most `disagreement` or `entropy` in the ensemble."
    )
    candidates: Count = Field(10, description="Pairs drawn for each that such a sampler keeps.")
    reward_model: RewardModelSettings = Field(RewardModelSettings(), description="The learned reward.")
    centre_reward: Annotated[bool, AddedLater(old_behaviour=False)] = Field(
        True,
        description="Give the learned reward a mean of 0. Otherwise its arbitrary offset pays for survival or death.",
    )

    def in_effect(self) -> "Feedback":
        """Return the feedback keys alone. Those that this teacher, schedule and sampler ignore get their defaults."""
        return Feedback.part_of(self).without(*self.unused_keys())

    def unused_keys(self) -> list[str]:
        """Return the keys that this teacher, schedule and sampler ignore."""
        is_used = {
            "mistake_rate": self.teacher == "mistaken",
            "margin": self.teacher in ("skipping", "equal"),
            "myopic_gamma": self.teacher == "myopic",
            "neighbours": self.pretraining_steps > 0,
            "pairs": self.schedule != "piecewise",
            "last_pairs": self.schedule in ("linear", "exponential"),
            "pieces": self.schedule == "piecewise",
            "candidates": self.sampler != "uniform",
        }
        return [key for key in is_used if not is_used[key]]

    def round_schedule(self, ppo: UpdateSettings) -> dict[int, int]:
        """Return, by the number of updates before each round, how many pairs will have been asked about by its end."""
        round_updates = self._updates_before_rounds(ppo)
        schedule = {}
        total_pairs = 0
        for number, updates in enumerate(round_updates):
            total_pairs += self._pairs_in_round(number, len(round_updates))
            schedule[updates] = min(total_pairs, self.budget)
        return schedule

    def _updates_before_rounds(self, ppo: UpdateSettings) -> list[int]:
        """Put each round after the update in which it falls due. An update gets one at most, and the last gets none."""
        first_step = self.pretraining_steps if self.pretraining_steps else self.round_steps
        due_steps = range(first_step, ppo.updates * ppo.steps_per_update, self.round_steps)
        due_updates = {math.ceil(step / ppo.steps_per_update) for step in due_steps}
        return sorted(updates for updates in due_updates if updates < ppo.updates)

    def _pairs_in_round(self, number: int, round_count: int) -> int:
        progress = number / max(round_count - 1, 1)  # from 0 in the first round to 1 in the last
        match self.schedule:
            case "constant":
                return self.pairs
            case "linear":
                return round(self.pairs + progress * (self.last_pairs - self.pairs))
            case "exponential":
                return round(self.pairs * (self.last_pairs / self.pairs) ** progress)
            case "piecewise":
                return self.pieces[number * len(self.pieces) // round_count]


class Measuring(Settings):
    """`Measuring` says how the true return is measured along training."""

    evaluate_every: Count = Field(50_000, description="Steps between evaluations along training.")
    curve_episodes: Count = Field(10, description="Greedy episodes in each, on worlds of their own.")


class Reporting(Settings):
    """`Reporting` holds the settings that shape only the report."""

    agreement_gap: Annotated[NonNegative, AddedLater(old_behaviour=0)] = Field(
        0, description="`teacher_agreement` is over the pairs whose true returns differ, and by at least this."
    )

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"agreement_gap": "preferences.agreement_gap"}


class PreferenceSettings(Reporting, Measuring, Feedback):
    """`PreferenceSettings` is the `preferences` section of an experiment file."""

    methods: Annotated[tuple[Annotated[Method, AnyCase], ...], Listed, Distinct] = Field(
        ("ppo", "pref_ppo"),
        description="Any of `ppo`, `sac`, `pref_ppo`, `pebble`, `direct_pref_ppo` and `direct_pebble`.",
    )
    seeds: Annotated[tuple[Seed, ...], Listed, Distinct] = Field(
        (0, 1, 2), description="Training seeds of each method."
    )
    model: JudgeSettings = Field(JudgeSettings(), description="The teacher, when that is `model`.")
    sac: SacSettings = Field(SacSettings(), description="Of `ppo`, it uses the steps, worlds, width and depth.")
    direct: DirectSettings = Field(DirectSettings(), description="The discriminator of the two DIRECT methods.")


class PreferenceRecipe(Settings):
    """A `PreferenceRecipe` holds all that shapes one `preference_policy`. A part that its method lacks is None."""

    env: EnvSettings
    arm: Method
    training_seed: int
    ppo: UpdateSettings
    width: int
    depth: int
    measuring: Measuring
    sac: SacSettings | None
    feedback: Feedback | None
    judge: JudgeSettings | None
    direct: DirectSettings | None
    judge_version: Annotated[int, AddedLater(old_behaviour=1)] = 1  # a `code_version` for runs that ask a model

    def unused_keys(self) -> list[str]:
        """Return the keys of `ppo` that this method ignores."""
        return ppo_keys_other_than() if self.sac else ["ppo.resets"]

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {
            "arm": EntryOf("preferences.methods"),
            "training_seed": EntryOf("preferences.seeds"),
            "width": "ppo.width",
            "depth": "ppo.depth",
            "measuring": PREFERENCES,
            "feedback": PREFERENCES,
            "judge": "preferences.model",
            "sac": "preferences.sac",
            "direct": "preferences.direct",
        }


class TrueReturnRecipe(WorldsRecipe):
    """A `TrueReturnRecipe` holds all that shapes one `preference_evaluation`."""

    training_seed: int
