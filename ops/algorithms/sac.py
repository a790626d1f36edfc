"""Soft actor-critic (Haarnoja et al., 2018) learns continuous actions from a replay buffer, with a learned temperature.

`SacUpdate` is the gradient step of the paper's Algorithm 1, and `SacTrainer` is the loop around it. In one step:

1. both critics Q regress on r + gamma * (Q'(s', a') - alpha * log pi(a' | s')), where Q' is the lower target critic;
2. the actor pi raises Q(s, a) - alpha * log pi(a | s), where Q is the lower critic;
3. the temperature alpha, which is what entropy is worth, moves so as to hold the actor's entropy at a target;
4. the target critics move a share tau of the way to the critics.

The preferences study uses it. *Worlds* are the copies of the game that are played side by side. The *rewarder* gives
the reward to train on, which is the game's own or a learned one.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.loop import CurvePoint
from ops.algorithms.replay import ReplayBuffer, Transition
from ops.algorithms.rewards import GameReward
from ops.algorithms.settings import SacSettings, UpdateSettings
from ops.algorithms.train_state import Diverged, as_arrays, from_arrays
from ops.algorithms.training import Trainable
from ops.envs.vector import VectorStep
from ops.policies.flax_network import Params
from ops.policies.loading import Reward
from ops.policies.vector_networks import SacNetwork
from ops.randomness import generator_for, key_for


class SacState(NamedTuple):
    """A `SacState` holds all that a gradient step of SAC changes."""

    params: Params  # of the actor, the two critics and the observations' normaliser
    targets: Params  # of the two target critics
    log_temperature: jax.Array
    critic_optimiser: optax.OptState
    actor_optimiser: optax.OptState  # which has the temperature too


class SacMetrics(NamedTuple):
    """`SacMetrics` holds the scalars that go into the learning curve, under these names."""

    value_loss: jax.Array
    entropy: jax.Array
    temperature: jax.Array


def _critics_of(params: Params) -> Params:
    return {name: params[name] for name in ("first_critic", "second_critic")}


@dataclass(frozen=True)
class SacUpdate:
    """A `SacUpdate` takes SAC's gradient steps on batches of transitions."""

    network: SacNetwork
    settings: SacSettings

    @property
    def optimiser(self) -> optax.GradientTransformation:
        """The critics and the actor use the same Adam, each with a separate state."""
        return optax.adam(self.settings.learning_rate)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array) -> SacState:
        """Return an untrained state, for observations like these (N, size) ones."""
        params = self.network.init(key, observations)["params"]
        log_temperature = jnp.float32(math.log(self.settings.temperature))
        critics = _critics_of(params)
        return SacState(
            params=params,
            targets=critics,
            log_temperature=log_temperature,
            critic_optimiser=self.optimiser.init(critics),
            actor_optimiser=self.optimiser.init((params["actor"], log_temperature)),
        )

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def sample(self, params: Params, observations: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Draw (N, action_count) actions from -1 to 1, and return them with their (N,) log-densities.

        An action is the tanh of a Gaussian draw, so its density is the Gaussian's, divided by the slope of tanh.
        """
        gaussian: Any = self.network.apply({"params": params}, observations, method="act")
        draws = self.network.distribution.sample(key, gaussian)
        log_slopes = 2 * (math.log(2) - draws - jax.nn.softplus(-2 * draws))  # log(1 - tanh²), without overflow
        return jnp.tanh(draws), self.network.distribution.log_prob(gaussian, draws) - log_slopes.sum(axis=-1)

    def target_values(self, state: SacState, batch: Transition, key: jax.Array) -> jax.Array:
        """Return the (N,) soft Bellman targets on which the critics regress."""
        next_actions, log_probs = self.sample(state.params, batch.next_observations, key)
        target_params = state.params | state.targets
        next_q_values = jnp.minimum(*self._q_values(target_params, batch.next_observations, next_actions))
        next_soft_values = next_q_values - jnp.exp(state.log_temperature) * log_probs
        return batch.rewards + batch.discounts * next_soft_values

    @functools.partial(jax.jit, static_argnums=0)
    def take_steps(self, state: SacState, batches: Transition, key: jax.Array) -> tuple[SacState, SacMetrics]:
        """Take a gradient step on each of (steps, N, ...) batches, and return the new state and the mean metrics."""
        keys = jax.random.split(key, (len(batches.rewards), 2))
        state, metrics = jax.lax.scan(self._step, state, (batches, keys))
        return state, jax.tree.map(jnp.mean, metrics)

    def _step(self, state: SacState, batch_and_keys: tuple[Transition, jax.Array]) -> tuple[SacState, SacMetrics]:
        batch, (target_key, actor_key) = batch_and_keys
        state, value_loss = self._train_critics(state, batch, target_key)
        state, entropy = self._train_actor_and_temperature(state, batch, actor_key)
        targets = optax.incremental_update(_critics_of(state.params), state.targets, self.settings.tau)
        return state._replace(targets=targets), SacMetrics(value_loss, entropy, jnp.exp(state.log_temperature))

    def _train_critics(self, state: SacState, batch: Transition, key: jax.Array) -> tuple[SacState, jax.Array]:
        """Take the critics' gradient step, and return the new state and their loss."""
        wanted = self.target_values(state, batch, key)

        def loss(critics: Params) -> jax.Array:
            first, second = self._q_values(state.params | critics, batch.observations, batch.actions)
            return 0.5 * ((first - wanted) ** 2 + (second - wanted) ** 2).mean()

        critics = _critics_of(state.params)
        value_loss, gradients = jax.value_and_grad(loss)(critics)
        changes, optimiser_state = self.optimiser.update(gradients, state.critic_optimiser)
        critics = optax.apply_updates(critics, changes)
        return state._replace(params=state.params | critics, critic_optimiser=optimiser_state), value_loss

    def _train_actor_and_temperature(
        self, state: SacState, batch: Transition, key: jax.Array
    ) -> tuple[SacState, jax.Array]:
        """Take one gradient step for both, and return the new state and the actor's entropy."""

        def loss(trained: tuple[Params, jax.Array]) -> tuple[jax.Array, jax.Array]:
            actor, log_temperature = trained
            actions, log_probs = self.sample(state.params | {"actor": actor}, batch.observations, key)
            q_values = jnp.minimum(*self._q_values(state.params, batch.observations, actions))
            entropy = -log_probs.mean()
            # The temperature rises while the entropy is below minus the number of actions.
            temperature_loss = log_temperature * jax.lax.stop_gradient(entropy + self.network.action_count)
            # The actor's terms read the temperature from `state`, so that they give it no gradient.
            return temperature_loss - jnp.exp(state.log_temperature) * entropy - q_values.mean(), entropy

        trained: Any = (state.params["actor"], state.log_temperature)
        gradients, entropy = jax.grad(loss, has_aux=True)(trained)
        changes, optimiser_state = self.optimiser.update(gradients, state.actor_optimiser)
        actor, log_temperature = optax.apply_updates(trained, changes)
        params = state.params | {"actor": actor}
        return state._replace(params=params, log_temperature=log_temperature, actor_optimiser=optimiser_state), entropy

    def _q_values(self, params: Params, observations: jax.Array, actions: jax.Array) -> Any:
        """Return the (N,) values of the first critic, and those of the second."""
        return self.network.apply({"params": params}, observations, actions, method="q_values")


class SacTrainer(Trainable):
    """A `SacTrainer` plays a rollout's steps, and then takes their gradient steps in one compiled loop."""

    def __init__(
        self,
        worlds: HostEnvs,
        network: SacNetwork,
        settings: UpdateSettings,
        sac: SacSettings,
        rewarder: GameReward,
        seed: int,
    ) -> None:
        self.worlds = worlds
        self.network = network
        self.settings = settings
        self._sac = sac
        self._rewarder = rewarder
        self._seed = seed

        self.curve = []
        self._update = SacUpdate(network, sac)
        self.train_state = self._update.start(key_for("sac weights", seed), worlds.observations)
        example = Transition(
            observations=worlds.observations,
            actions=np.zeros((0, network.action_count), np.float32),
            rewards=np.zeros(0, np.float32),
            discounts=np.zeros(0, np.float32),
            next_observations=worlds.observations,
        )
        self.replay = ReplayBuffer(min(sac.capacity, settings.total_steps), example)

    @property
    def _steps_played(self) -> int:
        return self.replay.added

    def train_once(self) -> None:
        """Play a rollout, and learn if the warm-up is over and there is a reward to learn from."""
        steps_before = self._steps_played
        generator = generator_for("sac", self._seed, steps_before)
        self._play_rollout(generator)
        has_rewards = self._score_steps_since(steps_before)

        metrics = None
        if has_rewards and self._steps_played >= self._sac.warm_up:
            metrics = self._learn(steps_before, generator)

        point: CurvePoint = {"step": self._steps_played}
        for name in SacMetrics._fields:
            point[name] = None if metrics is None else float(getattr(metrics, name))
        self.curve.append(point)

    def _play_rollout(self, generator: np.random.Generator) -> None:
        for _ in range(self.settings.rollout_steps):
            observations = self.worlds.observations
            if self._steps_played < self._sac.warm_up:
                actions = self.worlds.envs.actions.sample(generator, len(observations))
            else:
                key = key_for("sac acting", self._seed, self._steps_played)
                sampled, _ = self._update.sample(self.train_state.params, observations, key)
                actions = np.asarray(sampled)
            self._remember(observations, actions, self.worlds.step(actions))

    def _remember(self, observations: np.ndarray, actions: np.ndarray, stepped: VectorStep) -> None:
        discounts = np.where(stepped.terminated, 0.0, self._sac.gamma)
        self.replay.add(Transition(observations, actions, stepped.rewards, discounts, stepped.observations))

    def _score_steps_since(self, steps_before: int) -> bool:
        """Replace the game's rewards for the newest steps with the rewarder's, and say whether it had any."""
        oldest_kept = max(steps_before, self._steps_played - self.replay.capacity)
        rows = np.arange(oldest_kept, self._steps_played) % self.replay.capacity
        newest = self.replay[rows]
        rewards = self._rewarder.score(newest.observations, newest.actions, newest.rewards)
        if rewards is None:
            return False
        self.replay.columns.rewards[rows] = rewards
        return True

    def _learn(self, steps_before: int, generator: np.random.Generator) -> SacMetrics | None:
        """Take the gradient steps that have come due since `steps_before`, and return their metrics, if any."""
        period = self._sac.replay_period
        gradient_steps = self._steps_played // period - steps_before // period
        if gradient_steps == 0:
            return None

        rows = generator.integers(len(self.replay), size=(gradient_steps, self._sac.batch_size))
        batches = self.replay[rows]
        batches = batches._replace(
            rewards=self._rewarder.add_shaping(batches.rewards, batches.observations, batches.actions)
        )
        key = key_for("sac steps", self._seed, steps_before)
        self.train_state, metrics = self._update.take_steps(self.train_state, batches, key)
        if not np.isfinite(metrics).all():
            raise Diverged("SAC's loss is not finite. Lower its rate.", field="preferences.sac.learning_rate")
        return metrics

    def relabel(self, reward: Reward, *, is_first: bool) -> None:
        """Score the whole replay buffer with a newly learned reward, as PEBBLE does (Lee et al., 2021).

        The first time, all but the actor and the normaliser start afresh, since they learned the pre-training reward.
        """
        stored = self.replay[: len(self.replay)]
        stored.rewards[:] = reward(stored.observations, stored.actions)
        if is_first:
            fresh = self._update.start(key_for("sac critics", self._seed), self.worlds.observations)
            self.train_state = fresh._replace(params=self.train_state.params | _critics_of(fresh.params))

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the networks' state, every action and the stored rewards. Playing the actions again gives the rest."""
        arrays = as_arrays(self.train_state)
        arrays["actions"] = np.array(self.worlds.history)
        arrays["rewards"] = self.replay.columns.rewards
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        """Restore the networks, and play the saved actions again to restore the worlds and the replay buffer."""
        self.train_state = from_arrays(self.train_state, arrays)
        self.curve = curve
        for observations, actions, stepped in self.worlds.replay(arrays["actions"]):
            self._remember(observations, actions, stepped)
        self.replay.columns.rewards[:] = arrays["rewards"]
