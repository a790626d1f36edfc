"""Keeping a long-lived process within Linux's limit on memory maps.

JAX keeps every program that it has compiled, and one that holds the game takes thousands of maps. At the limit, which
is usually 65,530, the process dies without a word. A sweep would reach that within thirty variants.
"""

import sys
from pathlib import Path

MOST_MAPS = 20_000


def count_maps() -> int:
    """Zero where the system doesn't list them."""
    maps = Path("/proc/self/maps")
    return maps.read_bytes().count(b"\n") if maps.exists() else 0


def release_if_crowded() -> None:
    """Call between pieces of work. What is needed again comes back from the compile cache."""
    if (jax := sys.modules.get("jax")) and count_maps() > MOST_MAPS:
        jax.clear_caches()
