"""The usual PPO for Craftax: dense observations and optimistic resets, compiled whole. It shares no code with ours."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.speed.plain_game import plain_game
from ops.algorithms.ppo.settings import PpoSettings


class Network(nn.Module):
    actions: int
    width: int
    depth: int

    @nn.compact
    def __call__(self, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
        def tower(outputs: int, scale: float) -> jax.Array:
            x = observations
            for _ in range(self.depth):
                x = nn.tanh(nn.Dense(self.width, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
            return nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(scale))(x)

        return jax.nn.log_softmax(tower(self.actions, 0.01)), tower(1, 1.0)[:, 0]


class Step(NamedTuple):
    observation: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    done: jax.Array
    episode_return: jax.Array


class DensePpo:
    def __init__(self, game: str, settings: PpoSettings) -> None:
        self.game, self.s = plain_game(game), settings
        self.network = Network(self.game.num_actions, settings.width, settings.depth)
        rate = optax.linear_schedule(
            settings.learning_rate, 0, settings.updates * settings.epochs * settings.minibatches
        )
        self.optimiser = optax.chain(optax.clip_by_global_norm(settings.max_grad_norm), optax.adam(rate, eps=1e-5))

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, seed: int) -> Any:
        world_key, weight_key, key = jax.random.split(jax.random.PRNGKey(seed), 3)
        worlds = self._reset(world_key, self.s.num_envs)
        params = self.network.init(weight_key, worlds[0])
        state = params, self.optimiser.init(params), worlds, jnp.zeros(self.s.num_envs), key
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state)  # weak types would compile twice

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def train_once(self, state: Any) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        """Also returns how many episodes ended, and the sum of their returns."""
        params, moments, worlds, returns, key = state
        key, play_key, order_key = jax.random.split(key, 3)
        play = functools.partial(self._play, params)
        (worlds, returns), steps = jax.lax.scan(
            play, (worlds, returns), jax.random.split(play_key, self.s.rollout_steps)
        )
        advantages = self._advantages(steps, self.network.apply(params, worlds[0])[1])
        flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (steps, advantages))

        def apply_gradients(train_state: Any, rows: jax.Array) -> tuple[Any, None]:
            gradients = jax.grad(self._loss)(train_state[0], *jax.tree.map(lambda leaf: leaf[rows], flat))
            changes, moments = self.optimiser.update(gradients, train_state[1])
            return (optax.apply_updates(train_state[0], changes), moments), None

        orders = [jax.random.permutation(k, advantages.size) for k in jax.random.split(order_key, self.s.epochs)]
        minibatches = jnp.stack(orders).reshape(self.s.epochs * self.s.minibatches, -1)
        (params, moments), _ = jax.lax.scan(apply_gradients, (params, moments), minibatches)
        return (params, moments, worlds, returns, key), (steps.done.sum(), (steps.episode_return * steps.done).sum())

    def _reset(self, key: jax.Array, count: int) -> Any:
        return jax.vmap(self.game.reset)(jax.random.split(key, count))

    def _play(self, params: Any, carry: Any, key: jax.Array) -> tuple[Any, Step]:
        (observations, states), returns = carry
        action_key, step_key, reset_key = jax.random.split(key, 3)
        log_probs, values = self.network.apply(params, observations)
        actions = jax.random.categorical(action_key, log_probs)
        *worlds, rewards, done, _ = jax.vmap(self.game.step)(jax.random.split(step_key, len(actions)), states, actions)
        count = -(-len(actions) // self.s.reset_ratio)
        spare = (jnp.cumsum(done) - 1) % count
        worlds = jax.tree.map(
            lambda new, old: jax.vmap(jnp.where)(done, new[spare], old), self._reset(reset_key, count), tuple(worlds)
        )
        chosen = log_probs[jnp.arange(len(actions)), actions]
        step = Step(observations, actions, chosen, values, rewards, done, returns + rewards)
        return (worlds, jnp.where(done, 0, step.episode_return)), step

    def _advantages(self, steps: Step, last_values: jax.Array) -> jax.Array:
        def earlier(later: Any, step: Step) -> tuple[Any, jax.Array]:
            advantage, value = later
            discount = self.s.gamma * ~step.done
            advantage = step.reward + discount * (value + self.s.gae_lambda * advantage) - step.value
            return (advantage, step.value), advantage

        return jax.lax.scan(earlier, (jnp.zeros_like(last_values), last_values), steps, reverse=True)[1]

    def _loss(self, params: Any, steps: Step, advantages: jax.Array) -> jax.Array:
        log_probs, values = self.network.apply(params, steps.observation)
        targets, clip = steps.value + advantages, self.s.clip
        held = steps.value + (values - steps.value).clip(-clip, clip)
        value_loss = jnp.maximum((values - targets) ** 2, (held - targets) ** 2).mean() / 2
        ratio = jnp.exp(log_probs[jnp.arange(len(values)), steps.action] - steps.log_prob)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - clip, 1 + clip) * advantages).mean()
        entropy = -(jnp.exp(log_probs) * log_probs).sum(axis=1).mean()
        return self.s.value_weight * value_loss - gain - self.s.entropy_weight * entropy
