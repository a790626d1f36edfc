"""`start_backend` starts the back end that a labeller's settings name.

A user's own back end is then called through `UsersBackend`, which checks the types of its answers.

A *labeller* is a model, with its settings, that turns each prompt into a vector, its *label*. Its *back end* is the
software that runs the model, or calls its server. A *generation* is text that the model writes after a prompt.
"""

import operator
import pkgutil
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ops.execution.settings import ExecutionSettings
from ops.llm.labels.settings import BUILT_IN_BACKENDS, EMBEDDINGS_BACKEND, LEXICAL_BACKEND, WRITER_SECTION, LabellerSpec
from ops.llm.loading import execution_fields, get_or_load_model, unload_model
from resources import plugins
from resources.errors import CraftlineError, one_line
from resources.models.labeller import Generation, Labeller, LabellerConfig, Labels, Prompt
from resources.models.lexical_labeller import LexicalLabeller

_FIELD = "labeller.backend"


def start_backend(
    spec: LabellerSpec, fixed_prefix: str, locations: plugins.Locations, execution: ExecutionSettings
) -> Labeller:
    """Start a labeller's back end, or return the loaded one if it is the same.

    `fixed_prefix` is the text that every prompt starts with.
    """
    url = execution.embeddings_url if spec.backend == EMBEDDINGS_BACKEND else execution.server_url
    config = LabellerConfig(
        model=locations.get(spec.model, spec.model),
        revision=spec.revision,
        layer=spec.layer,
        pooling=spec.pooling,
        chat=spec.chat,
        dtype=spec.dtype,
        width=spec.width,
        fixed_prefix=fixed_prefix,
        reads_images=spec.reads_images,
        extra_layers=spec.saved_layers[1:],
        generate_tokens=spec.generate_tokens,
        temperature=spec.temperature,
        generation_seed=spec.generation_seed,
        pool_over=spec.pooled_part,
        random_weights=spec.random_weights,
        **execution_fields(execution, url),
    )
    if spec.backend == LEXICAL_BACKEND:  # it is no model, so the loaded one can stay
        return LexicalLabeller(config)

    if spec.is_built_in:
        factory = pkgutil.resolve_name(BUILT_IN_BACKENDS[spec.backend])
    else:
        factory = plugins.load(spec.backend, locations, _FIELD)
    keep = WRITER_SECTION if spec.has_writer else None
    if spec.backend == "http":  # connecting again is cheap, and what is behind an address can change
        unload_model(keep)
    return get_or_load_model(factory, config, keep)


class UsersBackend:
    """A `UsersBackend` gives a user's back end prompts that it may change, and checks the types of its answers."""

    def __init__(self, backend: Any, location: str) -> None:
        """Wrap a started back end. `location` is its `module:factory`, for errors."""
        self._backend = backend
        self._location = location
        if not callable(getattr(backend, "label", None)):
            raise self._error(f"made {reprlib.repr(backend)}, which has no method label(prompts)")

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Label prompts with the user's back end, and return its answer as float32 arrays and plain generations."""
        labels = self._call("label", prompts)
        if not isinstance(labels, Labels):
            raise self._error(
                f"returned {type(labels).__name__} from label. Return {Labels.__module__}.Labels(vectors)"
            )

        vectors = self._as_float32(labels.vectors)
        extra_layers = {layer: self._as_float32(array) for layer, array in labels.extra_layers.items()}
        generations = None if labels.generations is None else self._as_plain_generations(labels.generations)
        return Labels(vectors, extra_layers, generations)

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        """Have the user's back end write a reply to each prompt."""
        return self._as_plain_generations(self._call("generate", prompts))

    def _call(self, method: str, prompts: Sequence[Prompt]) -> Any:
        copies = [_copy_prompt(prompt) for prompt in prompts]
        try:
            return getattr(self._backend, method)(copies)
        except SystemExit as error:
            raise self._error(f"tried to end the process ({one_line(error)}). Raise an error instead") from error

    def _as_float32(self, vectors: Any) -> np.ndarray:
        """Convert to float32 only what keeps its meaning. NumPy would drop a mask, or an imaginary part."""
        advice = "Give a NumPy array of real numbers, with a row for each prompt"
        if np.ma.is_masked(vectors):
            raise self._error(f"gave vectors with masked values. {advice}")

        try:
            array = np.asarray(vectors)
            if array.dtype.kind == "c":
                raise self._error(f"gave complex vectors. {advice}")
            with np.errstate(over="ignore"):  # the infinity is refused later
                return array.astype(np.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._error(f"gave vectors that can't be read ({one_line(error)}). {advice}") from error

    def _as_plain_generations(self, generations: Any) -> list[Generation]:
        """Copy generations with their tokens as Python's integers, which a tokenizer's often aren't."""
        advice = f"Give a list of {Generation.__module__}.Generation(text), with any token ids as a second argument"
        plain = []
        try:
            for generation in generations:
                tokens = () if generation.tokens is None else generation.tokens
                plain.append(Generation(generation.text, tuple(map(operator.index, tokens))))
        except (AttributeError, TypeError) as error:
            raise self._error(f"generated {reprlib.repr(generations)}. {advice}") from error

        if not all(isinstance(generation.text, str) for generation in plain):
            raise self._error(f"generated a text that is no string. {advice}")
        return plain

    def _error(self, problem: str) -> CraftlineError:
        return CraftlineError(f"{_FIELD} ({self._location}) {problem}.", field=_FIELD)


def _copy_prompt(prompt: Prompt) -> Prompt:
    image = None if prompt.image is None else prompt.image.copy()
    observation = None if prompt.observation is None else prompt.observation.copy()
    return replace(prompt, image=image, observation=observation)
