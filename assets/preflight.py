"""Trying out what a run will need, so that bad input is refused before the long work starts."""

import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from assets.games import games_played_by
from assets.planner.plan import Plan, Step
from assets.registry import GRAPH
from ops.data.settings import AdoptedRecipe
from ops.envs.hosting import hosting_games
from ops.envs.played import PlayedGame
from ops.envs.settings import GAMES, EnvSettings
from ops.execution.settings import ExecutionSettings
from ops.job import Trial
from ops.llm.labels.backends import unload_model
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import LEXICAL_BACKEND, LabellerSpec
from ops.llm.player.settings import PlayerSpec
from ops.llm.text.settings import PromptSettings
from ops.llm.text.template import load_template, read_template
from ops.policies.arms import LABEL_SOURCES
from ops.randomness import key_for
from resources.errors import BadInput, CraftlineError, one_line
from resources.models.labeller import Prompt
from resources.plugins import Locations
from resources.store.label_cache import NO_CACHE
from resources.store.store import ArtifactStore

if TYPE_CHECKING:
    from ops.envs.worlds import JaxVectorEnv


@dataclass(frozen=True)
class Preflight:
    """Loads the environment, makes a prompt and labels it, as far as the steps will."""

    trials: list[tuple[str, Trial[Any]]]  # each after the reference to an asset's own preflight
    games: tuple[PlayedGame, ...]  # those that don't come with Craftline
    env: EnvSettings | None  # None if no step needs one
    prompts: PromptSettings | None
    needs_frames: bool
    player: PlayerSpec | None
    labeller: LabellerSpec | None
    trains_first: bool  # PPO, which should have the device to itself
    locations: Locations
    execution: ExecutionSettings

    @classmethod
    def of(cls, plan: Plan, steps: Sequence[Step], store: ArtifactStore) -> Self:
        execution, locations, trials = plan.experiment.execution, steps[-1].locations, []
        for kind in GRAPH.values():
            if kind.preflight and (
                own := [s for s in steps if s.asset == kind.name and kind.needs_preflight(s.recipe)]
            ):
                stated, recipes = dict(plan.experiment).get(kind.group), [step.recipe for step in own]
                trials.append((kind.preflight, Trial(recipes, stated, own[-1].locations, execution, store)))
        prompts, trying = _first("labeller", steps), step_to_try_labeller(steps)
        envs = [vars(step.recipe).get("env") for step in plan.steps.values() if not _loads_nothing(step)]
        env = max(filter(None, envs), key=lambda env: env != env.without_scenes(), default=None)
        env = env if prompts or _first("env", steps) else None
        needs_frames = any(step.asset == "video" for step in steps)
        labeller = _first("labeller", [trying]) if trying else None
        trains_first = any(step.asset == "ppo_policy" for step in steps)
        games = tuple(dict.fromkeys(game for step in steps for game in games_played_by(step)))
        player = _first("llm", steps)
        return cls(trials, games, env, prompts, needs_frames, player, labeller, trains_first, locations, execution)

    def without_models(self) -> Self:
        """Give the part that needs no model, and no GPU. The further studies' own trials load models."""
        execution = self.execution.model_copy(update={"device": "auto"})
        main_preflights = {kind.preflight for kind in GRAPH.values() if kind.group == "main"}
        trials = [
            (reference, replace(trial, execution=execution))
            for reference, trial in self.trials
            if reference in main_preflights
        ]
        return replace(self, trials=trials, player=None, labeller=None, trains_first=False, execution=execution)

    def __bool__(self) -> bool:
        return bool(self.trials or self.games or self.env)

    def __call__(self) -> None:
        with hosting_games():
            self._try_all()

    def _try_all(self) -> None:
        for game in self.games:
            from ops.envs.behaviour import sample_of

            sample_of(game, self.locations)
        for reference, trial in self.trials:
            pkgutil.resolve_name(reference)(trial)
        if (env := self.env) is None:
            return
        locations, execution = self.locations, self.execution
        if execution.device == "cuda":
            from resources.runtime.devices import torch_device

            torch_device(execution.device)
        with _blaming("env.name", "fails on a first observation"):
            prompt = _try_environment(env, self.prompts, locations, execution)
        if self.needs_frames and env.name not in GAMES:
            with _blaming("evaluation.video", "needs frames"):
                _first_world(env, locations, execution).pictures([0])
        if self.player:
            with _blaming("player.model", "fails on a first question"):
                _try_player(env, self.player, locations, execution)
        if (spec := self.labeller) and prompt:
            with _blaming("labeller.model", "fails on a first prompt"):
                _try_labeller(spec, prompt, locations, execution)
        if self.trains_first:
            unload_model()


