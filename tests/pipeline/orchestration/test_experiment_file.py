from pathlib import Path

import pytest

from pipeline.orchestration.experiment_file import ExperimentFile, variant_called
from resources.errors import BadInput
from resources.home.layout import Home
from tests.helpers import TOY

SWEEP = "sweep: {seed: [0, 1], variants: {bold: {awr.beta: 10}, plain: {}}}"
VARIANT = "study--bold_seed-1"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "study.yaml"
    path.write_text(f"extends: {TOY}\n{SWEEP}")
    return ExperimentFile(str(path), [], Home(tmp_path / "home"), has_sweep=True)


def test_a_variant_takes_an_override_of_a_key_that_its_name_says_nothing_about(file):
    variant = variant_called(VARIANT, file.read(VARIANT, ["awr.steps=7"]))
    assert (variant.name, variant.seed, variant.awr.beta, variant.awr.steps) == (VARIANT, 1, 10, 7)


@pytest.mark.parametrize(
    ("override", "field"),
    [
        ("seed=7", "seed"),
        ("awr.beta=7", "awr.beta"),
        ("awr={beta: 7}", "awr.beta"),
        ("sweep.awr.steps=[1, 2]", "sweep.awr.steps"),
        ("name=other", "name"),
    ],
)
def test_an_override_that_would_make_the_variants_name_false_is_refused(file, override, field):
    with pytest.raises(BadInput, match=f"filed as {VARIANT}") as caught:
        file.read(VARIANT, [override])
    assert caught.value.field == field


def test_a_file_that_has_lost_its_sweep_is_not_filed_under_a_variants_name(file):
    Path(file.source).write_text(f"extends: {TOY}")
    with pytest.raises(BadInput, match=f"no longer has {VARIANT}"):
        file.read_variant(VARIANT)
