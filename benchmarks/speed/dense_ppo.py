"""The baseline for PPO is the usual script for Craftax: dense observations and optimistic resets, compiled whole.

It shares no code with Craftline's PPO. In shapes, T is the rollout's steps, N its worlds, and B a minibatch's steps.
"""

import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.speed.plain_game import plain_game
from ops.algorithms.ppo.settings import PpoSettings


class Network(nn.Module):
    """The network is an actor and a critic, which are separate towers of tanh layers."""

    actions: int
    width: int
    depth: int

    @nn.compact
    def __call__(self, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log-probabilities (N, actions) and the values (N,) of observations (N, size)."""

        def tower(outputs: int, output_scale: float) -> jax.Array:
            features = observations
            for _ in range(self.depth):
                features = nn.tanh(nn.Dense(self.width, kernel_init=nn.initializers.orthogonal(2**0.5))(features))
            return nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(output_scale))(features)

        log_probs = jax.nn.log_softmax(tower(self.actions, 0.01))
        values = tower(1, 1.0)[:, 0]
        return log_probs, values


class _Learner(NamedTuple):
    params: Any
    optimiser_state: Any


class _Worlds(NamedTuple):
    observations: jax.Array  # (N, size)
    states: Any
    returns: jax.Array  # (N,), of each world's episode so far


class DensePpoState(NamedTuple):
    """A `DensePpoState` is all that one update hands to the next."""

    learner: _Learner
    worlds: _Worlds
    key: jax.Array


class _Transition(NamedTuple):
    """Each field starts with the axis N for one step, with (T, N) for a rollout, and with B for a minibatch."""

    observation: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    done: jax.Array
    episode_return: jax.Array  # with this step's reward


class DensePpo:
    """`DensePpo` trains an agent on a Craftax game, with one compiled call for each rollout and its update."""

    def __init__(self, game: str, settings: PpoSettings) -> None:
        self.game = plain_game(game)
        self.settings = settings
        self.network = Network(self.game.num_actions, settings.width, settings.depth)

        gradient_steps = settings.updates * settings.epochs * settings.minibatches
        learning_rate = optax.linear_schedule(settings.learning_rate, 0, gradient_steps)
        self.optimiser = optax.chain(
            optax.clip_by_global_norm(settings.max_grad_norm), optax.adam(learning_rate, eps=1e-5)
        )

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, seed: int) -> DensePpoState:
        """Return new weights and new worlds."""
        world_key, weight_key, key = jax.random.split(jax.random.PRNGKey(seed), 3)
        observations, states = self._new_worlds(world_key, self.settings.num_envs)
        worlds = _Worlds(observations, states, returns=jnp.zeros(self.settings.num_envs))
        params = self.network.init(weight_key, observations)

        state = DensePpoState(_Learner(params, self.optimiser.init(params)), worlds, key)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state)  # weak types would compile twice

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def train_once(self, state: DensePpoState) -> tuple[DensePpoState, tuple[jax.Array, jax.Array]]:
        """Play one rollout and learn from it. Also return how many episodes ended, and the sum of their returns."""
        key, play_key, order_key = jax.random.split(state.key, 3)
        play_step = functools.partial(self._play_step, state.learner.params)
        worlds, rollout = jax.lax.scan(play_step, state.worlds, jax.random.split(play_key, self.settings.rollout_steps))

        _, last_values = self.network.apply(state.learner.params, worlds.observations)
        advantages = self._advantages(rollout, last_values)
        learner = self._learn(state.learner, rollout, advantages, order_key)

        episodes_ended = rollout.done.sum()
        total_return = jnp.where(rollout.done, rollout.episode_return, 0).sum()
        return DensePpoState(learner, worlds, key), (episodes_ended, total_return)

    def _new_worlds(self, key: jax.Array, count: int) -> tuple[jax.Array, Any]:
        """Return the observations and the states of `count` new worlds."""
        return jax.vmap(self.game.reset)(jax.random.split(key, count))

    def _play_step(self, params: Any, worlds: _Worlds, key: jax.Array) -> tuple[_Worlds, _Transition]:
        action_key, step_key, reset_key = jax.random.split(key, 3)
        log_probs, values = self.network.apply(params, worlds.observations)
        actions = jax.random.categorical(action_key, log_probs)

        step_keys = jax.random.split(step_key, len(actions))
        observations, states, rewards, done, _ = jax.vmap(self.game.step)(step_keys, worlds.states, actions)
        observations, states = self._reset_where(done, (observations, states), reset_key)

        action_log_probs = log_probs[jnp.arange(len(actions)), actions]
        returns = worlds.returns + rewards
        transition = _Transition(worlds.observations, actions, action_log_probs, values, rewards, done, returns)
        return _Worlds(observations, states, jnp.where(done, 0, returns)), transition

    def _reset_where(self, done: jax.Array, stepped: tuple[jax.Array, Any], key: jax.Array) -> tuple[jax.Array, Any]:
        """Reset optimistically: make a few new worlds at every step, and share them among the worlds that are done."""
        spare_count = math.ceil(len(done) / self.settings.reset_ratio)
        spare_for_world = (jnp.cumsum(done) - 1) % spare_count

        def choose(spares: jax.Array, current: jax.Array) -> jax.Array:
            return jax.vmap(jnp.where)(done, spares[spare_for_world], current)

        return jax.tree.map(choose, self._new_worlds(key, spare_count), stepped)

    def _advantages(self, rollout: _Transition, last_values: jax.Array) -> jax.Array:
        """Return GAE's advantages (T, N). `last_values` (N,) are those of the observations after the rollout."""

        def step_back(later: tuple[jax.Array, jax.Array], transition: _Transition) -> tuple[Any, jax.Array]:
            next_advantage, next_value = later
            discount = jnp.where(transition.done, 0.0, self.settings.gamma)
            future = next_value + self.settings.gae_lambda * next_advantage
            advantage = transition.reward + discount * future - transition.value
            return (advantage, transition.value), advantage

        _, advantages = jax.lax.scan(step_back, (jnp.zeros_like(last_values), last_values), rollout, reverse=True)
        return advantages

    def _learn(self, learner: _Learner, rollout: _Transition, advantages: jax.Array, key: jax.Array) -> _Learner:
        """Take a gradient step on each minibatch of each epoch."""
        samples = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (rollout, advantages))

        def gradient_step(learner: _Learner, rows: jax.Array) -> tuple[_Learner, None]:
            minibatch, minibatch_advantages = jax.tree.map(lambda leaf: leaf[rows], samples)
            gradients = jax.grad(self._loss)(learner.params, minibatch, minibatch_advantages)
            updates, optimiser_state = self.optimiser.update(gradients, learner.optimiser_state)
            return _Learner(optax.apply_updates(learner.params, updates), optimiser_state), None

        epoch_keys = jax.random.split(key, self.settings.epochs)
        orders = [jax.random.permutation(epoch_key, advantages.size) for epoch_key in epoch_keys]
        rows_by_minibatch = jnp.stack(orders).reshape(self.settings.epochs * self.settings.minibatches, -1)
        learner, _ = jax.lax.scan(gradient_step, learner, rows_by_minibatch)
        return learner

    def _loss(self, params: Any, minibatch: _Transition, advantages: jax.Array) -> jax.Array:
        clip = self.settings.clip
        log_probs, values = self.network.apply(params, minibatch.observation)

        targets = minibatch.value + advantages
        clipped_values = minibatch.value + (values - minibatch.value).clip(-clip, clip)
        value_loss = jnp.maximum((values - targets) ** 2, (clipped_values - targets) ** 2).mean() / 2

        ratio = jnp.exp(log_probs[jnp.arange(len(values)), minibatch.action] - minibatch.log_prob)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        surrogate = jnp.minimum(ratio * advantages, ratio.clip(1 - clip, 1 + clip) * advantages).mean()

        entropy = -(jnp.exp(log_probs) * log_probs).sum(axis=1).mean()
        return self.settings.value_weight * value_loss - surrogate - self.settings.entropy_weight * entropy
