"""Training one chain's experts, and testing them on fresh worlds."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl

from ops.algorithms.ppo.bonuses import Bonus
from ops.algorithms.ppo.ppo import HostCollector, PpoUpdate, Trainer
from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.training import CurvePoint
from ops.envs.craftax.layout import Layout, layout_of
from ops.envs.environment import Environment, Outcome, State
from ops.envs.worlds import Batch, JaxVectorEnv, StepOutput, replace_ended, step_all, where
from ops.job import Job
from ops.policies.flax_network import ActorCritic, Params
from ops.randomness import key_for
from ops.studies.skills.attempts import attempt, narrate, state_facts, task_rates, used_up
from ops.studies.skills.chain import Chain
from ops.studies.skills.experts import ExpertsUpdate
from ops.studies.skills.policy import SkillActor
from ops.studies.skills.progress import judge
from ops.studies.skills.record import SuccessTest
from ops.studies.skills.settings import SkillRecipe, SkillTraining

# The worlds that a skill's experts train in: with the tasks' rewards, and over once the last task is done.
# The host steps them, so that the game is compiled once. In one `lax.scan`, every new module would compile it again.


class ChainState(NamedTuple):
    worlds: State
    steps: jax.Array
    # These two are None without saved starts.
    is_new_game: Any = None
    saved: Any = None  # a `Batch` of the worlds as they were when they last finished a task


@dataclass(frozen=True)
class ChainWorlds:
    """An observation ends with the position in the chain, which is the number of tasks done.

    A step's `floors` are the tasks that a new game has got past, and then whether the episode is a new game.
    """

    env: Environment
    layout: Layout
    chain: Chain
    time_limit: int
    reset_ratio: int | None
    saved_starts: float  # the chance that an episode is followed by one from the start of its last task

    def start(self, worlds: Batch) -> Batch:
        zeros = jnp.zeros(len(worlds.observations), jnp.int32)
        observations, states = jnp.column_stack([worlds.observations, zeros]), ChainState(worlds.states, zeros)
        if self.saved_starts:
            states = states._replace(is_new_game=zeros == 0, saved=Batch(observations, states))
        return Batch(observations, states)

    def advance(self, worlds: Batch, actions: jax.Array, key: jax.Array) -> StepOutput:
        states: ChainState = worlds.states
        outcome, reset_key = _step(self.env, states.worlds, actions, key)
        counts = states._replace(worlds=None, saved=None)
        judged, steps, ended, retries = self._judge(worlds.observations, counts, outcome._replace(state=None), key)
        played = Batch(outcome.observation, outcome.state)
        fresh = _replace_ended(self.env, self.reset_ratio, reset_key, played, ended ^ retries)
        after = Batch(_with_positions(fresh.observations, judged.reached, ended), ChainState(fresh.states, steps))
        if self.saved_starts:
            after = _save_and_restore(after, states.saved, states.is_new_game, ended, retries)
        return judged._replace(worlds=after)

    @functools.partial(jax.jit, static_argnums=0)
    def _judge(
        self, before: jax.Array, states: ChainState, outcome: Outcome, key: jax.Array
    ) -> tuple[StepOutput, jax.Array, jax.Array, jax.Array]:
        """With the episodes' lengths, and masks of those that ended and of those that go back to a saved state."""
        each = functools.partial(judge, self.chain, self.layout)
        tasks = len(self.chain.tasks)
        done, rewards = jax.vmap(each)(before[:, -1], before[:, :-1], outcome.observation)
        positions = before[:, -1] + done
        is_late = outcome.truncated | (states.steps + 1 >= self.time_limit)
        # A task that is done has no future to bootstrap from, even at the time limit.
        terminated = outcome.terminated | (positions == tasks) | (done & is_late)
        reached = jnp.column_stack([outcome.observation, positions])
        is_new_game = states.is_new_game if self.saved_starts else jnp.ones_like(done)
        past = jnp.column_stack([(jnp.arange(tasks) < positions[:, None]) & is_new_game[:, None], is_new_game])
        advanced = StepOutput(Batch(reached, None), reached, rewards, terminated, is_late & ~terminated, past)
        ended = terminated | is_late
        is_drawn = jax.random.bernoulli(jax.random.fold_in(key, 2), float(self.saved_starts), ended.shape)
        return advanced, jnp.where(ended, 0, states.steps + 1), ended, ended & is_drawn & (before[:, -1] > 0)


@functools.partial(jax.jit, static_argnums=0)
def _step(env: Environment, states: State, actions: jax.Array, key: jax.Array) -> tuple[Outcome, jax.Array]:
    step_key, reset_key = jax.random.split(key)
    return step_all(env, step_key, states, actions), reset_key


_replace_ended = jax.jit(replace_ended, static_argnums=(0, 1))


@jax.jit
def _with_positions(seen: jax.Array, reached: jax.Array, ended: jax.Array) -> jax.Array:
    return jnp.column_stack([seen, jnp.where(ended, 0, reached[:, -1])])


@jax.jit
def _save_and_restore(
    worlds: Batch, saved: Batch, is_new_game: jax.Array, ended: jax.Array, retries: jax.Array
) -> Batch:
    worlds = where(retries, saved, worlds)
    saved = where(worlds.observations[:, -1] != saved.observations[:, -1], worlds, saved)
    is_new_game = jnp.where(ended, ~retries, is_new_game)
    return Batch(worlds.observations, worlds.states._replace(is_new_game=is_new_game, saved=saved))


UPDATES_BETWEEN_TESTS = 4
HOPEFUL_MARGIN = 0.02  # a test is taken once training's own rate is this close to the target


