"""The `evaluation` asset: one policy, in the real environment, on the fixed worlds."""

import numpy as np
import polars as pl

from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.vector import MakeEnvs
from ops.envs.worlds import JaxVectorEnv
from ops.evaluation.agents import (
    Feed,
    LabelRequest,
    LanguageModelAgent,
    LiveFeed,
    PolicyAgent,
    ShuffledFeed,
    feed_for,
    random_agent,
)
from ops.evaluation.episodes import Agent, play_worlds
from ops.evaluation.results import REPLY_SCHEMA, SCHEMA, Results
from ops.evaluation.settings import UNSEEN_TEXTS, EvaluationRecipe
from ops.evaluation.unseen_texts import UnseenTexts, training_texts_of
from ops.job import Job
from ops.llm.labels.canaries import COUNT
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
from resources.store.tensors import read_tensors


def build(job: Job[EvaluationRecipe]) -> Summary:
    results = evaluate(job)
    results.write(job.output)
    return results.measures()


def evaluate(job: Job[EvaluationRecipe], snapshot: int = -1) -> Results:
    return play_all(job, *load_agent(job, snapshot), snapshot)


def play_all(job: Job[EvaluationRecipe], env: Environment | MakeEnvs, agent: Agent, snapshot: int = -1) -> Results:
    settings, progress = job.recipe.evaluation, f"episodes-of-{snapshot}"
    saved = job.checkpoints.load(progress)
    rows = saved.notes["rows"] if saved else []
    with job.progress(settings.episodes, "episodes", len(rows)) as advance:
        left = sorted(set(range(settings.episodes)) - {row["world"] for row in rows})
        for row in play_worlds(env, agent, settings, left):
            rows.append(row)
            if job.checkpoints.due():
                job.checkpoints.save(progress, {}, rows=rows)
            advance(1)
    schema = SCHEMA | (REPLY_SCHEMA if job.recipe.llm else {})
    if UNSEEN_TEXTS in rows[0]:
        schema[UNSEEN_TEXTS] = pl.List(pl.String)
    episodes = pl.DataFrame(rows, schema=schema).sort("world")
    if callable(env):
        return Results(episodes)
    return Results(episodes, list(env.spec.achievements), env.spec.best_return, env.spec.has_score)


def load_agent(job: Job[EvaluationRecipe], snapshot: int = -1) -> tuple[Environment | MakeEnvs, Agent]:
    recipe, seed, device = job.recipe, job.recipe.training_seed, job.execution.device
    if not job.inputs:
        game = load_environment(recipe.env, job.locations, device)
        if recipe.llm:
            return game, LanguageModelAgent(load_language_policy(job, game, recipe.llm))
        return game, random_agent(game.spec.action_count, seed)
    [checkpoint] = job.inputs
    loader = loader_of(checkpoint, job.policy_loaders)
    env, card = loader.env(job), loader.card
    feed = feed_for(
        card, live=lambda: _live_feed(job, env, checkpoint, card), shuffled=lambda: _bank_feed(checkpoint, card, seed)
    )
    is_greedy = recipe.evaluation.actions == "greedy" or loader.is_always_greedy
    return env, PolicyAgent(loader.policy(device, snapshot), seed, is_greedy=is_greedy, feed=feed)


def _bank_feed(checkpoint: Artifact, card: PolicyCard, seed: int) -> Feed:
    assert card.labeller
    return ShuffledFeed(read_tensors(checkpoint, SHUFFLE_BANK)["vectors"], seed, card.labeller.every)


def _live_feed(job: Job[EvaluationRecipe], env: Environment | MakeEnvs, checkpoint: Artifact, card: PolicyCard) -> Feed:
    assert not callable(env), "only a JAX environment has scenes to label"
    if (spec := job.recipe.labeller) is None:
        raise CraftlineError(f"{checkpoint.manifest.name} reads labels, and was given no labeller.", field="labeller")
    if card.labeller:  # an imported checkpoint doesn't know its labeller
        require_same_identity(checkpoint, card.labeller, spec)
    labelling = load_labelling(spec, job.locations, job.execution, job.label_cache)
    training_texts = training_texts_of(checkpoint, job.store) if job.recipe.notes_unseen_texts else None
    unseen_texts = UnseenTexts(training_texts, labelling.template) if training_texts else None
    feed = LiveFeed(env, labelling, spec.every, spec.history, unseen_texts)
    if card.labeller:
        require_same_canaries(checkpoint, labelling, env)
    else:
        require_plausible(checkpoint, feed.labels(first_scenes(env)))
    return feed


def first_scenes(env: Environment) -> LabelRequest:
    worlds = JaxVectorEnv(env, [key_for("first sight", number) for number in range(COUNT)])
    past = Past(worlds.observations[:0], np.zeros(0, int), np.zeros(0))
    return LabelRequest(range(COUNT), [0] * COUNT, worlds.observations, [past] * COUNT, worlds.frames)
