"""JAX is set up here for the whole process: its number formats, its device, and its compile cache."""

import importlib
import logging
import os
from contextlib import AbstractContextManager
from typing import Any

import jax
import jaxlib

from resources.errors import one_line
from resources.files import cache_folder
from resources.runtime.hardware import no_gpu_error, note_device, unused_gpu_error, visible_gpus
from resources.runtime.xla_flags import add_cpu_flags

log = logging.getLogger(__name__)

# Stored results assume these options, and don't record them. A notebook may have started JAX with others, and a user's
# module may change them.
FIXED_OPTIONS = {
    "jax_enable_x64": False,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_enable_custom_prng": False,
    "jax_high_dynamic_range_gumbel": False,
    "jax_default_matmul_precision": None,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_legacy_prng_key": "allow",
    "jax_disable_jit": False,
}


def prepare_jax(device: str = "auto") -> None:
    """Set JAX up. Call this before the first computation.

    With `cpu` or `cuda`, the whole process computes there from now on, and `cpu` keeps JAX from ever starting CUDA.
    Code that may run in a user's process must leave `device` at `auto`, and use `on_jax_device`.
    """
    add_cpu_flags(jaxlib.__version__)
    _restore_fixed_options()
    enable_compile_cache()
    note_device("jax", lambda: jax_device().device_kind)

    if device == "cpu":  # asking for any device starts all of them, and one that is busy raises
        jax.config.update("jax_platforms", "cpu")
    if device != "auto":
        jax.config.update("jax_default_device", _find_device(device))


def on_jax_device(device: str) -> AbstractContextManager[Any]:
    """Return a context in which this thread computes on `auto`, `cpu` or `cuda`. Nothing outside it changes."""
    return jax.default_device(jax_device() if device == "auto" else _find_device(device))


def refuse_unused_gpu(work: str) -> None:
    """Raise `BadInput` if the machine has a GPU that JAX doesn't use. `work` names what would run on the CPU."""
    is_deliberate = os.environ.get("JAX_PLATFORMS") == "cpu"
    if is_deliberate or not visible_gpus():
        return
    prepare_jax()
    if jax_device().platform == "cpu":
        raise unused_gpu_error("JAX", work)


def jax_device() -> Any:
    """Return the device that JAX computes on by default."""
    return jax.config.values["jax_default_device"] or jax.devices()[0]


def import_craftax(module: str) -> Any:
    """Import a module of Craftax. Importing it starts JAX, so always use this, which sets JAX up first."""
    prepare_jax()
    return importlib.import_module(f"craftax.{module}")


def enable_compile_cache() -> None:
    """Turn on JAX's compile cache, unless the user has already chosen a folder for it."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        # It is outside the home, the folder of results, so that a new home doesn't compile the game again.
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _find_device(kind: str) -> Any:
    try:
        return jax.devices(kind)[0]
    except RuntimeError as error:
        if kind == "cpu":  # JAX's own message says which other device failed, and how to leave it out
            raise
        raise no_gpu_error("JAX", one_line(error)) from error


def _restore_fixed_options() -> None:
    current_options = jax.config.values
    for name, value in FIXED_OPTIONS.items():
        if current_options.get(name, value) != value:
            log.warning("JAX's option %s is set back to %s, since stored results depend on it.", name, value)
            jax.config.update(name, value)
