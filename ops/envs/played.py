"""A game as a step plays it, and the comparison of two samples of its behaviour. This imports no JAX."""

from typing import Literal, NamedTuple, Self

import numpy as np

from ops.envs.settings import OWN_GAMES, EnvSettings, family_of, is_gymnasiums, is_jax
from resources.errors import BadInput
from resources.store.manifest import GameSample

Form = Literal["worlds", "vectors", "frames"]
"""How a study opens a game: as an `Environment`, or as a `VectorEnv` of flat observations or of frames."""

SAMPLE_TOLERANCE = 1e-4  # as a share of the largest sum; other processors round otherwise


class PlayedGame(NamedTuple):
    """A game whose behaviour its fingerprint doesn't settle."""

    env: EnvSettings  # without what shapes only scenes
    form: Form

    @classmethod
    def of(cls, env: EnvSettings, form: Form) -> Self | None:
        """Give None for a game that comes with Craftline, whose version is pinned."""
        if env.name in OWN_GAMES or family_of(env.name) not in ("jax", "other"):
            return None
        if form != "worlds" and not is_jax(env.name) and not is_gymnasiums(env.name):
            return None  # envpool's
        return cls(env.without_scenes(), form)

    @property
    def key(self) -> str:
        """Its name among a manifest's samples."""
        return f"{self.env.name} version={self.env.version} time_limit={self.env.time_limit} form={self.form}"


def difference_between(old: GameSample, new: GameSample) -> str | None:
    """Put into words how two samples of a game differ, if they do by more than rounding."""
    if old.ends != new.ends:
        return "its episodes end at other steps"
    for part in ("observations", "rewards"):
        before, after = np.array(getattr(old, part)), np.array(getattr(new, part))
        if np.abs(after - before).max() > SAMPLE_TOLERANCE * np.abs(before).max():
            return f"the same seeds and actions give other {part}"
    return None


def game_changed(made: str, difference: str) -> BadInput:
    """Make the error for a game that is not the one that `made` came from."""
    return BadInput(
        f"env.name no longer behaves as it did for {made}: {difference}. Something that its fingerprint can't see has "
        "changed, such as a library, an environment variable or a file. Restore that, or raise env.version by one to "
        "make everything again for the game as it is now. What is stored is kept.",
        field="env.version",
    )
