"""`--dry-run` estimates here how many calls a run would make to its writer, and how many tokens they would take.

The *writer* is the chat model in `labeller.writer`. It replies to each stored step's prompt, and to those of each
policy in play. A prompt that repeats, or whose reply the home has kept, costs nothing. So the estimate is made from a
sample of real prompts: the stored ones, or else those of a little random play. No model is asked.
"""

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

from tokenizers.pre_tokenizers import ByteLevel

from assets.planner.needs import labels_in, labels_made_in_play, steps_to_build
from assets.planner.plan import AssetPartition, Step
from assets.planner.status import PlanStatus
from ops.data.random_play import random_episodes
from ops.envs.loading import LoadedEnvironment, load_environment
from ops.envs.settings import EnvSettings
from ops.llm.labels.settings import LabellerSpec, WritingsRecipe
from ops.llm.labels.writer import Writer
from ops.llm.text.settings import PROMPTS, PromptSettings, PromptsRecipe
from ops.llm.text.stored_steps import EpisodeBlock, StoredStepPrompter
from ops.randomness import evenly_spaced
from resources.plugins import Locations
from resources.store.store import ArtifactStore
from resources.store.tables import read_table

_SHARDS_READ = 8
_PROMPTS_MEASURED = 1000
_RANDOM_STEPS = 4096
_RANDOM_WORLDS = 4
_CHAT_TOKENS = 12  # that a chat template puts around a prompt
_TOKENS_PER_WORD = 1.05  # a tokenizer splits a few rare words further

_WORD_SPLITTER = ByteLevel()  # as tokenizers split text before they merge, which is all that is known of an endpoint's


class WriterNeeds(NamedTuple):
    """`WriterNeeds` are the calls and the tokens, read and written, that some steps would take."""

    calls: int
    tokens: int


def estimate_writer_needs(
    status: PlanStatus, store: ArtifactStore, counted: Collection[str]
) -> tuple[WriterNeeds, WriterNeeds]:
    """Estimate what the dataset needs, and what play does. Steps whose fingerprints are `counted` are left out."""
    steps = steps_to_build(status, counted)
    writings = [step for step in status.plan.steps.values() if isinstance(step.recipe, WritingsRecipe)]
    if not writings:
        return WriterNeeds(0, 0), WriterNeeds(0, 0)

    estimator = _Estimator(status, store, writings[0])
    return estimator.for_dataset([step for step in steps if step.asset == "writings"]), estimator.for_play(steps)


