"""The device for torch is chosen here. JAX has its own set-up, in `resources.jax_runtime`."""

import torch

from resources.errors import one_line
from resources.runtime.hardware import no_gpu_error, note_device


def torch_device(choice: str) -> torch.device:
    """Return the device for `auto`, `cpu` or `cuda`, and note it for provenance. `auto` takes a GPU if there is one."""
    if choice != "cpu" and torch.cuda.is_available():
        note_device("torch", torch.cuda.get_device_name)  # it is called later, since asking starts the GPU
        return torch.device("cuda")
    if choice == "cuda":
        raise no_gpu_error("torch", _why_no_gpu())

    note_device("torch", lambda: "cpu")
    return torch.device("cpu")


def _why_no_gpu() -> str:
    """Try to start CUDA, since its error gives the cause and `is_available` doesn't."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA, or a driver that is absent or too old
        return one_line(error)
    return "none is visible"
