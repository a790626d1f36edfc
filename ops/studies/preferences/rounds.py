"""A round of questions chooses pairs of segments, asks the teacher about them, and fits the reward model again.

The preferences study pauses training for each round. A *segment* is a short stretch of a recent episode, and the
*teacher*, a script, a model or a person, says which of a pair is better. A *query* is one such question, and a *label*
is an answer that was not a skip. A pair's *advantage* is the right segment's return minus the left's.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import polars as pl
from flax.traverse_util import flatten_dict, unflatten_dict
from scipy.special import entr, expit

from ops.randomness import generator_for
from ops.studies.preferences.episodes import EpisodeRecorder, Pair, RecordedEpisode, Segment, TrueRewards
from ops.studies.preferences.results import RoundRecord
from ops.studies.preferences.reward_model import Comparisons, accuracy_of, advantages_of
from ops.studies.preferences.rewarder import PreferenceReward
from ops.studies.preferences.settings import QUERIES, REWARD_MODEL, ROUNDS, Feedback
from ops.studies.preferences.teachers import LABELS, Teacher, agreement, agreement_in_words, why_unfittable
from resources.errors import CraftlineError
from resources.files import write_json
from resources.runtime.progress import say
from resources.store.tables import write_table
from resources.store.tensors import write_tensors

log = logging.getLogger(__name__)

_HELD_OUT_PAIRS = 200


class _Query(TypedDict):
    """A `_Query` is one row of `queries.parquet`: a pair, and the teacher's answer."""

    round: int
    answer: str  # `left`, `right`, `equal` or `skip`
    source: str  # the kind of teacher
    left_world: int  # the slot that the segment was played in
    left_step: int  # its first step, counted in that slot from the start of training
    left_true_return: float
    right_world: int
    right_step: int
    right_true_return: float


class _FitMeasures(NamedTuple):
    train_accuracy: float | None = None
    held_out_accuracy: float | None = None
    correlation: float | None = None


