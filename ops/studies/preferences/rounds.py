"""Rounds of questions: choose pairs, ask the teacher, fit the reward model, and keep all three."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from flax.traverse_util import flatten_dict, unflatten_dict
from scipy.special import entr, expit

from ops.randomness import generator_for
from ops.studies.preferences.episodes import Episode, EpisodeRecorder, Pair, Segment, TrueRewards
from ops.studies.preferences.reward_model import Comparisons, accuracy_of
from ops.studies.preferences.rewarder import PreferenceReward
from ops.studies.preferences.settings import QUERIES, REWARD_MODEL, ROUNDS, Feedback
from ops.studies.preferences.teachers import (
    LABELS,
    ModelTeacher,
    PersonTeacher,
    ScriptedTeacher,
    agreement,
    in_words,
    problem_with,
)
from resources.errors import CraftlineError
from resources.files import write_json
from resources.runtime.progress import say
from resources.store.tables import write_table
from resources.store.tensors import write_tensors

# Choosing which pairs of segments to ask about.


def draw_pairs(episodes: Sequence[Episode], steps: int, count: int, generator: np.random.Generator) -> list[Pair]:
    """Each is from two different episodes, and each segment lies within one. Empty if two aren't long enough."""
    long_enough = [episode for episode in episodes if len(episode.actions) >= steps]
    if len(long_enough) < 2:
        return []

    def segment_of(number: int) -> Segment:
        start = int(generator.integers(len(long_enough[number].actions) - steps + 1))
        return Segment(long_enough[number], start, start + steps)

    chosen = (generator.choice(len(long_enough), 2, replace=False) for _ in range(count))
    return [(segment_of(first), segment_of(second)) for first, second in chosen]


def informativeness(sampler: str, advantages: np.ndarray) -> np.ndarray:
    """From each member's advantage of each pair's second segment, as (members, pairs)."""
    chances = expit(advantages.astype(float))
    if sampler == "disagreement":
        return chances.std(axis=0)
    return entr(chances.mean(axis=0)) + entr(1 - chances.mean(axis=0))


log = logging.getLogger(__name__)

Teacher = ScriptedTeacher | ModelTeacher | PersonTeacher
"""Each gives one of `LABELS` for each pair. Its `source` is stored with the answers."""
HELD_OUT_PAIRS = 200
MEASURES = ("train/accuracy", "held_out/accuracy", "correlation")


def never_fitted(settings: Feedback, answers: Sequence[str]) -> CraftlineError:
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
    kept = " Its answers are kept in the home." * (settings.teacher in ("model", "person"))
    return CraftlineError(
        f"preferences.teacher: {settings.teacher} chose a side in none of {len(answers)} pairs "
        f"({answers.count('equal')} tied, {answers.count('skip')} skipped), so no reward was learned. {fix}{kept}",
        field=key,
    )


