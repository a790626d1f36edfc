"""Models are loaded here, once each, and a new one takes the place of the last so that none shares the GPU.

The exception is a labeller and its writer, which a policy in play needs in turn. A *labeller* is a model that turns a
prompt into a vector, and a *writer* is a chat model whose reply it reads in the prompt's place.
"""

import gc
from typing import Any, TypedDict

from ops.execution.settings import ExecutionSettings
from resources.errors import BadInput, CraftlineError, one_line
from resources.models.labeller import Connection, Labeller, LabellerConfig
from resources.runtime.memory import return_freed_memory

_loaded: dict[tuple[Any, LabellerConfig], Any] = {}  # by factory and config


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


def get_or_load_model(factory: Any, config: LabellerConfig, keep: str | None = None) -> Any:
    """Return the model that `factory(config)` makes. Others are unloaded first, except that of the section `keep`."""
    key = (factory, config)
    if key not in _loaded:
        unload_model(keep)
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


def unload_model(keep: str | None = None) -> None:
    """Close every loaded model but that of the section `keep`, and give the memory back."""
    keys = [(factory, config) for factory, config in _loaded if config.section != keep]
    if not keys:
        return

    for key in keys:
        model = _loaded.pop(key)
        if hasattr(model, "close"):
            model.close()
        del model  # or it would outlive the collection
    gc.collect()
    return_freed_memory()
