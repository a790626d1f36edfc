"""Craftax's own constants, such as its actions and achievements, are read here. Doing so starts JAX."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

from ops.envs.settings import CLASSIC
from resources.jax_runtime import import_craftax


def game_constants(env_name: str) -> Any:
    """Import the `constants` module of the Craftax game that has this symbolic environment."""
    package = "craftax_classic" if env_name == CLASSIC else "craftax"
    return import_craftax(f"{package}.constants")


def enum_names(enum: Iterable[Enum]) -> tuple[str, ...]:
    """Return the names in one of Craftax's enums, in lower case and in the order of their numbers."""
    members = sorted(enum, key=lambda member: member.value)
    return tuple(member.name.lower() for member in members)
