"""Process-wide JAX set-up: the device, GPU memory, and the compile cache."""

import os

import jax

from resources.errors import BadInput
from resources.files import cache_folder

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
    # JAX would take most of the GPU, which it shares with torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    given = os.environ.get("XLA_FLAGS", "")
    added = [f"--{name}={value}" for name, value in CPU_FLAGS.items() if name not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()
    keep_compiled_code()
    if device == "auto":
        return
    try:
        jax.config.update("jax_default_device", jax.devices(device)[0])
    except RuntimeError as error:
        raise BadInput(
            f"execution.device is {device}, but JAX finds no such device. "
            "Install Craftline's `cuda` extra, or set it to auto or cpu.",
            field="execution.device",
        ) from error


def keep_compiled_code() -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        # Outside the home, so that a new home doesn't compile the game again.
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
