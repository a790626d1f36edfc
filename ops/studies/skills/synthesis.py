"""The loop for one skill: propose, write, validate, repair, try, analyse, refine, train."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from ops.algorithms.train_state import Diverged
from ops.algorithms.training import CurvePoint
from ops.envs.craftax.layout import layout_of
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.worlds import JaxVectorEnv
from ops.job import Job
from ops.policies.flax_network import Params
from ops.randomness import generator_for, key_for
from ops.studies.skills.chain import Chain, chain_of
from ops.studies.skills.language import Rejected
from ops.studies.skills.record import Failed, SkillRecord, SuccessTest, Validation
from ops.studies.skills.sandbox import require_sound
from ops.studies.skills.settings import Authoring, SkillRecipe
from ops.studies.skills.structured_author import StructuredAuthor, draw
from ops.studies.skills.trainer import SkillTrainer
from ops.studies.skills.writer import CodeAuthor, OutOfTokens, Writer, chat_for

START_WORLDS = 8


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
            except (Failed, Rejected) as failure:
                record.status = "failed"
                record.reason = "Its code was rejected: " * isinstance(failure, Rejected) + str(failure)
                record.stops = self._settings.on_failure == "stop"
            except OutOfTokens:
                record.status = "failed" if record.exchanges else "not tried"
                record.reason, record.stops = "skills.token_budget is spent.", True

    def _learn(self) -> None:
        if (source := self._job.recipe.module) is not None:
            self._begin(self._accept(source))
        else:
            self._write_and_try()
        test = self._train(self._budget)
        target = self._settings.success_state_rate
        if test.success < target:
            raise Failed(f"It reached {test.success:.0%} in {self.record.steps:,} steps, and needs {target:.0%}.")

    def _write_and_try(self) -> None:
        settings = self._job.recipe.authoring
        assert settings
        author = self._author(settings)
        self._begin(chain := author.write())
        trial = self._train(self._spent + settings.trial_steps)
        for _ in range(settings.refinements):
            has_room = self._budget - self._spent - trial.step >= self._ppo.steps_per_update
            if trial.success >= self._settings.success_state_rate or not has_room:
                break
            refined = None  # the trial's module stands, unless the author gives another that is sound
            with suppress(Failed, Rejected, OutOfTokens):
                refined = author.revise(chain, trial)
            if refined is None:
                break
            self._begin(chain := refined)
            trial = self._train(self._spent + settings.trial_steps)
        if trial.success < settings.trial_success:
            raise Failed(f"Its trial reached {trial.success:.0%}, and needs {settings.trial_success:.0%}.")

    def _author(self, settings: Authoring) -> CodeAuthor | StructuredAuthor:
        recipe, earlier, record = self._job.recipe, self._earlier, self.record
        if settings.writer is None:
            generator = generator_for("random skill", recipe.seed, recipe.number)
            return StructuredAuthor(
                lambda _, schema, **__: draw(schema, generator), recipe.env.name, earlier, record, self._accept
            )
        writer = Writer(
            settings, chat_for(settings, self._layout, self._job), self._layout, earlier, record, recipe.seed
        )
        if settings.form == "code":
            return CodeAuthor(writer, self._accept)
        return StructuredAuthor(writer.choose, recipe.env.name, earlier, record, self._accept)

    def _accept(self, code: str) -> Chain:
        """Raises `Rejected`. A module that Craftline rendered needs no trial process."""
        authoring = self._job.recipe.authoring
        try:
            chain = chain_of(*self._known, code)
            if not (authoring and authoring.form == "structured"):
                require_sound(chain.sources, self._layout, first_observations(self._env), self._settings)
        except Rejected as error:
            self.record.validations.append(Validation(code=code, error=str(error)))
            raise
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
            raise Failed("PPO's loss was not finite. Check its rewards, or lower ppo.learning_rate.") from None
        finally:
            own = [test.model_copy(update={"step": self._spent + test.step}) for test in training.tests]
            self.record.steps, self.record.tests = self._spent + training.steps, [*self._past_tests, *own]

    @functools.cached_property
    def _env(self) -> Environment:
        return load_environment(self._job.recipe.env, self._job.locations, self._job.execution.device)
