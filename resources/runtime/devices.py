"""The device for torch is chosen here. JAX has its own set-up, in `resources.jax_runtime`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from resources.errors import one_line
from resources.runtime.hardware import no_gpu_error, note_device, unused_gpu_error, visible_gpus
from resources.runtime.onednn import use_onednn

Model = TypeVar("Model", bound=torch.nn.Module)

MOST_WEIGHTS_BESIDE_AN_UNUSED_GPU = 500_000_000
"""A larger model is slow work for a CPU, so `auto` refuses to put it there if the machine has a GPU."""


def torch_device(choice: str) -> torch.device:
    """Return the device for `auto`, `cpu` or `cuda`, and note it for provenance. `auto` takes a GPU if there is one."""
    if choice != "cpu" and torch.cuda.is_available():
        note_device("torch", torch.cuda.get_device_name)  # it is called later, since asking starts the GPU
        return torch.device("cuda")
    if choice == "cuda":
        raise no_gpu_error("torch", _why_no_gpu())

    note_device("torch", lambda: "cpu")
    return torch.device("cpu")


def move_to_device(model: Model, choice: str) -> Model:
    """Move a pretrained model to the device for `choice`. Refuse to leave a large one on the CPU by accident."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    if choice == "auto" and weights > MOST_WEIGHTS_BESIDE_AN_UNUSED_GPU:
        refuse_unused_gpu(f"a model of {weights / 1e9:.1f} billion weights")

    device = torch_device(choice)
    if device.type == "cpu":
        use_onednn(model)
    return model.to(device)


def refuse_unused_gpu(work: str) -> None:
    """Raise `BadInput` if the machine has a GPU that torch can't use. `work` names what would run on the CPU."""
    if visible_gpus() and not torch.cuda.is_available():
        raise unused_gpu_error("torch", work)


@contextmanager
def true_float32() -> Iterator[None]:
    """Have a GPU compute `float32` in full, as a CPU does. It can be used as a decorator too.

    By default cuDNN rounds to TF32, which keeps 10 bits of 23, and a user's program may have asked the same of matrix
    products. Labels would then move further than a stored one may.
    """
    backends: Any = torch.backends  # whose options torch doesn't annotate
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    precisions = [kernel.fp32_precision for kernel in kernels]
    for kernel in kernels:
        kernel.fp32_precision = "ieee"
    try:
        yield
    finally:
        for kernel, precision in zip(kernels, precisions, strict=True):
            kernel.fp32_precision = precision


def _why_no_gpu() -> str:
    """Try to start CUDA, since its error gives the cause and `is_available` doesn't."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA, or a driver that is absent or too old
        return one_line(error)
    return "none is visible"
