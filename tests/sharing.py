"""Work that many tests would each repeat, done once in a process. What the tests see is the real thing's output."""

import functools
import gc
import os
import pickle
import shutil
from pathlib import Path

import pytest

from ops.report import plots, previews
from resources.runtime.memory import drop_compiled_code_if_many_maps
from resources.tracking import mlflow_tracker

MEMORY = Path("/dev/shm")


def pytest_configure():
    """Homes are kept in memory. Dagster's database syncs to disk at each event, which is a fifth of a small run."""
    if MEMORY.is_dir() and shutil.disk_usage(MEMORY).free > 4e9 and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(MEMORY))


@pytest.fixture(scope="session", autouse=True)
def _one_empty_mlflow_database(tmp_path_factory):
    """Its migrations take seconds."""
    create, empty = mlflow_tracker._create_database, tmp_path_factory.mktemp("mlflow") / "empty.db"

    def copy(database):
        if not database.exists():
            create(empty)
            shutil.copy(empty, database)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlflow_tracker, "_create_database", copy)
        yield


@pytest.fixture(scope="session", autouse=True)
def _each_figure_once():
    """Toy runs are deterministic, so most of them draw the same ones."""
    drawn = {}

    def remembered(draw, *arguments, **options):
        if (key := pickle.dumps((draw.__name__, arguments, options))) not in drawn:
            drawn[key] = draw(*arguments, **options)
        return drawn[key]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("interval_plot", "ppo_plot", "awr_plot", "likelihood_plot", "histogram"):
            draw = functools.partial(remembered, getattr(plots, name))
            for module in (plots, previews):
                patch.setattr(module, name, draw, raising=False)
        yield


@pytest.fixture(scope="module", autouse=True)
def _tidy_between_files():
    """Otherwise each search for garbage walks all that torch, JAX and Dagster have imported and cached."""
    yield
    drop_compiled_code_if_many_maps()
    gc.collect()
    gc.freeze()
