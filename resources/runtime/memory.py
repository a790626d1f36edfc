"""A long-lived process's memory, and its memory maps, are kept within bounds here."""

import ctypes
import sys
from pathlib import Path

MOST_MAPS = 20_000


def return_freed_memory() -> None:
    """Give freed memory back to the system, and to the GPU."""
    torch = sys.modules.get("torch")
    if torch:  # it keeps what it has freed on a GPU, which JAX may need
        torch.cuda.empty_cache()

    # glibc keeps what a thread has freed for that thread, so each model and compilation would add to the peak.
    c_library = ctypes.CDLL(None)
    if hasattr(c_library, "malloc_trim"):
        c_library.malloc_trim(0)


def count_maps() -> int:
    """Return how many memory maps this process has, or zero where the system doesn't list them."""
    maps = Path("/proc/self/maps")
    return maps.read_bytes().count(b"\n") if maps.exists() else 0


def drop_compiled_code_if_many_maps() -> None:
    """Make JAX drop its compiled programs if this process has too many memory maps. Call it between pieces of work.

    JAX keeps every program that it has compiled, and one that holds the game takes thousands of maps. At Linux's limit,
    usually 65,530, the process dies without a word. A sweep would reach that within thirty variants. What is needed
    again comes back from the compile cache.
    """
    jax = sys.modules.get("jax")
    if jax and count_maps() > MOST_MAPS:
        jax.clear_caches()
