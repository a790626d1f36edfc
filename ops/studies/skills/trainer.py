"""A skill's experts are trained here with PPO, and tested on fresh worlds until they succeed often enough.

A skill is a *chain* of tasks, which are done in order, and each task has a network, its *expert*. `ChainWorlds` turns
the game into one that pays for those tasks, and `SkillTrainer` trains and tests the experts in it.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import polars as pl

from ops.algorithms.loop import CurvePoint, resume, train_to_the_end
from ops.algorithms.ppo.bonuses import bonus_for
from ops.algorithms.ppo.ppo import HostCollector, PpoUpdate, Trainer
from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.training import OnlineRun
from ops.envs.craftax.layout import Layout, layout_of
from ops.envs.environment import Environment, EnvState, Outcome
from ops.envs.settings import EnvSettings
from ops.envs.worlds import JaxVectorEnv, StepOutput, WorldBatch, replace_ended, select_worlds, step_all
from ops.job import Job
from ops.policies.encoders import load_encoder
from ops.policies.flax_network import ActorCritic, Params
from ops.randomness import key_for
from ops.studies.skills.attempts import facts_in_words, items_used_up, narrate, play_attempts, task_rates
from ops.studies.skills.chain import Chain
from ops.studies.skills.experts import ExpertsUpdate
from ops.studies.skills.policy import SkillActor
from ops.studies.skills.progress import judge_current_task
from ops.studies.skills.record import SuccessTest
from ops.studies.skills.settings import SkillRecipe, SkillTraining
from resources.plugins import Locations
from resources.store.checkpoints import SavedProgress

UPDATES_BETWEEN_TESTS = 4  # at least
HOPEFUL_MARGIN = 0.02  # a test is taken once training's own rate is this close to the target


class _ChainState(NamedTuple):
    """A `_ChainState` holds what N worlds carry from step to step, beside their observations."""

    worlds: EnvState  # the game's
    steps: jax.Array  # (N,), into each episode
    # These two are None without saved starts.
    is_new_game: Any = None  # (N,): whether the episode began in a new world, and not from a saved start
    saved: Any = None  # a `WorldBatch` of the worlds as they were when they last finished a task


class _JudgedStep(NamedTuple):
    """A `_JudgedStep` says what a step of the game means for the chain."""

    output: StepOutput  # before any world is replaced
    steps: jax.Array  # (N,), into each episode; 0 where one has just ended
    ended: jax.Array  # (N,)
    restarts_from_saved: jax.Array  # (N,): those that ended, and go back to a saved start


@dataclass(frozen=True)
class ChainWorlds:
    """`ChainWorlds` pays the rewards of a chain's tasks, and ends an episode once the last task is done.

    An observation is the game's, and then the position in the chain, which is the number of tasks done. A step's
    `floors` are (N, tasks + 1): the tasks that a new game has got past, and then whether the episode is a new game.

    Python steps these worlds, so that the game is compiled once. In one `lax.scan`, every new module would compile it
    again.
    """

    env: Environment
    layout: Layout
    chain: Chain
    time_limit: int
    reset_ratio: int | None  # None resets on demand
    saved_starts: float  # the chance that an episode is followed by one from the start of its last task

    def start(self, worlds: WorldBatch) -> WorldBatch:
        """Put new worlds of the game at the start of the chain."""
        count = len(worlds.observations)
        positions = jnp.zeros(count, jnp.int32)
        observations = jnp.column_stack([worlds.observations, positions])
        states = _ChainState(worlds.states, steps=jnp.zeros(count, jnp.int32))
        if self.saved_starts:
            states = states._replace(is_new_game=jnp.ones(count, bool), saved=WorldBatch(observations, states))
        return WorldBatch(observations, states)

    def advance(self, worlds: WorldBatch, actions: jax.Array, key: jax.Array) -> StepOutput:
        """Step every world, and follow an episode that ends with a new game, or with one from a saved start."""
        states: _ChainState = worlds.states
        outcome, reset_key = _step_game(self.env, states.worlds, actions, key)

        # The game's states stay out of `_judge`, which is compiled for each chain and has no use for them.
        counters = states._replace(worlds=None, saved=None)
        judged = self._judge(worlds.observations, counters, outcome._replace(state=None), key)

        needs_new_game = judged.ended ^ judged.restarts_from_saved  # the second is a subset of the first
        played = WorldBatch(outcome.observation, outcome.state)
        games = _replace_ended(self.env, self.reset_ratio, reset_key, played, needs_new_game)
        observations = _with_positions(games.observations, judged.output.next_observations, judged.ended)
        next_worlds = WorldBatch(observations, _ChainState(games.states, judged.steps))
        if self.saved_starts:
            next_worlds = _restore_and_save(
                next_worlds, states.saved, states.is_new_game, judged.ended, judged.restarts_from_saved
            )
        return judged.output._replace(worlds=next_worlds)

    @functools.partial(jax.jit, static_argnums=0)
    def _judge(self, observations: jax.Array, states: _ChainState, outcome: Outcome, key: jax.Array) -> _JudgedStep:
        """Pay each world for its current task, and decide whose episodes end. `observations` are before the step."""
        task_count = len(self.chain.tasks)
        old_positions = observations[:, -1]
        judge_worlds = jax.vmap(functools.partial(judge_current_task, self.chain, self.layout))
        is_task_done, rewards = judge_worlds(old_positions, observations[:, :-1], outcome.observation)
        positions = jnp.where(is_task_done, old_positions + 1, old_positions)

        is_out_of_time = outcome.truncated | (states.steps + 1 >= self.time_limit)
        # A task that is done has no future to bootstrap from, even at the time limit.
        terminated = outcome.terminated | (positions == task_count) | (is_task_done & is_out_of_time)
        truncated = is_out_of_time & ~terminated
        ended = terminated | truncated

        is_new_game = states.is_new_game if self.saved_starts else jnp.ones_like(is_task_done)
        is_past_task = jnp.arange(task_count) < positions[:, None]
        floors = jnp.column_stack([is_past_task & is_new_game[:, None], is_new_game])
        reached = jnp.column_stack([outcome.observation, positions])

        is_drawn = jax.random.bernoulli(jax.random.fold_in(key, 2), float(self.saved_starts), ended.shape)
        return _JudgedStep(
            output=StepOutput(WorldBatch(reached, None), reached, rewards, terminated, truncated, floors),
            steps=jnp.where(ended, 0, states.steps + 1),
            ended=ended,
            restarts_from_saved=ended & is_drawn & (old_positions > 0),
        )


@functools.partial(jax.jit, static_argnums=0)
def _step_game(env: Environment, states: EnvState, actions: jax.Array, key: jax.Array) -> tuple[Outcome, jax.Array]:
    """Step the game in every world, and return the outcome with a key for the resets that follow."""
    step_key, reset_key = jax.random.split(key)
    return step_all(env, step_key, states, actions), reset_key


_replace_ended = jax.jit(replace_ended, static_argnums=(0, 1))


@jax.jit
def _with_positions(game_observations: jax.Array, reached: jax.Array, ended: jax.Array) -> jax.Array:
    """Append each world's position in the chain: the one that `reached` ends with, or 0 after an episode's end."""
    return jnp.column_stack([game_observations, jnp.where(ended, 0, reached[:, -1])])


@jax.jit
def _restore_and_save(
    worlds: WorldBatch, saved: WorldBatch, is_new_game: jax.Array, ended: jax.Array, restarts_from_saved: jax.Array
) -> WorldBatch:
    """Put the worlds that restart back to their saved starts, and save those that are at a new position."""
    worlds = select_worlds(restarts_from_saved, saved, worlds)
    is_at_new_position = worlds.observations[:, -1] != saved.observations[:, -1]
    saved = select_worlds(is_at_new_position, worlds, saved)
    is_new_game = jnp.where(ended, ~restarts_from_saved, is_new_game)
    return WorldBatch(worlds.observations, worlds.states._replace(is_new_game=is_new_game, saved=saved))


def expert_network(env: Environment, game: EnvSettings, ppo: PpoSettings, locations: Locations) -> ActorCritic:
    """Return the network that every expert has. `locations` says where a user's own encoder is."""
    encoder = load_encoder(ppo.encoder, game, env.spec.observation_size, locations, "ppo.encoder")
    has_bonus_values = ppo.bonus == "rnd"
    return ActorCritic(env.spec.action_count, ppo.width, ppo.depth, has_bonus_values=has_bonus_values, encoder=encoder)


