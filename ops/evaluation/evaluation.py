"""The `evaluation` asset plays one policy in the real environment, on the fixed worlds.

The assets for conditions, curves and videos load and play their policies through these functions too.

The evaluation *worlds* are numbered starts of the game, and every policy plays the same ones, for one episode each. The
*player* is a trained policy, a language model or random play. The *job* holds the inputs, the output folder and the
*recipe*, which is the settings that shape the output.

A checkpoint's *card* describes its network, and its *snapshots* are weights from along its training. Some policies read
a *label* beside the observation: a vector that a model, the *labeller*, makes from a prompt. A *feed* supplies the
labels during play. *Canaries* are prompts kept with their labels, to check that the labeller has not changed.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.vector import MakeEnvs
from ops.envs.worlds import JaxVectorEnv
from ops.evaluation.agents import (
    Feed,
    Guidance,
    LabelRequest,
    LanguageModelAgent,
    LiveFeed,
    PolicyAgent,
    ShuffledFeed,
    feed_for,
    random_agent,
)
from ops.evaluation.episodes import Agent, EpisodeRow, Starts, play_worlds
from ops.evaluation.results import REPLY_SCHEMA, SCHEMA, Results
from ops.evaluation.settings import UNSEEN_TEXTS, EvaluationRecipe
from ops.evaluation.unseen_texts import UnseenTexts, training_texts_of
from ops.job import Job
from ops.llm.labels.canaries import CANARY_COUNT
from ops.llm.labels.identity import require_plausible, require_same_canaries, require_same_identity
from ops.llm.labels.labelling import load_labelling
from ops.llm.player.language_agent import load_language_policy
from ops.llm.text.prompting import Past
from ops.policies.card import SHUFFLE_BANK, PolicyCard
from ops.policies.loading import loader_of
from ops.randomness import key_for
from resources.errors import CraftlineError
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS, read_tensors

_FINAL_SNAPSHOT = -1


def build(job: Job[EvaluationRecipe]) -> Summary:
    """Play every evaluation world with the job's player, and write the episodes."""
    results = evaluate(job)
    results.write(job.output)
    return results.manifest_summary()


def evaluate(job: Job[EvaluationRecipe], snapshot: int = _FINAL_SNAPSHOT) -> Results:
    """Load the job's player as it was at one snapshot of its training, and play every evaluation world."""
    env, agent = load_env_and_agent(job, snapshot)
    return play_all(job, env, agent, snapshot)


def play_all(
    job: Job[EvaluationRecipe],
    env: Environment | MakeEnvs,
    agent: Agent,
    snapshot: int = _FINAL_SNAPSHOT,
    starts: Starts | None = None,
) -> Results:
    """Play every evaluation world, going on from what an interrupted job saved for the same `snapshot`."""
    rows = _play_with_resuming(job, env, agent, starts, progress_name=f"episodes-of-{snapshot}")

    schema = dict(SCHEMA)
    if job.recipe.llm:
        schema |= REPLY_SCHEMA
    if UNSEEN_TEXTS in rows[0]:
        schema[UNSEEN_TEXTS] = pl.List(pl.String)
    episodes = pl.DataFrame(rows, schema=schema).sort("world")

    if callable(env):  # only a JAX game states its achievements and its best return
        return Results(episodes)
    return Results(episodes, list(env.spec.achievements), env.spec.best_return, env.spec.has_score)


def _play_with_resuming(
    job: Job[EvaluationRecipe], env: Environment | MakeEnvs, agent: Agent, starts: Starts | None, progress_name: str
) -> list[EpisodeRow]:
    settings = job.recipe.evaluation
    saved = job.checkpoints.load(progress_name)
    rows: list[EpisodeRow] = saved.notes["rows"] if saved else []
    finished_worlds = {row["world"] for row in rows}
    remaining_worlds = [world for world in range(settings.episodes) if world not in finished_worlds]

    with job.progress(settings.episodes, "episodes", len(rows)) as advance:
        for row in play_worlds(env, agent, settings, remaining_worlds, starts=starts):
            rows.append(row)
            if job.checkpoints.is_due():
                job.checkpoints.save(progress_name, {}, rows=rows)
            advance(1)
    return rows


