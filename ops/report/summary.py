"""`summary.json`: every number that the report shows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from ops.evaluation.results import Results
from ops.evaluation.settings import CURVE, REFERENCES
from ops.evaluation.statistics import interval_over_seeds, t_interval
from ops.online.settings import ONLINE
from ops.report.verdict import judge, paired_differences
from resources.store.artifact import Artifact
from resources.store.tables import read_table

SCOPE = "This result holds for this one dataset, on these evaluation worlds."


def summarise(results: Mapping[str, Mapping[int, Results]]) -> dict[str, Any]:
    """`results` maps each player and training seed to its episodes."""
    means = {
        arm: {seed: float(result.returns.mean()) for seed, result in by_seed.items()}
        for arm, by_seed in results.items()
        if arm not in REFERENCES
    }
    pooled = {player: Results.pool(list(by_seed.values())) for player, by_seed in results.items()}
    measures = {name: pool.measures() | {"achievements": pool.achievement_rates} for name, pool in pooled.items()}
    arms = {
        arm: measures[arm]
        | {
            "interval": interval_over_seeds(np.array(list(by_seed.values()))),
            "seeds": list(by_seed),
            "seed_means": list(by_seed.values()),
        }
        for arm, by_seed in means.items()
    }
    # A reference is a single policy, so its interval is over worlds.
    references = {
        name: measures[name] | {"interval": t_interval(pooled[name].returns)} for name in REFERENCES if name in pooled
    }
    differences = paired_differences(means)
    verdict, offline = judge(differences), {}
    if any(arm.startswith(ONLINE) for arm in arms):
        offline = {"offline": {"verdict": verdict.word, "explanation": verdict.explanation}}
        verdict = judge(differences, ONLINE)
        verdict = verdict._replace(explanation=f"This is about the online arms. {verdict.explanation}")
    return {
        "verdict": verdict.word,
        "explanation": verdict.explanation,
        **offline,
        "scope": SCOPE,
        "arms": arms,
        "references": references,
        "differences": differences,
    }


def mean_curves(curves: Sequence[Artifact]) -> dict[str, list[dict[str, Any]]]:
    """For each player, the mean return at each evaluated step of training, with its interval over seeds."""
    means: dict[str, dict[int, list[float]]] = {}
    for curve in curves:
        by_step = means.setdefault(curve.manifest.settings["player"], {})
        for step, mean in read_table(curve, CURVE).group_by("step").agg(pl.mean("return")).sort("step").iter_rows():
            by_step.setdefault(step, []).append(mean)
    return {
        player: [
            {"step": step, "mean": float(np.mean(seeds)), "interval": interval_over_seeds(np.array(seeds))}
            for step, seeds in by_step.items()
        ]
        for player, by_step in means.items()
    }
