"""Worlds whose observations end with a label, refreshed at the same steps as in a dataset and in evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from ops.envs import resets
from ops.envs.environment import Environment, State
from ops.envs.resets import Batch, StepOutput
from ops.envs.worlds import JaxVectorEnv, render_frames
from ops.evaluation.feeds import Feed, LabelRequest
from ops.llm.text.prompting import Past
from ops.llm.text.schedule import is_labelled


class Labelled(NamedTuple):
    """All that carries over between steps, as arrays, so that a checkpoint holds it."""

    states: State
    episodes: np.ndarray  # (N,) a number that no other episode of the run has
    steps: np.ndarray  # (N,) into each
    recent: Past  # (N, history, ...), oldest first


@dataclass(frozen=True)
class LabelledWorlds:
    env: Environment
    feed: Feed | None  # None for an arm with no second input, or with zeros
    label_width: int
    reset_ratio: int | None

    def start(self, keys: Sequence[np.ndarray]) -> Batch:
        (seen, states), count = JaxVectorEnv(self.env, keys).batch, len(keys)
        shape = (count, self.feed.history if self.feed else 0)
        recent = Past(np.zeros((*shape, seen.shape[1]), "f4"), np.zeros(shape, "i4"), np.zeros(shape, "f4"))
        now = Labelled(states, np.arange(count, dtype="i4"), np.zeros(count, "i4"), recent)
        return self._with_labels(np.asarray(seen), now, np.zeros((count, self.label_width), "f4"))

    def advance(self, worlds: Batch, actions: jax.Array, key: jax.Array) -> StepOutput:
        before: Labelled = worlds.states
        seen, held = np.split(np.asarray(worlds.observations), [self.env.spec.observation_size], axis=1)
        advanced = resets.advance(self.env, self.reset_ratio, before.states, actions, *jax.random.split(key))
        ended = np.asarray(advanced.terminated | advanced.truncated)
        latest = Past(seen, np.asarray(actions), np.asarray(advanced.rewards))
        now = Labelled(
            states=advanced.worlds.states,
            episodes=np.asarray(before.episodes) + ended * np.int32(len(ended)),
            steps=np.where(ended, 0, np.asarray(before.steps) + 1),
            recent=Past(*map(_pushed, before.recent, latest)),
        )
        # An episode's last observation is never labelled afresh.
        return advanced._replace(
            worlds=self._with_labels(np.asarray(advanced.worlds.observations), now, held),
            reached=jax.device_put(np.hstack([advanced.reached, held])),
        )

    def _with_labels(self, seen: np.ndarray, now: Labelled, held: np.ndarray) -> Batch:
        labels, feed = held.copy(), self.feed
        if feed and (due := [slot for slot, step in enumerate(now.steps) if is_labelled(step, feed.every)]):
            own = [slice(max(feed.history - now.steps[slot], 0), None) for slot in due]
            pasts = [Past(*(part[slot, steps] for part in now.recent)) for slot, steps in zip(due, own, strict=True)]
            moments = now.episodes[due].tolist(), now.steps[due].tolist()
            labels[due] = feed.labels(
                LabelRequest(*moments, seen[due], pasts, lambda: render_frames(self.env, now.states)[due])
            )
        return Batch(jax.device_put(np.hstack([seen, labels])), now)


def _pushed(recent: np.ndarray, latest: np.ndarray) -> np.ndarray:
    return np.concatenate([recent, latest[:, None]], axis=1)[:, 1:]
