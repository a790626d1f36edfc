"""`LabelledWorlds` steps a game for PPO, and appends a label to each observation.

A *label* is a vector for one step of the game, such as a language model's hidden state, and a *feed* supplies labels
during play. A *world* is one of N copies of the game, and its index is its *slot*.

Observations stay on the device, since a thousand of the full game's take 34 MB. The host gets only those that a model
is about to read, and sends back only new labels.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import Environment, EnvState
from ops.envs.worlds import JaxVectorEnv, StepOutput, WorldBatch, render_frames, step_and_replace
from ops.evaluation.agents import Feed, LabelRequest, LiveFeed
from ops.llm.text.prompting import Past
from ops.llm.text.schedule import is_labelled


class _LabelledState(NamedTuple):
    """A `_LabelledState` has all that carries over between steps, as arrays, so that saved progress holds it."""

    game_states: EnvState
    episodes: np.ndarray  # (N,) a number that no other episode of the run has
    steps: np.ndarray  # (N,) into each episode
    recent: Past  # (N, history, ...) on the device, oldest first. It runs on across episodes


@dataclass(frozen=True)
class LabelledWorlds:
    """`LabelledWorlds` steps N worlds whose observations end with a label: (N, observation_size + label_width).

    Labels are refreshed at the same steps as in a dataset and in evaluation, and are held in between.
    """

    env: Environment
    feed: Feed | None  # None for an arm with no second input, or with zeros
    label_width: int
    reset_ratio: int | None  # None resets on demand

    def start(self, keys: Sequence[np.ndarray]) -> WorldBatch:
        """Make a world from each key, with its first label."""
        observations, game_states = JaxVectorEnv(self.env, keys).batch
        count = len(keys)
        history = self.feed.history if self.feed else 0
        no_steps = Past(
            observations=np.zeros((count, history, observations.shape[1]), np.float32),
            actions=np.zeros((count, history), np.int32),
            rewards=np.zeros((count, history), np.float32),
        )
        state = _LabelledState(
            game_states=game_states,
            episodes=np.arange(count, dtype=np.int32),
            steps=np.zeros(count, np.int32),
            recent=jax.device_put(no_steps),
        )
        with_zeros = jnp.hstack([observations, jnp.zeros((count, self.label_width), jnp.float32)])
        return self._refresh_labels(with_zeros, state)

    def advance(self, worlds: WorldBatch, actions: jax.Array, key: jax.Array) -> StepOutput:
        """Step every world, replace those whose episodes ended, and refresh the labels that are due."""
        before: _LabelledState = worlds.states
        step_key, reset_key = jax.random.split(key)
        stepped = step_and_replace(self.env, self.reset_ratio, before.game_states, actions, step_key, reset_key)

        ended = jax.device_get(stepped.terminated | stepped.truncated)
        episodes = np.asarray(before.episodes)
        after = _LabelledState(
            game_states=stepped.worlds.states,
            episodes=np.where(ended, episodes + len(episodes), episodes),  # world i plays i, i + N, i + 2N...
            steps=np.where(ended, 0, np.asarray(before.steps) + 1),
            recent=_with_latest_step(before.recent, worlds.observations, actions, stepped.rewards),
        )
        observations = _with_held_labels(stepped.worlds.observations, worlds.observations)
        # An episode's last observation is never labelled afresh.
        next_observations = _with_held_labels(stepped.next_observations, worlds.observations)
        return stepped._replace(worlds=self._refresh_labels(observations, after), next_observations=next_observations)

    def _refresh_labels(self, observations: jax.Array, state: _LabelledState) -> WorldBatch:
        """Replace the label at the end of each observation that is due a new one."""
        if self.feed is None:
            return WorldBatch(observations, state)
        due_slots = np.flatnonzero([is_labelled(step, self.feed.every) for step in state.steps])
        if not len(due_slots):
            return WorldBatch(observations, state)

        labels = self.feed.labels(self._request(self.feed, observations, state, due_slots))
        on_device = jax.device_put((_padded(due_slots), _padded(labels.astype(np.float32))))
        return WorldBatch(_with_new_labels(observations, *on_device), state)

    def _request(self, feed: Feed, observations: jax.Array, state: _LabelledState, slots: np.ndarray) -> LabelRequest:
        """Fetch from the device what the feed needs, to label the worlds in `slots`."""
        scenes = np.zeros((len(slots), 0), np.float32)
        pasts = []
        if isinstance(feed, LiveFeed):  # no other reads the game
            size = self.env.spec.observation_size
            scenes, recent = jax.device_get(
                _take_rows(size, observations, state.recent, jax.device_put(_padded(slots)))
            )
            scenes = scenes[: len(slots)]
            for row, step in enumerate(state.steps[slots]):
                first_of_episode = max(feed.history - step, 0)  # earlier entries are another episode's
                pasts.append(Past(*(column[row, first_of_episode:] for column in recent)))

        def frames() -> np.ndarray:
            return render_frames(self.env, state.game_states)[slots]

        return LabelRequest(state.episodes[slots].tolist(), state.steps[slots].tolist(), scenes, pasts, frames)


def _padded(rows: np.ndarray) -> np.ndarray:
    """Repeat rows until their number is a power of two, since each new number of them compiles a function again."""
    count = 2 ** (len(rows) - 1).bit_length()
    return np.resize(rows, (count, *rows.shape[1:]))


@jax.jit
def _with_held_labels(observations: jax.Array, labelled: jax.Array) -> jax.Array:
    """Append to (N, size) observations the labels that the (N, size + label_width) earlier ones end with."""
    return jnp.hstack([observations, labelled[:, observations.shape[1] :]])


@jax.jit
def _with_new_labels(labelled: jax.Array, slots: jax.Array, labels: jax.Array) -> jax.Array:
    return labelled.at[slots, -labels.shape[1] :].set(labels)


@functools.partial(jax.jit, static_argnums=0)
def _take_rows(size: int, labelled: jax.Array, recent: Past, slots: jax.Array) -> tuple[Any, Past]:
    """Return the observations in `slots` without their labels, and those worlds' recent steps."""
    return labelled[slots, :size], jax.tree.map(lambda column: column[slots], recent)


@jax.jit
def _with_latest_step(recent: Past, labelled: jax.Array, actions: jax.Array, rewards: jax.Array) -> Past:
    """Append a step of all N worlds to their (N, history, ...) recent ones, and drop the oldest."""
    observations = labelled[:, : recent.observations.shape[2]]
    columns = []
    for column, latest in zip(recent, (observations, actions, rewards), strict=True):
        columns.append(jnp.concatenate([column, latest[:, None]], axis=1)[:, 1:])
    return Past(*columns)  # type: ignore[arg-type]
