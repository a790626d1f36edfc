"""The code location that `dagster dev` and `craftline ui` load."""

import json
import os

import dagster as dg

from pipeline.dagster_app import build_definitions
from resources.home import Home


@dg.definitions
def definitions() -> dg.Definitions:
    overrides = json.loads(os.environ.get("CRAFTLINE_OVERRIDES", "[]"))
    return build_definitions(os.environ.get("CRAFTLINE_EXPERIMENT", "demo"), Home.at(), overrides)