class _Estimator:
    """An `_Estimator` samples one plan's prompts, and scales what they would cost to the steps that are missing."""

    def __init__(self, status: PlanStatus, store: ArtifactStore, any_writings: Step) -> None:
        recipe = any_writings.recipe
        prompts_recipe = status.plan.steps[any_writings.inputs[0].node].recipe
        assert isinstance(recipe, WritingsRecipe)
        assert isinstance(prompts_recipe, PromptsRecipe)
        self._status = status
        self._prompts_recipe = prompts_recipe
        self._locations: Locations = any_writings.locations
        self._max_tokens = recipe.writer.max_tokens
        self._writer = Writer(
            recipe.writer, recipe.extract, self._locations, status.plan.experiment.execution, store.replies
        )

    def for_dataset(self, writings: Sequence[Step]) -> WriterNeeds:
        """Estimate the calls for these shards of `writings`."""
        if not writings:
            return WriterNeeds(0, 0)
        shards = [step.node.partition for step in writings]
        prompts = self._stored_prompts(shards) or self._random_prompts(self._prompts_recipe.labeller)
        return self._scaled(prompts, total=sum(labels_in(self._status, shard) for shard in shards))

    def for_play(self, steps: Sequence[Step]) -> WriterNeeds:
        """Estimate the calls of the policies that these steps evaluate, or train online."""
        totals: Counter[PromptSettings] = Counter()
        for step in steps:
            labeller = vars(step.recipe).get("labeller")
            if isinstance(labeller, LabellerSpec) and labeller.has_writer:
                condition = step.settings.get("condition", {})
                template = condition.get("template") or labeller.template_in_play
                settings = PromptSettings.part_of(labeller, template=template, future=0, captions=None)
                totals[settings] += labels_made_in_play(step, self._episode_steps, of_prompts=True)

        needs = [self._scaled(self._random_prompts(settings), total) for settings, total in totals.items() if total]
        return WriterNeeds(sum(each.calls for each in needs), sum(each.tokens for each in needs))

    def _scaled(self, prompts: Sequence[str], total: int) -> WriterNeeds:
        """Estimate what `total` prompts would need, of which these are a sample."""
        prompts = prompts[:total]
        counts = Counter(prompts)
        distinct = list(counts)
        measured = [distinct[number] for number in evenly_spaced(len(distinct), _PROMPTS_MEASURED)]
        unanswered_share = fmean(self._writer.kept_writing(prompt) is None for prompt in measured)

        # A further prompt is new about as often as one of the sample is seen only once (Good and Turing).
        new_share = sum(count == 1 for count in counts.values()) / len(prompts)
        calls = unanswered_share * len(distinct) + new_share * (total - len(prompts))
        tokens_per_call = fmean(map(_estimate_tokens, measured)) + self._reply_tokens
        return WriterNeeds(round(calls), round(calls * tokens_per_call))

    @functools.cached_property
    def _reply_tokens(self) -> float:
        """A call takes so many tokens beyond its prompt's: as kept replies show, or else half of what is allowed."""
        extra_tokens = []
        stored_prompts = self._stored_prompts(self._status.plan.experiment.dataset.partitions, most=_PROMPTS_MEASURED)
        for prompt in dict.fromkeys(stored_prompts):  # a shard's first prompts are the first to be answered
            writing = self._writer.kept_writing(prompt)
            if writing:
                extra_tokens.append(writing.tokens - _estimate_tokens(prompt))
        return fmean(extra_tokens) if extra_tokens else self._max_tokens / 2

    @functools.cached_property
    def _episode_steps(self) -> int:
        """An episode lasts about so many steps: as the dataset's do if any is stored, or else as in random play."""
        steps = 0
        whole_episodes = 0
        for node, artifact in self._status.artifacts.items():
            if node.asset == "trajectories" and artifact:
                summary = artifact.manifest.summary
                steps += int(summary["steps"] or 0)
                whole_episodes += int(summary["episodes"] or 0) - int(summary["cut_episodes"] or 0) // 2
        if whole_episodes:
            return round(steps / whole_episodes)

        block = self._random_play
        return round(block.lengths.sum() / (len(block.ends) - block.ends.count("cut") / 2))

    def _stored_prompts(self, shards: Sequence[str | None], most: int | None = None) -> list[str]:
        """Return the prompts of the first few of these shards that have any stored, and at `most` so many of each."""
        artifacts = [self._status.artifacts.get(AssetPartition("prompts", shard)) for shard in shards]
        prompts: list[str] = []
        for artifact in [artifact for artifact in artifacts if artifact][:_SHARDS_READ]:
            prompts += read_table(artifact, PROMPTS)["prompt"][:most].to_list()
        return prompts

    def _random_prompts(self, settings: PromptSettings) -> list[str]:
        return StoredStepPrompter(self._game, settings, self._locations).prompts(self._random_play)["prompt"].to_list()

    @functools.cached_property
    def _random_play(self) -> EpisodeBlock:
        return random_episodes(self._game, _RANDOM_STEPS, _RANDOM_WORLDS)

    @functools.cached_property
    def _game(self) -> LoadedEnvironment:
        is_cpu_only = self._status.plan.experiment.execution.device == "cpu"
        return load_environment(self._env, self._locations, "cpu" if is_cpu_only else "auto")  # a login node has no GPU

    @property
    def _env(self) -> EnvSettings:
        return self._prompts_recipe.env


def _estimate_tokens(prompt: str) -> float:
    return _CHAT_TOKENS + _TOKENS_PER_WORD * len(_WORD_SPLITTER.pre_tokenize_str(prompt))
