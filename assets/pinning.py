"""Pinning replaces the names in an experiment with content: a model's revision, or a template's or module's text.

A fingerprint covers the pinned settings. So editing a file changes it, and moving the file doesn't.

A *fingerprint* is the hash that decides whether something is built again. The planner makes a `Pinned`, and each asset
takes from it the settings that shape its output, which are its *recipe*. `X.part_of(y)` makes an `X` from the keys that
it shares with `y`.

The *labeller* is the model that reads a prompt about the game and gives a vector, its *label*. A *scene* is an
observation described in words. In the games with instructions, *wordings* are the ways to phrase each goal, split into
train and test. A *condition* is a change that a policy meets only in evaluation, such as zeroed labels.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from assets.settings import Experiment
from ops.algorithms.online.settings import open_start
from ops.data.imports.settings import ImportedShard
from ops.envs.craftax.wordings import SHIPPED_WORDINGS, Wordings, letters_of, read_wordings
from ops.envs.settings import CRAFTAX_GAMES, INSTRUCTION_GAMES, EnvSettings, is_jax, symbolic_game_of
from ops.evaluation.settings import BEHAVIOURS_FIELD, EnvChange, PinnedCondition, SteeringTest
from ops.llm.chat.settings import SECTIONS, ChatSettings
from ops.llm.labels.fitting import fit_to_model
from ops.llm.labels.settings import (
    EMBEDDINGS_BACKEND,
    NO_WRITER,
    WRITER_SECTION,
    LabellerSettings,
    LabellerSpec,
    WriterSettings,
)
from ops.llm.player.examples import read_examples
from ops.llm.player.settings import PlayerSettings, PlayerSpec
from ops.llm.text.behaviours import Behaviour, behaviours_from_json, behaviours_to_json, read_behaviours
from ops.llm.text.settings import CAPTIONS_FIELD, PLAY_TEMPLATE_FIELD, TEMPLATE_FIELD, PromptSettings
from ops.llm.text.template import read_template
from ops.policies.arms import LEXICAL, LabelSource, live_labels_of
from ops.policies.card import PolicyCard
from ops.policies.settings import CRAFTAX_ENCODER, NO_ENCODER
from ops.randomness import key_for
from ops.settings import AUTO
from resources import plugins
from resources.errors import BadInput
from resources.files import sha256_of_files, sha256_of_json
from resources.models.revisions import ModelResolver, ResolvedModel, hub_key, is_folder
from resources.models.thinking import Thinking
from resources.models.traits import TraitsQuery
from resources.store.artifact import Artifact
from resources.store.lineage import start_name

_RULES_OF_ANY_GAME = "You are playing a game. Earn as much reward as you can."

PinnedCode = dict[tuple[str, str], str]
"""`PinnedCode` has the pinned name of each user's code that has been read, by its reference and its setting."""


class UnresolvedModel(Exception):
    """A model's revision can't be known, since this machine is offline and has never seen the model."""


