import torch

from resources.models.transformers_labeller import DistinctTokens

ROWS = [[1, 2, 3], [1, 2, 4, 3], [2, 2], [1, 2]]


def test_tokens_are_shared_only_after_the_same_tokens():
    distinct = DistinctTokens.among(ROWS, [range(len(row)) for row in ROWS], torch.device("cpu"))
    assert distinct.positions.tolist() == [0, 1, 2, 6, 7, 8, 9]
    for row, sources in zip(ROWS, distinct.sources, strict=True):
        for column in range(len(row)):
            other, place = divmod(int(distinct.positions[sources[column]]), 4)
            assert ROWS[other][: place + 1] == row[: column + 1]


def test_only_the_wanted_tokens_are_computed():
    distinct = DistinctTokens.among(ROWS, [range(len(row) - 1, len(row)) for row in ROWS], torch.device("cpu"))
    assert distinct.positions.tolist() == [2, 7, 9, 13]
