"""Every use of vLLM beyond its `LLM`, `SamplingParams`, `PoolingParams` and server routes goes through this module.

A new release may move any of it. So each name is checked before it is used: those in vLLM's modules as it is imported,
and those of an engine as it starts. `make test-vllm` tries them all on the real vLLM.
"""

import copy
import importlib
import operator
import sys
from typing import Any

from resources.errors import BadInput, CraftlineError, one_line

SUPPORTED_VERSIONS = ">=0.34,<0.35"  # as in pyproject.toml

# Names in vLLM's modules, as `module:attribute`.
_POOLER_CONFIG = "vllm.config:PoolerConfig"
_STRUCTURED_OUTPUTS = "vllm.sampling_params:StructuredOutputsParams"
_GET_DEVICE_NAME = "vllm.platforms:current_platform.get_device_name"
_EXPOSES_LAYERS = "vllm.model_executor.models.interfaces:supports_eagle3"

# Attributes of a started `vllm.LLM`.
_SHUT_DOWN = "llm_engine.engine_core.shutdown"
_MAX_MODEL_LEN = "model_config.max_model_len"


def import_vllm(section: str) -> Any:
    """Import vLLM, and check that it has what every engine needs. Errors name `section`'s `backend` setting."""
    try:
        vllm = importlib.import_module("vllm")
        for name in (_POOLER_CONFIG, _STRUCTURED_OUTPUTS, _GET_DEVICE_NAME):
            _find_in_vllm(name)
    except ImportError as error:
        raise BadInput(
            f"{section}.backend is vllm, but vLLM can't be imported ({one_line(error)}). "
            "Run `make setup-vllm`, or install Craftline's `vllm` extra.",
            field=f"{section}.backend",
        ) from error
    return vllm


def pooler_config(task: str, pooling_type: str) -> Any:
    """Make the `pooler_config` argument of `vllm.LLM`."""
    return _find_in_vllm(_POOLER_CONFIG)(task=task, pooling_type=pooling_type)


def structured_outputs(**constraint: Any) -> Any:
    """Make the `structured_outputs` argument of `vllm.SamplingParams`, from a `choice` list or a `json` schema."""
    return _find_in_vllm(_STRUCTURED_OUTPUTS)(**constraint)


def device_name() -> str:
    """Return the name of the device that vLLM computes on."""
    return _find_in_vllm(_GET_DEVICE_NAME)()


def check_engine(engine: Any) -> None:
    """Check that an engine that has just started has what `shut_down` and `max_tokens` need."""
    for attribute in (_SHUT_DOWN, _MAX_MODEL_LEN):
        _find_in_engine(engine, attribute)


def shut_down(engine: Any) -> None:
    """Stop an engine's processes now, which frees its GPU memory."""
    _find_in_engine(engine, _SHUT_DOWN)()


def max_tokens(engine: Any) -> int:
    """Return the longest request that an engine takes: its model's context, or as much as fits in its memory."""
    return _find_in_engine(engine, _MAX_MODEL_LEN)


def inner_layer_options() -> dict[str, Any]:
    """Return the arguments of `vllm.LLM` for an engine on which `select_inner_layer` will be called."""
    _find_in_vllm(_EXPOSES_LAYERS)  # the workers would miss it only after they had loaded the model
    return {
        "worker_extension_cls": f"{__name__}.{InnerLayerExtension.__name__}",
        "enforce_eager": True,  # a compiled model would not see the change
    }


def select_inner_layer(engine: Any, layer: int) -> bool:
    """Make a pooling engine give an inner layer's states in place of its last, and say whether its model can.

    If the workers fail, the engine is stopped.
    """
    try:
        return all(engine.collective_rpc(InnerLayerExtension.give_layer.__name__, args=(layer,)))
    except Exception as error:  # a worker's error arrives as a plain Exception
        shut_down(engine)
        raise _unsupported_version_error(f"could not give an inner layer ({one_line(error)})") from error


class InnerLayerExtension:
    """An `InnerLayerExtension` is mixed into each of vLLM's workers, so its `self` is a worker in another process.

    It reads the states that vLLM exposes for EAGLE-3's drafts, as vLLM's `extract_hidden_states` does. That would
    write every token's states to a file, after running every layer.
    """

    def give_layer(self: Any, layer: int) -> bool:
        """Make the worker's model return one layer's states and stop there. Return False if it exposes no layers."""
        model = self.get_model()
        if not _find_in_vllm(_EXPOSES_LAYERS)(model):
            return False

        model.set_aux_hidden_state_layers((layer,))
        model.register_forward_hook(_return_inner_states)
        for module in model.modules():
            is_layer_stack = getattr(module, "aux_hidden_state_layers", None) and hasattr(module, "end_layer")
            if is_layer_stack:
                module.end_layer = max(layer, 1)  # the final norm needs a layer before it
                if layer == 0:  # that layer may overwrite its input, which is the embeddings that are wanted
                    module.layers[0].register_forward_pre_hook(_copy_inputs)
        return True


def _return_inner_states(_model: Any, _inputs: Any, output: Any) -> Any:
    inner_states = output[1]  # after the last layer's comes a list, with the states of each layer that was asked for
    return inner_states[0]


def _copy_inputs(_layer: Any, inputs: Any) -> Any:
    return copy.deepcopy(inputs)


def _find_in_vllm(name: str) -> Any:
    """Return what `module:attribute` names. An `ImportError` gets through if it is not that module that is missing."""
    module_name, _, attribute = name.partition(":")
    problem = f"has no {module_name}.{attribute}"
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # a library that vLLM needs is missing
            raise
        raise _unsupported_version_error(problem) from error

    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError as error:
        raise _unsupported_version_error(problem) from error


def _find_in_engine(engine: Any, attribute: str) -> Any:
    try:
        return operator.attrgetter(attribute)(engine)
    except AttributeError as error:
        raise _unsupported_version_error(f"has no LLM.{attribute}") from error


def _unsupported_version_error(problem: str) -> CraftlineError:
    installed_version = getattr(sys.modules["vllm"], "__version__", "of an unknown version")
    return CraftlineError(
        f"vLLM {installed_version} {problem}. Craftline supports vllm{SUPPORTED_VERSIONS}. "
        "Run `make setup-vllm`, or install such a version."
    )
