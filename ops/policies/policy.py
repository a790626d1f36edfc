"""A `Policy` is a trained agent with NumPy in and out, whichever framework trained it.

Its *card* describes its network. An *arm* is one of the agents that the main study compares, and arms differ in their
*second input*, beside the observation: nothing, zeros, a PPO *teacher's* action probabilities, or a *label*, which is a
model's hidden state. *Private columns* are those at the end of an observation that an arm may not see, such as the goal
in a game of instructions. A *world* is one copy of the game.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from ops.envs.vector import ActionSpace
from ops.policies.arms import SecondInput
from ops.policies.card import PolicyCard
from ops.policies.observations import ObservationReader, as_rows
from ops.policies.settings import NO_ENCODER
from ops.randomness import sample_actions
from resources.errors import BadInput


class Actor(Protocol):
    """An `Actor` runs a network in its own framework, on inputs that a `Policy` has checked."""

    def run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        """Return the `logits` or the `values` of (N, size) observations, and the memory after them, if it has any."""


class _ActorInputs(NamedTuple):
    """`_ActorInputs` holds a caller's inputs as rows, once they have been checked."""

    observations: np.ndarray  # (N, observation_size) float32, a copy
    labels: np.ndarray | None  # (N, label_width) float32, raw
    leading_shape: tuple[int, ...]  # the axes that the caller had in the place of N


@dataclass(frozen=True)
class Policy:
    """A `Policy` gives the logits, the actions and the values of a checkpoint, for observations of any batch shape."""

    card: PolicyCard
    _actor: Actor
    _teacher: "Policy | None" = None  # only the `oracle` arm has one, whose probabilities are its second input
    _reader: ObservationReader | None = None  # without one, it takes only rows and frames

    def logits(self, observations: Any, hidden_states: ArrayLike | None = None) -> np.ndarray:
        """Return the (..., actions) logits of one observation, or of a batch.

        They may be as a Gymnasium game gives them, or (..., observation_size) floats, as a dataset holds them. Frames
        may also be (..., H, W, 3), from 0 to 1 or as bytes.

        `hidden_states` are raw, as the labeller gave them. An arm that was trained on labels needs its
        own kind, as do some imported layouts, and the other policies ignore them. A policy with memory reads the
        first axis as time, from an episode's start; to play step by step, use `start`.
        """
        return self._run_head("logits", observations, hidden_states)

    def probabilities(self, observations: Any, hidden_states: ArrayLike | None = None) -> np.ndarray:
        """Return the (..., actions) probabilities of discrete actions. The inputs are as for `logits`."""
        return softmax(self.logits(observations, hidden_states), axis=-1)

    def actions(
        self, observations: Any, hidden_states: ArrayLike | None = None, *, generator: np.random.Generator | None = None
    ) -> Any:
        """Return actions as the game takes them: the most likely, or sampled if there is a `generator`.

        The inputs are as for `logits`. For continuous actions, those are the means and then the log standard deviations
        behind these.
        """
        return self._game_actions(self.logits(observations, hidden_states), generator)

    def _game_actions(self, outputs: np.ndarray, generator: np.random.Generator | None) -> Any:
        """Turn (..., outputs) into the game's actions. A single choice is a scalar, since games use it as a key."""
        rows = outputs.reshape(-1, outputs.shape[-1])
        generators = None
        if generator and not self.card.is_greedy:  # action values can't be sampled from
            generators = [generator] * len(rows)
        chosen = self.select(rows, generators)
        actions = ActionSpace(self.card.action_count, self.card.action_bounds).to_game_actions(chosen)
        return actions.reshape((*outputs.shape[:-1], *actions.shape[1:]))[()]

    def choose(self, observations: np.ndarray, generators: list[np.random.Generator] | None) -> np.ndarray:
        """Return N observations' actions, as a `VectorEnv` takes them: sampled with a generator each, or greedy."""
        return self.select(self.logits(observations), generators)

    def select(self, outputs: np.ndarray, generators: list[np.random.Generator] | None) -> np.ndarray:
        """Turn what `logits` gave into actions for a `VectorEnv`: sampled with a generator for each row, or greedy."""
        if self.card.action_bounds:
            return self._select_continuous(outputs, generators)
        if generators:
            return sample_actions(outputs, generators)
        return outputs.argmax(axis=-1)

    def _select_continuous(self, outputs: np.ndarray, generators: list[np.random.Generator] | None) -> np.ndarray:
        actions, log_std = np.split(outputs, 2, axis=-1)
        if generators:
            noise = [generator.standard_normal(actions.shape[1]) for generator in generators]
            actions = actions + np.exp(log_std) * noise

        network = self.card.network or {}
        if network.get("kind") == "SacNetwork":  # whose action is the tanh of its Gaussian
            return np.tanh(actions)
        return actions

    def values(self, observations: Any, hidden_states: ArrayLike | None = None) -> np.ndarray:
        """Return the critic's (...) estimates of the discounted return. The inputs are as for `logits`."""
        if self.card.layout:
            raise BadInput("An imported checkpoint keeps only its actor, so it has no values.")
        return self._run_head("values", observations, hidden_states)

    def start(self, worlds: int = 1) -> "Acting":
        """Start playing so many worlds side by side, each with an empty memory."""
        memory = np.zeros((worlds, self.card.memory), np.float32) if self.card.memory else None
        return Acting(self, memory)

    def _run_head(self, head: str, observations: Any, hidden_states: ArrayLike | None) -> np.ndarray:
        """Return the `logits` or the `values`, with the leading axes that the observations have."""
        inputs = self._actor_inputs(observations, hidden_states)
        if self.card.memory and len(inputs.observations):
            outputs = self._run_in_order(head, inputs)
        else:
            outputs, _ = self._run(head, inputs.observations, inputs.labels, None)
        return outputs.reshape((*inputs.leading_shape, *outputs.shape[1:]))

    def _run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        """Run the actor, and refuse what a faulty encoder makes of it, since NaN logits would pass for action 0."""
        outputs, memory = self._actor.run(head, observations, labels, memory)
        if self.card.encoder != NO_ENCODER and np.isnan(outputs).any():
            field = self.card.encoder_field
            raise BadInput(f"{field} gives NaN or infinite features for an observation. Fix it.", field=field)
        return outputs, memory

    def _run_in_order(self, head: str, inputs: _ActorInputs) -> np.ndarray:
        """Run a policy with memory one step at a time, along the caller's first axis."""
        step_count = inputs.leading_shape[0] if inputs.leading_shape else 1
        memory = None
        outputs_by_step = []
        for observations in np.split(inputs.observations, step_count):
            outputs, memory = self._run(head, observations, None, memory)
            outputs_by_step.append(outputs)
        return np.concatenate(outputs_by_step)

    def _actor_inputs(self, observations: Any, hidden_states: ArrayLike | None) -> _ActorInputs:
        """Check a caller's inputs, and return them as rows, with the second input that this policy's arm has."""
        card = self.card
        reader = self._reader or ObservationReader(card.observation_size, card.frame_shape)
        rows, leading_shape = reader.read(observations, "observations")

        labels = None
        if card.label_width and card.reads_labels:
            labels = self._label_rows(hidden_states, card.label_width, leading_shape)
        elif card.label_width and card.second_input is SecondInput.ZEROS:
            labels = np.zeros((len(rows), card.label_width), np.float32)
        elif self._teacher:
            labels = self._teacher.probabilities(rows)

        # This comes last, since the teacher may see the private columns.
        rows[:, card.observation_size - card.private_columns :] = 0
        return _ActorInputs(rows, labels, leading_shape)

    def _label_rows(self, hidden_states: ArrayLike | None, width: int, leading_shape: tuple[int, ...]) -> np.ndarray:
        """Return a caller's hidden states as (N, width) rows, and refuse them unless each observation has one."""
        card = self.card
        if hidden_states is None:
            model = card.labeller.name if card.labeller else "the model that it was trained with"
            raise BadInput(
                f"The {card.player} policy reads hidden states. Pass hidden_states, from {model}.",
                field="hidden_states",
            )

        labels, labels_shape = as_rows(hidden_states, width, "hidden_states")
        if labels_shape != leading_shape:
            raise BadInput(
                f"There are {leading_shape} observations but {labels_shape} hidden states. Pass one for each.",
                field="hidden_states",
            )
        return labels


