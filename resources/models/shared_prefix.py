"""Continuing a batch of prompts from one cached prefix, without a copy of it for each."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

SHARE_KEYS = "TRANSFORMERS_SDPA_FORCE_GQA"


class _SharedLayer(DynamicLayer):
    """It keeps nothing of the batch, so only one layer's keys and values are in memory at a time."""

    def __init__(self, prefix: DynamicLayer) -> None:
        vars(self).update(vars(prefix))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return _after(self.keys, key_states), _after(self.values, value_states)


def _after(prefix: Any, own: Tensor) -> Tensor:
    """Both are (prompts, heads, tokens, width), and the prefix has one prompt."""
    return torch.cat([prefix.expand(len(own), -1, -1, -1), own], dim=2)


@contextmanager
def continuing(prefix: Any, prompts: int, device: torch.device) -> Iterator[Any]:
    """A cache for one forward pass. `prefix` is left as it was."""
    if all(type(layer) is DynamicLayer for layer in prefix.layers):
        cache = copy.copy(prefix)
        cache.layers = [_SharedLayer(layer) for layer in prefix.layers]
    else:  # sliding windows and recurrent layers change what they hold
        cache = copy.deepcopy(prefix)
        cache.reorder_cache(torch.zeros(prompts, dtype=torch.long, device=device))
    # Given a mask, transformers copies the keys for each head that shares them. Only a GPU's kernels need that.
    is_ours = device.type == "cpu" and SHARE_KEYS not in os.environ
    if is_ours:
        os.environ[SHARE_KEYS] = "1"
    try:
        yield cache
    finally:
        if is_ours:
            os.environ.pop(SHARE_KEYS, None)
