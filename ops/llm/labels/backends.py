"""Starting the back end that a labeller's identity names."""

import gc
import operator
import pkgutil
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ops.execution.settings import ExecutionSettings
from ops.llm.labels.settings import BUILT_IN_BACKENDS, LEXICAL_BACKEND, LabellerSpec
from resources import plugins
from resources.errors import BadInput, CraftlineError, one_line
from resources.models.labeller import Connection, Generation, Labeller, LabellerConfig, Labels, Prompt
from resources.models.lexical_labeller import LexicalLabeller
from resources.runtime.memory import return_freed_memory

# Calling a user's own back end: it gets prompts that it may change, and its answers are checked for their types.


FIELD = "labeller.backend"


class UsersBackend:
    def __init__(self, backend: Any, location: str) -> None:
        self._backend = backend
        self._location = location
        if not callable(getattr(backend, "label", None)):
            raise self._refusal(f"made {reprlib.repr(backend)}, which has no method label(prompts)")

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        labels = self._call("label", prompts)
        if not isinstance(labels, Labels):
            raise self._refusal(
                f"returned {type(labels).__name__} from label. Return {Labels.__module__}.Labels(vectors)"
            )
        return Labels(
            self._numbers(labels.vectors),
            {layer: self._numbers(vectors) for layer, vectors in labels.extra_layers.items()},
            None if labels.generations is None else self._generations(labels.generations),
        )

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        return self._generations(self._call("generate", prompts))

    def _call(self, method: str, prompts: Sequence[Prompt]) -> Any:
        copies = [
            replace(prompt, image=_copy(prompt.image), observation=_copy(prompt.observation)) for prompt in prompts
        ]
        try:
            return getattr(self._backend, method)(copies)
        except SystemExit as error:
            raise self._refusal(f"tried to end the process ({one_line(error)}). Raise an error instead") from error

    def _numbers(self, vectors: Any) -> np.ndarray:
        """Convert to float32 only what keeps its meaning. NumPy would drop a mask, or an imaginary part."""
        advice = "Give a NumPy array of real numbers, with a row for each prompt"
        if np.ma.is_masked(vectors):
            raise self._refusal(f"gave vectors with masked values. {advice}")
        try:
            array = np.asarray(vectors)
            if array.dtype.kind == "c":
                raise self._refusal(f"gave complex vectors. {advice}")
            with np.errstate(over="ignore"):  # the infinity is refused later
                return array.astype(np.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refusal(f"gave vectors that can't be read ({one_line(error)}). {advice}") from error

    def _generations(self, generations: Any) -> list[Generation]:
        """Give tokens as plain integers, which a tokenizer's often aren't."""
        advice = f"Give a list of {Generation.__module__}.Generation(text, tokens), with a string and whole numbers"
        try:
            plain = [Generation(given.text, tuple(map(operator.index, given.tokens))) for given in generations]
        except (AttributeError, TypeError) as error:
            raise self._refusal(f"generated {reprlib.repr(generations)}. {advice}") from error
        if not all(isinstance(generation.text, str) for generation in plain):
            raise self._refusal(f"generated a text that is no string. {advice}")
        return plain

    def _refusal(self, problem: str) -> CraftlineError:
        return CraftlineError(f"{FIELD} ({self._location}) {problem}.", field=FIELD)


def _copy(array: np.ndarray | None) -> np.ndarray | None:
    return None if array is None else array.copy()


_loaded: dict[tuple[Any, LabellerConfig], Any] = {}
"""At most one, so that a model is loaded once for a whole run and never shares the GPU with the one before."""


def start_backend(
    spec: LabellerSpec, fixed_prefix: str, locations: plugins.Locations, execution: ExecutionSettings
) -> Labeller:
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
        **hardware_of(execution, execution.server_url),
    )
    if spec.backend == LEXICAL_BACKEND:  # it is no model, so the loaded one can stay
        return LexicalLabeller(config)
    if spec.is_built_in:
        factory = pkgutil.resolve_name(BUILT_IN_BACKENDS[spec.backend])
    else:
        factory = plugins.load(spec.backend, locations, "labeller.backend")
    if spec.backend == "http":  # connecting again is cheap, and what is behind an address can change
        unload_model()
    return get_or_load_model(factory, config)


def hardware_of(execution: ExecutionSettings, url: str | None) -> dict[str, Any]:
    """The fields of a `LabellerConfig` that say where and how fast."""
    return {
        "device": execution.device,
        "batch_size": execution.label_batch_size,
        "trust_remote_code": execution.trust_remote_code,
        "tensor_parallel": execution.tensor_parallel,
        "gpu_memory_share": execution.gpu_memory_share,
        "connection": Connection(
            url=url,
            generation_url=execution.generation_url,
            concurrency=execution.request_concurrency,
            timeout_seconds=execution.request_timeout,
            retries=execution.request_retries,
            thinking_tokens=execution.thinking_tokens,
        ),
    }


def get_or_load_model(factory: Any, config: LabellerConfig) -> Any:
    if (factory, config) not in _loaded:
        unload_model()
        _loaded[factory, config] = _start(factory, config)
    return _loaded[factory, config]


def unload_model() -> None:
    if _loaded:
        getattr(_loaded.popitem()[1], "close", lambda: None)()
        gc.collect()
        return_freed_memory()


def _start(factory: Any, config: LabellerConfig) -> Labeller:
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
