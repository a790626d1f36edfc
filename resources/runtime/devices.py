"""Choosing the device for torch. JAX has its own set-up, in `jax_runtime`."""

import torch

from resources.errors import BadInput


def torch_device(choice: str) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise BadInput(
            "execution.device is cuda, but torch finds no GPU. Set it to auto or cpu.", field="execution.device"
        )
    return torch.device("cuda" if choice != "cpu" and torch.cuda.is_available() else "cpu")
