"""Each check fails on the fault that it is for."""

import shutil
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import zarr

from assets.registry import GRAPH
from pipeline import load_experiment
from tests.helpers import TOY, build, seal


def edit_table(name, change):
    return lambda folder: change(pl.read_parquet(folder / name)).write_parquet(folder / name)


def edit_tensors(name, change):
    def edit(folder):
        tensors = safetensors.numpy.load_file(folder / name)
        safetensors.numpy.save_file({key: np.array(change(value)) for key, value in tensors.items()}, folder / name)

    return edit


def shorten(name):
    def edit(folder):
        array = zarr.open_array(folder / name, mode="r+")
        array.resize((array.shape[0] - 1, *array.shape[1:]))

    return edit


def overwrite(name, rows, value):
    return lambda folder: zarr.open_array(folder / name, mode="r+").__setitem__(rows, value)


def with_nan(column):
    return lambda table: table.with_columns(pl.col(column) * np.nan)


@pytest.mark.parametrize(
    ("name", "fault", "check"),
    [
        ("ppo_policy", edit_tensors("weights.safetensors", lambda weights: weights * np.nan), "values_are_finite"),
        ("trajectories[0]", shorten("steps.zarr/observation_bits"), "rows_line_up"),
        ("trajectories[0]", overwrite("steps.zarr/rewards", 3, np.inf), "values_are_finite"),
        ("returns[0]", edit_table("returns.parquet", lambda table: table.reverse()), "rows_line_up"),
        ("returns[0]", edit_table("returns.parquet", with_nan("return_to_go")), "values_are_finite"),
        ("prompts[0]", edit_table("prompts.parquet", lambda table: table[1:]), "rows_line_up"),
        ("hidden_states[0]", overwrite("vectors.zarr", 3, np.nan), "values_are_finite"),
        ("hidden_states[0]", overwrite("vectors.zarr", 3, 0), "no_label_is_zero"),
        ("hidden_states[0]", overwrite("vectors.zarr", slice(None), 1), "labels_differ"),
        ("hidden_states[0]", shorten("vectors.zarr"), "rows_line_up"),
        ("hidden_stats", edit_tensors("stats.safetensors", lambda values: values - 1), "rows_line_up"),
        ("hidden_stats", edit_tensors("stats.safetensors", lambda v: v * np.nan if v.ndim else v), "values_are_finite"),
        (
            "awr_policy[real/0]",
            edit_tensors("weights.safetensors", lambda weights: weights * np.nan),
            "values_are_finite",
        ),
        ("evaluation[real/0]", edit_table("episodes.parquet", lambda table: table[:-1]), "rows_line_up"),
        ("evaluation[real/0]", edit_table("episodes.parquet", with_nan("return")), "values_are_finite"),
    ],
)
def test_a_check_fails_on_its_fault(toy_run, tmp_path, name, fault, check):
    built = build(toy_run[0])
    job = SimpleNamespace(
        recipe=load_experiment(TOY),
        one=lambda asset: built[f"{asset}[0]"],
        all=lambda asset: [built[f"{asset}[{shard}]"] for shard in (0, 1)],
        inputs=[built[f"hidden_states[{shard}]"] for shard in (0, 1)],
    )
    checks = GRAPH[built[name].manifest.asset].load_checks()
    assert not any(candidate.find_problem(built[name], job) for candidate in checks)
    folder = shutil.copytree(built[name].path, tmp_path / "copy")
    fault(folder)
    damaged = seal(folder, built[name].manifest.asset)
    assert [candidate.name for candidate in checks if candidate.find_problem(damaged, job)] == [check]