class Rounds:
    """`Rounds` holds one policy's rounds of questions, and keeps each one's pairs, answers and reward model."""

    def __init__(
        self,
        settings: Feedback,
        recorder: EpisodeRecorder,
        reward: PreferenceReward,
        teacher: Teacher,
        true_rewards: TrueRewards,
        seed: int,
    ) -> None:
        self._settings = settings
        self._recorder = recorder
        self._teacher = teacher
        self._true_rewards = true_rewards  # for measures alone
        self._seed = seed
        self.reward = reward
        self.records: list[RoundRecord] = []
        self._queries: list[_Query] = []
        self._tensors: dict[str, np.ndarray] = {}  # each round's `Comparisons` and reward model, as `round/name`

    @property
    def query_count(self) -> int:
        """The teacher has been asked about this many pairs."""
        return len(self._queries)

    @property
    def label_count(self) -> int:
        """The teacher has answered this many pairs, and skipped the others."""
        return len([query for query in self._queries if query["answer"] != "skip"])

    def hold(self, step: int, total_queries: int) -> RoundRecord:
        """Hold the next round, and return its record, which has a `problem` if the model could not be fitted.

        It asks until there are `total_queries` in all, so a round that was missed is made up.
        """
        number = len(self.records)
        pairs = self._choose_pairs(total_queries - self.query_count, generator_for("pairs", self._seed, number))
        if pairs:
            problem = why_unfittable(self._ask_teacher(number, pairs))
        else:
            problem = f"fewer than two recent episodes have {self._settings.segment_steps} steps"

        if problem:
            log.warning("Round %d, at step %d, fitted nothing: %s. Training goes on.", number, step, problem)
            measures = _FitMeasures()
        else:
            measures = self._measure_fit(number, train_accuracy=self._fit_model(number))

        record: RoundRecord = {
            "round": number,
            "step": step,
            "problem": problem,
            "train/accuracy": measures.train_accuracy,
            "held_out/accuracy": measures.held_out_accuracy,
            "correlation": measures.correlation,
            "asked": self.query_count,
            "labels": self.label_count,
        }
        self.records.append(record)
        return record

    def require_fit(self) -> None:
        """Fail the run if no round has fitted the model. Call this once no more will be asked.

        The rest of training would otherwise be on no reward that the teacher gave.
        """
        if not self.reward.is_fitted:
            raise never_fitted_error(self._settings, [query["answer"] for query in self._queries])

    def _choose_pairs(self, count: int, generator: np.random.Generator) -> list[Pair]:
        """Draw pairs uniformly, or once there is a model, keep the most informative of many candidates."""
        settings = self._settings
        if settings.sampler == "uniform" or not self.reward.is_fitted:
            return draw_pairs(self._recorder.recent, settings.segment_steps, count, generator)

        candidates = draw_pairs(self._recorder.recent, settings.segment_steps, count * settings.candidates, generator)
        if not candidates:
            return []
        advantages = []
        for start in range(0, len(candidates), count):
            advantages.append(self.reward.model.advantages(Comparisons.of(candidates[start : start + count])))
        scores = informativeness(settings.sampler, np.hstack(advantages))
        best_first = np.argsort(-scores, kind="stable")
        return [candidates[row] for row in best_first[:count]]

    def _ask_teacher(self, number: int, pairs: list[Pair]) -> Sequence[str]:
        """Return the teacher's answers, and keep them with the pairs."""
        answers = self._teacher.answer(pairs, generator_for("teacher", self._seed, number))
        comparisons = Comparisons.of(pairs, [LABELS[answer] for answer in answers])
        for name, array in comparisons._asdict().items():
            self._tensors[f"{number}/{name}"] = array

        are_first_queries = not self._queries
        for pair, answer in zip(pairs, answers, strict=True):
            self._queries.append(self._as_query(number, pair, answer))
        if are_first_queries:
            first_agreement = agreement(pl.DataFrame(self._queries))
            if first_agreement:
                say(f"        {agreement_in_words(first_agreement)}")
        return answers

    def _as_query(self, number: int, pair: Pair, answer: str) -> _Query:
        left, right = pair
        return _Query(
            round=number,
            answer=answer,
            source=self._teacher.source,
            left_world=left.episode.slot,
            left_step=left.first_step,
            left_true_return=float(self._true_rewards.of_segment(left).sum()),
            right_world=right.episode.slot,
            right_step=right.first_step,
            right_true_return=float(self._true_rewards.of_segment(right).sum()),
        )

    def _fit_model(self, number: int) -> float | None:
        """Fit the reward model to every round's labels, and return its accuracy on them."""
        model = self.reward.model
        if not self.reward.is_fitted:  # once, so that later fits start from a model that still means the same
            model.normalise_by(self._recorder.statistics())

        labelled = self._labelled_comparisons()
        accuracy = model.fit(labelled, generator_for("reward fit", self._seed, number))
        self.reward.adopt_fit(labelled)
        for name, array in model.weights().items():
            self._tensors[f"{number}/reward_model/{name}"] = array
        return accuracy

    def _labelled_comparisons(self) -> Comparisons:
        """Return the pairs of all rounds so far, without those that were skipped."""
        round_numbers = sorted({query["round"] for query in self._queries})

        def over_rounds(name: str) -> np.ndarray:
            return np.concatenate([self._tensors[f"{number}/{name}"] for number in round_numbers])

        comparisons = Comparisons(over_rounds("observations"), over_rounds("actions"), over_rounds("labels"))
        return comparisons.select(~np.isnan(comparisons.labels))

    def _measure_fit(self, number: int, train_accuracy: float | None) -> _FitMeasures:
        """Compare the model with the true reward on fresh pairs that no teacher saw: by pair, and step by step."""
        generator = generator_for("held-out pairs", self._seed, number)
        pairs = draw_pairs(self._recorder.recent, self._settings.segment_steps, _HELD_OUT_PAIRS, generator)
        held_out = Comparisons.of(pairs)
        true_rewards = self._true_rewards.of_pairs(pairs)
        learned_rewards = self.reward.model.rewards(held_out.observations, held_out.actions)

        true_labels = (np.sign(advantages_of(true_rewards)) + 1) / 2
        accuracy = accuracy_of(advantages_of(learned_rewards), true_labels)
        correlation = None
        if np.ptp(true_rewards) and np.ptp(learned_rewards):  # a constant has none
            correlation = float(np.corrcoef(true_rewards.ravel(), learned_rewards.ravel())[0, 1])
        return _FitMeasures(train_accuracy, accuracy, correlation)

    def write(self, folder: Path) -> None:
        """Write the records, the queries, each round's arrays and the last reward model into an artifact's folder."""
        write_json(folder / ROUNDS, self.records)
        if self._queries:
            write_table(folder / QUERIES, pl.DataFrame(self._queries))
        for number, tensors in unflatten_dict(self._tensors, sep="/").items():
            write_tensors(folder / "rounds" / f"{number}.safetensors", flatten_dict(tensors, sep="/"))
        if self.reward.is_fitted:
            write_tensors(folder / REWARD_MODEL, self.reward.model.weights())

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the rounds so far as arrays to save. The records and the queries are the bytes of their JSON."""
        json_bytes = json.dumps([self.records, self._queries]).encode()
        arrays = {"rounds": np.frombuffer(json_bytes, np.uint8)}
        for name, array in self._tensors.items():
            arrays[f"round/{name}"] = array
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restore what `state_dict` saved."""
        self.records, self._queries = json.loads(arrays["rounds"].tobytes())
        self._tensors = {
            name.removeprefix("round/"): array for name, array in arrays.items() if name.startswith("round/")
        }


