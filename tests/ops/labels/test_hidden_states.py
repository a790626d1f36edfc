from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from ops.checks import ChecksFailed
from ops.labels.labelling import Labelling
from ops.labels.schedule import held_labels, labelled_steps
from resources.models.labeller import Prompt
from tests.helpers import build
from tests.toys import HashLabeller


@pytest.fixture
def labelled(monkeypatch):
    """Every prompt that is sent to the labeller."""
    sent, vectors = [], Labelling.vectors
    monkeypatch.setattr(Labelling, "vectors", lambda self, prompts: sent.extend(prompts) or vectors(self, prompts))
    return sent


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 8))
def test_a_label_is_held_until_the_next_and_through_the_last_observation(lengths, every):
    computed, held = [], []
    for episode, length in enumerate(lengths):
        for step in range(length + 1):
            if step % every == 0 and step < length:
                computed.append((episode, step))
            held.append(len(computed) - 1)
    assert list(zip(*labelled_steps(np.array(lengths), every), strict=True)) == computed
    assert held_labels(np.array(lengths), every).tolist() == held


def test_each_row_has_its_prompts_vector_and_equal_prompts_are_labelled_once(toy_home, labelled):
    built = build(toy_home, "labeller.width=5", "dataset.shards=1", until="hidden_states")
    prompts = pl.read_parquet(built["prompts[0]"].path / "prompts.parquet")["prompt"].to_list()
    expected = HashLabeller(SimpleNamespace(width=5)).label([Prompt(text) for text in prompts]).vectors

    np.testing.assert_allclose(zarr.open_array(built["hidden_states[0]"].path / "vectors.zarr"), expected, rtol=1e-6)
    assert len(labelled) == len(set(prompts)) < len(prompts)


def test_an_interrupted_shard_labels_nothing_twice(toy_home, tmp_path, labelled, interrupt):
    overrides = ("labeller.width=5", "dataset.shards=1", "execution={checkpoint_seconds: 0, label_batch_size: 1}")
    interrupt("from-", 2)
    with pytest.raises(KeyboardInterrupt):
        build(toy_home, *overrides, until="hidden_states")
    resumed = build(toy_home, *overrides, until="hidden_states")["hidden_states[0]"].manifest

    assert 8 < len(labelled) == len(set(labelled))
    assert resumed.digest == build(tmp_path, *overrides, until="hidden_states")["hidden_states[0]"].manifest.digest


@pytest.mark.parametrize(
    ("fault", "check"), [("zeros", "no_label_is_zero"), ("nan", "values_are_finite"), ("alike", "labels_differ")]
)
def test_bad_labels_are_never_published(toy_home, monkeypatch, fault, check):
    before = sorted((toy_home / "store" / "hidden_states").iterdir())
    monkeypatch.setenv("TOY_FAULT", fault)
    with pytest.raises(ChecksFailed) as caught:
        build(toy_home, "labeller.width=5", until="hidden_states")
    assert [result.name for result in caught.value.results if result.problem] == [check]
    assert sorted((toy_home / "store" / "hidden_states").iterdir()) == before
