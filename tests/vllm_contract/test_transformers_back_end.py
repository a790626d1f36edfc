"""The `transformers` back end on the tiny Qwen3-VL, whose processor needs this environment's torchvision."""

import pytest
from reference import MODES
from tiny_models import LAYERS

from resources.models.transformers_labeller import TransformersLabeller


@pytest.mark.parametrize("layer", [LAYERS - 1, LAYERS])
@pytest.mark.parametrize("mode", MODES, ids="-".join)
def test_labels_match(vision, mode, layer, agree):
    labeller = TransformersLabeller(vision.config(*mode, layer=layer))
    agree(labeller.label(vision.answered).vectors, vision.labels(*mode, layer=layer))


def test_greedy_tokens_match(model):
    labeller = TransformersLabeller(model.config("mean", "generated"))
    assert labeller.generate(model.prompts) == [prompt.generation for prompt in model.answered]
