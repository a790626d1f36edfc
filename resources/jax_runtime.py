"""Process-wide JAX set-up: its number formats, the device, the compiler's flags, and the compile cache."""

import importlib
import logging
import os
from typing import Any

import jax

from resources.errors import one_line
from resources.files import cache_folder
from resources.runtime.hardware import no_gpu, note_device

log = logging.getLogger(__name__)

# What a fingerprint takes for granted. A notebook may have started JAX otherwise, and a user's module may change it.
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

# On a CPU, each of the game's random numbers is a tiny loop, and scheduling those took longer than the game itself.
# The first flag compiles each as one kernel. The second spares copies of the map. Neither changes a result.
CPU_FLAGS = {
    "xla_backend_extra_options": "xla_cpu_small_while_loop_byte_threshold=65536",
    "xla_cpu_copy_insertion_use_region_analysis": "true",
}
# The default convolutions use one core, and Eigen's use all. An unknown flag ends the process, and this one is
# experimental, so it is given only to releases that are known to have it.
if jax.__version_info__ < (0, 13):
    CPU_FLAGS["xla_cpu_experimental_ynn_fusion_type"] = "-individual_convolution"


def prepare_jax(device: str = "auto") -> None:
    """Call before the first computation."""
    given = os.environ.get("XLA_FLAGS", "")
    added = [f"--{name}={value}" for name, value in CPU_FLAGS.items() if name not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()
    _restore_fixed_options()
    keep_compiled_code()
    note_device("jax", lambda: jax_device().device_kind)
    if device == "auto":
        return
    try:
        jax.config.update("jax_default_device", jax.devices(device)[0])
    except RuntimeError as error:
        raise no_gpu("JAX", one_line(error)) from error


def _restore_fixed_options() -> None:
    current = jax.config.values
    for name, value in FIXED_OPTIONS.items():
        if current.get(name, value) != value:
            log.warning("JAX's option %s is set back to %s, since stored results depend on it.", name, value)
            jax.config.update(name, value)


def jax_device() -> Any:
    return jax.config.values["jax_default_device"] or jax.devices()[0]


def import_craftax(module: str) -> Any:
    """The only way to it, since importing it starts JAX."""
    prepare_jax()
    return importlib.import_module(f"craftax.{module}")


def keep_compiled_code() -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        # Outside the home, so that a new home doesn't compile the game again.
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
