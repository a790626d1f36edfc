"""How much a policy's action changes when its hidden state is swapped for one from another episode."""

import numpy as np
from scipy.special import softmax

from ops.policies.policy import Policy
from ops.probes.ridge import from_other_episodes
from ops.probes.settings import SAMPLE
from resources.store.artifact import Artifact
from resources.store.observations import ObservationCodec, Packed
from resources.store.tensors import read_tensors


def swap_effect(policy: Policy, probes: Artifact) -> dict[str, float] | None:
    """On steps that the probes set aside. None if they are all from one episode."""
    sample = read_tensors(probes, SAMPLE)
    size = policy.card.observation_size
    if len(np.unique(sample["episodes"])) < 2:
        return None
    observations = ObservationCodec(size, size - sample["values"].shape[1]).unpack(
        Packed(sample["bits"], sample["values"])
    )
    labels = sample["labels"]
    own, swapped = (
        softmax(policy.logits(observations, given), axis=1)
        for given in (labels, labels[from_other_episodes(sample["episodes"])])
    )
    return {
        "changed_actions": float((own.argmax(axis=1) != swapped.argmax(axis=1)).mean()),
        "total_variation": float(np.abs(own - swapped).sum(axis=1).mean() / 2),
    }
