"""`start_backend` starts the back end that a labeller's settings name, and keeps at most one model loaded.

A user's own back end is then called through `UsersBackend`, which checks the types of its answers.

A *labeller* is a model, with its settings, that turns each prompt into a vector, its *label*. Its *back end* is the
software that runs the model, or calls its server. A *generation* is text that the model writes after a prompt.
"""

import gc
import operator
import pkgutil
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from ops.execution.settings import ExecutionSettings
from ops.llm.labels.settings import BUILT_IN_BACKENDS, LEXICAL_BACKEND, LabellerSpec
from resources import plugins
from resources.errors import BadInput, CraftlineError, one_line
from resources.models.labeller import Connection, Generation, Labeller, LabellerConfig, Labels, Prompt
from resources.models.lexical_labeller import LexicalLabeller
from resources.runtime.memory import return_freed_memory

_FIELD = "labeller.backend"

_loaded: dict[tuple[Any, LabellerConfig], Any] = {}
"""It holds at most one model, by its factory and config, so that each is loaded once and none shares the GPU."""


def start_backend(
    spec: LabellerSpec, fixed_prefix: str, locations: plugins.Locations, execution: ExecutionSettings
) -> Labeller:
    """Start a labeller's back end, or return the loaded one if it is the same.

    `fixed_prefix` is the text that every prompt starts with.
    """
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
        **execution_fields(execution, execution.server_url),
    )
    if spec.backend == LEXICAL_BACKEND:  # it is no model, so the loaded one can stay
        return LexicalLabeller(config)

    if spec.is_built_in:
        factory = pkgutil.resolve_name(BUILT_IN_BACKENDS[spec.backend])
    else:
        factory = plugins.load(spec.backend, locations, _FIELD)
    if spec.backend == "http":  # connecting again is cheap, and what is behind an address can change
        unload_model()
    return get_or_load_model(factory, config)


class ExecutionFields(TypedDict):
    """`ExecutionFields` are the fields of a `LabellerConfig` that say where and how fast a model runs."""

    device: str
    batch_size: int
    trust_remote_code: bool
    tensor_parallel: int
    gpu_memory_share: float
    connection: Connection


def execution_fields(execution: ExecutionSettings, url: str | None) -> ExecutionFields:
    """Return the fields of a `LabellerConfig` that the `execution` settings give. `url` is its server's, if any."""
    return ExecutionFields(
        device=execution.device,
        batch_size=execution.label_batch_size,
        trust_remote_code=execution.trust_remote_code,
        tensor_parallel=execution.tensor_parallel,
        gpu_memory_share=execution.gpu_memory_share,
        connection=Connection(
            url=url,
            generation_url=execution.generation_url,
            concurrency=execution.request_concurrency,
            timeout_seconds=execution.request_timeout,
            retries=execution.request_retries,
            thinking_tokens=execution.thinking_tokens,
        ),
    )


def get_or_load_model(factory: Any, config: LabellerConfig) -> Any:
    """Return the model that `factory(config)` makes. Any other that is loaded is unloaded first."""
    key = (factory, config)
    if key not in _loaded:
        unload_model()
        _loaded[key] = _call_factory(factory, config)
    return _loaded[key]


def _call_factory(factory: Any, config: LabellerConfig) -> Labeller:
    """Make a back end, and turn any failure into an error that blames the settings."""
    try:
        return factory(config)
    except CraftlineError as error:
        raise BadInput(error.message, file=error.file, field=error.field) from error
    except (Exception, SystemExit) as error:
        field = f"{config.section}.backend"
        raise BadInput(
            f"{field} can't start with {config.model} ({one_line(error)}). Check the back end and the model.",
            field=field,
        ) from error


def unload_model() -> None:
    """Close the loaded model, if there is one, and give its memory back."""
    if not _loaded:
        return

    _, model = _loaded.popitem()
    if hasattr(model, "close"):
        model.close()
    del model  # or it would outlive the collection
    gc.collect()
    return_freed_memory()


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
        advice = f"Give a list of {Generation.__module__}.Generation(text, tokens), with a string and whole numbers"
        plain = []
        try:
            for generation in generations:
                plain.append(Generation(generation.text, tuple(map(operator.index, generation.tokens))))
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
