"""The `clip_latents` asset: what one policy's latents retrieve, and what a linear probe reads from them."""

from typing import Any

import jax
import numpy as np

from ops.job import Job
from ops.policies.card import PolicyCard
from ops.policies.flax_actor import load_ppo_actor
from ops.policies.flax_network import forward
from ops.probes.ridge import Probe, Target, split_by_episode
from ops.randomness import generator_for
from ops.settings import Settings
from ops.studies.clip.clip_states import FACTS
from ops.studies.clip.embedding import frozen_encoder_of
from ops.studies.clip.settings import LATENTS, MEASURES, STATES, ClipRecipe
from resources.files import write_json
from resources.store.manifest import Summary
from resources.store.tables import read_table
from resources.store.tensors import read_tensors, write_tensors

BATCH, UNTRAINED_PROJECTIONS = 256, 32


def build(job: Job[Settings]) -> Summary:
    checkpoint = job.one("clip_policy")
    states = read_tensors(job.one("clip_states"), STATES)
    trained = ClipRecipe(**checkpoint.manifest.settings)
    seen = states["observations"]
    if frozen := frozen_encoder_of(job, trained):
        seen = frozen.features(seen)
    actor = load_ppo_actor(checkpoint, PolicyCard.read(checkpoint), job.execution.device, -1)
    run = jax.jit(lambda params, batch: forward(actor.network, params, batch))
    outputs = [run(actor.params, seen[start : start + BATCH]) for start in range(0, len(seen), BATCH)]
    latents = np.concatenate([own.latent for own in outputs])
    held_out = ~states["is_used"]
    if trained.alignment:
        projections = [np.concatenate([own.extra[0] for own in outputs])]
    else:  # it has no projection, so it gets what the others start with
        shape = (latents.shape[1], states["embeddings"].shape[1])
        generator = generator_for("untrained projection")
        projections = [latents @ generator.standard_normal(shape, np.float32) for _ in range(UNTRAINED_PROJECTIONS)]
    hits = [retrieved(own, states["embeddings"], states["groups"])[held_out] for own in projections]
    retrieval = float(np.mean(hits)) if held_out.any() else None
    write_tensors(job.output / LATENTS, {"latents": latents})
    write_json(job.output / MEASURES, {"retrieval": retrieval, "probes": _probes(job, latents, states["embeddings"])})
    return {"retrieval": retrieval}


def retrieved(projected: np.ndarray, embeddings: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each row, whether the nearest of all the embeddings is that of its own description."""
    return groups[(projected @ embeddings.T).argmax(axis=1)] == groups


def similarity(first: np.ndarray, second: np.ndarray) -> float | None:
    """Linear centred kernel alignment (Kornblith et al., 2019), from 0 to 1. None if either is constant."""
    x, y = (own - own.mean(axis=0, dtype=float) for own in (first, second))
    scale = np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y)
    return float(np.linalg.norm(x.T @ y) ** 2 / scale) if scale else None


def _probes(job: Job[Any], latents: np.ndarray, embeddings: np.ndarray) -> dict[str, float | None]:
    facts = read_table(job.one("clip_states"), FACTS).drop("description", strict=False)
    if facts["world"].n_unique() < 3:
        return {}
    probe = Probe(latents.astype(float), split_by_episode(facts["world"].to_numpy()), standardise=False)
    targets = {"embedding": embeddings} | {name: facts.select(name).to_numpy() for name in facts.columns[1:]}
    scores = {name: probe.score(Target(values.astype(float))) for name, values in targets.items()}
    return {name: score["score"] if score else None for name, score in scores.items()}
