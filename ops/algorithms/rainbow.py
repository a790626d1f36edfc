"""Rainbow (Hessel et al., 2018) is deep Q-learning on frames, with six extensions.

Here they are in the order of the paper's section "The Integrated Agent":

- Its values are *distributions* Z over a fixed support of returns, the atoms: see `project_distribution`.
- Its targets are *multi-step* returns: see `MultiStep`.
- It is *double*, and its replay is *prioritised* by each transition's loss: see `RainbowUpdate`.
- Its network is *duelling*, and explores with *noisy* layers: that is `RainbowNetwork`.

`RainbowTrainer` is the loop that plays, remembers, and learns from what it replays. The CLIP study uses it. A *world*
is one of the N copies of the game that it plays side by side, and a world's index is its *slot*.
"""

import functools
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.loop import CurvePoint
from ops.algorithms.replay import PrioritisedReplayBuffer, Transition
from ops.algorithms.settings import RainbowSettings, UpdateSettings
from ops.algorithms.train_state import Diverged, TrainState, as_arrays, from_arrays, gradient_step
from ops.algorithms.training import Trainable
from ops.envs.vector import VectorStep
from ops.policies.flax_network import Params
from ops.policies.frame_networks import RainbowNetwork
from ops.randomness import generator_for, key_for


def project_distribution(
    probabilities: jax.Array, returns: jax.Array, discounts: jax.Array, support: jax.Array
) -> jax.Array:
    """Return the (N, atoms) distribution of `returns + discounts * Z`, on the same (atoms,) support as Z.

    Z has (N, atoms) `probabilities`, and `returns` and `discounts` are (N,). An atom seldom lands on another, so its
    mass is shared by the two atoms around it.
    """
    moved_atoms = (returns[:, None] + discounts[:, None] * support).clip(support[0], support[-1])
    distances = jnp.abs(moved_atoms[:, :, None] - support)  # (N, moved atom, atom)
    spacing = support[1] - support[0]
    shares = jnp.maximum(1 - distances / spacing, 0)
    return jnp.einsum("nj,nji->ni", probabilities, shares)


class _WaitingStep(NamedTuple):
    """A `_WaitingStep` has been played, but the later rewards of its return are still to come."""

    observation: bytes  # compressed
    action: int
    reward: float


class MultiStep:
    """`MultiStep` joins each world's steps into transitions that span `steps` of them, or fewer at an episode's end.

    Frames are kept compressed: 100,000 stacks of four would otherwise take 8 GB.
    """

    def __init__(self, steps: int, gamma: float, observations: np.ndarray) -> None:
        """Prepare for observations like these (N, ...) uint8 ones."""
        self._steps = steps
        self._gamma = gamma
        self._frame_shape = observations.shape[1:]
        self._waiting_by_slot: list[deque[_WaitingStep]] = [deque() for _ in observations]

    def push(self, observations: np.ndarray, actions: np.ndarray, stepped: VectorStep) -> Transition:
        """Add one step of every world, and return the transitions that it completes, with compressed frames."""
        completed = []
        for slot, waiting in enumerate(self._waiting_by_slot):
            waiting.append(_WaitingStep(_compress(observations[slot]), actions[slot], float(stepped.rewards[slot])))
            next_observation = _compress(stepped.observations[slot])

            while waiting and (stepped.ended[slot] or len(waiting) == self._steps):
                rewards = sum(self._gamma**delay * step.reward for delay, step in enumerate(waiting))
                discount = 0.0 if stepped.terminated[slot] else self._gamma ** len(waiting)
                first = waiting.popleft()
                completed.append(Transition(first.observation, first.action, rewards, discount, next_observation))
        return as_columns(completed)

    def decompressed(self, batch: Transition) -> Transition:
        """Return a batch of `push`'s transitions with its frames as (N, ...) uint8 arrays."""
        return batch._replace(
            observations=self._decompress(batch.observations),
            next_observations=self._decompress(batch.next_observations),
        )

    def _decompress(self, compressed_frames: np.ndarray) -> np.ndarray:
        pixels = b"".join(map(zlib.decompress, compressed_frames))
        return np.frombuffer(pixels, np.uint8).reshape(-1, *self._frame_shape)


