"""Proximal policy optimisation (Schulman et al., 2017) is written here in the order of the paper's Algorithm 1.

1. A collector runs the policy for T steps in each of N worlds, which gives a `Rollout`.
2. `estimate_advantages` says how much better than expected each step turned out (equation 11).
3. `PpoUpdate` lowers the loss of equation 9 for K epochs, on minibatches of M steps.

`Trainer`, at the end, repeats these. In the settings, T is `rollout_steps`, N is `num_envs`, K is `epochs`, and M is
N * T / `minibatches`. The shapes in this file use the same letters.

This is the only PPO. A variant plugs in as a network, as `HostWorlds`, as an `Auxiliary` loss, as a `Bonus`, as an
`UpdateRule`, or by overriding `Trainer.prepare`.

A *world* is one copy of the game. A *floor* is a level of Craftax's dungeon, or any other milestone that the learning
curve counts. *Host* means in Python, outside compiled code.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from ops.algorithms.loop import CurvePoint
from ops.algorithms.ppo import repeated_frames
from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.train_state import (
    Diverged,
    TrainState,
    apply_gradients,
    as_arrays,
    from_arrays,
    gradient_step,
    mean_metrics,
)
from ops.algorithms.training import Trainable
from ops.envs.environment import Environment
from ops.envs.worlds import StepOutput, WorldBatch, step_and_replace
from ops.policies.flax_network import Network, Outputs, Params, forward
from ops.policies.sparsity import can_narrow, columns_to_train, forward_sparsely, narrow, widen
from ops.randomness import key_for
from resources.errors import BadInput
from resources.jax_runtime import jax_device

Tree = TypeVar("Tree")  # any nest of arrays


# 1. Run the policy for T steps in N worlds.


class Rollout(NamedTuple):
    """A `Rollout` holds T steps of N worlds.

    Its fields are (T, N, ...), unless they say otherwise. One that a variant doesn't use is None.
    """

    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array  # of the actions, under the policy that played them
    values: jax.Array
    rewards: jax.Array
    next_values: jax.Array  # of the observation that the action led to, before any reset
    terminated: jax.Array
    truncated: jax.Array
    memory: Any = None  # (N, units), before the first step
    last_observations: Any = None  # (N, size), after the last step
    bonuses: Any = None  # rewards for exploring
    bonus_values: Any = None  # where the bonus has a value head of its own
    last_bonus_values: Any = None  # (N,)
    targets: Any = None  # of an auxiliary loss

    @property
    def ended(self) -> jax.Array:
        """An episode ends at a step that is terminated or truncated."""
        return self.terminated | self.truncated


class RolloutState(NamedTuple):
    """A `RolloutState` holds what carries over from one step of play to the next, and so between rollouts."""

    worlds: WorldBatch
    returns: jax.Array  # (N,), so far, of the episodes in progress
    memory: Any = None  # (N, units), if the network has any


class EpisodeStats(NamedTuple):
    """`EpisodeStats` sums up the episodes that ended in a step, or in a rollout."""

    episodes: jax.Array
    total_return: jax.Array
    floors: jax.Array  # (floors,): how many of them reached each of the game's floors


class Collected(NamedTuple):
    """`Collected` holds a rollout, with the state from which the next one starts."""

    state: RolloutState
    rollout: Rollout
    stats: EpisodeStats


class _StepRecord(NamedTuple):
    """A `_StepRecord` holds one step of all worlds, as (N, ...) arrays. T of them are stacked into a rollout."""

    rollout: Rollout
    stats: EpisodeStats


@dataclass(frozen=True)
class ScanCollector:
    """A `ScanCollector` plays a JAX environment, with the whole rollout compiled into one `lax.scan`."""

    env: Environment
    network: Network
    steps: int
    reset_ratio: int | None  # None resets on demand

    @functools.partial(jax.jit, static_argnums=0)
    def collect(self, params: Params, start: RolloutState, key: jax.Array) -> Collected:
        """Play one rollout from `start`."""
        step_keys = jax.random.split(key, self.steps)
        state, records = jax.lax.scan(functools.partial(self._play_step, params), start, step_keys)
        return _finish_rollout(self.network, params, start.memory, state, records)

    def _play_step(self, params: Params, state: RolloutState, key: jax.Array) -> tuple[RolloutState, _StepRecord]:
        action_key, step_key, reset_key = jax.random.split(key, 3)
        outputs, actions = _act(self.network, params, state.worlds.observations, state.memory, action_key)
        stepped = step_and_replace(self.env, self.reset_ratio, state.worlds.states, actions, step_key, reset_key)
        return _record_step(self.network, params, state, outputs, actions, stepped)


class HostWorlds(Protocol):
    """`HostWorlds` are stepped from Python, because they can't be compiled into a loop, as when a model reads them."""

    def advance(self, worlds: WorldBatch, actions: jax.Array, key: jax.Array) -> StepOutput:
        """Step every world, and start a new episode wherever one ends."""


