"""Keeping a long-lived process's memory, and its memory maps, within bounds."""

import ctypes
import sys
from pathlib import Path

MOST_MAPS = 20_000


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, so each model and compilation would add to the peak."""
    if torch := sys.modules.get("torch"):  # it keeps a GPU's too, which JAX may need
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def count_maps() -> int:
    """Zero where the system doesn't list them."""
    maps = Path("/proc/self/maps")
    return maps.read_bytes().count(b"\n") if maps.exists() else 0


def release_if_crowded() -> None:
    """Call between pieces of work. What is needed again comes back from the compile cache.

    JAX keeps every program that it has compiled, and one that holds the game takes thousands of maps. At Linux's limit,
    usually 65,530, the process dies without a word. A sweep would reach that within thirty variants.
    """
    if (jax := sys.modules.get("jax")) and count_maps() > MOST_MAPS:
        jax.clear_caches()