def _compress(frame: np.ndarray) -> bytes:
    return zlib.compress(frame.tobytes(), level=1)


def as_columns(rows: Sequence[Transition]) -> Transition:
    """Turn single transitions, whose frames are compressed, into one `Transition` of (rows,) arrays."""
    return Transition(
        observations=np.array([row.observations for row in rows], object),
        actions=np.array([row.actions for row in rows], np.int32),
        rewards=np.array([row.rewards for row in rows], np.float32),
        discounts=np.array([row.discounts for row in rows], np.float32),
        next_observations=np.array([row.next_observations for row in rows], object),
    )


class _LossInputs(NamedTuple):
    """`_LossInputs` holds all that one gradient step needs beside the weights that it trains."""

    target_params: Params
    batch: Transition
    importance_weights: np.ndarray  # (N,)
    noise_key: Any


@dataclass(frozen=True)
class RainbowUpdate:
    """A `RainbowUpdate` is Rainbow's loss and optimiser."""

    network: RainbowNetwork
    learning_rate: float

    @property
    def optimiser(self) -> optax.GradientTransformation:
        """The optimiser is Adam with the paper's epsilon, on clipped gradients."""
        return optax.chain(optax.clip_by_global_norm(10), optax.adam(self.learning_rate, eps=1.5e-4))

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array) -> TrainState:
        """Return an untrained state, for observations like these."""
        params = self.network.init(key, observations)["params"]
        return TrainState(params, self.optimiser.init(params))

    @functools.partial(jax.jit, static_argnums=0)
    def run_with_noise(self, params: Params, observations: jax.Array, key: jax.Array) -> Any:
        """Run the network with noise from `key`, and return its `Outputs`.

        Their `logits` are the (N, actions) Q-values, and their `extra` is Z's (N, actions, atoms) log-probabilities.
        """
        return self.network.apply({"params": params}, observations, rngs={"noise": key})

    def losses(self, params: Params, target: Params, batch: Transition, key: jax.Array) -> jax.Array:
        """Return the (N,) cross-entropies of each action's Z against its projected multi-step target."""
        choice_key, target_key, online_key = jax.random.split(key, 3)
        rows = jnp.arange(len(batch.actions))

        # The online network chooses, and the target values its choice.
        best_actions = self.run_with_noise(params, batch.next_observations, choice_key).logits.argmax(axis=1)
        next_log_probs = self.run_with_noise(target, batch.next_observations, target_key).extra[rows, best_actions]
        wanted = project_distribution(jnp.exp(next_log_probs), batch.rewards, batch.discounts, self.network.support())

        log_probs = self.run_with_noise(params, batch.observations, online_key).extra[rows, batch.actions]
        return -(wanted * log_probs).sum(axis=1)

    def loss(self, params: Params, inputs: _LossInputs) -> tuple[jax.Array, jax.Array]:
        """Return the weighted mean loss, and the (N,) losses that become the transitions' priorities."""
        losses = self.losses(params, inputs.target_params, inputs.batch, inputs.noise_key)
        return (inputs.importance_weights * losses).mean(), losses


