"""The smallest true gain that a study would find, from the noise that it measured."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ops.evaluation.statistics import Term, margin, tie_margin
from ops.randomness import generator_for

POWER = 0.8
STUDIES = 4000


class Noise(NamedTuple):
    """Variances in one episode's difference between an arm and each of its controls."""

    seed: float
    world: float
    residual: np.ndarray  # (controls,)

    @classmethod
    def of(cls, returns: np.ndarray, controls: Sequence[np.ndarray]) -> Self:
        """From (seeds, worlds) tables. A few seeds say little of their spread, so all pairs of arms share one."""
        seeds, worlds = returns.shape
        arms = np.array([returns, *controls])
        rests = [(own.mean(axis=1), own.mean(axis=0), Term.of(own).value) for own in arms - arms.mean(axis=0)]
        seed = sum(Term.of(by_seed).value - residual for by_seed, _, residual in rests) * seeds
        world = sum(Term.of(by_world).value - residual for _, by_world, residual in rests) * worlds
        residual = np.array([Term.of(returns - control).value for control in controls]) * returns.size
        return cls(2 * max(seed, 0) / len(controls), 2 * max(world, 0) / len(controls), residual)

    def detectable_effect(self, seeds: int, worlds: int) -> float:
        """The gain over every control at which all intervals lie above zero in four simulated studies out of five."""
        generator, shape = generator_for("power"), (STUDIES, len(self.residual))
        residual = self.residual / (seeds * worlds)
        of_seeds, of_worlds = residual + self.seed / seeds, residual + self.world / worlds
        # Half of each difference's luck is the arm's own, which all of them share.
        luck = (generator.normal(size=(STUDIES, 1)) + generator.normal(size=shape)) / np.sqrt(2)
        degrees = (seeds - 1, worlds - 1, (seeds - 1) * (worlds - 1))
        by_seed, by_world, rest = (
            Term(value * generator.chisquare(df, shape) / df, df)
            for value, df in zip((of_seeds, of_worlds, residual), degrees, strict=True)
        )
        needed = margin(by_seed, by_world, rest) - luck * np.sqrt(of_seeds + of_worlds - residual)
        return float(np.quantile(needed.max(axis=1), POWER))


def power_of(returns: np.ndarray | None, controls: Sequence[np.ndarray]) -> dict[str, Any]:
    """`detectable_effect`, and what twice the seeds or twice the episodes would make of it, the better one first."""
    if returns is None or min(returns.shape) < 2 or not controls:
        return {"detectable_effect": None, "larger_studies": []}
    seeds, worlds = returns.shape
    noise, scale = Noise.of(returns, controls), np.abs([returns, *controls]).max()
    least = max(tie_margin(returns - control, scale) for control in controls)

    def effect(more_seeds: int, more_worlds: int) -> float:
        return max(noise.detectable_effect(more_seeds, more_worlds), least * worlds / more_worlds)

    larger = [
        {"more": more, "seeds": size[0], "episodes": size[1], "detectable_effect": effect(*size)}
        for more, size in (("episodes", (seeds, 2 * worlds)), ("seeds", (2 * seeds, worlds)))
    ]
    larger.sort(key=lambda study: study["detectable_effect"])
    return {"detectable_effect": effect(seeds, worlds), "larger_studies": larger}
