"""A preflight tries out what a run will need, so that bad input is refused before the long work starts.

Whatever imports JAX or torch is imported where it is used, so that making a `Preflight` stays quick.

A *plan* lists an experiment's *steps*, each of which builds one partition of an asset from the settings in its
*recipe*. The *labeller* is the model that reads a prompt about the game and gives a vector, its *label*. Here the
*player* is a language model that chooses actions. A *world* is one copy of the game, and a *scene* is its observation
in words. `Locations` says where the user's own files are.
"""

import dataclasses
import pkgutil
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from assets.devices import keep_off_unwanted_gpus, refuse_long_training_on_cpu
from assets.games import games_played_by
from assets.planner.plan import Plan, Step
from assets.registry import GRAPH
from ops.data.settings import AdoptedRecipe
from ops.envs.hosting import hosting_games
from ops.envs.played import PlayedGame
from ops.envs.settings import CRAFTAX_GAMES, EnvSettings
from ops.execution.settings import ExecutionSettings
from ops.job import Trial
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import LEXICAL_BACKEND, LabellerSpec, WritingsRecipe
from ops.llm.labels.writer import Writer
from ops.llm.loading import unload_model
from ops.llm.player.settings import PlayerSpec
from ops.llm.text.settings import PromptSettings
from ops.llm.text.template import Template, load_template, read_template
from ops.policies.arms import LABEL_SOURCES
from ops.policies.settings import NO_ENCODER
from ops.randomness import key_for
from resources.errors import BadInput, CraftlineError, one_line
from resources.models.labeller import Prompt
from resources.plugins import Locations, is_pinned
from resources.store.label_cache import NO_CACHE
from resources.store.store import ArtifactStore

if TYPE_CHECKING:
    from ops.envs.worlds import JaxVectorEnv


_ASSETS_THAT_ONLY_READ_LABELS = ("probes", *(labels.stats for labels in LABEL_SOURCES))


# The sections of recipes that may name an encoder, with the setting that it comes from.
_ENCODER_FIELDS = {"ppo": "ppo.encoder", "awr": "awr.encoder", "network": "awr.encoder"}


class _UsersEncoder(NamedTuple):
    """A `_UsersEncoder` is a function that a step will apply to a game's observations."""

    pinned_name: str
    field: str
    env: EnvSettings


class _AssetPreflight(NamedTuple):
    """An asset that declares a `preflight` has that function called with a `Trial`."""

    function: str  # as `module:name`
    trial: Trial[Any]