@dataclass
class Acting:
    """An `Acting` is a policy in play, which keeps each world's memory from one step to the next."""

    _policy: Policy
    _memory: np.ndarray | None  # (worlds, units), or None for a policy that has none

    def logits(self, observations: Any, hidden_states: ArrayLike | None = None) -> np.ndarray:
        """Take one step, with an observation for each world, and return the (worlds, actions) logits."""
        return self._step(self._policy._actor_inputs(observations, hidden_states))

    def actions(
        self, observations: Any, hidden_states: ArrayLike | None = None, *, generator: np.random.Generator | None = None
    ) -> Any:
        """Take one step, and return the actions as `Policy.actions` does. A single world may leave out its axis."""
        inputs = self._policy._actor_inputs(observations, hidden_states)
        logits = self._step(inputs)
        return self._policy._game_actions(logits.reshape(*inputs.leading_shape, logits.shape[-1]), generator)

    def _step(self, inputs: _ActorInputs) -> np.ndarray:
        if self._memory is not None and len(inputs.observations) != len(self._memory):
            raise BadInput(f"Pass one observation for each of the {len(self._memory)} worlds.", field="observations")
        logits, self._memory = self._policy._run("logits", inputs.observations, inputs.labels, self._memory)
        return logits

    def forget(self, worlds: np.ndarray | int) -> None:
        """Clear the memory of these worlds, by number or by mask. Call it when they start new episodes."""
        if self._memory is not None:
            self._memory[worlds] = 0