def _first(field: str, steps: Iterable[Step]) -> Any:
    """That part of the first recipe that has it."""
    values = (vars(step.recipe).get(field) for step in steps if not _loads_nothing(step))
    return next(filter(None, values), None)


def step_to_try_labeller(steps: Sequence[Step]) -> Step | None:
    """The last that loads one, and the model itself before a control, which needs only a part of it."""
    specs = [(step, vars(step.recipe).get("labeller")) for step in reversed(steps) if not _loads_nothing(step)]
    loading = [(step, spec) for step, spec in specs if isinstance(spec, LabellerSpec)]
    loading.sort(key=lambda pair: (pair[1].backend == LEXICAL_BACKEND, pair[1].random_weights is not None))
    return loading[0][0] if loading else None


def _loads_nothing(step: Step) -> bool:
    """These name an environment or a labeller only to say what their data came from, or try it themselves."""
    if GRAPH[step.asset].group != "main":
        return True
    readers = ("probes", *(labels.stats for labels in LABEL_SOURCES))
    return step.asset in readers or isinstance(step.recipe, AdoptedRecipe) or "kept" in step.settings


def _first_world(settings: EnvSettings, locations: Locations, execution: ExecutionSettings) -> "JaxVectorEnv":
    from ops.envs.loading import load_environment
    from ops.envs.worlds import JaxVectorEnv

    return JaxVectorEnv(load_environment(settings, locations, execution.device), [key_for("preflight")])


def _try_environment(
    settings: EnvSettings, prompts: PromptSettings | None, locations: Locations, execution: ExecutionSettings
) -> Prompt | None:
    """Returns the first scene's prompt, if prompts are wanted."""
    from ops.llm.text.prompting import Past, prompt_texts

    env = (world := _first_world(settings, locations, execution)).env
    env.spec.codec.pack(observations := world.observations)
    if prompts is None:
        return None
    is_for_craftax = prompts.template in (read_template("full"), read_template("brief"))
    if is_for_craftax and getattr(env, "flattener", None):
        problem = "labeller.template gives Craftax's rules, and env.name is another game. Set it to plain, or your own."
        raise BadInput(problem, field="labeller.template")
    past = Past(observations.repeat(prompts.history, axis=0), *np.zeros((2, prompts.history), int))
    [text] = prompt_texts(env, load_template(prompts.template, locations), prompts, observations, [past])
    return Prompt(text, world.frames()[0] if prompts.reads_images else None, observation=observations[0])


def _try_labeller(spec: LabellerSpec, prompt: Prompt, locations: Locations, execution: ExecutionSettings) -> None:
    model = load_labelling(spec, locations, execution)
    (model.generate if spec == spec.for_generating() else model.label)([prompt])


def _try_player(settings: EnvSettings, spec: PlayerSpec, locations: Locations, execution: ExecutionSettings) -> None:
    from ops.llm.player.language_agent import start_language_policy

    world = _first_world(settings, locations, execution)
    start_language_policy(world.env, spec, locations, execution, NO_CACHE).choose(world, np.ones(1, bool))


@contextmanager
def _blaming(field: str, problem: str) -> Iterator[None]:
    try:
        with hosting_games():
            yield
    except CraftlineError as error:
        raise BadInput(error.message, file=error.file, field=error.field or field) from error
    except Exception as error:
        raise BadInput(f"{field} {problem} ({one_line(error)}). Fix it, or choose another.", field=field) from error
