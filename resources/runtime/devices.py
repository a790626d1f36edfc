"""Choosing the device for torch. JAX has its own set-up, in `jax_runtime`."""

import torch

from resources.errors import one_line
from resources.runtime.hardware import no_gpu, note_device


def torch_device(choice: str) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise no_gpu("torch", _why_no_gpu())
    is_gpu = choice != "cpu" and torch.cuda.is_available()
    note_device("torch", torch.cuda.get_device_name if is_gpu else lambda: "cpu")
    return torch.device("cuda" if is_gpu else "cpu")


def _why_no_gpu() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA, or a driver that is absent or too old
        return one_line(error)
    return "none is visible"