@dataclass(frozen=True)
class Preflight:
    """A `Preflight` loads the game, makes a prompt and labels it, as far as the steps to be built will.

    Calling it does the work, which can be done in a worker. It is false if there is nothing to try. A part that no step
    needs is None. An error names, as its `steps`, those that would have been the first to fail in the same way.
    """

    asset_preflights: list[_AssetPreflight]
    games: tuple[PlayedGame, ...]  # those that don't come with Craftline
    encoders: tuple[_UsersEncoder, ...]
    env: EnvSettings | None
    prompts: PromptSettings | None
    in_play: LabellerSpec | None  # a labeller that has a template of its own for play
    writing: WritingsRecipe | None
    needs_frames: bool
    player: PlayerSpec | None
    labeller: LabellerSpec | None
    keeps_model: bool  # for the first steps, which are about to need it in the same process
    locations: Locations
    replies: Path
    execution: ExecutionSettings
    training_steps: list[Step] = dataclasses.field(compare=False)
    first_users: dict[Hashable, list[str]] = dataclasses.field(compare=False)  # the names of steps, by part

    @classmethod
    def of(cls, plan: Plan, steps: Sequence[Step], store: ArtifactStore) -> Self:
        """Make the preflight for `steps`, which are the steps of `plan` that this machine is about to build."""
        prompts = _first_recipe_field("labeller", steps)
        needs_env = prompts is not None or _first_recipe_field("env", steps) is not None
        labellers = _labellers_in(steps)
        labelling_step = step_to_try_labeller(steps)
        return cls(
            asset_preflights=_asset_preflights(plan, steps, store),
            games=tuple(dict.fromkeys(game for step in steps for game in games_played_by(step))),
            encoders=tuple(dict.fromkeys(encoder for step in steps for encoder in _users_encoders(step))),
            env=_fullest_env(plan) if needs_env else None,
            prompts=prompts,
            in_play=next((labeller for labeller in labellers if labeller.play_template), None),
            writing=_first_writing(steps),
            needs_frames=any(step.asset == "video" for step in steps),
            player=_first_recipe_field("llm", steps),
            labeller=_recipe_field("labeller", labelling_step) if labelling_step else None,
            keeps_model=_needs_model_next(steps, plan.experiment.execution),
            locations=steps[-1].locations,
            replies=store.replies,
            execution=plan.experiment.execution,
            training_steps=[step for step in steps if GRAPH[step.asset].is_checkpoint],
            first_users=_first_users(steps, labelling_step),
        )

    def without_models(self) -> Self:
        """Return the part that needs no model, and no GPU. The preflights of the other studies' assets load models."""
        device = "cpu" if self.execution.device == "cpu" else "auto"
        execution = self.execution.model_copy(update={"device": device})
        main_functions = {kind.preflight for kind in GRAPH.values() if kind.study_name == "main"}
        asset_preflights = [
            _AssetPreflight(function, replace(trial, execution=execution))
            for function, trial in self.asset_preflights
            if function in main_functions
        ]
        return replace(
            self,
            asset_preflights=asset_preflights,
            player=None,
            labeller=None,
            writing=None,
            training_steps=[],
            execution=execution,
        )

    def __bool__(self) -> bool:
        return bool(self.asset_preflights or self.games or self.encoders or self.env)

    def __call__(self) -> None:
        """Try each part, and raise an error that names the setting at fault for the first that fails."""
        keep_off_unwanted_gpus(self.execution)
        for step in self.training_steps:
            with self._trying(step.name):
                refuse_long_training_on_cpu(step, self.execution)

        with hosting_games():
            for game in self.games:
                from ops.envs.behaviour import sample_game

                with self._trying(game):
                    sample_game(game, self.locations)
            for encoder in self.encoders:
                from ops.policies.encoder_trial import try_encoder

                with self._trying(encoder):
                    try_encoder(*encoder, self.locations, self.execution.device)
            for function, trial in self.asset_preflights:
                with self._trying(function):
                    pkgutil.resolve_name(function)(trial)
            if self.env is not None:
                self._try_main_study(self.env)

        if not self.keeps_model:
            unload_model()

    @contextmanager
    def _trying(self, part: Hashable) -> Iterator[None]:
        """Have an error in the block name the steps that are the first to use `part`."""
        try:
            yield
        except CraftlineError as error:
            error.steps = tuple(self.first_users.get(part, ()))
            raise

    def _try_main_study(self, env: EnvSettings) -> None:
        if self.execution.device == "cuda":
            from resources.runtime.devices import torch_device

            torch_device(self.execution.device)  # it raises if there is no GPU to use

        with self._trying("env"), _blaming("env.name", "fails on a first observation"):
            world = self._first_world(env)
            world.env.spec.codec.pack(world.observations)

        with self._trying("prompts"), _blaming("env.name", "fails on a first observation"):
            prompt = self._first_prompt(world, self.prompts) if self.prompts else None
        texts = [prompt.text] if prompt else []

        if self.in_play:
            with self._trying("in_play"), _blaming("env.name", "fails on a first observation"):
                texts.append(self._first_prompt_in_play(world, self.in_play))

        if self.needs_frames and env.name not in CRAFTAX_GAMES:
            with self._trying("frames"), _blaming("evaluation.video", "needs frames"):
                self._first_world(env).pictures([0])

        if self.player:
            with self._trying("player"), _blaming("player.model", "fails on a first question"):
                self._try_player(env, self.player)

        if self.writing and prompt:
            with self._trying("writer"), _blaming("labeller.writer.model", "fails on a first prompt"):
                writer = Writer(self.writing.writer, self.writing.extract, self.locations, self.execution, self.replies)
                prompt = Prompt(writer.write(texts)[0].text)
        elif self.labeller and self.labeller.has_writer:  # it reads a reply, and the prompt may be too long for it
            prompt = Prompt("Any reply will do.")

        if self.labeller and prompt:
            with self._trying("labeller"), _blaming("labeller.model", "fails on a first prompt"):
                self._try_labeller(self.labeller, prompt)

    def _first_world(self, env: EnvSettings) -> "JaxVectorEnv":
        """Load the game, and start one world of it."""
        from ops.envs.loading import load_environment
        from ops.envs.worlds import JaxVectorEnv

        return JaxVectorEnv(load_environment(env, self.locations, self.execution.device), [key_for("preflight")])

    def _first_prompt(self, world: "JaxVectorEnv", prompts: PromptSettings) -> Prompt:
        """Make the prompt that a world's first scene would get in a dataset."""
        is_craftax_template = prompts.template in (read_template("full"), read_template("brief"))
        is_gymnasium_game = getattr(world.env, "flattener", None)
        if is_craftax_template and is_gymnasium_game:
            raise BadInput(
                "labeller.template gives Craftax's rules, and env.name is another game. Set it to plain, or your own.",
                field="labeller.template",
            )

        if prompts.future:
            from ops.data.random_play import random_episodes
            from ops.envs.loading import LoadedEnvironment
            from ops.llm.text.stored_steps import StoredStepPrompter

            assert isinstance(world.env, LoadedEnvironment)
            episodes = random_episodes(world.env, steps=prompts.future + prompts.history + 1, worlds=1)
            text = StoredStepPrompter(world.env, prompts, self.locations).prompts(episodes)["prompt"][0]
        else:
            text = _first_text(world, load_template(prompts.template, self.locations), prompts)
        frame = world.frames()[0] if prompts.reads_images else None
        return Prompt(text, frame, observation=world.observations[0])

    def _first_prompt_in_play(self, world: "JaxVectorEnv", labeller: LabellerSpec) -> str:
        template = load_template(labeller.template_in_play, self.locations, labeller.play_field)
        return _first_text(world, template, labeller)

    def _try_player(self, env: EnvSettings, player: PlayerSpec) -> None:
        from ops.llm.player.language_agent import start_language_policy

        world = self._first_world(env)
        policy = start_language_policy(world.env, player, self.locations, self.execution, NO_CACHE)
        policy.choose(world, np.ones(1, bool))

    def _try_labeller(self, labeller: LabellerSpec, prompt: Prompt) -> None:
        labelling = load_labelling(labeller, self.locations, self.execution)
        if _only_generates(labeller):
            labelling.generate([prompt])
        else:
            labelling.label([prompt])


