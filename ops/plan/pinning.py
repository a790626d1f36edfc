"""Pinning the names in an experiment to content: a model to its revision, a template or module to its text."""

from functools import cached_property
from pathlib import Path

from ops.envs.settings import EnvSettings
from ops.labels.settings import LabellerSpec
from ops.plan.experiment import Experiment
from ops.text.settings import PromptSettings
from ops.text.template import read_template
from resources import plugins
from resources.errors import BadInput
from resources.files import sha256_of_files
from resources.models.revisions import ModelResolver, is_folder


class Unresolved(Exception):
    """The model's revision can't be known offline."""


class Pinned:
    """Each name is pinned when first needed, so a plan that stops before labelling never asks about the model."""

    def __init__(self, experiment: Experiment, models: ModelResolver) -> None:
        self.experiment = experiment
        self.locations: dict[str, str] = {}
        self._models = models

    @cached_property
    def env(self) -> EnvSettings:
        env = self.experiment.env
        return EnvSettings.part_of(env, name=self._module(env.name, "env.name"))

    @cached_property
    def prompts(self) -> PromptSettings:
        labeller = self.experiment.labeller
        if plugins.is_reference(labeller.template):
            return PromptSettings.part_of(labeller, template=self._module(labeller.template, "labeller.template"))
        return PromptSettings.part_of(labeller, template=read_template(labeller.template))

    @cached_property
    def labeller(self) -> LabellerSpec:
        labeller, template = self.experiment.labeller, self.prompts.template
        if not labeller.is_built_in:
            backend = self._module(labeller.backend, "labeller.backend")
            name = labeller.model
            if is_folder(name):
                name = self._folder(name, sha256_of_files(Path(name), filter(Path.is_file, Path(name).rglob("*"))))
            return LabellerSpec.part_of(labeller, backend=backend, model=name, template=template)
        model = self._models.resolve(labeller.model, labeller.revision)
        if model is None:
            raise Unresolved
        if not -model.layers - 1 <= labeller.layer <= model.layers:
            raise BadInput(
                f"labeller.layer is {labeller.layer}, but {labeller.model} has {model.layers} layers. "
                f"Choose 0 to {model.layers}, or -1 for the last.",
                field="labeller.layer",
            )
        if labeller.width not in (None, model.width):
            raise BadInput(
                f"labeller.width is {labeller.width}, but {labeller.model} is {model.width} wide. Remove the key.",
                field="labeller.width",
            )
        name = self._folder(labeller.model, model.revision) if is_folder(labeller.model) else labeller.model
        layer = labeller.layer % (model.layers + 1)
        if layer == 0 and labeller.pooling == "last":
            raise BadInput(
                "labeller.layer 0 with last-token pooling sees only the final token, so all labels would be alike. "
                "Choose a later layer, or mean pooling.",
                field="labeller.layer",
            )
        return LabellerSpec.part_of(
            labeller, model=name, revision=model.revision, layer=layer, width=model.width, template=template
        )

    def _folder(self, path: str, digest: str) -> str:
        pinned = f"folder@{digest[:16]}"
        self.locations[pinned] = path
        return pinned

    def _module(self, name: str, field: str) -> str:
        if not plugins.is_reference(name):
            return name
        pinned = plugins.pin(name, field)
        self.locations[pinned] = name
        return pinned
