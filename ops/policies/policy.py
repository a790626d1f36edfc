"""A trained policy with NumPy in and out, whichever framework trained it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ops.policies.card import CHECKPOINT_ASSETS, PolicyCard
from resources.errors import BadInput
from resources.store.artifact import Artifact

Actor = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
"""(N, observation_size) and maybe (N, label_width) -> (N, actions)"""


@dataclass(frozen=True)
class Policy:
    card: PolicyCard
    _actor: Actor

    def logits(self, observations: ArrayLike, hidden_states: ArrayLike | None = None) -> np.ndarray:
        """(..., observation_size), or frames as (..., H, W, 3) from 0 to 1 -> (..., actions).

        `hidden_states` are raw, as the labeller gave them. `real`, `shuffled` and some imported layouts need
        them, and the other policies ignore them.
        """
        card = self.card
        if card.frame_shape and np.shape(observations)[-3:] == card.frame_shape:
            observations = np.reshape(observations, (*np.shape(observations)[:-3], card.observation_size))
        rows, leading = _as_rows(observations, card.observation_size, "observations")
        labels = None
        if card.label_width and card.reads_labels:
            if hidden_states is None:
                model = card.labeller.model if card.labeller else "the model that it was trained with"
                raise BadInput(
                    f"The {card.player} policy reads hidden states. Pass hidden_states, from {model}.",
                    field="hidden_states",
                )
            labels, labels_leading = _as_rows(hidden_states, card.label_width, "hidden_states")
            if labels_leading != leading:
                raise BadInput(
                    f"There are {leading} observations but {labels_leading} hidden states. Pass one for each.",
                    field="hidden_states",
                )
        elif card.label_width:
            labels = np.zeros((len(rows), card.label_width), np.float32)
        return self._actor(rows, labels).reshape(*leading, card.action_count)


def load_policy(path: Path | str, *, device: str = "auto") -> Policy:
    """Load the `ppo_policy`, `awr_policy` or `imported_policy` artifact at `path`."""
    return policy_of(Artifact.open(path, *CHECKPOINT_ASSETS), device)


def policy_of(checkpoint: Artifact, device: str, snapshot: int = -1) -> Policy:
    card = PolicyCard.read(checkpoint)
    # Imported here, so that a policy needs only the framework that trained it.
    if card.player == "ppo":
        from ops.ppo.actor import load_ppo_actor

        return Policy(card, load_ppo_actor(checkpoint, card, device, snapshot))
    from ops.offline.actor import load_offline_actor

    return Policy(card, load_offline_actor(checkpoint, card, device, snapshot))


def _as_rows(values: ArrayLike, width: int, field: str) -> tuple[np.ndarray, tuple[int, ...]]:
    array = np.array(values, np.float32)
    if array.shape[-1:] != (width,):
        raise BadInput(f"{field} have shape {array.shape}, but this policy takes rows of {width} values.", field=field)
    if not np.isfinite(array).all():
        raise BadInput(f"{field} hold NaN or infinite values.", field=field)
    return array.reshape(-1, width), array.shape[:-1]