@dataclass(frozen=True)
class HostCollector:
    """A `HostCollector` plays `HostWorlds` in a Python loop."""

    source: HostWorlds
    network: Network
    steps: int

    def collect(self, params: Params, start: RolloutState, key: ArrayLike) -> Collected:
        """Play one rollout from `start`."""
        # The worlds' states stay out of the compiled functions, which would copy them. Only `worlds` has them.
        worlds = start.worlds
        state = start
        records = []
        for action_key, world_key in np.asarray(jax.random.split(key, (self.steps, 2))):
            outputs, actions = _act(self.network, params, worlds.observations, state.memory, action_key)
            stepped = self.source.advance(worlds, actions, world_key)

            state = state._replace(worlds=_without_states(worlds))
            worlds = stepped.worlds
            stepped = stepped._replace(worlds=_without_states(worlds))
            state, record = _record_step(self.network, params, state, outputs, actions, stepped)
            records.append(record)

        state = state._replace(worlds=_without_states(worlds))
        collected = _finish_rollout(self.network, params, start.memory, state, _stack_records(records))
        return collected._replace(state=state._replace(worlds=worlds))


Collector = ScanCollector | HostCollector


def _without_states(worlds: WorldBatch) -> WorldBatch:
    return WorldBatch(worlds.observations, None)


@jax.jit
def _stack_records(records: list[_StepRecord]) -> _StepRecord:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *records)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _act(
    network: Network, params: Params, observations: jax.Array, memory: Any, key: jax.Array
) -> tuple[Outputs, jax.Array]:
    """Return the network's outputs for (N, ...) observations, and actions that are sampled from them."""
    outputs = forward_sparsely(network, params, observations, memory)
    return outputs, network.distribution.sample(key, outputs.logits)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _record_step(
    network: Network, params: Params, state: RolloutState, outputs: Outputs, actions: jax.Array, stepped: StepOutput
) -> tuple[RolloutState, _StepRecord]:
    """Return the state after a step, and the step's record, whose `next_values` hold only where it was truncated."""
    # Only a truncated episode's last observation needs a value that the next step won't compute.
    final_values = jax.lax.cond(
        stepped.truncated.any(),
        lambda: forward(network, params, stepped.next_observations, outputs.memory).values,
        lambda: jnp.zeros_like(outputs.values),
    )
    step = Rollout(
        observations=state.worlds.observations,
        actions=actions,
        log_probs=network.distribution.log_prob(outputs.logits, actions),
        values=outputs.values,
        rewards=stepped.rewards,
        next_values=final_values,
        terminated=stepped.terminated,
        truncated=stepped.truncated,
        bonus_values=outputs.bonus_values,
    )

    ended = step.ended
    returns = state.returns + stepped.rewards
    stats = EpisodeStats(
        episodes=ended.sum(),
        total_return=jnp.where(ended, returns, 0).sum(),
        floors=(stepped.floors & ended[:, None]).sum(axis=0),
    )
    memory = jnp.where(ended[:, None], 0, outputs.memory) if network.memory else None
    next_state = RolloutState(stepped.worlds, jnp.where(ended, 0, returns), memory)
    return next_state, _StepRecord(step, stats)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _finish_rollout(
    network: Network, params: Params, first_memory: Any, state: RolloutState, records: _StepRecord
) -> Collected:
    """Turn T stacked records into a rollout, by filling in what only the following step could tell."""
    rollout = records.rollout
    last_observations = state.worlds.observations
    last_outputs = forward(network, params, last_observations, state.memory)
    following_values = jnp.concatenate([rollout.values[1:], last_outputs.values[None]])
    rollout = rollout._replace(
        next_values=jnp.where(rollout.truncated, rollout.next_values, following_values),
        memory=first_memory,
        last_observations=last_observations,
        last_bonus_values=last_outputs.bonus_values,
    )
    stats = jax.tree.map(lambda by_step: by_step.sum(axis=0), records.stats)
    return Collected(state, rollout, stats)


