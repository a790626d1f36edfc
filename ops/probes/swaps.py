"""A swap gives a policy the label of another episode, to see how much its action depends on the label.

A *label* is the vector that the policy reads beside the observation, such as a language model's hidden state. The
report calls `swap_effect`, on a sample of the dataset's steps that the `probes` asset saved.
"""

from typing import TypedDict

import numpy as np
from scipy.special import softmax

from ops.policies.policy import Policy
from ops.probes.ridge import rows_of_other_episodes
from ops.probes.settings import SAMPLE
from resources.store.artifact import Artifact
from resources.store.observations import ObservationCodec, PackedObservations
from resources.store.tensors import read_tensors


class SwapEffect(TypedDict):
    """A `SwapEffect` says how far a policy's actions move when its labels are swapped, as `summary.json` stores it."""

    changed_actions: float  # the share of steps at which the most likely action changes
    total_variation: float  # the share of probability that moves, on average over steps


def swap_effect(policy: Policy, probes: Artifact) -> SwapEffect | None:
    """Swap labels among the steps that a `probes` artifact saved. Return None if they are all from one episode."""
    sample = read_tensors(probes, SAMPLE)
    if len(np.unique(sample["episodes"])) < 2:
        return None

    size = policy.card.observation_size
    bit_count = size - sample["values"].shape[1]
    observations = ObservationCodec(size, bit_count).unpack(PackedObservations(sample["bits"], sample["values"]))
    labels = sample["labels"]
    swapped_labels = labels[rows_of_other_episodes(sample["episodes"])]

    before = softmax(policy.logits(observations, labels), axis=1)  # (steps, actions)
    after = softmax(policy.logits(observations, swapped_labels), axis=1)
    return SwapEffect(
        changed_actions=float((before.argmax(axis=1) != after.argmax(axis=1)).mean()),
        total_variation=float(np.abs(before - after).sum(axis=1).mean() / 2),
    )
