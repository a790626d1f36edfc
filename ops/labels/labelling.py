"""From a labeller's identity to vectors. Training data and evaluation both come through here."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ops.execution import ExecutionSettings
from ops.labels.settings import LabellerSpec
from ops.text.template import Template, load_template
from resources import plugins
from resources.errors import BadInput, CraftlineError, one_line
from resources.models.labeller import Labeller, LabellerConfig, Prompt


@dataclass(frozen=True)
class Labelling:
    spec: LabellerSpec
    template: Template
    _backend: Labeller

    def vectors(self, prompts: Sequence[str]) -> np.ndarray:
        """(prompts, width) float32. Equal prompts are labelled once."""
        rows = {text: row for row, text in enumerate(dict.fromkeys(prompts))}
        vectors = np.asarray(self._backend.label([Prompt(text) for text in rows]).vectors, np.float32)
        if vectors.shape != (len(rows), self.spec.width):
            raise CraftlineError(
                f"The labeller gave shape {vectors.shape} for {len(rows)} prompts, and labeller.width is "
                f"{self.spec.width}. Make the two agree.",
                field="labeller.width",
            )
        return vectors[[rows[text] for text in prompts]]


def load_labelling(spec: LabellerSpec, locations: plugins.Locations, execution: ExecutionSettings) -> Labelling:
    template = load_template(spec.template, locations)
    config = LabellerConfig(
        model=locations.get(spec.model, spec.model),
        revision=spec.revision,
        layer=spec.layer,
        pooling=spec.pooling,
        chat=spec.chat,
        dtype=spec.dtype,
        width=spec.width,
        fixed_prefix=template.fixed_prefix,
        device=execution.device,
        batch_size=execution.label_batch_size,
    )
    if spec.is_built_in:
        from resources.models.transformers_labeller import TransformersLabeller

        return Labelling(spec, template, _start(TransformersLabeller, config))
    return Labelling(spec, template, _start(plugins.load(spec.backend, locations, "labeller.backend"), config))


@functools.lru_cache(maxsize=1)  # a model is loaded once for a whole run, and only one is held
def _start(factory: Callable[[LabellerConfig], Labeller], config: LabellerConfig) -> Labeller:
    try:
        return factory(config)
    except CraftlineError:
        raise
    except Exception as error:
        raise BadInput(
            f"labeller.backend can't start with {config.model} ({one_line(error)}). Check the back end and the model.",
            field="labeller.backend",
        ) from error
