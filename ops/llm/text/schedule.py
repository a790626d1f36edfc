"""When labels are computed: at an episode's steps 0, n, 2n…, and held until the next.

The last observation follows the last action, so it is never labelled afresh. It holds the label before it.
"""

import numpy as np


def is_labelled(step: int, every: int) -> bool:
    return step % every == 0


def label_counts(lengths: np.ndarray, every: int) -> np.ndarray:
    return -(-lengths // every)


def labelled_steps(lengths: np.ndarray, every: int) -> tuple[np.ndarray, np.ndarray]:
    """The episode and the step of each label, in stored order."""
    episodes, numbers = _enumerate_within(label_counts(lengths, every))
    return episodes, numbers * every


def held_labels(lengths: np.ndarray, every: int) -> np.ndarray:
    """For each of the episodes' T + 1 observations, the row of the label that is in force."""
    counts = label_counts(lengths, every)
    episodes, steps = _enumerate_within(lengths + 1)
    return (np.cumsum(counts) - counts)[episodes] + np.minimum(steps // every, counts[episodes] - 1)


def _enumerate_within(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 1] gives the groups [0, 0, 1] and the positions [0, 1, 0]."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]
