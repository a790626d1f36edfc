"""A `PlayedGame` names a game whose behaviour is sampled, and `difference_between_samples` compares two such samples.

A stored result is reused while its *fingerprint*, a hash of its settings and inputs, is the same. A game can change
without that, as when a library is upgraded. So the result's record, its *manifest*, keeps a *sample*: sums of the
observations and rewards of some seeded random play.

behaviour.py makes the samples. Naming and comparing them is kept apart from that, since it needs no JAX.
"""

from typing import Literal, NamedTuple, Self

import numpy as np

from ops.envs.settings import BUILT_IN_GAMES, EnvSettings, family_of, is_gymnasium_game, is_jax
from resources.errors import BadInput
from resources.store.manifest import GameSample

Form = Literal["worlds", "vectors", "frames"]
"""A study opens a game as an `Environment` (`worlds`), or as a `VectorEnv` of flat `vectors` or of `frames`."""

_SAMPLE_TOLERANCE = 1e-4  # as a share of the largest sum; other processors round otherwise


class PlayedGame(NamedTuple):
    """A `PlayedGame` is a game whose behaviour its fingerprint doesn't settle, in the form that a study opens it."""

    env: EnvSettings  # without what shapes only scenes
    form: Form

    @classmethod
    def of(cls, env: EnvSettings, form: Form) -> Self | None:
        """Return the game to sample, or None for one that comes with Craftline, whose version is pinned."""
        if env.name in BUILT_IN_GAMES or family_of(env.name) not in ("jax", "other"):
            return None
        is_from_envpool = form != "worlds" and not is_jax(env.name) and not is_gymnasium_game(env.name)
        if is_from_envpool:
            return None
        return cls(env.without_scenes(), form)

    @property
    def key(self) -> str:
        """The key is this game's name among a manifest's samples."""
        return f"{self.env.name} version={self.env.version} time_limit={self.env.time_limit} form={self.form}"


def difference_between_samples(old: GameSample, new: GameSample) -> str | None:
    """Put into words how two samples of a game differ, if they do by more than rounding."""
    if old.ends != new.ends:
        return "its episodes end at other steps"
    if _differ(old.observations, new.observations):
        return "the same seeds and actions give other observations"
    if _differ(old.rewards, new.rewards):
        return "the same seeds and actions give other rewards"
    return None


def _differ(old_sums: list[float], new_sums: list[float]) -> bool:
    largest_change = np.abs(np.array(new_sums) - np.array(old_sums)).max()
    return bool(largest_change > _SAMPLE_TOLERANCE * np.abs(old_sums).max())


def game_changed_error(artifact_name: str, difference: str) -> BadInput:
    """Make the error for a game that no longer behaves as it did when an artifact was made from it."""
    return BadInput(
        f"env.name no longer behaves as it did for {artifact_name}: {difference}. Something that its fingerprint can't "
        "see has changed, such as a library, an environment variable or a file. Restore that, or raise env.version by "
        "one to make everything again for the game as it is now. What is stored is kept.",
        field="env.version",
    )
