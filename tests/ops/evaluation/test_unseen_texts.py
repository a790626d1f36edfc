import polars as pl
import pytest

from ops.evaluation.unseen_texts import TrainingTexts, UnseenTexts
from tests.helpers import ONE_POLICY, ROOT, build

TRAINING = TrainingTexts.of(["You are at 1. The sign says cat.\nGo on.", "You are at 2. The sign says dog."])
HASHES = ROOT / "benchmarks" / "hashes.yaml"


@pytest.mark.parametrize(
    ("prompt", "unseen"),
    [
        ("You are at 2. The sign says CAT.", set()),
        ("You are at 1. The sign says zebra.", {"zebra"}),
        ("At 2 the sign says zebra.\nGo on.", {"zebra"}),
        ("You are at 1. The dog says go. You are a yak.", {"the dog says go.", "a", "yak"}),
    ],
)
def test_a_text_is_a_new_word_or_a_new_sentence_of_known_words(prompt, unseen):
    assert TRAINING.unseen_in(prompt) == unseen


def test_a_text_counts_each_time_that_it_appears_and_not_for_each_step_that_it_stays():
    texts = UnseenTexts(TRAINING, template=None)
    for first, second in zip(["yak", "yak", "cat", "yak"], ["emu", "yak", "yak", "yak"], strict=True):
        texts.note([5, 7], [f"The sign says {first}.", f"The sign says {second}."])
    assert (texts.take(5), texts.take(7), texts.take(5)) == (["yak", "yak"], ["emu", "yak"], [])


@pytest.mark.slow
def test_a_verdict_on_unseen_words_covers_their_luck_and_one_on_seen_words_has_none_to_cover(tmp_path):
    built = build(tmp_path, source=HASHES)
    summary = built["report"].read_json("summary.json")
    assert summary["unseen_texts"] == 16
    assert "the 16 texts that training never showed" in summary["scope"]

    def texts(name):
        return pl.read_parquet(built[name].path / "episodes.parquet")["unseen_texts"]

    assert texts("evaluation[real/0]").list.len().sum() == 0
    assert texts("evaluation_condition[real/unseen/0]").equals(texts("evaluation_condition[lexical/unseen/2]"))
    # Four words an episode, each right or wrong, out of 16: a standard error of about 4 * 0.5 / sqrt(16).
    low, high = summary["arms"]["real"]["interval"]
    assert (high - low) / 2 > 1.5 * 0.5
    assert summary["conditions"]["unchanged"]["real"]["mean"] > 3.5

    template = tmp_path / "other.jinja"
    template.write_text("Behold: {{ scene }}")
    other_template = f"evaluation.conditions.unseen.labeller.template={template}"
    reworded = build(tmp_path, other_template, *ONE_POLICY, until="evaluation_condition", source=HASHES)
    episodes = pl.read_parquet(reworded["evaluation_condition[real/unseen/0]"].path / "episodes.parquet")
    assert episodes["unseen_texts"].equals(texts("evaluation_condition[real/unseen/0]"))
