"""One skill goes through a loop: it is written and checked, trained briefly in a trial, revised, and trained in full.

A skill is written as a *module*, which is source code that lists a *chain* of tasks with their rewards. Each task has
a network, its *expert*, which PPO trains. A *test* plays fresh worlds, to measure how often the chain is finished.

The module's *author* is a language model that writes code, or else it is *structured*: a model, or a random baseline,
chooses from menus, and Craftline renders the code. A module that comes from a file is only checked and trained.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ops.algorithms.loop import CurvePoint
from ops.algorithms.train_state import Diverged
from ops.envs.craftax.layout import layout_of
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.worlds import JaxVectorEnv
from ops.job import Job
from ops.policies.flax_network import Params
from ops.randomness import generator_for, key_for
from ops.studies.skills.chain import Chain, chain_of
from ops.studies.skills.language import ModuleRejected
from ops.studies.skills.record import SkillFailed, SkillRecord, SuccessTest, Validation
from ops.studies.skills.sandbox import require_sound
from ops.studies.skills.settings import Authoring, SkillRecipe
from ops.studies.skills.structured_author import Chooser, JsonSchema, StructuredAuthor, random_answer
from ops.studies.skills.trainer import SkillTrainer
from ops.studies.skills.writer import CodeAuthor, OutOfTokens, Writer, open_writer_chat

_START_WORLDS = 8


def first_observations(env: Environment) -> np.ndarray:
    """Return the (worlds, size) first observations of a few fixed worlds, on which modules are tried."""
    keys = [key_for("skill check", world) for world in range(_START_WORLDS)]
    return JaxVectorEnv(env, keys).observations


class SkillSynthesis:
    """A `SkillSynthesis` takes one skill through the loop, and fills in its `record`.

    Each revision of the module is a *version*, with a trainer of its own. After an interruption the loop is run again
    from the top, which is quick, since the model's replies are cached and the training has checkpoints.

    `earlier_records` are of all the study's skills before this one. `learned_sources` are the modules of those that
    were learned, and `learned_experts` are their weights, by task name.
    """

    def __init__(
        self,
        job: Job[SkillRecipe],
        earlier_records: Sequence[SkillRecord],
        learned_sources: Sequence[str],
        learned_experts: Mapping[str, Params],
    ) -> None:
        self._job = job
        self._earlier_records = earlier_records
        self._learned_sources = learned_sources
        self._settings = job.recipe.skills
        self._ppo = job.recipe.ppo
        self._layout = layout_of(job.recipe.env.name)

        steps_left_in_study = self._ppo.total_steps - sum(record.steps for record in earlier_records)
        self._step_budget = min(self._settings.steps_per_skill, steps_left_in_study)

        # These hold what came before the current version.
        self._version = 0
        self._past_experts = learned_experts
        self._past_steps = 0
        self._past_tests: list[SuccessTest] = []
        self._past_curve: list[CurvePoint] = []

        self.record = SkillRecord()
        self.training: SkillTrainer | None = None  # of the current version; None if there is none, or it diverged

    @property
    def curve(self) -> list[CurvePoint]:
        """The training curve covers every version, and its steps count from the skill's start."""
        curve = list(self._past_curve)
        if self.training:
            for point in self.training.trainer.curve:
                step = self._past_steps + (point["step"] or 0)
                curve.append({**point, "step": step, "version": self._version})
        return curve

    def run(self) -> None:
        """Try to learn the skill, unless the study has stopped, and put the outcome in `record`."""
        record = self.record
        for earlier in self._earlier_records:
            if earlier.stops:
                record.reason = f"The loop had stopped. {earlier.reason}"
                return
        if self._step_budget < self._ppo.steps_per_update:
            record.reason = "ppo.total_steps is spent."
            record.stops = True
            return

        try:
            self._learn()
            record.status = "learned"
        except SkillFailed as failure:
            self._record_failure(str(failure))
        except ModuleRejected as rejection:
            self._record_failure(f"Its code was rejected: {rejection}")
        except OutOfTokens:
            record.status = "failed" if record.exchanges else "not tried"
            record.reason = "skills.token_budget is spent."
            record.stops = True

    def _record_failure(self, reason: str) -> None:
        self.record.status = "failed"
        self.record.reason = reason
        self.record.stops = self._settings.on_failure == "stop"

    def _learn(self) -> None:
        source = self._job.recipe.module
        if source is None:
            self._write_and_try()
        else:
            self._start_version(self._accept(source))

        test = self._train(self._step_budget)
        target = self._settings.success_state_rate
        if test.success < target:
            raise SkillFailed(f"It reached {test.success:.0%} in {self.record.steps:,} steps, and needs {target:.0%}.")

    def _write_and_try(self) -> None:
        """Have the skill written, and revised after each trial that falls short. Fail if the last is too poor."""
        authoring = self._job.recipe.authoring
        assert authoring
        author = self._make_author(authoring)
        chain = author.write()
        trial = self._run_trial(chain, authoring.trial_steps)

        for _ in range(authoring.refinements):
            steps_left = self._step_budget - self._past_steps - trial.step
            if trial.success >= self._settings.success_state_rate or steps_left < self._ppo.steps_per_update:
                break
            try:
                revised = author.revise(chain, trial)
            except (SkillFailed, ModuleRejected, OutOfTokens):
                break  # no usable revision came, so the module that was just tried stays
            if revised is None:
                break
            chain = revised
            trial = self._run_trial(chain, authoring.trial_steps)

        if trial.success < authoring.trial_success:
            raise SkillFailed(f"Its trial reached {trial.success:.0%}, and needs {authoring.trial_success:.0%}.")

    def _make_author(self, authoring: Authoring) -> CodeAuthor | StructuredAuthor:
        recipe = self._job.recipe
        if authoring.writer is None:
            choose = _random_chooser(generator_for("random skill", recipe.seed, recipe.number))
        else:
            chat = open_writer_chat(authoring, self._layout, self._job)
            writer = Writer(authoring, chat, self._layout, self._earlier_records, self.record, recipe.seed)
            if authoring.form == "code":
                return CodeAuthor(writer, self._accept)
            choose = writer.choose
        return StructuredAuthor(choose, recipe.env.name, self._earlier_records, self.record, self._accept)

    def _accept(self, code: str) -> Chain:
        """Check a module and return its chain, or raise `ModuleRejected`. The record keeps it either way."""
        authoring = self._job.recipe.authoring
        is_rendered_by_craftline = authoring is not None and authoring.form == "structured"
        try:
            chain = chain_of(*self._learned_sources, code)
            if not is_rendered_by_craftline:  # other code is first run in a sandbox, to find its faults
                require_sound(chain.sources, self._layout, first_observations(self._env), self._settings)
        except ModuleRejected as error:
            self.record.validations.append(Validation(code=code, error=str(error)))
            raise
        self.record.validations.append(Validation(code=code, error=None))
        return chain

    def _run_trial(self, chain: Chain, trial_steps: int) -> SuccessTest:
        """Start a new version, train it for up to `trial_steps`, and return the deciding test."""
        self._start_version(chain)
        return self._train(self._past_steps + trial_steps)

    def _start_version(self, chain: Chain) -> None:
        """Make a trainer for this version of the module. A revised skill keeps what its experts have learned."""
        record = self.record
        if self.training:
            self._past_curve = self.curve  # first, since `curve` reads `_past_steps` and `_version`
            self._past_experts = self.training.experts
            self._past_tests = record.tests
            self._past_steps = record.steps
            self._version += 1
        self.training = SkillTrainer(self._job, self._env, chain, self._past_experts, self._version)

        module = chain.module
        record.name = module.name
        record.description = module.description
        record.tasks = chain.labels
        # The skill defines the tasks that are new in its module, and uses those of earlier skills.
        record.defines = [name for name in chain.expert_names if chain.definitions[name].module is module]
        record.uses = [name for name in chain.expert_names if name not in record.defines]

    def _train(self, last_step: int) -> SuccessTest:
        """Train the current version until it passes a test, or reaches `last_step`, and return the deciding test.

        `last_step` counts from the skill's start, but the step of the returned test counts from this version's.
        """
        training = self.training
        assert training
        try:
            return training.train(min(last_step, self._step_budget) - self._past_steps)
        except Diverged:
            self.training = None
            raise SkillFailed("PPO's loss was not finite. Check its rewards, or lower ppo.learning_rate.") from None
        finally:
            tests = [test.model_copy(update={"step": self._past_steps + test.step}) for test in training.tests]
            self.record.tests = [*self._past_tests, *tests]
            self.record.steps = self._past_steps + training.steps

    @functools.cached_property
    def _env(self) -> Environment:
        return load_environment(self._job.recipe.env, self._job.locations, self._job.execution.device)


def _random_chooser(generator: np.random.Generator) -> Chooser:
    """Return a stand-in for `Writer.choose` that ignores the question, and picks from the menus at random."""

    def choose(purpose: str, schema: JsonSchema, **variables: Any) -> Any:
        return random_answer(schema, generator)

    return choose