def _first_text(world: "JaxVectorEnv", template: Template, prompts: PromptSettings) -> str:
    """Write the prompt of a world's first scene, with no future. That has no history, so it stands in for its own."""
    from ops.llm.text.prompting import Past, prompt_texts

    observations = world.observations
    past = Past(observations.repeat(prompts.history, axis=0), *np.zeros((2, prompts.history), int))
    [text] = prompt_texts(world.env, template, prompts, observations, [past])
    return text


def _needs_model_next(steps: Sequence[Step], execution: ExecutionSettings) -> bool:
    """Say whether a step here labels before any trains. With a queue, other processes label, and need the GPUs."""
    if execution.queue.enabled:
        return False
    for step in steps:
        if GRAPH[step.asset].is_checkpoint:
            return False
        if isinstance(_recipe_field("labeller", step), LabellerSpec) or _recipe_field("llm", step):
            return True
    return False


def _labellers_in(steps: Sequence[Step]) -> list[LabellerSpec]:
    labellers = [_recipe_field("labeller", step) for step in steps]
    return [labeller for labeller in labellers if isinstance(labeller, LabellerSpec)]


def _first_writing(steps: Sequence[Step]) -> WritingsRecipe | None:
    """Return the writer that any step asks, with the part of its replies that is kept, or None if none does."""
    for step in steps:
        if isinstance(step.recipe, WritingsRecipe):
            return step.recipe
        labeller = _recipe_field("labeller", step)
        plays_with_a_labeller = GRAPH[step.asset].plays and isinstance(labeller, LabellerSpec)
        if plays_with_a_labeller and labeller.has_writer:
            return WritingsRecipe.part_of(labeller)
    return None


def step_to_try_labeller(steps: Sequence[Step]) -> Step | None:
    """Return the last step that loads a labeller, or None if none does.

    The model itself is preferred to its untrained twin, and that to the lexical control. A control needs only a part of
    what the model does.
    """
    labelling_steps = [step for step in reversed(steps) if isinstance(_recipe_field("labeller", step), LabellerSpec)]

    return min(labelling_steps, key=lambda step: _rank_of(_recipe_field("labeller", step)), default=None)


def _rank_of(labeller: LabellerSpec) -> tuple[bool, bool]:
    return labeller.backend == LEXICAL_BACKEND, labeller.random_weights is not None