def load_env_and_agent(
    job: Job[EvaluationRecipe], snapshot: int = _FINAL_SNAPSHOT
) -> tuple[Environment | MakeEnvs, Agent]:
    """Load the game and the job's player: its input checkpoint, or else a language model or random play.

    A policy that was trained on shuffled labels gets more of those, unless the recipe gives it a labeller.
    """
    recipe = job.recipe
    seed = recipe.training_seed
    device = job.execution.device
    checkpoint = checkpoint_of(job)
    if checkpoint is None:
        game = load_environment(recipe.env, job.locations, device)
        if recipe.llm:
            return game, LanguageModelAgent(load_language_policy(job, game, recipe.llm))
        return game, random_agent(game.spec.action_count, seed)

    loader = loader_of(checkpoint, job.policy_loaders, job.locations)
    env = loader.env(job)
    card = loader.card

    def live() -> Feed:
        return _live_feed(job, env, checkpoint, card)

    def shuffled() -> Feed:
        return live() if recipe.labeller else _shuffled_feed(checkpoint, card, seed)

    feed = feed_for(card, live=live, shuffled=shuffled)
    guidance = None
    if feed and recipe.evaluation.guidance:
        guidance = Guidance(recipe.evaluation.guidance, blank_label(checkpoint))
    is_greedy = recipe.evaluation.actions == "greedy" or loader.is_always_greedy
    return env, PolicyAgent(loader.policy(device, snapshot), seed, is_greedy=is_greedy, feed=feed, guidance=guidance)


def checkpoint_of(job: Job[EvaluationRecipe]) -> Artifact | None:
    """Return the checkpoint among the job's inputs. Random play and a language model have none."""
    return next((artifact for artifact in job.inputs if artifact.manifest.asset in job.policy_loaders), None)


def blank_label(checkpoint: Artifact) -> np.ndarray:
    """Return the (width,) label that tells a policy nothing. It is the mean, which the network normalises to zeros."""
    return read_tensors(checkpoint, WEIGHTS)["label_mean"]


def _shuffled_feed(checkpoint: Artifact, card: PolicyCard, seed: int) -> Feed:
    assert card.labeller
    bank = read_tensors(checkpoint, SHUFFLE_BANK)["vectors"]
    return ShuffledFeed(bank, seed, card.labeller.every)


def _live_feed(job: Job[EvaluationRecipe], env: Environment | MakeEnvs, checkpoint: Artifact, card: PolicyCard) -> Feed:
    """Load the recipe's labeller, and refuse it unless it seems to be the one that the checkpoint was trained with."""
    assert not callable(env), "only a JAX environment has scenes to label"
    spec = job.recipe.labeller
    if spec is None:
        raise CraftlineError(f"{checkpoint.manifest.name} reads labels, and was given no labeller.", field="labeller")
    if card.labeller:  # an imported checkpoint doesn't know its labeller
        require_same_identity(checkpoint, card.labeller, spec)

    labelling = load_labelling(spec, job.locations, job.execution, job.label_cache, job.store.replies)
    feed = LiveFeed(env, labelling, spec.every, spec.history)
    training_texts = training_texts_of(checkpoint, job.store) if job.recipe.notes_unseen_texts else None
    if training_texts:
        if spec.play_template:
            training_texts = training_texts.with_fixed_texts_of(feed.prompts(first_scenes(env)))
        feed = replace(feed, unseen_texts=UnseenTexts(training_texts, labelling.template))

    if card.labeller:
        require_same_canaries(checkpoint, labelling, env)
    else:
        require_plausible(checkpoint, feed.labels(first_scenes(env)))
    return feed


def first_scenes(env: Environment) -> LabelRequest:
    """Return a request to label the first scene of a few fixed worlds, for trying out a labeller or a template."""
    envs = JaxVectorEnv(env, [key_for("first sight", number) for number in range(CANARY_COUNT)])
    empty_past = Past(envs.observations[:0], np.zeros(0, int), np.zeros(0))
    return LabelRequest(
        worlds=range(CANARY_COUNT),
        steps=[0] * CANARY_COUNT,
        observations=envs.observations,
        pasts=[empty_past] * CANARY_COUNT,
        frames=envs.frames,
    )
