import pytest
import yaml

from assets.experiment.sweeps import variants_of
from pipeline import load_experiment
from pipeline.commands.entries import seed_groups_in
from resources.errors import BadInput

FILE = """
extends: demo
labeller: {every: 7}
sweep:
  seed: [0, 1]
  variants:
    mini-l6:
      labeller: {model: some/encoder, layer: -1, template: plain}
      awr.beta: 3
    as.is:
    words: {labeller.backend: lexical, labeller.width: 8}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=FILE):
        (tmp_path / "models.yaml").write_text(text)
        return load_experiment(tmp_path / "models.yaml", overrides)

    return load


def described(experiment):
    return {
        v.name: (v.labeller.layer, v.awr.beta, v.labeller.every, "untrained" in v.awr.arms)
        for v in variants_of(experiment)
    }


def test_each_sets_its_keys_together_and_takes_the_rest_from_the_file(load):
    expected = {"mini-l6": (-1, 3, 7, True), "as.is": (12, "auto", 7, True), "words": (12, "auto", 7, False)}
    assert described(load()) == {f"models--{name}_seed-{seed}": expected[name] for name in expected for seed in (0, 1)}
    assert [mix.name for mix in seed_groups_in(load(), {})] == [f"models--{name}" for name in expected]


def test_an_override_wins_over_them_or_chooses_among_them(load):
    assert described(load("labeller.layer=4", "seed=0", "sweep.variants=mini-l6")) == {
        "models--mini-l6": (4, 3, 7, True)
    }
    assert len(variants_of(load("sweep.variants=[words, as.is]"))) == 4
    assert list(described(load_experiment("demo", {"sweep.variants": {"a": {"awr": {"beta": 2}}}}))) == ["demo--a"]


def test_the_resolved_settings_load_as_the_same_variants(load):
    written = yaml.safe_dump(load().model_dump(mode="json"), sort_keys=False)
    assert variants_of(load(text=written)) == variants_of(load())


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("awr.beta: 3", "awr.bta: 3", "line 9: unknown key awr.bta. Did you mean awr.beta"),
        ("awr.beta: 3", "awr.beta: -3", "line 9: awr.beta is '-3'"),
        ("awr.beta: 3", "seed: 3", "line 9: seed is both swept and set by a variant"),
        ("awr.beta: 3", "name: other", "line 9: a variant can't set name"),
        ("as.is:", "words:", "line 11: sweep.variants has words twice"),
        ("as.is:", "as/is:", "must be ASCII letters"),
        ("as.is:", "as.is: 5", "line 10: the variant as.is must be a set of keys"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, old, new, problem):
    with pytest.raises(BadInput, match=problem):
        load(text=FILE.replace(old, new))
