"""`summary.json`: every number that the report shows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.evaluation.power import power_of
from ops.evaluation.results import ByPlayer, Results, returns_table
from ops.evaluation.settings import CURVE, REFERENCES
from ops.evaluation.statistics import over_seeds_and_worlds, t_interval
from ops.policies.arms import CONTROLS, REAL
from ops.report.verdict import Tables, against_controls, answer, family_of, judge, paired_differences
from resources.store.artifact import Artifact
from resources.store.tables import read_table

SCOPE = "This covers the luck of training and of the evaluation worlds, on this one dataset."


def summarise(results: ByPlayer, under: str | None = None) -> dict[str, Any]:
    """`under` names the condition that they were played under."""
    tables = tables_of(results)
    pooled = {player: Results.pool(list(by_seed.values())) for player, by_seed in results.items()}
    measures = {name: pool.measures() | {"achievements": pool.achievement_rates} for name, pool in pooled.items()}
    arms = {
        arm: measures[arm] | over_seeds_and_worlds(table) | {"seeds": list(results[arm])}
        for arm, table in tables.items()
    }
    # A reference is a single policy, so its interval is over worlds.
    references = {
        name: measures[name] | {"interval": t_interval(pooled[name].returns)} for name in REFERENCES if name in pooled
    }
    return conclude(tables, _naming(under) + SCOPE) | {"arms": arms, "references": references}


def _naming(condition: str | None) -> str:
    return f"The verdict is about play under the condition {condition}. " if condition else ""


def tables_of(results: ByPlayer) -> Tables:
    return {arm: returns_table(by_seed.values()) for arm, by_seed in results.items() if arm not in REFERENCES}


def conclude(tables: Tables, scope: str, *, with_power: bool = True) -> dict[str, Any]:
    """The verdict, with its evidence."""
    differences = paired_differences(tables)

    def of_family(family: str) -> dict[str, Any]:
        verdict, ran = judge(differences, family), against_controls(differences, family)
        controls = {
            name: {"question": control.question, "answer": answer(row := ran.get(name))}
            | {key: row[key] if row else None for key in ("mean", "interval")}
            for name, control in CONTROLS.items()
        }
        power = power_of(tables.get(family + REAL.name), [tables[family + name] for name in ran]) if with_power else {}
        explanation = "This is about agents that learned by playing. " * bool(family) + verdict.explanation
        return {"verdict": verdict.word, "explanation": explanation, "controls": controls, **power}

    family = family_of(tables)
    offline = {"offline": of_family("")} if family else {}
    return of_family(family) | offline | {"scope": scope, "differences": differences}


def mean_curves(curves: Sequence[Artifact]) -> dict[str, list[dict[str, Any]]]:
    """For each player, the mean return at each evaluated step of training, with its interval."""
    returns: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for curve in curves:
        for (step,), episodes in read_table(curve, CURVE).sort("step", "world").group_by("step", maintain_order=True):
            returns[curve.manifest.settings["player"]][step].append(episodes["return"].to_numpy())
    return {
        player: [{"step": step, **over_seeds_and_worlds(np.array(seeds))} for step, seeds in by_step.items()]
        for player, by_step in returns.items()
    }


def pooled_verdict(studies: Sequence[ByPlayer], *, retrains_teacher: bool, under: str | None = None) -> dict[str, Any]:
    """For a sweep over `seed`, which also covers the luck of the dataset.

    The studies must differ in `seed` alone, so that they have the same arms and played the same worlds.
    """
    each = [tables_of(study) for study in studies]
    tables = {arm: np.array([own[arm] for own in each]) for arm in each[0]}
    sources = "the teacher, the dataset" if retrains_teacher else "the dataset"
    scope = f"This pools {len(studies)} datasets, and covers the luck of {sources}, training and the worlds."
    # Offline, each dataset makes another policy of one training seed. Online, it may make the very same one.
    if len(next(iter(each[0].values()))) == 1 and not family_of(tables):
        tables = {arm: table[:, 0] for arm, table in tables.items()}
        scope += " It takes as given the one training seed's starting weights."
    arms = {arm: over_seeds_and_worlds(table) for arm, table in tables.items()}
    summary = conclude(tables, _naming(under) + scope, with_power=False)
    return summary | {"datasets": len(studies), "arms": arms, "detectable_effect": _pooled_effect(tables)}


def _pooled_effect(tables: Tables) -> float | None:
    """With datasets as the runs, or with training seeds, whichever is the noisier."""
    family = family_of(tables)
    controls = [tables[family + name] for name in CONTROLS if family + name in tables]
    if (real := tables.get(family + REAL.name)) is None:
        return None
    arms = np.array([real, *controls])
    views = [arms] if real.ndim == 2 else [arms.mean(axis=1), arms.mean(axis=2)]
    return max(filter(None, (power_of(view[0], list(view[1:]))["detectable_effect"] for view in views)), default=None)
