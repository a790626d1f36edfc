"""The baselines load Craftax as the usual scripts do, with JAX's own compiler settings."""

from typing import Any

from craftax.craftax_env import make_craftax_env_from_name

from resources.jax_runtime import enable_compile_cache


def plain_game(name: str) -> Any:
    """Return Craftax's own environment of that name, which never resets itself."""
    enable_compile_cache()
    return make_craftax_env_from_name(name, auto_reset=False)
