"""Dagster's names for an experiment's assets and partitions."""

import dagster as dg

from assets.registry import GRAPH
from assets.settings import Experiment


def asset_key(experiment: Experiment, asset: str) -> dg.AssetKey:
    """Prefixed, so that two experiments in one home keep their own status."""
    return dg.AssetKey([experiment.name, asset])


def partitions_of(experiment: Experiment, asset: str) -> dg.StaticPartitionsDefinition | None:
    keys = [key for key in GRAPH[asset].partitions(experiment) if key is not None]
    return dg.StaticPartitionsDefinition(keys) if keys else None
