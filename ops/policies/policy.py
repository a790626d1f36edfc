"""A trained policy with NumPy in and out, whichever framework trained it."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from ops.envs.vector import ActionSpace
from ops.policies.arms import SecondInput
from ops.policies.card import PolicyCard
from ops.randomness import sample_actions
from resources.errors import BadInput


class Actor(Protocol):
    def run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        """The `logits` or the `values` of (N, size) observations, and the memory after them, if it has any."""


@dataclass(frozen=True)
class Policy:
    card: PolicyCard
    _actor: Actor
    _teacher: "Policy | None" = None

    def logits(self, observations: ArrayLike, hidden_states: ArrayLike | None = None) -> np.ndarray:
        """(..., observation_size), or frames as (..., H, W, 3), from 0 to 1 or as bytes -> (..., actions).

        `hidden_states` are raw, as the labeller gave them. An arm that was trained on labels needs its
        own kind, as do some imported layouts, and the other policies ignore them. A policy with memory reads the
        first axis as time, from an episode's start; to play step by step, use `start`.
        """
        return self._read("logits", observations, hidden_states)

    def probabilities(self, observations: ArrayLike, hidden_states: ArrayLike | None = None) -> np.ndarray:
        """Of each discrete action, for what `logits` takes."""
        return softmax(self.logits(observations, hidden_states), axis=-1)

    def actions(self, observations: ArrayLike, hidden_states: ArrayLike | None = None) -> np.ndarray:
        """The most likely ones, as the environment takes them.

        For continuous actions, `logits` are the means and then the log standard deviations behind these.
        """
        chosen = self.select(self.logits(observations, hidden_states), None)
        return ActionSpace(self.card.action_count, self.card.action_bounds).for_the_game(chosen)

    def choose(self, observations: np.ndarray, generators: list[np.random.Generator] | None) -> np.ndarray:
        """As a `VectorEnv` takes them: sampled with a stream for each row, or else greedy."""
        return self.select(self.logits(observations), generators)

    def select(self, outputs: np.ndarray, generators: list[np.random.Generator] | None) -> np.ndarray:
        """As `choose`, from what `logits` gave."""
        if not self.card.action_bounds:
            return sample_actions(outputs, generators) if generators else outputs.argmax(axis=-1)
        actions, log_std = np.split(outputs, 2, axis=-1)
        if generators:
            actions = actions + np.exp(log_std) * [own.standard_normal(actions.shape[1]) for own in generators]
        return np.tanh(actions) if (self.card.network or {}).get("kind") == "SacNetwork" else actions

    def values(self, observations: ArrayLike, hidden_states: ArrayLike | None = None) -> np.ndarray:
        """The critic's estimates of the discounted return, for what `logits` takes."""
        if self.card.layout:
            raise BadInput("An imported checkpoint keeps only its actor, so it has no values.")
        return self._read("values", observations, hidden_states)

    def start(self, worlds: int) -> "Acting":
        """For playing so many worlds side by side."""
        return Acting(self, np.zeros((worlds, self.card.memory), np.float32) if self.card.memory else None)

    def _read(self, head: str, observations: ArrayLike, hidden_states: ArrayLike | None) -> np.ndarray:
        rows, labels, leading = self._inputs(observations, hidden_states)
        if self.card.memory and len(rows):
            steps, memory = [], None
            for step in np.split(rows, leading[0] if leading else 1):
                output, memory = self._actor.run(head, step, None, memory)
                steps.append(output)
            outputs = np.concatenate(steps)
        else:
            outputs, _ = self._actor.run(head, rows, labels, None)
        return outputs.reshape((*leading, *outputs.shape[1:]))

    def _inputs(
        self, observations: ArrayLike, hidden_states: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray | None, tuple[int, ...]]:
        """As rows, with the shape that they came in."""
        card = self.card
        if card.frame_shape and np.asarray(observations).dtype == np.uint8:
            observations = np.asarray(observations) / np.float32(255)
        if card.frame_shape and np.shape(observations)[-3:] == card.frame_shape:
            observations = np.reshape(observations, (*np.shape(observations)[:-3], card.observation_size))
        rows, leading = _as_rows(observations, card.observation_size, "observations")
        labels = None
        if card.label_width and card.reads_labels:
            if hidden_states is None:
                model = card.labeller.name if card.labeller else "the model that it was trained with"
                raise BadInput(
                    f"The {card.player} policy reads hidden states. Pass hidden_states, from {model}.",
                    field="hidden_states",
                )
            labels, labels_leading = _as_rows(hidden_states, card.label_width, "hidden_states")
            if labels_leading != leading:
                raise BadInput(
                    f"There are {leading} observations but {labels_leading} hidden states. Pass one for each.",
                    field="hidden_states",
                )
        elif card.label_width and card.second_input is SecondInput.ZEROS:
            labels = np.zeros((len(rows), card.label_width), np.float32)
        elif self._teacher:
            labels = self._teacher.probabilities(rows)
        rows[:, card.observation_size - card.private_columns :] = 0
        return rows, labels, leading


@dataclass
class Acting:
    """A policy in play. Each call of `logits` is one step, with a row for each world."""

    _policy: Policy
    _memory: np.ndarray | None

    def logits(self, observations: ArrayLike, hidden_states: ArrayLike | None = None) -> np.ndarray:
        rows, labels, _ = self._policy._inputs(observations, hidden_states)
        if self._memory is not None and len(rows) != len(self._memory):
            raise BadInput(f"Pass one observation for each of the {len(self._memory)} worlds.", field="observations")
        logits, self._memory = self._policy._actor.run("logits", rows, labels, self._memory)
        return logits

    def forget(self, worlds: np.ndarray | int) -> None:
        """Call when these worlds, by number or by mask, start new episodes."""
        if self._memory is not None:
            self._memory[worlds] = 0


def _as_rows(values: ArrayLike, width: int, field: str) -> tuple[np.ndarray, tuple[int, ...]]:
    array = np.array(values, np.float32)
    if array.shape[-1:] != (width,):
        raise BadInput(f"{field} have shape {array.shape}, but this policy takes rows of {width} values.", field=field)
    if not np.isfinite(array).all():
        raise BadInput(f"{field} hold NaN or infinite values.", field=field)
    return array.reshape(-1, width), array.shape[:-1]