def chain_trainer(
    env: Environment,
    game: str,
    chain: Chain,
    ppo: PpoSettings,
    settings: SkillTraining,
    update: PpoUpdate | ExpertsUpdate,
    seed: int,
) -> Trainer:
    """Return a PPO trainer that plays a chain's worlds.

    A skill and its controls are all made here, so that they differ only in these arguments.
    """
    source = ChainWorlds(
        env, layout_of(game), chain, settings.episode_steps, ppo.optimistic_ratio, settings.saved_starts
    )
    world_keys = [key_for("skill world", seed, slot) for slot in range(ppo.num_envs)]
    worlds = source.start(JaxVectorEnv(env, world_keys).batch)
    collector = HostCollector(source, update.network, ppo.rollout_steps)

    # The curve gets the share of episodes that reached each, as `reached_end_of_task_0` and `reached_new_game`.
    floors = [f"end_of_task_{position}" for position in range(len(chain.tasks))]
    floors.append("new_game")
    return Trainer(collector, update, worlds, ppo, seed, floors=floors, bonus=bonus_for(env.spec, ppo))


def curve_group_of(version: int) -> str:
    """Return the group under which MLflow shows the metrics of one version of a skill."""
    return f"version-{version}"


def curves_table(curve: Sequence[CurvePoint]) -> pl.DataFrame:
    """Return a learning curve as a table, in which `past_task_N` is the share of new games that got past task N.

    Only new games count, since an episode from a saved start is given its early tasks.
    """
    points = pl.DataFrame(curve, infer_schema_length=None).cast({pl.Null: pl.Float64})
    shares = (pl.col("^reached_end_of_task_.*$") / pl.col("reached_new_game").fill_null(1)).fill_nan(None)
    points = points.with_columns(shares).drop("reached_new_game")
    return points.rename(lambda name: name.replace("reached_end_of_task_", "past_task_"))