class Pinned:
    """A `Pinned` gives parts of an experiment's settings with their names pinned to content, for use in recipes.

    Each name is pinned when it is first needed, so a plan that stops before labelling never asks about the model. It
    is not read again, so it takes a new `Pinned` to notice an edit. The variants of a sweep may share `pinned_code`.
    """

    def __init__(self, experiment: Experiment, models: ModelResolver, pinned_code: PinnedCode | None = None) -> None:
        self.experiment = experiment
        self.locations: dict[str, str] = {}  # for each pinned name so far, where its files are
        self.revisions: dict[str, str] = {}  # the revision of each model from the hub, by its section
        self._models = models
        self._conditions: dict[tuple[str, EnvSettings, PromptSettings | None], PinnedCondition] = {}
        self._pinned_code = {} if pinned_code is None else pinned_code

    # --- The game ---

    @cached_property
    def env(self) -> EnvSettings:
        """These are the game's settings, without those that affect only the text of its scenes."""
        env = self.experiment.env
        goals: list[str] = []
        if env.name in INSTRUCTION_GAMES:
            goals = sorted(set(env.goals) or self._wordings)
        name = self._pin_code(env.name, "env.name")
        return EnvSettings(name=name, time_limit=env.time_limit, version=env.version, goals=tuple(goals))

    @cached_property
    def described_env(self) -> EnvSettings:
        """These are the game's settings, including those that affect the text of its scenes."""
        env = self.experiment.env
        describe = self._pin_code(env.describe, "env.describe") if env.describe else None
        wordings = _wordings_as_json(self.env.goals, self._wordings) if self.env.goals else None
        return EnvSettings.part_of(self.env, describe=describe, wordings=wordings, split=env.split)

    @cached_property
    def _wordings(self) -> Wordings:
        env = self.experiment.env
        wordings = read_wordings(Path(env.wordings or SHIPPED_WORDINGS))
        _require_wordings(env.goals, wordings)  # now, before PPO spends hours on a goal that has none
        return wordings

    def condition(self, name: str, env: EnvSettings, prompts: PromptSettings | None) -> PinnedCondition:
        """Pin the evaluation condition `name`, for a policy that was trained in `env` and on `prompts`.

        `prompts` is None for a policy that reads no labels.
        """
        key = (name, env, prompts)
        if key not in self._conditions:  # every policy asks
            self._conditions[key] = self._pin_condition(name, env, prompts)
        return self._conditions[key]

    def _pin_condition(self, name: str, env: EnvSettings, prompts: PromptSettings | None) -> PinnedCondition:
        condition = self.experiment.evaluation.conditions[name]
        section = f"evaluation.conditions.{name}"
        changed_env = self._change_env(env, condition.env, f"{section}.env")

        template = None
        for key in ("template", "play_template"):
            typed = getattr(condition.labeller, key)
            if typed and prompts:  # it need not show the scene, since the condition may mean to hide it
                template = self._pin_template(typed, f"{section}.labeller.{key}", needs=(), is_for_play=True)

        return PinnedCondition(
            name=name,
            env=changed_env if prompts else changed_env.without_scenes(),
            labels=condition.labels,
            every=condition.labeller.every,
            template=template,
            start=condition.start,
        )

    def _change_env(self, env: EnvSettings, change: EnvChange, section: str) -> EnvSettings:
        """Return `env` with a condition's changes, pinned. `section` is where they are written, for errors."""
        changes = change.model_dump(exclude_none=True)
        for key in ("wordings", "split"):
            if key in changes and not env.goals:
                problem = f"{section}.{key} is only for {' and '.join(INSTRUCTION_GAMES)}. Leave it out."
                raise BadInput(problem, field=f"{section}.{key}")

        for key in ("name", "describe"):
            if key in changes:
                changes[key] = self._pin_code(changes[key], f"{section}.{key}")

        if change.wordings:
            wordings = read_wordings(Path(change.wordings))
            changes["wordings"] = _wordings_as_json(env.goals, wordings)
            if changes.get("split", env.split) == "test":
                _require_held_out(wordings, env, change.wordings, f"{section}.wordings")
        return EnvSettings.part_of(env, **changes)

    # --- Prompts and labels ---

    @cached_property
    def prompts(self) -> PromptSettings:
        """These are the settings of prompts, with the template's text in place of its name."""
        labeller = self.experiment.labeller
        needs = []
        if labeller.history:
            needs.append("history")
        if labeller.future:
            needs.append("future")
        elif labeller.inputs != "image":
            needs.append("scene")
        template = self._pin_template(labeller.template, TEMPLATE_FIELD, needs, is_for_play=False)

        captions = None
        if labeller.captions:
            captions = behaviours_to_json(self._pin_behaviours(labeller.captions, CAPTIONS_FIELD, "train"))
        return PromptSettings.part_of(labeller, template=template, captions=captions)

    def _pin_template(self, name: str, field: str, needs: Sequence[str], *, is_for_play: bool) -> str:
        """Return a template's text, or the pinned name of a function. A text must use the variables that it `needs`."""
        if plugins.is_reference(name):
            return self._pin_code(name, field)
        if name == AUTO:
            name = "full" if is_jax(self.experiment.env.name) and not self.experiment.env.describe else "plain"
        return read_template(name, field=field, needs=needs, is_for_play=is_for_play)

    @cached_property
    def writer(self) -> WriterSettings:
        """These are the settings of the labeller's writer, with its model's revision."""
        labeller = self.experiment.labeller
        if not labeller.has_writer:
            return NO_WRITER
        pinned_keys = self.chat_model_settings(WRITER_SECTION, labeller.writer)
        return WriterSettings.part_of(labeller.writer, **pinned_keys)

    @cached_property
    def labeller(self) -> LabellerSpec:
        """The pinned labeller has its template's text, its model's revision, and a choice made for each `auto`."""
        labeller = self.experiment.labeller
        pinned: dict[str, Any] = {
            "template": self.prompts.template,
            "captions": self.prompts.captions,
            "writer": self.writer,
            # These two stand only if there is no model to ask. `_pin_labeller_model` replaces them.
            "pooling": "last" if labeller.pooling == AUTO else labeller.pooling,
            "chat": labeller.chat is not False,
        }

        if labeller.play_template:
            pinned["play_template"] = self._pin_template(
                labeller.play_template, PLAY_TEMPLATE_FIELD, needs=(), is_for_play=True
            )

        # Two spellings of one thing must share a fingerprint.
        auto_pool_over = "generated" if labeller.generate_tokens else "prompt"
        if labeller.pool_over == auto_pool_over:
            pinned["pool_over"] = "auto"
        if not labeller.generate_tokens or not labeller.temperature:
            pinned["temperature"] = 0
            pinned["generation_seed"] = 0

        if not labeller.is_built_in:
            pinned["backend"] = self._pin_code(labeller.backend, "labeller.backend")
            if is_folder(labeller.model):
                pinned["model"] = self._pin_folder(labeller.model, _digest_of_files(labeller.model, "**/*"))
        elif labeller.backend not in ("http", EMBEDDINGS_BACKEND) or labeller.width is None:
            # With a width, a server's model is taken on trust.
            pinned |= self._pin_labeller_model(labeller)
        return LabellerSpec.part_of(labeller, **pinned)

    def _pin_labeller_model(self, labeller: LabellerSettings) -> dict[str, Any]:
        """Return the labeller's settings that depend on its model, such as its revision, width and layer."""
        pinned_name, model = self.resolve_model("labeller", labeller.model, labeller.revision)
        trust_remote_code = self.experiment.execution.trust_remote_code
        question = TraitsQuery(labeller.model, model.revision, labeller.reads_images, trust_remote_code)
        traits = self._models.traits(question, model, is_served=labeller.backend != "transformers")
        if traits is None:
            raise UnresolvedModel(f"labeller.model {labeller.model}")

        fitted_settings = fit_to_model(labeller, traits)
        if fitted_settings["pooling"] == "sentence" and is_folder(labeller.model):
            # A sentence model keeps its pooling and its last layers in numbered folders, which count too.
            modules_digest = _digest_of_files(labeller.model, "[0-9]*_*/*")
            pinned_name = self._pin_folder(labeller.model, sha256_of_json([model.revision, modules_digest]))
        return {"model": pinned_name, "revision": model.revision, **fitted_settings}

    def labeller_of(self, labels: LabelSource, trained: LabellerSpec | None = None) -> LabellerSpec:
        """Return the labeller that makes `labels`, which is the experiment's or a control's version of it.

        `trained` is the labeller that an existing checkpoint was trained with. A control then keeps that one's random
        weights or its lexical width.
        """
        weights_seed = int(key_for("untrained weights", self.experiment.seed)[0])
        if trained and trained.random_weights is not None:
            weights_seed = trained.random_weights

        labeller = labels.labeller(self.labeller, weights_seed)
        if trained and labels is LEXICAL:
            return LabellerSpec.part_of(labeller, width=trained.width)
        return labeller

    # --- Steering ---

    @cached_property
    def steering(self) -> SteeringTest:
        """The test of steering has its behaviours, with the wordings to ask with and any measure's code pinned."""
        steering = self.experiment.steering
        labeller = self.experiment.labeller
        assert steering.behaviours
        behaviours = self._pin_behaviours(steering.behaviours, BEHAVIOURS_FIELD, steering.split)
        if steering.split == "test" and self.prompts.captions:
            _require_not_in_captions(behaviours, behaviours_from_json(self.prompts.captions))

        # This is only for its refusal of a template that leaves the request out.
        self._pin_template(labeller.template_in_play, labeller.play_field, ["instruction"], is_for_play=True)
        return SteeringTest.part_of(steering, behaviours=behaviours)

    def _pin_behaviours(self, name_or_path: str, field: str, split: str) -> tuple[Behaviour, ...]:
        """Read a file of behaviours, each with its wordings of one split, and pin any measure that is a function."""
        behaviours = []
        for name, listed in read_behaviours(name_or_path, field).items():
            if split not in listed.wordings:
                problem = f"{name_or_path}: {name} has no {split} wordings, which {field} needs. Add a list of them."
                raise BadInput(problem, file=name_or_path, field=field)
            measure = self._pin_code(listed.measure, field)
            behaviours.append(Behaviour(name=name, measure=measure, wordings=tuple(listed.wordings[split])))
        return tuple(behaviours)

    # --- Data, learners and checkpoints ---

    @cached_property
    def imports(self) -> dict[str, ImportedShard]:
        """The imported shards are listed here by their partitions of the asset `imported`."""
        return {shard.partition: shard for shard in self.experiment.dataset.imported_shards.values()}

    @cached_property
    def learner(self) -> str | None:
        """The user's offline learner, if `awr.learner` names one, is pinned to its code."""
        learner = self.experiment.awr.learner
        return None if learner is None else self._pin_code(learner, "awr.learner")

    @cached_property
    def ppo_encoder(self) -> str:
        """The encoder in `ppo.encoder` is pinned to its code, and `auto` is decided."""
        return self._pin_encoder(self.experiment.ppo.encoder, "ppo.encoder")

    @cached_property
    def awr_encoder(self) -> str:
        """The encoder in `awr.encoder` is pinned to its code, and `auto` is decided."""
        return self._pin_encoder(self.experiment.awr.encoder, "awr.encoder")

    @property
    def encoder_locations(self) -> dict[str, str]:
        """The user's own encoders are in these places, by their pinned names."""
        names = (self.ppo_encoder, self.awr_encoder)
        return {name: self.locations[name] for name in names if plugins.is_pinned(name)}

    def _pin_encoder(self, name: str, field: str) -> str:
        if plugins.is_pinned(name):  # as copied from a checkpoint's card
            raise BadInput(f"{field} is {name}. Leave out the @ and what follows it.", field=field)
        if name != AUTO:
            return self._pin_code(name, field)
        return CRAFTAX_ENCODER if symbolic_game_of(self.experiment.env.name) else NO_ENCODER

    @cached_property
    def ppo_checkpoint(self) -> str | None:
        """The checkpoint in `ppo.checkpoint`, if there is one, is named by its content."""
        folder = self.experiment.ppo.checkpoint  # `with_imports` has turned its name into its folder
        if folder is None:
            return None
        return self._pin_checkpoint(Artifact.open(Path(folder)), folder)

    @cached_property
    def online_start(self) -> str:
        """Online training starts from `scratch`, from `awr`, or from a checkpoint that is named by its content."""
        online = self.experiment.online
        if not online.starts_from_folder:
            return online.start

        checkpoint = open_start(online.start)
        card = PolicyCard.read(checkpoint)
        self._require_same_labeller(card)
        if plugins.is_pinned(card.encoder) and card.encoder != self.awr_encoder:
            raise BadInput(
                f"online.start was trained with the encoder {checkpoint.manifest.locations[card.encoder]}. "
                "Set awr.encoder to that function, as it was then.",
                field="awr.encoder",
            )
        return self._pin_checkpoint(checkpoint, online.start)

    @cached_property
    def start_labeller(self) -> LabellerSpec | None:
        """The checkpoint in `online.start`, if there is one, was trained with this labeller."""
        online = self.experiment.online
        return PolicyCard.read(open_start(online.start)).labeller if online.starts_from_folder else None

    def _require_same_labeller(self, start: PolicyCard) -> None:
        """Refuse a checkpoint in `online.start` that would get other labels than it was trained on."""
        labels = live_labels_of(start.player)
        if start.labeller is None or labels is None:
            return

        changes = start.labeller.differences(self.labeller_of(labels, start.labeller).for_using())
        if changes:
            raise BadInput(
                f"online.start was trained with another labeller: {'; '.join(changes.values())}. Use the same one.",
                field=next(iter(changes)),
            )

    # --- Chat models ---

    @cached_property
    def player(self) -> PlayerSpec:
        """These are the settings of the language model that plays, with its rules, examples and revision."""
        player = self.experiment.player
        if player.form == "plain":
            player = player.without("history")

        if self.env.name in CRAFTAX_GAMES:
            default_rules = read_template("full").partition("{%")[0].strip()  # the template opens with the rules
        else:
            default_rules = _RULES_OF_ANY_GAME
        examples = [example for file in player.examples for example in read_examples(Path(file), player.scene)]

        return PlayerSpec.part_of(
            player,
            rules=player.rules or default_rules,
            examples=examples[-player.max_examples :],
            **self.chat_model_settings(SECTIONS["player"], player),
        )

    def chat_model_settings(self, section: str, chat: ChatSettings) -> dict[str, Any]:
        """Return the settings to replace in `chat`, which is set in `section`, so that its model is pinned."""
        if chat.backend == "openai":  # an endpoint's model is taken on trust, and it chooses the precision
            return {"dtype": ChatSettings().dtype}
        pinned_name, model = self.resolve_model(section, chat.model, chat.revision)
        pinned: dict[str, Any] = {"model": pinned_name, "revision": model.revision}
        if chat.thinking is None:
            pinned["thinking"] = _default_thinking(chat, self._models.thinking(chat.model, model, f"{section}.model"))
        return pinned

    # --- Pinning one name ---

    def resolve_model(self, section: str, name: str, revision: str | None) -> tuple[str, ResolvedModel]:
        """Find the model that `section` of the experiment names. Return its name for fingerprints, and the model."""
        revision = self.experiment.source.commits.get(hub_key(name, revision), revision)
        model = self._models.resolve(name, revision, f"{section}.model")
        if model is None:
            raise UnresolvedModel(f"{section}.model {name}")
        if is_folder(name):
            return self._pin_folder(name, model.revision), model
        self.revisions[section] = model.revision
        return name, model

    def _pin_folder(self, folder: str, digest: str) -> str:
        pinned_name = f"folder@{digest[:16]}"
        self.locations[pinned_name] = folder
        return pinned_name

    def _pin_checkpoint(self, checkpoint: Artifact, folder: str) -> str:
        pinned_name = start_name(checkpoint.manifest)
        self.locations[pinned_name] = folder
        return pinned_name

    def _pin_code(self, name: str, field: str) -> str:
        """Add the code's digest to a reference to a user's code. Any other name stays as it is."""
        if not plugins.needs_pinning(name, field):
            return name
        if (name, field) not in self._pinned_code:
            self._pinned_code[name, field] = plugins.pin(name, field)
        pinned_name = self._pinned_code[name, field]
        self.locations[pinned_name] = name
        return pinned_name


