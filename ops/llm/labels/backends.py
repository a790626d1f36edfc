"""Starting the back end that a labeller's identity names."""

import gc
import pkgutil
from typing import Any

from ops.execution.settings import ExecutionSettings
from ops.llm.labels.settings import BUILT_IN_BACKENDS, LEXICAL_BACKEND, LabellerSpec
from resources import plugins
from resources.errors import BadInput, CraftlineError, one_line
from resources.models.labeller import Connection, Labeller, LabellerConfig
from resources.models.lexical_labeller import LexicalLabeller
from resources.runtime.memory import return_freed_memory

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
