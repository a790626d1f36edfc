"""Labels are computed at an episode's steps 0, n, 2n…, and each is held until the next. `every` is that n.

The last observation follows the last action, so it is never labelled afresh. It holds the label before it.

A *label* is a language model's hidden state for one step. A dataset stores its labels in rows, episode after episode,
and these functions convert between those rows and steps.
"""

import numpy as np


def is_labelled(step: int, every: int) -> bool:
    """Return whether a step of an episode gets a label of its own."""
    return step % every == 0


def label_counts(lengths: np.ndarray, every: int) -> np.ndarray:
    """Return how many labels episodes of these lengths get, which is each length over `every`, rounded up."""
    return (lengths - 1) // every + 1


def labelled_steps(lengths: np.ndarray, every: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the episode and the step of each label, as two (labels,) arrays in stored order."""
    episodes, positions = _enumerate_within_groups(label_counts(lengths, every))
    return episodes, positions * every


def held_labels(lengths: np.ndarray, every: int) -> np.ndarray:
    """Return the row of the label that is in force at each observation, of which an episode of T steps has T + 1."""
    counts = label_counts(lengths, every)
    first_rows = np.cumsum(counts) - counts
    episodes, steps = _enumerate_within_groups(lengths + 1)
    last_positions = counts[episodes] - 1
    return first_rows[episodes] + np.minimum(steps // every, last_positions)


def _enumerate_within_groups(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each member's group and its position in it. Sizes [2, 1] give [0, 0, 1] and [0, 1, 0]."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    group_starts = np.cumsum(sizes) - sizes
    return groups, np.arange(len(groups)) - group_starts[groups]