# 2. Estimate the advantages.


def estimate_advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> jax.Array:
    """Return the (T, N) advantages A, by generalised advantage estimation (GAE, equations 11 and 12).

    A[t] = δ[t] + gamma * λ * A[t + 1], where the TD error δ[t] is r[t] + gamma * V(s[t + 1]) - V(s[t]).
    A truncated episode bootstraps and a terminated one doesn't; neither sees the next episode.
    """
    td_errors = rollout.rewards + gamma * jnp.where(rollout.terminated, 0, rollout.next_values) - rollout.values
    decays = jnp.where(rollout.ended, 0, gamma * gae_lambda)

    def step_back(next_advantage: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        td_error, decay = step
        advantage = td_error + decay * next_advantage
        return advantage, advantage

    _, advantages = jax.lax.scan(step_back, jnp.zeros_like(td_errors[0]), (td_errors, decays), reverse=True)
    return advantages


def estimate_bonus_advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> jax.Array:
    """Return the (T, N) advantages of a bonus that has its own value head.

    They run on across episodes, so that dying costs no novelty.
    """
    never = jnp.zeros_like(rollout.terminated)
    endless = rollout._replace(
        rewards=rollout.bonuses,
        values=rollout.bonus_values,
        next_values=jnp.concatenate([rollout.bonus_values[1:], rollout.last_bonus_values[None]]),
        terminated=never,
        truncated=never,
    )
    return estimate_advantages(endless, gamma, gae_lambda)


# 3. Lower the loss for K epochs.


class Minibatch(NamedTuple):
    """A `Minibatch` holds rows of a rollout, with their advantages.

    A row is one step, so the fields are (M, ...). With memory, a row is one world with all its steps in order, so
    they are (worlds, T, ...).
    """

    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array  # under the policy that played
    values: jax.Array  # as they were estimated in play
    advantages: jax.Array
    bonus_values: Any = None
    bonus_advantages: Any = None
    ended: Any = None  # only with memory
    memory: Any = None  # (worlds, units), before the first step
    targets: Any = None  # of an auxiliary loss
    positions: Any = None  # (M,): where each step's frame is, if `observations` holds only the distinct ones


class PpoMetrics(NamedTuple):
    """`PpoMetrics` holds the scalars of PPO's loss that go into the learning curve, under these names."""

    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array  # from the policy that played to the one that is being trained
    clipped_share: jax.Array  # of the steps, whose ratio is outside the clipping range
    auxiliary_loss: Any = None


class Auxiliary(Protocol):
    """An `Auxiliary` adds a further term to PPO's loss."""

    @property
    def weight(self) -> float:
        """The term is multiplied by this weight."""

    def loss(self, outputs: Outputs, targets: Any, /) -> jax.Array:
        """Return the scalar term, from the network's outputs for a minibatch and from its `targets`."""


@dataclass(frozen=True)
class Devices:
    """`Devices` spreads PPO over devices: each plays a share of the worlds and takes a share of every minibatch.

    The program is the same for any number of them, so results differ only by rounding.
    """

    mesh: Mesh | None = None  # None for a single device

    @classmethod
    def choose(cls, settings: PpoSettings, kind: str, wanted: int | None) -> Self:
        """Take `wanted` devices of this kind, or else as many as can share the work evenly."""
        present = jax.local_devices(backend=None if kind == "auto" else kind)
        rollout_rows = settings.num_envs if settings.memory else settings.steps_per_update
        minibatch_rows = rollout_rows // settings.minibatches

        possible_counts = []
        for count in range(1, len(present) + 1):
            if settings.num_envs % count == 0 and minibatch_rows % count == 0:
                possible_counts.append(count)
        most = possible_counts[-1]
        if wanted and wanted not in possible_counts:
            raise BadInput(
                f"execution.ppo_devices is {wanted}, but JAX finds {len(present)}, and the number must divide "
                f"ppo.num_envs ({settings.num_envs}) and a minibatch ({minibatch_rows}). Set it to {most}.",
                field="execution.ppo_devices",
            )

        count = wanted or most
        return cls(Mesh(present[:count], ("rows",)) if count > 1 else None)

    def split(self, tree: Tree) -> Tree:
        """Give each device a share of every array, along its first axis."""
        return self._place(tree, PartitionSpec("rows"))

    def copy(self, tree: Tree) -> Tree:
        """Give each device the whole of every array."""
        return self._place(tree, PartitionSpec())

    def _place(self, tree: Tree, spec: PartitionSpec) -> Tree:
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, spec))