@dataclass
class Rounds:
    _settings: Feedback
    _recorder: EpisodeRecorder
    reward: PreferenceReward
    _teacher: Teacher
    _truth: TrueRewards  # for measures alone
    _seed: int
    records: list[dict[str, Any]] = field(default_factory=list)
    _queries: list[dict[str, Any]] = field(default_factory=list)
    _tensors: dict[str, np.ndarray] = field(default_factory=dict)  # as `round/name`

    @property
    def asked(self) -> int:
        return len(self._queries)

    @property
    def labels(self) -> int:
        return sum(query["answer"] != "skip" for query in self._queries)

    def hold(self, step: int, total: int) -> bool:
        """Asks until there are `total` queries, so a missed round is made up. Returns whether the model was fitted."""
        number = len(self.records)
        record: dict[str, Any] = {"round": number, "step": step, "problem": None, **dict.fromkeys(MEASURES)}
        pairs = self._choose(total - self.asked, generator_for("pairs", self._seed, number))
        if not pairs:
            record["problem"] = f"fewer than two recent episodes have {self._settings.segment_steps} steps"
        elif problem := problem_with(self._ask(number, pairs)):
            record["problem"] = problem
        else:
            record |= zip(MEASURES, (self._fit(number), *self._measure(number)), strict=True)
        if record["problem"]:
            log.warning("Round %d, at step %d, fitted nothing: %s. Training goes on.", number, step, record["problem"])
        self.records.append(record | {"asked": self.asked, "labels": self.labels})
        return not record["problem"]

    def require_fit(self) -> None:
        """For when no more will be asked. The rest of training would be on no reward that the teacher gave."""
        if not self.reward.is_fitted:
            raise never_fitted(self._settings, [query["answer"] for query in self._queries])

    def _choose(self, count: int, generator: np.random.Generator) -> list[Pair]:
        settings = self._settings
        is_uniform = settings.sampler == "uniform" or not self.reward.is_fitted
        drawn = count if is_uniform else count * settings.candidates
        pairs = draw_pairs(self._recorder.recent, settings.segment_steps, drawn, generator)
        if is_uniform or not pairs:
            return pairs
        groups = (Comparisons.of(pairs[start : start + count], []) for start in range(0, drawn, count))
        scores = informativeness(settings.sampler, np.hstack(list(map(self.reward.model.advantages, groups))))
        return [pairs[row] for row in np.argsort(-scores, kind="stable")[:count]]

    def _ask(self, number: int, pairs: list[Pair]) -> Sequence[str]:
        answers = self._teacher.answer(pairs, generator_for("teacher", self._seed, number))
        asked = Comparisons.of(pairs, [LABELS[answer] for answer in answers])
        self._tensors |= {f"{number}/{name}": part for name, part in asked._asdict().items()}
        for pair, answer in zip(pairs, answers, strict=True):
            query: dict[str, Any] = {"round": number, "answer": answer, "source": self._teacher.source}
            for side, segment in zip(("left", "right"), pair, strict=True):
                query[f"{side}_world"] = segment.episode.slot
                query[f"{side}_step"] = segment.episode.first_step + segment.start
                query[f"{side}_true_return"] = float(self._truth.of(segment).sum())
            self._queries.append(query)
        if self.asked == len(pairs) and (found := agreement(pl.DataFrame(self._queries))):
            say(f"        {in_words(found)}")
        return answers

    def _fit(self, number: int) -> float | None:
        model = self.reward.model
        rounds = dict.fromkeys(query["round"] for query in self._queries)
        every = [np.concatenate([self._tensors[f"{own}/{name}"] for own in rounds]) for name in Comparisons._fields]
        if not self.reward.is_fitted:  # once, so that later fits start from a model that still means the same
            model.normalise_by(self._recorder.statistics())
        answered = Comparisons(*(part[~np.isnan(every[-1])] for part in every))
        accuracy = model.fit(answered, generator_for("reward fit", self._seed, number))
        self.reward.refitted(answered)
        self._tensors |= {f"{number}/reward_model/{name}": array for name, array in model.weights().items()}
        return accuracy

    def _measure(self, number: int) -> tuple[float | None, float | None]:
        """On fresh pairs that no teacher saw: accuracy by the true return, and correlation step by step."""
        generator = generator_for("held-out pairs", self._seed, number)
        pairs = draw_pairs(self._recorder.recent, self._settings.segment_steps, HELD_OUT_PAIRS, generator)
        true = np.array([[self._truth.of(segment) for segment in pair] for pair in pairs])
        learned = self.reward.model.rewards(*Comparisons.of(pairs, [])[:2])
        true_advantages, advantages = (np.diff(own.sum(axis=-1))[:, 0] for own in (true, learned))
        correlation = (
            float(np.corrcoef(true.ravel(), learned.ravel())[0, 1]) if np.ptp(true) and np.ptp(learned) else None
        )
        return accuracy_of(advantages, (np.sign(true_advantages) + 1) / 2), correlation

    def write(self, folder: Path) -> None:
        write_json(folder / ROUNDS, self.records)
        if self._queries:
            write_table(folder / QUERIES, pl.DataFrame(self._queries))
        for number, own in unflatten_dict(self._tensors, sep="/").items():
            write_tensors(folder / "rounds" / f"{number}.safetensors", flatten_dict(own, sep="/"))
        if self.reward.is_fitted:
            write_tensors(folder / REWARD_MODEL, self.reward.model.weights())

    def state_dict(self) -> dict[str, np.ndarray]:
        notes = np.frombuffer(json.dumps([self.records, self._queries]).encode(), np.uint8)
        return {"rounds": notes, **{f"round/{name}": array for name, array in self._tensors.items()}}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.records, self._queries = json.loads(arrays["rounds"].tobytes())
        self._tensors = {
            name.removeprefix("round/"): array for name, array in arrays.items() if name.startswith("round/")
        }
