"""The alignment loss pulls a policy's latent towards a target, which is the encoder's embedding of the true state.

The CLIP study adds it to PPO's loss, to see whether that makes a policy robust to disturbed frames. The *encoder* is a
frozen CLIP-like model, and the *latent* is the policy's last hidden layer. An *arm* is one agent of the comparison: an
*aligned* one has this loss, and a *permuted* one has it with other states' targets, as a control.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ops.policies.flax_network import Outputs
from ops.studies.clip.embedding import Embedder, TextOrFrame, content_hash
from ops.studies.clip.envs import DisturbedEnv
from ops.studies.clip.settings import Targets

_MAX_LOGIT_SCALE = 100


class TrueState(NamedTuple):
    """A `TrueState` is what the encoder is shown of one world at one step, whatever disturbs the agent's view."""

    content: TextOrFrame  # the state's description, or its clean frame
    is_held_out: bool  # from the loss


class AlignmentTargets(NamedTuple):
    """`AlignmentTargets` have a row for each of N states. `clip_states` stores them under these names."""

    embeddings: jax.Array  # (N, width), each of length 1
    groups: jax.Array  # (N,), equal where the description, or the frame, is
    is_used: jax.Array  # (N,), false for a held-out frame


def true_states(envs: DisturbedEnv, slots: np.ndarray, settings: Targets) -> list[TrueState]:
    """Return the current state of the world in each slot."""
    frames = [envs.clean_frames[slot] for slot in slots.tolist()]
    contents: Sequence[TextOrFrame] = frames
    if settings.target == "text":
        contents = [description.text for description in envs.describe(slots)]
    return [
        TrueState(content, _is_held_out(frame, settings.held_out_share))
        for content, frame in zip(contents, frames, strict=True)
    ]


def _is_held_out(frame: np.ndarray, held_out_share: float) -> bool:
    """Decide by the frame's hash, so that every arm and seed holds out the same frames."""
    return zlib.crc32(frame.tobytes()) / 2**32 < held_out_share


def embed_states(states: Sequence[TrueState], embedder: Embedder) -> AlignmentTargets:
    """Return the targets of these states, on the device."""
    contents = [state.content for state in states]
    _, groups = np.unique([content_hash(content) for content in contents], return_inverse=True)
    is_used = np.array([not state.is_held_out for state in states])
    return AlignmentTargets(*jax.device_put((embedder.embed(contents), groups, is_used)))


def permute_targets(targets: AlignmentTargets, generator: np.random.Generator) -> AlignmentTargets:
    """Return the same targets, dealt at random among the frames that the loss uses.

    A frame may draw its own by chance. Forbidding that would make a target say which state the frame is not.
    """
    used_rows = np.flatnonzero(targets.is_used)
    order = np.arange(len(targets.is_used))
    order[used_rows] = generator.permutation(used_rows)
    return AlignmentTargets(*jax.device_put([np.asarray(array)[order] for array in targets]))


@dataclass(frozen=True)
class AlignmentLoss:
    """An `AlignmentLoss` is the auxiliary loss that an aligned or a permuted arm adds to PPO's."""

    weight: float  # which PPO's update applies
    kind: str  # `infonce` or `cosine`

    def loss(self, outputs: Outputs, targets: AlignmentTargets) -> jax.Array:
        """Return the mean loss over a minibatch's frames, without those that are held out."""
        projections, log_scale = outputs.extra  # (N, width), and a learned scalar
        unit_projections = projections * jax.lax.rsqrt(jnp.square(projections).sum(axis=1, keepdims=True) + 1e-12)
        if self.kind == "cosine":
            losses = 1 - (unit_projections * targets.embeddings).sum(axis=1)
        else:
            losses = _infonce_losses(unit_projections, log_scale, targets)
        return jnp.where(targets.is_used, losses, 0).sum() / jnp.maximum(targets.is_used.sum(), 1)


def _infonce_losses(unit_projections: jax.Array, log_scale: jax.Array, targets: AlignmentTargets) -> jax.Array:
    """Return CLIP's symmetric contrastive loss for each of N frames.

    Two frames are no negatives for each other if they have the same target, or if either is held out.
    """
    is_positive = jnp.eye(len(unit_projections), dtype=bool)
    is_negative = (targets.groups[:, None] != targets.groups) & targets.is_used[:, None] & targets.is_used
    scale = jnp.exp(jnp.minimum(log_scale, math.log(_MAX_LOGIT_SCALE)))
    logits = jnp.where(is_positive | is_negative, scale * unit_projections @ targets.embeddings.T, -jnp.inf)
    return (jax.nn.logsumexp(logits, axis=0) + jax.nn.logsumexp(logits, axis=1)) / 2 - jnp.diag(logits)