def _only_generates(labeller: LabellerSpec) -> bool:
    return labeller == labeller.for_generating()


def _first_users(steps: Sequence[Step], labelling_step: Step | None) -> dict[Hashable, list[str]]:
    """Return, for each part that is tried, the names of the steps that use it in the first asset that does."""
    tried_labeller = _recipe_field("labeller", labelling_step) if labelling_step else None
    first_asset: dict[Hashable, str] = {}
    names = defaultdict(list)
    for step in steps:
        for part in _parts_used_by(step, tried_labeller):
            if first_asset.setdefault(part, step.asset) == step.asset:
                names[part].append(step.name)
    return dict(names)


def _parts_used_by(step: Step, tried_labeller: LabellerSpec | None) -> set[Hashable]:
    """Return the step's name, games and encoders, its asset's own trial, and a word for each other part it uses."""
    kind = GRAPH[step.asset]
    parts: set[Hashable] = {step.name, *games_played_by(step), *_users_encoders(step)}
    if kind.preflight and kind.needs_preflight(step.recipe):
        parts.add(kind.preflight)

    labeller = _recipe_field("labeller", step)
    is_used = {
        "env": _recipe_field("env", step) is not None,
        "prompts": labeller is not None,
        "frames": step.asset == "video",
        "player": _recipe_field("llm", step) is not None,
        "writer": _first_writing([step]) is not None,
    }
    if isinstance(labeller, LabellerSpec) and tried_labeller:
        is_same_model = _rank_of(labeller) == _rank_of(tried_labeller)
        is_used["labeller"] = is_same_model and _only_generates(labeller) == _only_generates(tried_labeller)
        is_used["in_play"] = bool(kind.plays and labeller.play_template)
    return parts | {part for part in is_used if is_used[part]}


def _asset_preflights(plan: Plan, steps: Sequence[Step], store: ArtifactStore) -> list[_AssetPreflight]:
    preflights = []
    for kind in GRAPH.values():
        if kind.preflight is None:
            continue
        asset_steps = [step for step in steps if step.asset == kind.name and kind.needs_preflight(step.recipe)]
        if asset_steps:
            recipes = [step.recipe for step in asset_steps]
            study_section = dict(plan.experiment).get(kind.study_name)
            trial = Trial(recipes, study_section, asset_steps[-1].locations, plan.experiment.execution, store)
            preflights.append(_AssetPreflight(kind.preflight, trial))
    return preflights


def _users_encoders(step: Step) -> Iterator[_UsersEncoder]:
    sections = vars(step.recipe)
    for section, field in _ENCODER_FIELDS.items():
        name = getattr(sections.get(section), "encoder", NO_ENCODER)
        if is_pinned(name):
            yield _UsersEncoder(name, field, sections["env"].without_scenes())


def _fullest_env(plan: Plan) -> EnvSettings | None:
    """Return the plan's game, with the settings of its scenes if any step has those."""
    envs = [_recipe_field("env", step) for step in plan.steps.values()]
    envs = [env for env in envs if env is not None]
    return max(envs, key=lambda env: env != env.without_scenes(), default=None)


def _first_recipe_field(field: str, steps: Iterable[Step]) -> Any:
    """Return the first value of `field` among the steps' recipes, or None if none has one that it loads."""
    for step in steps:
        value = _recipe_field(field, step)
        if value is not None:
            return value
    return None


def _recipe_field(field: str, step: Step) -> Any:
    """Return a field of a step's recipe, or None if there is no such field, or if it is not to be tried here."""
    if GRAPH[step.asset].study_name != "main":  # the other studies' assets have preflights of their own
        return None
    # These name a game or a labeller only to say where their data came from.
    if step.asset in _ASSETS_THAT_ONLY_READ_LABELS or isinstance(step.recipe, AdoptedRecipe) or "kept" in step.settings:
        return None
    return vars(step.recipe).get(field)


@contextmanager
def _blaming(field: str, problem: str) -> Iterator[None]:
    """Turn any error in the block into a `BadInput` about the setting `field`."""
    try:
        with hosting_games():
            yield
    except CraftlineError as error:
        refusal = BadInput(error.message, file=error.file, field=error.field or field)
        refusal.check = error.check
        raise refusal from error
    except Exception as error:
        raise BadInput(f"{field} {problem} ({one_line(error)}). Fix it, or choose another.", field=field) from error
