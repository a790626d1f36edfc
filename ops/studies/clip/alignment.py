"""The alignment loss, and the targets that it needs."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ops.policies.flax_network import Outputs
from ops.studies.clip.embedding import Embedder, Item, key_of
from ops.studies.clip.envs import DisturbedEnv
from ops.studies.clip.settings import Targets

MAX_SCALE = 100


class Target(NamedTuple):
    embeddings: jax.Array  # (..., width), of length 1
    groups: jax.Array  # equal where the description, or the frame, is
    is_used: jax.Array  # false for a held-out frame


class TrueState(NamedTuple):
    item: Item
    is_held_out: bool


def true_states(envs: DisturbedEnv, slots: np.ndarray, settings: Targets) -> list[TrueState]:
    frames = [envs.clean[slot] for slot in slots.tolist()]
    items: Sequence[Item] = frames if settings.target == "image" else [own.text for own in envs.describe(slots)]
    chances = [zlib.crc32(frame.tobytes()) / 2**32 for frame in frames]
    return [TrueState(item, chance < settings.held_out_share) for item, chance in zip(items, chances, strict=True)]


def targets_of(states: Sequence[TrueState], embedder: Embedder) -> Target:
    items, held_out = zip(*states, strict=True)
    groups = np.unique(list(map(key_of, items)), return_inverse=True)[1]
    return Target(*jax.device_put((embedder.embed(items), groups, ~np.array(held_out))))


def permuted(target: Target, generator: np.random.Generator) -> Target:
    """The same rows of targets, dealt at random among the frames that the loss uses.

    A frame may draw its own by chance. Forbidding that would make a target say which state the frame is not.
    """
    used, order = np.flatnonzero(target.is_used), np.arange(len(target.is_used))
    order[used] = generator.permutation(used)
    return Target(*jax.device_put([np.asarray(part)[order] for part in target]))


@dataclass(frozen=True)
class AlignmentLoss:
    weight: float
    kind: str

    def loss(self, outputs: Outputs, target: Target) -> jax.Array:
        projected, log_scale = outputs.extra
        latents = projected * jax.lax.rsqrt(jnp.square(projected).sum(axis=1, keepdims=True) + 1e-12)
        if self.kind == "cosine":
            losses = 1 - (latents * target.embeddings).sum(axis=1)
        else:
            is_own = jnp.eye(len(latents), dtype=bool)
            is_negative = (target.groups[:, None] != target.groups) & target.is_used[:, None] & target.is_used
            scale = jnp.exp(jnp.minimum(log_scale, math.log(MAX_SCALE)))
            logits = jnp.where(is_own | is_negative, scale * latents @ target.embeddings.T, -jnp.inf)
            losses = (jax.nn.logsumexp(logits, axis=0) + jax.nn.logsumexp(logits, axis=1)) / 2 - jnp.diag(logits)
        return jnp.where(target.is_used, losses, 0).sum() / jnp.maximum(target.is_used.sum(), 1)
