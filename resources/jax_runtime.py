"""JAX is set up here for the whole process: its number formats, its device, and its compile cache."""

import importlib
import logging
from typing import Any

import jax
import jaxlib

from resources.errors import one_line
from resources.files import cache_folder
from resources.runtime.hardware import no_gpu_error, note_device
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
    """Set JAX up to compute on `device`, which is `auto`, `cpu` or `cuda`. Call this before the first computation."""
    add_cpu_flags(jaxlib.__version__)
    _restore_fixed_options()
    enable_compile_cache()
    note_device("jax", lambda: jax_device().device_kind)

    if device == "auto":
        return
    try:
        jax.config.update("jax_default_device", jax.devices(device)[0])
    except RuntimeError as error:
        raise no_gpu_error("JAX", one_line(error)) from error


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


def _restore_fixed_options() -> None:
    current_options = jax.config.values
    for name, value in FIXED_OPTIONS.items():
        if current_options.get(name, value) != value:
            log.warning("JAX's option %s is set back to %s, since stored results depend on it.", name, value)
            jax.config.update(name, value)
