import numpy as np
import polars as pl
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from ops.llm.text.schedule import held_labels, labelled_steps
from pipeline import CraftlineError
from resources.models.labeller import Generation, Prompt
from tests.helpers import ONE_POLICY, build
from tests.toys import hashed_vector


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
    expected = [hashed_vector(Prompt(text), width=5) for text in prompts]

    np.testing.assert_allclose(zarr.open_array(built["hidden_states[0]"].path / "vectors.zarr"), expected, rtol=1e-6)
    assert len(labelled) == len(set(prompts)) < len(prompts)


def test_an_interrupted_shard_labels_nothing_twice(toy_home, tmp_path, labelled, interrupt):
    overrides = ("labeller.width=5", "dataset.shards=1", "execution={checkpoint_seconds: 0, label_batch_size: 1}")
    interrupt("from-", 2)
    with pytest.raises(KeyboardInterrupt):
        build(toy_home, *overrides, until="hidden_states")
    resumed = build(toy_home, *overrides, until="hidden_states")["hidden_states[0]"].manifest

    assert 8 < len(labelled) == len({prompt.key for prompt in labelled})
    assert resumed.digest == build(tmp_path, *overrides, until="hidden_states")["hidden_states[0]"].manifest.digest


CACHE = "execution.label_cache_gb=1"


@pytest.mark.parametrize(
    ("fault", "words"),
    [("zeros", "all zeros"), ("nan", "a NaN"), ("overflow", "too large"), ("short", "shape")],
)
def test_a_bad_batch_fails_and_nothing_of_it_is_stored(toy_home, monkeypatch, fault, words):
    before = sorted((toy_home / "store" / "hidden_states").iterdir())
    monkeypatch.setenv("TOY_FAULT", fault)
    with pytest.raises(CraftlineError, match=words):
        build(toy_home, CACHE, "labeller.width=5", until="hidden_states")
    assert sorted((toy_home / "store" / "hidden_states").iterdir()) == before
    assert not (toy_home / "label-cache").exists()
    assert not list(toy_home.glob("checkpoints/*/*"))


def test_the_cache_serves_other_shards_later_runs_and_evaluation(toy_home, labelled):
    built = build(toy_home, CACHE, "labeller.width=5", until="hidden_states")
    in_dataset = [prompt.key for prompt in labelled]
    assert len(in_dataset) == len(set(in_dataset))
    assert len(in_dataset) < sum(
        built[f"hidden_states[{shard}]"].manifest.summary["distinct_labels"] for shard in (0, 1)
    )

    labelled.clear()
    assert "hidden_states[0]" in build(toy_home, CACHE, "labeller={width: 5, every: 6}", until="hidden_states").rebuilt
    assert labelled == []
    assert "evaluation[real/0]" in build(toy_home, CACHE, "labeller.width=5", *ONE_POLICY).rebuilt
    assert not {prompt.key for prompt in labelled} & set(in_dataset)


def test_the_cache_never_answers_for_another_labeller(toy_home):
    def vectors(*overrides):
        built = build(toy_home, CACHE, "labeller.width=5", *overrides, until="hidden_states")
        return zarr.open_array(built["hidden_states[0]"].path / "vectors.zarr")[:]

    assert (vectors() != vectors("labeller.layer=2")).all()


def test_generated_text_is_kept_beside_the_vectors_and_reused_by_other_layers_and_poolings(toy_home, generated):
    built = build(toy_home, "labeller.generate_tokens=4", "dataset.shards=1", until="hidden_states")
    prompts = pl.read_parquet(built["prompts[0]"].path / "prompts.parquet")
    written = pl.read_parquet(built["hidden_states[0]"].path / "generations.parquet")
    assert written.select("episode", "step").equals(prompts.select("episode", "step"))
    assert written["text"].to_list() == [f"<b>{Prompt(text).key[:6]}</b>" for text in prompts["prompt"]]
    expected = [
        hashed_vector(Prompt(text, generation=Generation("", tuple(tokens))))
        for text, tokens in zip(prompts["prompt"], written["tokens"].to_list(), strict=True)
    ]
    np.testing.assert_array_equal(zarr.open_array(built["hidden_states[0]"].path / "vectors.zarr"), expected)

    generated.clear()
    changed = "labeller={generate_tokens: 4, layer: 2, pooling: mean, pool_over: both}"
    assert build(toy_home, changed, "dataset.shards=1", until="hidden_states").rebuilt == {"hidden_states[0]"}
    assert generated == []


@pytest.mark.slow
def test_one_pass_saves_several_layers_and_choosing_among_them_labels_nothing(toy_home):
    build(toy_home, *ONE_POLICY, "labeller={layer: 1, layers: [1, 2, 3]}", until="hidden_states")
    chosen = build(toy_home, *ONE_POLICY, "labeller={layer: 3, layers: [1, 2]}")
    assert not any(name.startswith("hidden_states") for name in chosen.rebuilt)

    alone = build(toy_home, *ONE_POLICY, "labeller.layer=3")
    assert "hidden_states[0]" in alone.rebuilt
    assert chosen["awr_policy[real/0]"].manifest.digest == alone["awr_policy[real/0]"].manifest.digest
