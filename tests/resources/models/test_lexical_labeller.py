import numpy as np

from resources.models.labeller import LabellerConfig, Prompt
from resources.models.lexical_labeller import LexicalLabeller


def label(*prompts):
    config = LabellerConfig("lexical", None, -1, "last", False, "float32", 1024, "", "cpu", 8)
    return LexicalLabeller(config).label(prompts).vectors


def test_shared_words_make_labels_alike_and_shared_meaning_does_not():
    texts = ("a cow eats green grass", "a cow eats green leaves", "cattle graze on the lawn", "grass green eats cow a")
    first, *others = label(*map(Prompt, texts))
    near, same_meaning, reordered = (np.corrcoef(first, other)[0, 1] for other in others)
    # Five words and four pairs each.
    np.testing.assert_allclose([near, same_meaning, reordered], [7 / 9, 0, 5 / 9], atol=0.1)


def test_a_frame_is_projected_linearly_and_keeps_its_distances():
    dark, *frames = np.random.default_rng(0).integers(100, size=(3, 20, 20, 3)).astype(np.uint8)
    dark[:] = 0
    text, first, second, both = label(*(Prompt("Look.", frame) for frame in (dark, *frames, sum(frames))))
    np.testing.assert_allclose(both - text, first + second - 2 * text, atol=1e-6)
    ratio = np.linalg.norm(first - second) / np.linalg.norm(first - text)
    np.testing.assert_allclose(ratio, np.linalg.norm(frames[0] - 1.0 * frames[1]) / np.linalg.norm(frames[0]), rtol=0.1)


def test_a_map_that_differs_only_in_its_gaps_gets_another_label():
    assert not np.array_equal(*label(Prompt("#  @ ."), Prompt("# @  .")))
