"""A benchmark's results are printed with the hardware that JAX and torch use, which is described here."""

import jax
import torch

from benchmarks.measuring import hardware


def describe() -> str:
    """Describe the machine in one line, with the version and the device of JAX and of torch."""
    on_torch = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    on_jax = jax.devices()[0].device_kind
    return f"{hardware()}; JAX {jax.__version__} on {on_jax}; torch {torch.__version__} on {on_torch}"
