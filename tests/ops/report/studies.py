"""Returns whose truth is known, as the objects that reports read."""

import polars as pl

from ops.envs.settings import CLASSIC
from ops.evaluation.results import Results
from ops.report.entries import ComparedEntry
from ops.report.sweep import SeedGroup

SETTINGS = {"env.name": CLASSIC, "evaluation.seed": 0}


def as_results(tables, origin=None):
    """From each arm's (seeds, worlds) table. Those with one `origin` are the same policies."""
    results = {}
    for arm, table in tables.items():
        results[arm] = {}
        for seed, returns in enumerate(table):
            episodes = pl.DataFrame({"return": returns, "length": 1, "end": "", "achievements": None})
            results[arm][seed] = Results(episodes, origin=origin and f"{origin} {arm} {seed}")
    return results


def mix_of(datasets, values=None, origin=None, **settings):
    """From each dataset's tables, by arm."""
    finished = {
        seed: ComparedEntry("", SETTINGS | settings, as_results(tables, origin)) for seed, tables in enumerate(datasets)
    }
    return SeedGroup(str(values), values or {}, finished, ["the teacher", "the dataset"])
