"""The code location that `dagster dev` and `craftline ui` load."""

import os

import dagster as dg

from pipeline.experiments import experiment_in_environment
from pipeline.orchestration.build_definitions import build_definitions
from resources.home.layout import Home
from resources.tracking.dagster_instance import lease_for_dagster
from resources.tracking.writer_lease import WriterLease

_leases: list[WriterLease | None] = []  # held for as long as the location is loaded


@dg.definitions
def definitions() -> dg.Definitions:
    if usual := os.environ.pop("CRAFTLINE_TMPDIR", None):  # the private one is for sockets, and no job's node has it
        os.environ["TMPDIR"] = usual
    _leases.append(lease_for_dagster(Home.at()))
    source, overrides = experiment_in_environment()
    return build_definitions(source, Home.at(), overrides)