def draw_pairs(
    episodes: Sequence[RecordedEpisode], segment_steps: int, count: int, generator: np.random.Generator
) -> list[Pair]:
    """Draw pairs at random, each from two different episodes. There are none unless two episodes are long enough."""
    long_enough = [episode for episode in episodes if len(episode.actions) >= segment_steps]
    if len(long_enough) < 2:
        return []

    def draw_segment(episode: RecordedEpisode) -> Segment:
        start = int(generator.integers(len(episode.actions) - segment_steps + 1))
        return Segment(episode, start, start + segment_steps)

    pairs = []
    for _ in range(count):
        left, right = generator.choice(len(long_enough), 2, replace=False)
        pairs.append((draw_segment(long_enough[left]), draw_segment(long_enough[right])))
    return pairs


def informativeness(sampler: str, advantages: np.ndarray) -> np.ndarray:
    """Score each pair by the ensemble's `disagreement` or `entropy`, from its members' (members, pairs) advantages."""
    chances = expit(advantages.astype(float))  # that the right segment is the better
    if sampler == "disagreement":
        return chances.std(axis=0)
    mean_chances = chances.mean(axis=0)
    return entr(mean_chances) + entr(1 - mean_chances)


def never_fitted_error(settings: Feedback, answers: Sequence[str]) -> CraftlineError:
    """Return the error for a run in which no answer chose a side. It names the setting that is likeliest to help."""
    if not answers:
        key = "preferences.segment_steps"
        problem = f"No round found two recent episodes of {settings.segment_steps} steps, so no reward was learned."
        return CraftlineError(f"{problem} Lower {key}, or raise preferences.round_steps.", field=key)

    if settings.teacher == "model":
        key = "preferences.model.model"
        fix = f"Set {key} to a stronger model, or say what to look for in preferences.model.goal."
    elif settings.teacher == "person":
        key = "preferences.budget"
        fix = f"Raise {key} to be shown more pairs, or preferences.segment_steps for longer clips."
    elif settings.teacher in ("equal", "skipping") and settings.margin:
        key = "preferences.margin"
        fix = f"Lower {key}, or raise preferences.segment_steps."
    else:
        key = "preferences.segment_steps"
        fix = f"Raise {key} or preferences.budget, so that some clips' true returns differ."
    if settings.teacher in ("model", "person"):
        fix += " Its answers are kept in the home."

    return CraftlineError(
        f"preferences.teacher: {settings.teacher} chose a side in none of {len(answers)} pairs "
        f"({answers.count('equal')} tied, {answers.count('skip')} skipped), so no reward was learned. {fix}",
        field=key,
    )
