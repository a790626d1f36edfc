"""Pinning the names in an experiment to content: a model to its revision, a template or module to its text."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from assets.settings import Experiment
from ops.algorithms.online.settings import open_start
from ops.data.imports.settings import ImportedShard
from ops.envs.craftax.wordings import SHIPPED, Wordings, letters_of, read_wordings
from ops.envs.settings import GAMES, INSTRUCTION_GAMES, EnvSettings, is_jax
from ops.evaluation.settings import PinnedCondition
from ops.llm.chat.settings import SECTIONS, ChatSettings, Role
from ops.llm.labels.fitting import fitted
from ops.llm.labels.settings import LabellerSettings, LabellerSpec
from ops.llm.player.examples import read_examples
from ops.llm.player.settings import PlayerSpec
from ops.llm.text.settings import PromptSettings
from ops.llm.text.template import read_template
from ops.policies.arms import LEXICAL, LabelSource, live_labels_of
from ops.policies.card import PolicyCard
from ops.randomness import key_for
from ops.settings import AUTO
from resources import plugins
from resources.errors import BadInput
from resources.files import sha256_of_files, sha256_of_json
from resources.models.revisions import ModelResolver, ResolvedModel, is_folder
from resources.models.traits import Question
from resources.store.artifact import Artifact
from resources.store.lineage import start_name


class Unresolved(Exception):
    """The model's revision can't be known offline."""


OTHER_RULES = "You are playing a game. Earn as much reward as you can."


class Pinned:
    """Each name is pinned when first needed, so a plan that stops before labelling never asks about the model."""

    def __init__(self, experiment: Experiment, models: ModelResolver) -> None:
        self.experiment = experiment
        self.locations: dict[str, str] = {}
        self.revisions: dict[str, str] = {}  # of the models from the hub, by section
        self._models = models

    @cached_property
    def env(self) -> EnvSettings:
        """Without what only scenes depend on."""
        env = self.experiment.env
        goals = sorted(set(env.goals) or self._wordings) if env.name in INSTRUCTION_GAMES else ()
        name = self._module(env.name, "env.name")
        return EnvSettings(name=name, time_limit=env.time_limit, version=env.version, goals=tuple(goals))

    @cached_property
    def described_env(self) -> EnvSettings:
        env = self.experiment.env
        describe = env.describe and self._module(env.describe, "env.describe")
        wordings = _worded(self.env.goals, self._wordings) if self.env.goals else None
        return EnvSettings.part_of(self.env, describe=describe, wordings=wordings, split=env.split)

    @cached_property
    def _wordings(self) -> Wordings:
        env = self.experiment.env
        wordings = read_wordings(Path(env.wordings or SHIPPED))
        _worded(env.goals, wordings)  # a goal without any is refused before PPO learns it
        return wordings

    def condition(self, name: str, env: EnvSettings, prompts: PromptSettings | None) -> PinnedCondition:
        """What it changes for a policy that was trained in `env`, and on such `prompts` if it reads any."""
        stated, prefix = self.experiment.evaluation.conditions[name], f"evaluation.conditions.{name}"
        changes = stated.env.model_dump(exclude_none=True)
        if not env.goals and (worded := next((key for key in ("wordings", "split") if key in changes), None)):
            problem = f"{prefix}.env.{worded} is only for {' and '.join(INSTRUCTION_GAMES)}. Leave it out."
            raise BadInput(problem, field=f"{prefix}.env.{worded}")
        for key in changes.keys() & {"name", "describe"}:
            changes[key] = self._module(changes[key], f"{prefix}.env.{key}")
        if stated.env.wordings:
            wordings = read_wordings(Path(stated.env.wordings))
            changes["wordings"] = _worded(env.goals, wordings)
            if changes.get("split", env.split) == "test":
                _require_held_out(wordings, env, stated.env.wordings, f"{prefix}.env.wordings")
        changed, template = EnvSettings.part_of(env, **changes), stated.labeller.template
        return PinnedCondition(
            name=name,
            env=changed if prompts else changed.without_scenes(),
            labels=stated.labels,
            every=stated.labeller.every,
            template=self._template(template, prompts, f"{prefix}.labeller.template") if template and prompts else None,
        )

    @cached_property
    def imports(self) -> dict[str, ImportedShard]:
        """By their partitions of the asset `imported`."""
        return {shard.partition: shard for shard in self.experiment.dataset.imported_shards.values()}

    @cached_property
    def prompts(self) -> PromptSettings:
        labeller = self.experiment.labeller
        template = self._template(labeller.template, labeller, "labeller.template", needs_history=labeller.history > 0)
        return PromptSettings.part_of(labeller, template=template)

    def _template(self, name: str, prompts: PromptSettings, field: str, *, needs_history: bool = False) -> str:
        if plugins.is_reference(name):
            return self._module(name, field)
        if name == AUTO:
            name = "full" if is_jax(self.experiment.env.name) and not self.experiment.env.describe else "plain"
        # A condition may mean to hide the scene.
        needs_scene = prompts.inputs != "image" and field == "labeller.template"
        return read_template(name, needs_scene=needs_scene, needs_history=needs_history)

    @cached_property
    def labeller(self) -> LabellerSpec:
        labeller = self.experiment.labeller
        pinned: dict[str, Any] = {"template": self.prompts.template}
        # Where there is no model to ask.
        pinned |= {
            "pooling": "last" if labeller.pooling == AUTO else labeller.pooling,
            "chat": labeller.chat is not False,
        }
        if labeller.pool_over == ("generated" if labeller.generate_tokens else "prompt"):
            pinned["pool_over"] = "auto"  # two spellings of one thing must share a fingerprint
        if not labeller.generate_tokens or not labeller.temperature:
            pinned |= {"temperature": 0, "generation_seed": 0}
        if not labeller.is_built_in:
            pinned["backend"] = self._module(labeller.backend, "labeller.backend")
            if is_folder(name := labeller.model):
                files = filter(Path.is_file, Path(name).rglob("*"))
                pinned["model"] = self._folder(name, sha256_of_files(Path(name), files))
        elif labeller.backend != "http" or labeller.width is None:  # with a width, a server's model is taken on trust
            pinned |= self._model(labeller)
        return LabellerSpec.part_of(labeller, **pinned)

    def labeller_of(self, labels: LabelSource, trained: LabellerSpec | None = None) -> LabellerSpec:
        """The experiment's labeller, or a control's. A checkpoint that is `trained` keeps its own random code."""
        seed = trained.random_weights if trained else None
        own_seed = int(key_for("untrained weights", self.experiment.seed)[0])
        labeller = labels.labeller(self.labeller, own_seed if seed is None else seed)
        if trained and labels is LEXICAL:
            return LabellerSpec.part_of(labeller, width=trained.width)
        return labeller

    @cached_property
    def learner(self) -> str | None:
        return (name := self.experiment.awr.learner) and self._module(name, "awr.learner")

    @cached_property
    def start_labeller(self) -> LabellerSpec | None:
        """That of the checkpoint in `online.start`, if it names one."""
        online = self.experiment.online
        return PolicyCard.read(open_start(online.start)).labeller if online.starts_from_folder else None

    @cached_property
    def player(self) -> PlayerSpec:
        player = self.experiment.player
        player = player.without(*["history"] * (player.form == "plain"))
        usual = read_template("full").partition("{%")[0].strip() if self.env.name in GAMES else OTHER_RULES
        examples = [example for file in player.examples for example in read_examples(Path(file), player.scene)]
        pinned: dict[str, Any] = {"rules": player.rules or usual, "examples": examples[-player.max_examples :]}
        return PlayerSpec.part_of(player, **pinned, **self.chat("player", player))

    @cached_property
    def ppo_checkpoint(self) -> str | None:
        """`with_imports` has turned its name into its folder."""
        if (folder := self.experiment.ppo.checkpoint) is None:
            return None
        self.locations[name := start_name(Artifact.open(Path(folder)).manifest)] = folder
        return name

    @cached_property
    def online_start(self) -> str:
        online = self.experiment.online
        if not online.starts_from_folder:
            return online.start
        card = PolicyCard.read(checkpoint := open_start(online.start))
        if (
            card.labeller
            and (labels := live_labels_of(card.player))
            and (changes := card.labeller.differences(self.labeller_of(labels, card.labeller).for_using()))
        ):
            raise BadInput(
                f"online.start was trained with another labeller: {'; '.join(changes.values())}. Use the same one.",
                field=next(iter(changes)),
            )
        name = start_name(checkpoint.manifest)
        self.locations[name] = online.start
        return name

    def _model(self, labeller: LabellerSettings) -> dict[str, Any]:
        name, model = self.resolve("labeller", labeller.model, labeller.revision)
        path, execution = labeller.model, self.experiment.execution
        question = Question(path, model.revision, labeller.reads_images, execution.trust_remote_code)
        if (traits := self._models.traits(question, model, is_served=labeller.backend != "transformers")) is None:
            raise Unresolved(f"labeller.model {path}")
        pinned = fitted(labeller, traits)
        if pinned["pooling"] == "sentence" and is_folder(path):  # its pooling and last layers are in folders
            modules = sha256_of_files(Path(path), filter(Path.is_file, Path(path).glob("[0-9]*_*/*")))
            name = self._folder(path, sha256_of_json([model.revision, modules]))
        return {"model": name, "revision": model.revision, **pinned}

    def chat(self, role: Role, chat: ChatSettings) -> dict[str, Any]:
        if chat.backend == "openai":  # an endpoint's model is taken on trust, and it chooses the precision
            return {"dtype": ChatSettings().dtype}
        name, model = self.resolve(SECTIONS[role], chat.model, chat.revision)
        return {"model": name, "revision": model.revision}

    def resolve(self, section: str, name: str, revision: str | None) -> tuple[str, ResolvedModel]:
        """With the name that goes into fingerprints."""
        model = self._models.resolve(name, revision, f"{section}.model")
        if model is None:
            raise Unresolved(f"{section}.model {name}")
        if is_folder(name):
            return self._folder(name, model.revision), model
        self.revisions[section] = model.revision
        return name, model

    def _folder(self, path: str, digest: str) -> str:
        pinned = f"folder@{digest[:16]}"
        self.locations[pinned] = path
        return pinned

    def _module(self, name: str, field: str) -> str:
        if not plugins.needs_pinning(name, field):
            return name
        pinned = plugins.pin(name, field)
        self.locations[pinned] = name
        return pinned


def _require_held_out(wordings: Wordings, trained: EnvSettings, file: str, field: str) -> None:
    """Refuse a condition's test wording that the policy was trained on, under any goal."""
    if trained.wordings is None:  # the policy read none
        return
    seen = {letters_of(wording) for splits in json.loads(trained.wordings).values() for wording in splits["train"]}
    for goal in trained.goals:
        for wording in wordings[goal]["test"]:
            if letters_of(wording) in seen:
                problem = f"{file}: {wording!r}, in {goal}'s test, is one of the wordings that training uses"
                raise BadInput(
                    f"{problem}. Replace it with one that the policies have not seen.", file=file, field=field
                )


def _worded(goals: Sequence[str], wordings: Wordings) -> str:
    lacking = next((goal for goal in goals if goal not in wordings), None)
    if lacking is not None:
        problem = f"The goal {lacking} has no wordings. Add some to env.wordings, or leave it out of env.goals."
        raise BadInput(problem, field="env.goals")
    return json.dumps({goal: wordings[goal] for goal in goals})