def _default_thinking(chat: ChatSettings, thinking: Thinking) -> bool | None:
    """Choose the setting `thinking` where it was left empty. None keeps the fingerprints and the stored replies."""
    if thinking == "none":
        return None
    if isinstance(chat, WriterSettings) and thinking == "opened by the model":
        return None  # a thought that shows its tag has never been taken for a writing
    if isinstance(chat, PlayerSettings):  # which may be asked for a name alone, or for a sentence or two
        return chat.reasoning_tokens > 0 and not chat.constrained
    return True


def _digest_of_files(folder: str, pattern: str) -> str:
    files = [path for path in Path(folder).glob(pattern) if path.is_file()]
    return sha256_of_files(Path(folder), files)


def _require_held_out(wordings: Wordings, trained: EnvSettings, file: str, field: str) -> None:
    """Refuse a condition's test wording that the policy was trained on, under any goal."""
    if trained.wordings is None:  # the policy read none
        return

    seen = {letters_of(wording) for splits in json.loads(trained.wordings).values() for wording in splits["train"]}
    for goal in trained.goals:
        for wording in wordings[goal]["test"]:
            if letters_of(wording) in seen:
                raise BadInput(
                    f"{file}: {wording!r}, in {goal}'s test, is one of the wordings that training uses. "
                    "Replace it with one that the policies have not seen.",
                    file=file,
                    field=field,
                )


def _require_not_in_captions(tested: Sequence[Behaviour], captioned: Sequence[Behaviour]) -> None:
    """Refuse a test wording that also captions the dataset, as it can where the two come from different files."""
    seen = {letters_of(wording) for behaviour in captioned for wording in behaviour.wordings}
    for behaviour in tested:
        for wording in behaviour.wordings:
            if letters_of(wording) in seen:
                raise BadInput(
                    f"{BEHAVIOURS_FIELD}: {wording!r}, in {behaviour.name}'s test, is also in {CAPTIONS_FIELD}. "
                    "Replace it with one that the policies have not seen.",
                    field=BEHAVIOURS_FIELD,
                )


def _require_wordings(goals: Sequence[str], wordings: Wordings) -> None:
    for goal in goals:
        if goal not in wordings:
            problem = f"The goal {goal} has no wordings. Add some to env.wordings, or leave it out of env.goals."
            raise BadInput(problem, field="env.goals")


def _wordings_as_json(goals: Sequence[str], wordings: Wordings) -> str:
    _require_wordings(goals, wordings)
    return json.dumps({goal: wordings[goal] for goal in goals})
