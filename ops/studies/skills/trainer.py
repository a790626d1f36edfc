"""Training one chain's experts, and testing them on fresh worlds."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from ops.algorithms.ppo.bonuses import Bonus
from ops.algorithms.ppo.ppo import HostCollector, PpoUpdate, Trainer
from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.training import CurvePoint
from ops.envs.craftax.layout import layout_of
from ops.envs.environment import Environment
from ops.envs.worlds import JaxVectorEnv
from ops.job import Job
from ops.policies.flax_network import ActorCritic, Params
from ops.randomness import key_for
from ops.studies.skills.attempts import attempt, task_rates
from ops.studies.skills.chain import Chain
from ops.studies.skills.chain_worlds import ChainWorlds
from ops.studies.skills.experts import ExpertsUpdate
from ops.studies.skills.narration import narrate, state_facts, used_up
from ops.studies.skills.policy import SkillActor
from ops.studies.skills.record import SuccessTest
from ops.studies.skills.settings import SkillRecipe, SkillTraining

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
