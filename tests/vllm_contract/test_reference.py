"""Controls: the comparison fails for the mistakes that a back end could make."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from reference import ENDS_AFTER, MODES, NEW_TOKENS, assert_agree, lowest_cosine
from tiny_models import LAYERS


def test_no_pooling_mode_passes_for_another(model):
    labels = [model.labels(*mode) for mode in MODES]
    assert max(lowest_cosine(*pair) for pair in combinations(labels, 2)) < 0.99


@pytest.mark.parametrize("mode", MODES, ids="-".join)
def test_another_layer_order_or_scale_fails(model, mode):
    right = model.labels(*mode)
    normalised = right / np.linalg.norm(right, axis=1, keepdims=True)
    for wrong in (model.labels(*mode, layer=LAYERS - 1), right[::-1], normalised):
        with pytest.raises(AssertionError):
            assert_agree(wrong, right, "control")


@pytest.mark.parametrize("mode", MODES, ids="-".join)
def test_another_image_fails(vision, mode):
    flipped = [replace(prompt, image=prompt.image[::-1].copy()) for prompt in vision.answered]
    assert lowest_cosine(vision.labels(*mode, prompts=flipped), vision.labels(*mode)) < 0.999


def test_generations_end_both_ways(model):
    lengths = [len(prompt.generation.tokens) for prompt in model.answered]
    assert lengths[0] <= ENDS_AFTER
    assert NEW_TOKENS in lengths
