"""The loop for one skill: propose, write, validate, repair, try, analyse, refine, train."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ops.algorithms.train_state import Diverged
from ops.algorithms.training import CurvePoint
from ops.envs.craftax.layout import layout_of
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.worlds import JaxVectorEnv
from ops.job import Job
from ops.llm.chat.cached import CachedChatModel
from ops.policies.flax_network import Params
from ops.randomness import key_for
from ops.studies.skills.chain import Chain, chain_of
from ops.studies.skills.language import Rejected
from ops.studies.skills.record import SkillRecord, SuccessTest, Validation
from ops.studies.skills.sandbox import require_sound
from ops.studies.skills.settings import SkillRecipe
from ops.studies.skills.trainer import SkillTrainer
from ops.studies.skills.writer import OutOfTokens, Writer, code_in

START_WORLDS = 8


class _Failed(Exception):
    """With the reason."""


def first_observations(env: Environment) -> np.ndarray:
    return JaxVectorEnv(env, [key_for("skill check", world) for world in range(START_WORLDS)]).observations


class SkillSynthesis:
    """It is run again from the top after an interruption. Kept replies and saved training make that quick."""

    def __init__(
        self, job: Job[SkillRecipe], earlier: Sequence[SkillRecord], known: Sequence[str], experts: Mapping[str, Params]
    ) -> None:
        """`known` holds the sources of the skills that were learned."""
        self._job, self._earlier, self._known, self._experts = job, earlier, known, experts
        self._settings = job.recipe.skills
        self._ppo = job.recipe.ppo
        self._layout = layout_of(job.recipe.env.name)
        self._budget = min(self._settings.steps_per_skill, self._ppo.total_steps - sum(r.steps for r in earlier))
        self._spent, self._versions = 0, 0  # by the versions before this one
        self._past_tests: list[SuccessTest] = []
        self._past_curve: list[CurvePoint] = []
        self.record = SkillRecord()
        self.training: SkillTrainer | None = None

    @property
    def curve(self) -> list[CurvePoint]:
        points = self.training.trainer.curve if self.training else []
        own = [{**p, "step": self._spent + (p["step"] or 0), "version": self._versions} for p in points]
        return [*self._past_curve, *own]

    def run(self) -> None:
        record = self.record
        if stopped := next((earlier for earlier in self._earlier if earlier.stops), None):
            record.reason = f"The loop had stopped. {stopped.reason}"
        elif self._budget < self._ppo.steps_per_update:
            record.reason, record.stops = "ppo.total_steps is spent.", True
        else:
            try:
                self._learn()
                record.status = "learned"
            except _Failed as failure:
                record.status, record.reason = "failed", str(failure)
                record.stops = self._settings.on_failure == "stop"
            except OutOfTokens:
                record.status = "failed" if record.exchanges else "not tried"
                record.reason, record.stops = "skills.token_budget is spent.", True

    def _learn(self) -> None:
        if (source := self._job.recipe.module) is not None:
            self._begin(self._valid(source, None))
        else:
            self._write_and_try()
        test = self._train(self._budget)
        target = self._settings.success_state_rate
        if test.success < target:
            raise _Failed(f"It reached {test.success:.0%} in {self.record.steps:,} steps, and needs {target:.0%}.")

    def _write_and_try(self) -> None:
        recipe, job = self._job.recipe, self._job
        settings = recipe.authoring
        assert settings
        chat = CachedChatModel("writer", settings.writer, job.locations, job.execution, job.store.replies)
        writer = Writer(settings, chat, self._layout, self._earlier, self.record, recipe.seed)
        proposal = writer.ask("propose")
        self._begin(chain := self._valid(code_in(writer.ask("write", proposal=proposal)), writer))
        trial = self._train(self._spent + settings.trial_steps)
        for _ in range(settings.refinements):
            has_room = self._budget - self._spent - trial.step >= self._ppo.steps_per_update
            if trial.success >= self._settings.success_state_rate or not has_room:
                break
            if (refined := self._refined(writer, chain, trial)) is None:
                break
            self._begin(chain := refined)
            trial = self._train(self._spent + settings.trial_steps)
        if trial.success < settings.trial_success:
            raise _Failed(f"Its trial reached {trial.success:.0%}, and needs {settings.trial_success:.0%}.")

    def _refined(self, writer: Writer, chain: Chain, trial: SuccessTest) -> Chain | None:
        """None if the model keeps the module, or can't give a sound one. The trial's then stands."""
        code = chain.module.source
        try:
            analysis = writer.ask("analyse", code=code, episodes=trial.words)
            reply = writer.ask("refine", code=code, analysis=analysis)
            return None if "TASKS" not in reply or code_in(reply) == code else self._valid(code_in(reply), writer)
        except (_Failed, OutOfTokens):
            return None

    def _valid(self, code: str, writer: Writer | None) -> Chain:
        retries = writer.settings.retries if writer else 0
        while True:
            try:
                chain = chain_of(*self._known, code)
                require_sound(chain.sources, self._layout, first_observations(self._env), self._settings)
            except Rejected as error:
                self.record.validations.append(Validation(code=code, error=str(error)))
                if not (writer and retries):
                    raise _Failed(f"Its code was rejected: {error}") from None
                code = code_in(writer.ask("repair", code=code, error=str(error)))
                retries -= 1
            else:
                self.record.validations.append(Validation(code=code, error=None))
                return chain

    def _begin(self, chain: Chain) -> None:
        """A refined skill keeps what its experts have learned."""
        if self.training:
            self._experts, self._past_curve, self._past_tests = self.training.experts, self.curve, self.record.tests
            self._spent, self._versions = self.record.steps, self._versions + 1
        self.training = SkillTrainer(self._job, self._env, chain, self._experts, self._versions)
        record, module = self.record, chain.module
        record.name = module.name
        record.description = module.description
        record.tasks = chain.labels
        record.defines = [name for name in chain.experts if chain.definitions[name].module is module]
        record.uses = [name for name in chain.experts if name not in record.defines]

    def _train(self, until: int) -> SuccessTest:
        """`until` counts from the skill's start, and the test's step from this version's."""
        training = self.training
        assert training
        try:
            return training.train(min(until, self._budget) - self._spent)
        except Diverged:
            self.training = None
            raise _Failed("PPO's loss was not finite. Check its rewards, or lower ppo.learning_rate.") from None
        finally:
            own = [test.model_copy(update={"step": self._spent + test.step}) for test in training.tests]
            self.record.steps, self.record.tests = self._spent + training.steps, [*self._past_tests, *own]

    @functools.cached_property
    def _env(self) -> Environment:
        return load_environment(self._job.recipe.env, self._job.locations, self._job.execution.device)