@dataclass(frozen=True)
class PpoUpdate:
    """A `PpoUpdate` is PPO's loss, and the gradient steps that lower it on one rollout."""

    network: Any  # a Flax module that is a `Network`, with a `frame_shape`
    settings: UpdateSettings
    devices: Devices = field(default_factory=Devices)
    auxiliary: Auxiliary | None = None

    @property
    def optimiser(self) -> optax.GradientTransformation:
        """The optimiser is Adam on clipped gradients. With `anneal`, its rate reaches zero at the run's end."""
        settings = self.settings
        rate: Any = settings.learning_rate
        if settings.anneal:
            gradient_steps = float(settings.updates * settings.epochs * settings.minibatches)
            rate = optax.linear_schedule(settings.learning_rate, 0, gradient_steps)
        return optax.chain(optax.clip_by_global_norm(settings.max_grad_norm), optax.adam(rate, eps=1e-5))

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array) -> TrainState:
        """Return untrained weights and their optimiser's state, for observations like these (N, ...) ones."""
        params = self.network.init(key, observations)["params"]
        return TrainState(params, self.optimiser.init(params))

    def loss(self, params: Params, batch: Minibatch) -> tuple[jax.Array, PpoMetrics]:
        """Return the loss of a minibatch, which is minus the objective of equation 9, and its metrics.

        That objective is L_CLIP - c1 * L_VF + c2 * S. L_CLIP is equation 7, whose ε is `clip`. L_VF is the values'
        error, and S is the policy's entropy. c1 is `value_weight`, and c2 is `entropy_weight`.
        """
        settings = self.settings
        distribution = self.network.distribution
        batch = self.devices.split(batch)
        outputs = forward(self.network, params, batch.observations, batch.memory, batch.ended)
        if batch.positions is not None:
            outputs = jax.tree.map(lambda leaf: leaf[batch.positions] if leaf.ndim else leaf, outputs)

        advantages = batch.advantages
        value_loss = self._value_loss(outputs.values, batch.values, batch.advantages)
        if outputs.bonus_values is not None:
            advantages += batch.bonus_advantages
            value_loss += self._value_loss(outputs.bonus_values, batch.bonus_values, batch.bonus_advantages)

        # The ratio says how much likelier each action is now than when it was played.
        log_ratio = distribution.log_prob(outputs.logits, batch.actions) - batch.log_probs
        ratio = jnp.exp(log_ratio)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        unclipped_gain = ratio * advantages
        clipped_gain = ratio.clip(1 - settings.clip, 1 + settings.clip) * advantages
        policy_loss = -jnp.minimum(unclipped_gain, clipped_gain).mean()

        entropy = distribution.entropy(outputs.logits).mean()
        metrics = PpoMetrics(
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=entropy,
            approx_kl=(ratio - 1 - log_ratio).mean(),
            clipped_share=(jnp.abs(ratio - 1) > settings.clip).mean(),
        )
        loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
        if self.auxiliary:
            auxiliary_loss = self.auxiliary.loss(outputs, batch.targets)
            metrics = metrics._replace(auxiliary_loss=auxiliary_loss)
            loss += self.auxiliary.weight * auxiliary_loss
        return loss, metrics

    def _value_loss(self, values: jax.Array, old_values: jax.Array, advantages: jax.Array) -> jax.Array:
        """Return L_VF, clipped so that a value gains nothing by moving further than `clip` from its old one."""
        clip = self.settings.clip
        targets = old_values + advantages
        clipped_values = old_values + (values - old_values).clip(-clip, clip)
        return 0.5 * jnp.maximum((values - targets) ** 2, (clipped_values - targets) ** 2).mean()

    def update(self, train_state: TrainState, rollout: Rollout, key: ArrayLike) -> tuple[TrainState, PpoMetrics]:
        """Train on a rollout for K epochs, and return the new state and the mean metrics.

        The ways below differ only in speed and rounding.
        """
        if self.network.frame_shape:
            rows, order = self._minibatches(rollout, key)
            if self._can_skip_repeats(minibatch_size=order.shape[1]):
                return self._update_distinct_frames(train_state, rows, np.asarray(order))
            return apply_gradients(self, train_state, rows, order, is_stepwise=True)
        if can_narrow(self.network):
            columns = columns_to_train(train_state.optimiser_state, rollout.observations)
            if columns is not None:
                return self._update_columns(train_state, rollout, key, columns)
        return self.update_densely(train_state, rollout, key)

    @functools.partial(jax.jit, static_argnums=0)
    def update_densely(
        self, train_state: TrainState, rollout: Rollout, key: jax.Array
    ) -> tuple[TrainState, PpoMetrics]:
        """Train on a rollout in the plain way: on every column of the observations, in one compiled loop."""
        rows, order = self._minibatches(rollout, key)
        return apply_gradients(self, train_state, rows, order)

    @functools.partial(jax.jit, static_argnums=0)
    def _update_columns(
        self, train_state: TrainState, rollout: Rollout, key: jax.Array, columns: jax.Array
    ) -> tuple[TrainState, PpoMetrics]:
        """Train on these columns of the observations alone. The others have always been zero."""
        rollout = rollout._replace(observations=rollout.observations[..., columns])
        narrowed, metrics = self.update_densely(narrow(train_state, columns), rollout, key)
        return widen(narrowed, train_state, columns), metrics

    def _can_skip_repeats(self, minibatch_size: int) -> bool:
        # With memory, equal frames can give different outputs.
        if self.network.memory or self.devices.mesh is not None or jax_device().platform != "cpu":
            return False
        return minibatch_size >= repeated_frames.MIN_MINIBATCH

    def _update_distinct_frames(
        self, train_state: TrainState, rows: Minibatch, order: np.ndarray
    ) -> tuple[TrainState, PpoMetrics]:
        """Take a gradient step on each line of `order`, and run the network only once on frames that are equal."""
        first_rows = repeated_frames.first_rows_alike(np.asarray(rows.observations))
        metrics_by_step = []
        for chosen in order:
            distinct = repeated_frames.distinct_rows(first_rows[chosen])
            train_state, metrics = self._step_on_distinct_frames(train_state, rows, chosen, distinct)
            metrics_by_step.append(metrics)
        return train_state, mean_metrics(metrics_by_step)

    @functools.partial(jax.jit, static_argnums=0)
    def _step_on_distinct_frames(
        self, train_state: TrainState, rows: Minibatch, chosen: jax.Array, distinct: repeated_frames.DistinctRows
    ) -> tuple[TrainState, PpoMetrics]:
        batch = jax.tree.map(lambda leaf: leaf[chosen], rows)
        batch = batch._replace(observations=rows.observations[distinct.rows], positions=distinct.positions)
        return gradient_step(self, train_state, batch)

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def _minibatches(self, rollout: Rollout, key: jax.Array) -> tuple[Minibatch, jax.Array]:
        """Return all rows, and the numbers of those that each gradient step takes: (K * minibatches, rows in one)."""
        epochs = self.settings.epochs
        rows = self.as_minibatch(rollout)

        def shuffle(epoch_key: jax.Array) -> jax.Array:
            return jax.random.permutation(epoch_key, len(rows.actions))

        order_by_epoch = jax.vmap(shuffle)(jax.random.split(key, epochs))
        return rows, order_by_epoch.reshape(epochs * self.settings.minibatches, -1)

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def as_minibatch(self, rollout: Rollout) -> Minibatch:
        """Estimate a rollout's advantages, and return the whole of it as one `Minibatch`."""
        gamma = self.settings.gamma
        gae_lambda = self.settings.gae_lambda
        bonus_advantages = None
        if rollout.bonus_values is not None:
            bonus_advantages = estimate_bonus_advantages(rollout, gamma, gae_lambda)
        elif rollout.bonuses is not None:
            rollout = rollout._replace(rewards=rollout.rewards + rollout.bonuses)

        steps = Minibatch(
            observations=rollout.observations,
            actions=rollout.actions,
            log_probs=rollout.log_probs,
            values=rollout.values,
            advantages=estimate_advantages(rollout, gamma, gae_lambda),
            bonus_values=rollout.bonus_values,
            bonus_advantages=bonus_advantages,
            targets=rollout.targets,
        )
        steps = self.devices.copy(steps)
        if self.network.memory:
            by_world = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps._replace(ended=rollout.ended))
            return by_world._replace(memory=rollout.memory)
        return flatten_steps(steps)


