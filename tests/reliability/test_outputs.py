"""An op's output on a fixed input may change only with its code version, or stores would mix old and new.

Digests differ between processors, so each file is reduced to a few sums. After raising a `code_version`, record them
again with `RECORD=1 ALL=1 pytest tests/reliability/test_outputs.py`.
"""

import json
import os
import re
import zlib
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from assets.registry import GRAPH
from ops.data.returns import return_to_go
from ops.settings import flatten
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.tensors import read_tensors
from tests.pipeline.commands.old_files import real_play, save

RECORDED = Path(__file__).with_name("outputs.json")


def sums(values):
    """Their magnitude, and two sums with random weights, as shares of their norm, which see signs and order."""
    values = np.nan_to_num(np.asarray(values, float).ravel())
    weighted = np.random.RandomState(0).normal(size=(2, len(values))) @ values / (np.linalg.norm(values) + 1e-3)
    return [float(f"{np.abs(values).sum():.7g}"), *weighted.round(3).tolist()]


def contents(artifact, name):
    """As arrays of numbers. A column of text is its checksum."""
    if name.endswith(".safetensors"):
        return [np.concatenate([array.ravel() for _, array in sorted(read_tensors(artifact, name).items())])]
    if name.endswith(".parquet"):
        return [
            column.cast(pl.Float64) if column.dtype.is_numeric() else zlib.crc32(str(column.to_list()).encode())
            for column in read_table(artifact, name)
        ]
    if name.endswith("zarr.json") and json.loads(artifact.read_bytes(name))["node_type"] == "array":
        return [StoredArray(artifact, name.removesuffix("/zarr.json"))[:]]
    if name.endswith(".json"):
        numbers = []
        json.loads(artifact.read_bytes(name), parse_float=numbers.append, parse_int=numbers.append)
        return [len(numbers), numbers]
    return []


def sketch(artifact):
    names = [name for name in artifact.manifest.files if not re.search(r"zarr/.*(?<!zarr\.json)$", name)]
    return {name: [sums(values) for values in contents(artifact, name)] for name in names}


def numbers_in(artifact):
    """A checksum of its numeric settings. A retuned preset is another input, and no change of code."""
    numbers = [value for value in flatten(artifact.manifest.settings).values() if isinstance(value, int | float)]
    return zlib.crc32(str(numbers).encode())


def is_alike(old, new):
    return old.keys() == new.keys() and all(
        len(old[name]) == len(new[name])
        and np.allclose(*(np.reshape(files[name], (-1, 3)) for files in (old, new)), rtol=2e-3, atol=[1e-4, 0.05, 0.05])
        for name in old
    )


def unexplained(recorded, now):
    """Assets whose output differs, though neither their own version nor that of an input does."""
    raised = set()
    for asset in (asset for asset in GRAPH if asset in now):
        is_raised = any(recorded.get(asset, {}).get(key) != now[asset].get(key) for key in ("code_version", "settings"))
        raised |= {asset} if is_raised or raised & {edge.asset for edge in GRAPH[asset].inputs} else set()
    return [
        asset for asset in now if asset not in raised and not is_alike(recorded[asset]["files"], now[asset]["files"])
    ], raised


@pytest.mark.slow
def test_no_ops_output_has_changed_without_its_code_version(cli, tmp_path, main_study, further_studies):
    [imported] = cli("import", save(tmp_path / "old", real_play(), [0]), "--name=old", "--json").json["paths"]
    built = [*main_study.artifacts, *further_studies.artifacts, Artifact.open(imported)]
    artifacts = {artifact.manifest.asset: artifact for artifact in reversed(built)}
    assert artifacts.keys() == GRAPH.keys()
    now = {
        asset: {
            "code_version": GRAPH[asset].code_version,
            "settings": numbers_in(artifacts[asset]),
            "files": sketch(artifacts[asset]),
        }
        for asset in GRAPH
    }
    recorded = json.loads(RECORDED.read_text())
    changed, raised = unexplained(recorded, now)
    assert {asset: now[asset] for asset in changed} == {asset: recorded[asset] for asset in changed}, (
        "Raise the code_version."
    )
    if os.environ.get("RECORD"):
        RECORDED.write_text(
            "{\n" + ",\n".join(f"{json.dumps(a)}: {json.dumps(output)}" for a, output in now.items()) + "\n}\n"
        )
    else:
        assert raised == set(), "Record the new outputs, as this file's docstring says."


def test_a_changed_output_is_caught_unless_its_version_or_an_inputs_was_raised():
    def outputs(version, total):
        return {
            "trajectories": {"code_version": version, "files": {}},
            "returns": {"code_version": 1, "files": {"a": [sums([total])]}},
        }

    assert unexplained(outputs(1, 100), outputs(1, 100.01))[0] == unexplained(outputs(1, 100), outputs(2, 101))[0] == []
    assert unexplained(outputs(1, 100), outputs(1, 101))[0] == ["returns"]


@pytest.mark.parametrize("mistake", [np.negative, np.flip, lambda returns: np.roll(returns, 1)])
def test_returns_of_the_right_size_with_the_wrong_sign_or_order_are_caught(mistake):
    returns = return_to_go(np.random.default_rng(0).random(200) < 0.2, 0.9)
    assert is_alike({"a": [sums(returns)]}, {"a": [sums(returns.astype(np.float16))]})
    assert not is_alike({"a": [sums(returns)]}, {"a": [sums(mistake(returns))]})
