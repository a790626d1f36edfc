"""Keeping a running UI's definitions in step with the experiment file."""

import logging
import time
from collections.abc import Callable
from typing import Any

import requests

from assets.experiment.sweeps import variants_of
from assets.planner.sources import with_imports
from assets.registry import GRAPH, place_of
from assets.settings import Experiment
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.runtime.progress import say

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS, SECONDS_TO_RELOAD = 2, 180


def shape_of(experiment: Experiment, home: Home) -> Any:
    """What the definitions are built from. Every other setting is read again by each run and tick."""
    return [_shape(with_imports(variant, home)) for variant in variants_of(experiment)]


def _shape(experiment: Experiment) -> Any:
    schedule, execution = experiment.schedule, experiment.execution
    assets = {
        name: (kind.partitions(experiment), place_of(name, execution))
        for name, kind in GRAPH.items()
        if kind.is_used(experiment) and kind.is_read(experiment)
    }
    return experiment.name, assets, schedule.cron, schedule.timezone, schedule.sensor


class Reloader:
    def __init__(
        self, read_experiment: Callable[[], Experiment], home: Home, dagster_url: str, client: requests.Session
    ) -> None:
        self._read_experiment = read_experiment
        self._home = home
        self._url, self._client = f"{dagster_url}/graphql", client
        self._loaded = shape_of(read_experiment(), home)
        self._next_look, self._last_problem = 0.0, ""

    def reload_if_edited(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        problem = ""
        try:
            if (shape := shape_of(self._read_experiment(), self._home)) != self._loaded:
                self._reload()
                self._loaded = shape
                say("The experiment has changed, and Dagster has reloaded it.")
        except CraftlineError as error:
            problem = f"{error.message} Runs and ticks fail until that is mended."
        except OSError as error:
            problem = f"Dagster did not reload the experiment ({error}). Trying again."
        if problem and problem != self._last_problem:
            log.warning("%s", problem)
        self._last_problem = problem

    def _reload(self) -> None:
        query = {"query": "mutation { reloadWorkspace { __typename } }"}
        self._client.post(self._url, json=query, timeout=SECONDS_TO_RELOAD).raise_for_status()