def flatten_steps(tree: Tree) -> Tree:
    """Reshape every array from (T, N, ...) to (T * N, ...), so that each row is one step of one world."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


# Repeat steps 1 to 3.


class UpdateRule(Protocol):
    """An `UpdateRule` trains a network on a rollout. It is a `PpoUpdate`, or something that hands rows to one."""

    def start(self, key: Any, observations: jax.Array, /) -> TrainState:
        """Return the state from which training starts, for observations like these (N, ...) ones."""

    def update(self, train_state: TrainState, rollout: Rollout, key: Any, /) -> tuple[TrainState, PpoMetrics]:
        """Train on a rollout, and return the new state and the metrics to log."""


class Bonus(Protocol):
    """A `Bonus` adds rewards for exploring to each rollout. The kinds are in `bonuses.py`."""

    def start(self, key: Any, observations: jax.Array, /) -> Any:
        """Return the bonus's first state, as a tree of arrays, for observations like these (N, ...) ones."""

    def reward(self, bonus_state: Any, rollout: Rollout, key: Any, /) -> tuple[Any, Rollout, dict[str, jax.Array]]:
        """Return the bonus's next state, the rollout with its `bonuses`, and the metrics to log."""


class Trainer(Trainable):
    """A `Trainer` runs PPO's outer loop: it collects a rollout, updates the network on it, and logs a point."""

    def __init__(
        self,
        collector: Collector,
        update: UpdateRule,
        worlds: WorldBatch,
        settings: UpdateSettings,
        seed: int,
        *,
        floors: Sequence[str] = (),
        bonus: Bonus | None = None,
        devices: Devices | None = None,
    ) -> None:
        """Start in these worlds. `floors` names the columns of each step's `floors`, for the learning curve."""
        self.network = collector.network
        self.settings = settings
        self._collector = collector
        self._update = update
        self._seed = seed
        self._floors = floors
        self._bonus = bonus
        self._devices = devices or Devices()

        memory = jnp.zeros((settings.num_envs, self.network.memory)) if self.network.memory else None
        self._rollout_state = RolloutState(worlds, jnp.zeros(settings.num_envs, jnp.float32), memory)
        self.train_state = update.start(self._key("weights"), worlds.observations)
        self._bonus_state = bonus.start(self._key("bonus weights"), worlds.observations) if bonus else None
        self.curve: list[CurvePoint] = []

    def train_once(self) -> None:
        """Make one iteration of Algorithm 1, and add a point to the curve."""
        self.train_state = self._devices.copy(self.train_state)
        start = self._devices.split(self._rollout_state)
        collected = self._collector.collect(self.train_state.params, start, self._key("rollout", self.updates_done))
        self._rollout_state = collected.state

        point: CurvePoint = {"step": (self.updates_done + 1) * self.settings.steps_per_update}
        rollout = self.prepare(collected.rollout)
        if rollout is not None:
            metrics = self._learn(rollout)
            self._require_finite(metrics)
            point.update(self._episode_means(collected.stats))
            point.update(metrics)
        self.curve.append(point)

    def prepare(self, rollout: Rollout) -> Rollout | None:
        """Return the rollout to learn from, or None to leave out this update.

        A study overrides this to swap the rewards, or to add the targets of an auxiliary loss.
        """
        return rollout

    def _learn(self, rollout: Rollout) -> dict[str, float]:
        """Add any bonus to a rollout, update the network on it, and return the metrics of both."""
        number = self.updates_done
        bonus_metrics: dict[str, jax.Array] = {}
        if self._bonus:
            bonus_state = self._devices.copy(self._bonus_state)
            bonus_key = self._key("bonus", number)
            self._bonus_state, rollout, bonus_metrics = self._bonus.reward(bonus_state, rollout, bonus_key)

        self.train_state, update_metrics = self._update.update(self.train_state, rollout, self._key("update", number))
        metrics = update_metrics._asdict() | bonus_metrics
        return {name: float(value) for name, value in metrics.items() if value is not None}

    def _require_finite(self, metrics: dict[str, float]) -> None:
        if not all(math.isfinite(value) for value in metrics.values()):
            rate_field = f"{self.settings.section}.learning_rate"
            raise Diverged(
                f"PPO's loss is not finite at update {self.updates_done + 1}. "
                f"Lower {rate_field}, and check the environment's rewards and observations, and any encoder of yours.",
                field=rate_field,
            )

    def _episode_means(self, stats: EpisodeStats) -> CurvePoint:
        """Return how many episodes ended, their mean return, and the share of them that reached each floor."""
        totals = {"episode_return": float(stats.total_return)}
        for floor, count in zip(self._floors, stats.floors, strict=True):
            totals[f"reached_{floor}"] = int(count)

        episodes = int(stats.episodes)
        means: CurvePoint = {"episodes": episodes}
        for name, total in totals.items():
            means[name] = total / episodes if episodes else None
        return means

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the weights, their optimiser's state, the worlds and the bonus's state, as numbered arrays."""
        return as_arrays((self.train_state, self._rollout_state, self._bonus_state))

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        """Restore what `state_dict` gave. Keys come from the seed and the update's number, so none is saved."""
        like = (self.train_state, self._rollout_state, self._bonus_state)
        self.train_state, self._rollout_state, self._bonus_state = from_arrays(like, arrays)
        self.curve = curve

    def _key(self, purpose: str, *numbers: int) -> np.ndarray:
        return key_for(f"{self.settings.section} {purpose}", self._seed, *numbers)