class SkillTrainer(OnlineRun):
    """A `SkillTrainer` trains the experts of one version of a skill, and tests them as they get better."""

    trainer: Trainer
    saves_when_finished = True  # the job goes on, and after an interruption it must not train this again

    def __init__(
        self, job: Job[SkillRecipe], env: Environment, chain: Chain, experts: Mapping[str, Params], version: int
    ) -> None:
        """Start from `experts`, the weights of those that were trained earlier, or resume from saved progress.

        `version` counts the skill's refinements. Each has its own saved progress.
        """
        recipe = job.recipe
        self._job = job
        self.env = env
        self.chain = chain
        self._earlier_experts = experts
        self._settings = recipe.skills
        self._layout = layout_of(recipe.env.name)
        self._seed = int(key_for("skill", recipe.seed, recipe.number, version)[0])
        self.tests: list[SuccessTest] = []

        self.expert = expert_network(env, recipe.env, recipe.ppo, job.locations)
        update = ExpertsUpdate.of(self.expert, chain, recipe.ppo, experts)
        trainer = chain_trainer(env, recipe.env.name, chain, recipe.ppo, self._settings, update, self._seed)
        super().__init__(trainer, total_steps=0)  # each call of `train` sets it

        # Named by the code too, so that progress is never resumed under another reply.
        self.progress_name = f"practice-{version}-{key_for(chain.module.source).tobytes().hex()}"
        self.curve_group = curve_group_of(version)
        resume(job, self)

    @property
    def experts(self) -> dict[str, Params]:
        """The experts' weights are by name, and include those of earlier experts that this chain doesn't use."""
        return {**self._earlier_experts, **self.trainer.train_state.params}

    def train(self, max_steps: int) -> SuccessTest:
        """Train until a test is passed or the steps run out, and return the test that decided.

        `max_steps` counts earlier calls too, and is rounded down to whole updates. A last test is taken there.
        """
        steps_per_update = self.trainer.settings.steps_per_update
        self.total_steps = max_steps // steps_per_update * steps_per_update
        train_to_the_end(self._job, self)

        test = self._deciding_test()
        assert test
        return test

    @property
    def is_finished(self) -> bool:
        """Training is finished once a test has decided it."""
        return self._deciding_test() is not None

    def train_once(self) -> None:
        """Make one update, and then take a test if it is the last update or the experts may pass."""
        self.trainer.train_once()
        if self.steps == self.total_steps or self._is_hopeful():
            self.tests.append(self._take_test())

    def progress(self) -> SavedProgress:
        """Return PPO's progress, with the tests so far as a further note."""
        arrays, notes = super().progress()
        return SavedProgress(arrays, notes | {"tests": [test.model_dump() for test in self.tests]})

    def restore(self, saved: SavedProgress) -> None:
        """Restore PPO's progress and the tests."""
        super().restore(saved)
        self.tests = [SuccessTest(**test) for test in saved.notes["tests"]]

    def _deciding_test(self) -> SuccessTest | None:
        """Return the first test that was passed or was taken at the last step, if there is one."""
        for test in self.tests:
            if test.success >= self._settings.success_state_rate or test.step == self.total_steps:
                return test
        return None

    def _is_hopeful(self) -> bool:
        """Say whether a test is worth its cost: none is recent, and the latest training episodes nearly pass one."""
        last_test_step = self.tests[-1].step if self.tests else 0
        if self.steps - last_test_step < UPDATES_BETWEEN_TESTS * self.trainer.settings.steps_per_update:
            return False

        # Count back through the curve, until there are as many new games as a test has.
        success_column = f"reached_end_of_task_{len(self.chain.tasks) - 1}"
        new_games = 0.0
        successes = 0.0
        for point in reversed(self.curve):
            # Both shares are of all the episodes that ended in that update, and are None if none did.
            episodes = point["episodes"] or 0
            new_game_share = point.get("reached_new_game", 1) or 0
            success_share = point[success_column] or 0
            new_games += round(episodes * new_game_share)
            successes += episodes * success_share
            if new_games >= self._settings.test_episodes:
                return successes / new_games >= self._settings.success_state_rate - HOPEFUL_MARGIN
        return False

    def _take_test(self) -> SuccessTest:
        """Let the experts attempt the chain in fresh worlds, and return how they did."""
        actor = SkillActor.of_experts(self.chain, self._layout, self.expert, self.experts)
        keys = [key_for("skill test", self._seed, self.steps, world) for world in range(self._settings.test_episodes)]
        attempts = play_attempts(self.env, actor, keys, self._settings.episode_steps)

        rates = task_rates(attempts, len(self.chain.tasks))
        test = SuccessTest(step=self.steps, rates=rates, words=narrate(self.chain, attempts))
        if self._job.recipe.authoring:  # only a skill's author is told these
            test.facts = facts_in_words(self.chain, attempts)
            test.used_up = items_used_up(attempts)
        return test