def expert_network(env: Environment, ppo: PpoSettings) -> ActorCritic:
    return ActorCritic(env.spec.action_count, ppo.width, ppo.depth, has_bonus_values=ppo.bonus == "rnd")


def trainer_on(
    env: Environment,
    game: str,
    chain: Chain,
    ppo: PpoSettings,
    settings: SkillTraining,
    update: PpoUpdate | ExpertsUpdate,
    seed: int,
) -> Trainer:
    """A skill and its controls share it, so that they differ only in what they are given here."""
    source = ChainWorlds(
        env, layout_of(game), chain, settings.episode_steps, ppo.optimistic_ratio, settings.saved_starts
    )
    return Trainer(
        HostCollector(source, update.network, ppo.rollout_steps),
        update,
        source.start(JaxVectorEnv(env, [key_for("skill world", seed, slot) for slot in range(ppo.num_envs)]).batch),
        ppo,
        seed,
        floors=[*(f"end_of_task_{position}" for position in range(len(chain.tasks))), "new_game"],
        bonus=Bonus.of(env.spec, ppo),
    )


def curves_table(curve: Sequence[CurvePoint]) -> pl.DataFrame:
    """`past_task_N` is a share of the new games, since an episode from a saved state is given its early tasks."""
    points = pl.DataFrame(curve, infer_schema_length=None).cast({pl.Null: pl.Float64})
    shares = (pl.col("^reached_end_of_task_.*$") / pl.col("reached_new_game").fill_null(1)).fill_nan(None)
    points = points.with_columns(shares).drop("reached_new_game")
    return points.rename(lambda name: name.replace("reached_end_of_task_", "past_task_"))


class SkillTrainer:
    """`version` counts the skill's refinements. Each has its own saved progress."""

    def __init__(
        self, job: Job[SkillRecipe], env: Environment, chain: Chain, experts: Mapping[str, Params], version: int
    ) -> None:
        recipe = job.recipe
        self._job, self._version = job, version
        self._env = env
        self.chain = chain
        self._carried = experts
        self._settings = recipe.skills
        self._layout = layout_of(recipe.env.name)
        # Named by the code too, so that progress is never resumed under another reply.
        self._name = f"practice-{version}-{key_for(chain.module.source).tobytes().hex()}"
        self._seed = int(key_for("skill", recipe.seed, recipe.number, version)[0])
        self.expert = expert_network(env, recipe.ppo)
        update = ExpertsUpdate.of(self.expert, chain, recipe.ppo, experts)
        self.trainer = trainer_on(env, recipe.env.name, chain, recipe.ppo, self._settings, update, self._seed)
        self.tests: list[SuccessTest] = []
        if saved := job.checkpoints.load(self._name):
            self.trainer.load_state_dict(saved.arrays, saved.notes["curve"])
            self.tests = [SuccessTest(**test) for test in saved.notes["tests"]]

    @property
    def steps(self) -> int:
        return self.trainer.updates_done * self.trainer.settings.steps_per_update

    @property
    def experts(self) -> dict[str, Params]:
        """With those that it was given and doesn't use."""
        return {**self._carried, **self.trainer.train_state.params}

    def train(self, max_steps: int) -> SuccessTest:
        """Until a test is passed, or else as near to `max_steps` in all as whole updates allow, then a last test."""
        per_update = self.trainer.settings.steps_per_update
        last_step = max_steps // per_update * per_update
        done, group = min(self.steps, last_step), f"version-{self._version}"
        with self._job.progress(last_step, "steps", done, lambda: self.trainer.curve, group) as advance:
            while not (decided := self._deciding_test(last_step)):
                self.trainer.train_once()
                advance(per_update)
                if self.steps == last_step or self._is_hopeful():
                    self.tests.append(self._test())
                if self._job.checkpoints.due() or self._deciding_test(last_step):
                    tests = [test.model_dump() for test in self.tests]
                    self._job.checkpoints.save(
                        self._name, self.trainer.state_dict(), curve=self.trainer.curve, tests=tests
                    )
        return decided

    def _deciding_test(self, last_step: int) -> SuccessTest | None:
        target = self._settings.success_state_rate
        return next((test for test in self.tests if test.success >= target or test.step == last_step), None)

    def _is_hopeful(self) -> bool:
        since_test = self.steps - (self.tests[-1].step if self.tests else 0)
        if since_test < UPDATES_BETWEEN_TESTS * self.trainer.settings.steps_per_update:
            return False
        column = f"reached_end_of_task_{len(self.chain.tasks) - 1}"
        episodes = successes = 0.0
        for point in reversed(self.trainer.curve):
            episodes += round((point["episodes"] or 0) * (point.get("reached_new_game", 1) or 0))
            successes += (point["episodes"] or 0) * (point[column] or 0)
            if episodes >= self._settings.test_episodes:
                return successes / episodes >= self._settings.success_state_rate - HOPEFUL_MARGIN
        return False

    def _test(self) -> SuccessTest:
        count = self._settings.test_episodes
        actor = SkillActor.of_experts(self.chain, self._layout, self.expert, self.experts)
        keys: list[np.ndarray] = [key_for("skill test", self._seed, self.steps, world) for world in range(count)]
        attempts = attempt(self._env, actor, keys, self._settings.episode_steps)
        rates = task_rates(attempts, len(self.chain.tasks))
        test = SuccessTest(step=self.steps, rates=rates, words=narrate(self.chain, attempts))
        if self._job.recipe.authoring:
            test.facts, test.used_up = state_facts(self.chain, attempts), used_up(attempts)
        return test