class RainbowTrainer(Trainable):
    """A `RainbowTrainer` acts greedily on noisy Q-values, and takes gradient steps between the steps that it plays."""

    def __init__(
        self,
        worlds: HostEnvs,
        network: RainbowNetwork,
        settings: UpdateSettings,
        rainbow: RainbowSettings,
        seed: int,
        clips_rewards: bool = False,
    ) -> None:
        """With `clips_rewards`, learn from each reward's sign. The curve shows the game's returns either way."""
        self.worlds = worlds
        self.network = network
        self.settings = settings
        self._rainbow = rainbow
        self._seed = seed
        self._clips_rewards = clips_rewards

        self.curve = []
        self._update = RainbowUpdate(network, rainbow.learning_rate)
        self.train_state = self._update.start(key_for("rainbow weights", seed), worlds.observations)
        self._target_params = self.train_state.params
        self._running_returns = np.zeros(settings.num_envs)  # of the episodes in progress
        self._multi_step = MultiStep(rainbow.multi_step, settings.gamma, worlds.observations)
        self._replay = PrioritisedReplayBuffer(rainbow.capacity, as_columns([]), rainbow.priority_exponent)

    @property
    def _steps_played(self) -> int:
        return len(self.worlds.history) * len(self.worlds.slots)

    def train_once(self) -> None:
        """Play a rollout, with the gradient steps that come due after each of its steps."""
        episode_returns: list[float] = []
        losses: list[float] = []
        for _ in range(self.settings.rollout_steps):
            first_gradient_step = self._gradient_steps_by(self._steps_played)
            observations = self.worlds.observations
            actions = self._act(observations)
            episode_returns += self._remember(observations, actions, self.worlds.step(actions))

            if len(self._replay) >= self._rainbow.batch_size:
                for number in range(first_gradient_step, self._gradient_steps_by(self._steps_played)):
                    losses.append(self._learn(number))

        if not np.isfinite(losses).all():
            raise Diverged("Rainbow's loss is not finite. Lower its rate.", field="clip.rainbow.learning_rate")
        self.curve.append(
            {
                "step": (self.updates_done + 1) * self.settings.steps_per_update,
                "episodes": len(episode_returns),
                "episode_return": float(np.mean(episode_returns)) if episode_returns else None,
                "value_loss": float(np.mean(losses)) if losses else None,
            }
        )

    def _gradient_steps_by(self, steps_played: int) -> int:
        """Return how many gradient steps are due once so many environment steps have been played."""
        return max(steps_played - self._rainbow.warm_up, 0) // self._rainbow.replay_period

    def _act(self, observations: np.ndarray) -> np.ndarray:
        key = key_for("rainbow acting", self._seed, self._steps_played)
        q_values = self._update.run_with_noise(self.train_state.params, observations, key).logits
        return np.asarray(q_values).argmax(axis=1).astype(np.int32)

    def _remember(self, observations: np.ndarray, actions: np.ndarray, stepped: VectorStep) -> list[float]:
        """Add one step of every world to the replay buffer, and return the returns of the episodes that it ended."""
        learned_from = stepped._replace(rewards=np.sign(stepped.rewards)) if self._clips_rewards else stepped
        self._replay.add(self._multi_step.push(observations, actions, learned_from))

        returns = self._running_returns + stepped.rewards
        self._running_returns = np.where(stepped.ended, 0, returns)
        return returns[stepped.ended].tolist()

    def _learn(self, number: int) -> float:
        """Take the gradient step with this number, and return its mean loss."""
        if number % self._rainbow.target_period == 0:
            self._target_params = self.train_state.params

        # The importance exponent rises in a straight line, to reach 1 at the run's end.
        last_number = self._gradient_steps_by(self.settings.total_steps)
        importance = float(np.interp(number, [0, last_number], [self._rainbow.importance_exponent, 1]))
        generator = generator_for("rainbow replay", self._seed, number)
        rows, importance_weights = self._replay.sample(self._rainbow.batch_size, generator, importance)

        batch = self._multi_step.decompressed(self._replay[rows])
        noise_key = key_for("rainbow noise", self._seed, number)
        inputs = _LossInputs(self._target_params, batch, importance_weights, noise_key)
        self.train_state, losses = gradient_step(self._update, self.train_state, inputs)
        self._replay.prioritise(rows, np.nan_to_num(np.asarray(losses)))
        return float(np.mean(losses))

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the networks' state, the priorities and every action. Playing the actions again gives the rest."""
        arrays = as_arrays((self.train_state, self._target_params))
        arrays["priorities"] = self._replay.priorities
        arrays["highest"] = np.array(self._replay.highest_priority)
        arrays["actions"] = np.array(self.worlds.history)
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        """Restore the networks, and play the saved actions again to restore the worlds and the replay buffer."""
        self.train_state, self._target_params = from_arrays((self.train_state, self._target_params), arrays)
        self.curve = curve
        for observations, actions, stepped in self.worlds.replay(arrays["actions"]):
            self._remember(observations, actions, stepped)
        self._replay.priorities = np.array(arrays["priorities"])
        self._replay.highest_priority = arrays["highest"].item()
