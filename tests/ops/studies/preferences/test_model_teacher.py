import polars as pl
import pytest
from scipy import stats

from ops.studies.preferences.teachers import agreement, answer_from_replies, first_round
from resources.models.chat_model import Reply


def reply(text, chance_of_a=None):
    return Reply(text, 1, () if chance_of_a is None else (chance_of_a, 1 - chance_of_a))


@pytest.mark.parametrize(
    ("left_first", "right_first", "expected"),
    [
        (reply("A", 0.9), reply("A", 0.7), "left"),
        (reply("B", 0.1), reply("B", 0.2), "right"),
        (reply("A", 0.9), reply("A", 0.9), "equal"),
        (reply("A"), reply("**Clip B**."), "left"),
        (reply("B"), reply("A", 0.9), "right"),
        (reply("A"), reply("A"), "equal"),
        (reply("A"), reply("Both"), "skip"),
    ],
)
def test_a_liking_for_one_position_cancels_and_words_count_only_without_probabilities(
    left_first, right_first, expected
):
    assert answer_from_replies(left_first, right_first) == expected


def test_agreement_is_on_the_first_round_and_a_tie_or_a_skip_counts_against_it():
    rows = [
        (1, "right", 0.1, 1.1 - 1e-7),
        (1, "left", 2.0, 0.0),
        (1, "equal", 0.0, 1.0),
        (1, "skip", 0.0, 1.0),
        (1, "left", 0.0, 0.1),
        (1, "left", 0.3, 0.3 + 1e-8),
        (2, "left", 1.0, 0.0),
    ]
    queries = first_round(
        pl.DataFrame(rows, ["round", "answer", "left_true_return", "right_true_return"], orient="row")
    )
    assert [(found["mean"], found["pairs"]) for found in (agreement(queries), agreement(queries, 1))] == [
        (0.4, 5),
        (0.5, 4),
    ]
    assert agreement(queries, 1)["interval"] == pytest.approx(
        [stats.beta.ppf(0.025, 2, 3), stats.beta.ppf(0.975, 3, 2)]
    )
    assert agreement(queries, 3) is None
