"""The `clip_latents` asset holds one policy's latents on the `clip_states`, with two measures of what they contain.

Retrieval is how often a projected latent is nearest to its own state's target. A linear probe reads facts from them.

A *latent* is the policy's last hidden layer, and `clip_states` are states from random play that all policies share. A
state's *target* is a frozen CLIP-like encoder's embedding of it, which an *aligned* policy learns to project its latent
onto. *Held-out* states were left out of that loss. *Facts* are numbers about a state, such as a position.
"""

from collections.abc import Mapping

import jax
import numpy as np
import polars as pl

from ops.job import Job
from ops.policies.card import PolicyCard
from ops.policies.flax_actor import load_flax_actor
from ops.policies.flax_network import Outputs, forward
from ops.probes.ridge import Probe, ProbeTarget, split_by_episode
from ops.randomness import generator_for
from ops.settings import Settings
from ops.studies.clip.embedding import observation_embedder
from ops.studies.clip.results import LatentMeasures
from ops.studies.clip.settings import FACTS, LATENTS, MEASURES, STATES, ClipRecipe
from resources.files import write_json
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table
from resources.store.tensors import read_tensors, write_tensors

_BATCH_SIZE = 256
_UNTRAINED_PROJECTIONS = 32
_MIN_PROBE_WORLDS = 3  # a probe is fitted, tuned and tested on different ones


def build(job: Job[Settings]) -> Summary:
    """Run the policy on the states, and store its latents with their retrieval rate and probe scores."""
    checkpoint = job.one("clip_policy")
    policy_recipe = ClipRecipe(**checkpoint.manifest.settings)
    states_artifact = job.one("clip_states")
    states = read_tensors(states_artifact, STATES)

    observations = states["observations"]
    embedder = observation_embedder(job, policy_recipe)
    if embedder:
        observations = embedder.features(observations)
    outputs_by_batch = _run_policy(checkpoint, observations, job.execution.device)
    latents = np.concatenate([outputs.latent for outputs in outputs_by_batch])

    if policy_recipe.alignment:
        projections = [np.concatenate([outputs.extra[0] for outputs in outputs_by_batch])]
    else:  # it has no projection, so it gets what the others start with
        projections = _untrained_projections(latents, width=states["embeddings"].shape[1])
    measures = LatentMeasures(
        retrieval=_held_out_retrieval(projections, states),
        probes=_probe_scores(latents, states["embeddings"], read_table(states_artifact, FACTS)),
    )

    write_tensors(job.output / LATENTS, {"latents": latents})
    write_json(job.output / MEASURES, measures)
    return {"retrieval": measures["retrieval"]}


def _run_policy(checkpoint: Artifact, observations: np.ndarray, device: str) -> list[Outputs]:
    """Return the outputs of the policy's last snapshot, for each batch of the observations."""
    actor = load_flax_actor(checkpoint, PolicyCard.read(checkpoint), device, -1)
    run_batch = jax.jit(lambda params, batch: forward(actor.network, params, batch))
    starts = range(0, len(observations), _BATCH_SIZE)
    return [run_batch(actor.params, observations[start : start + _BATCH_SIZE]) for start in starts]


def _untrained_projections(latents: np.ndarray, width: int) -> list[np.ndarray]:
    """Return the latents under each of several random linear maps, as (states, width) arrays."""
    generator = generator_for("untrained projection")
    shape = (latents.shape[1], width)
    return [latents @ generator.standard_normal(shape, np.float32) for _ in range(_UNTRAINED_PROJECTIONS)]


def _held_out_retrieval(projections: list[np.ndarray], states: Mapping[str, np.ndarray]) -> float | None:
    """Return the share of held-out states that retrieve their own target, as a mean over the projections."""
    is_held_out = ~states["is_used"]
    if not is_held_out.any():
        return None
    hits = [is_retrieved(projected, states["embeddings"], states["groups"])[is_held_out] for projected in projections]
    return float(np.mean(hits))


def is_retrieved(projected: np.ndarray, embeddings: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Tell for each of N projected latents whether the nearest of the N embeddings is that of its own target.

    `projected` and `embeddings` are (N, width). `groups` is (N,), and equal for states that have the same target.
    """
    nearest = (projected @ embeddings.T).argmax(axis=1)
    return groups[nearest] == groups


def _probe_scores(latents: np.ndarray, embeddings: np.ndarray, facts: pl.DataFrame) -> dict[str, float | None]:
    """Return how well a linear probe reads the target's embedding, and each fact, from the latents of other worlds."""
    if facts["world"].n_unique() < _MIN_PROBE_WORLDS:
        return {}

    values_by_name = {"embedding": embeddings}
    for name in facts.drop("world", "description", strict=False).columns:
        values_by_name[name] = facts.select(name).to_numpy()

    probe = Probe(latents.astype(float), split_by_episode(facts["world"].to_numpy()), standardise=False)
    scores = {}
    for name, values in values_by_name.items():
        score = probe.score(ProbeTarget(values.astype(float)))
        scores[name] = score["score"] if score else None
    return scores
