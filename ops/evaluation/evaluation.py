"""The `evaluation` asset: one policy, in the real environment, on the fixed worlds."""

import numpy as np
import polars as pl

from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.worlds import Worlds
from ops.evaluation.episodes import Player, play
from ops.evaluation.feeds import Feed, LiveFeed, ShuffledFeed, Sight, feed_for
from ops.evaluation.results import REPLY_SCHEMA, SCHEMA, Results
from ops.evaluation.settings import EvaluationRecipe
from ops.job import Job
from ops.llm.labels.canaries import COUNT
from ops.llm.labels.identity import require_plausible, require_same_canaries, require_same_identity
from ops.llm.labels.labelling import load_labelling
from ops.llm.player.language_agent import LanguagePlayer, load_player
from ops.llm.text.prompting import Past
from ops.policies.card import SHUFFLE_BANK, PolicyCard
from ops.policies.policy import policy_of
from ops.randomness import key_for
from resources.errors import CraftlineError
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tensors import read_tensors


def build(job: Job[EvaluationRecipe]) -> Summary:
    results = play_worlds(job)
    results.write(job.output)
    return results.measures()


def play_worlds(job: Job[EvaluationRecipe], snapshot: int = -1) -> Results:
    settings = job.recipe.evaluation
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    player = player_for(job, env, snapshot)
    progress = f"episodes-of-{snapshot}"
    saved = job.checkpoints.load(progress)
    rows = saved.notes["rows"] if saved else []
    with job.progress(settings.episodes, "episodes", len(rows)) as advance:
        left = sorted(set(range(settings.episodes)) - {row["world"] for row in rows})
        for row in play(env, player, settings, left):
            rows.append(row)
            if job.checkpoints.due():
                job.checkpoints.save(progress, {}, rows=rows)
            advance(1)
    rows.sort(key=lambda row: row["world"])
    spec = env.spec
    schema = SCHEMA | (REPLY_SCHEMA if job.recipe.llm else {})
    return Results(pl.DataFrame(rows, schema=schema), list(spec.achievements), spec.best_return, spec.has_score)


def player_for(job: Job[EvaluationRecipe], env: Environment, snapshot: int) -> Player | LanguagePlayer:
    seed, settings = job.recipe.training_seed, job.recipe.evaluation
    if job.recipe.llm:
        return load_player(job, env, job.recipe.llm)
    if job.recipe.player == "random":
        actions = env.spec.action_count
        return Player(lambda observations, _: np.zeros((len(observations), actions)), None, False, seed)
    [checkpoint] = job.inputs
    policy = policy_of(checkpoint, job.execution.device, snapshot)
    feed = feed_for(
        card := policy.card,
        live=lambda: _live_feed(job, env, checkpoint, card),
        shuffled=lambda: _bank_feed(checkpoint, card, seed),
    )
    acting = policy.start(min(settings.num_envs, settings.episodes))
    return Player(acting.logits, feed, settings.actions == "greedy", seed, acting.forget, policy)


def _bank_feed(checkpoint: Artifact, card: PolicyCard, seed: int) -> Feed:
    assert card.labeller
    return ShuffledFeed(read_tensors(checkpoint, SHUFFLE_BANK)["vectors"], seed, card.labeller.every)


def _live_feed(job: Job[EvaluationRecipe], env: Environment, checkpoint: Artifact, card: PolicyCard) -> Feed:
    if (spec := job.recipe.labeller) is None:
        raise CraftlineError(f"{checkpoint.manifest.name} reads labels, and was given no labeller.", field="labeller")
    if card.labeller:  # an imported checkpoint doesn't know its labeller
        require_same_identity(checkpoint, card.labeller, spec)
    labelling = load_labelling(spec, job.locations, job.execution, job.label_cache)
    feed = LiveFeed(env, labelling, spec.every, spec.history)
    if card.labeller:
        require_same_canaries(checkpoint, labelling, env)
    else:
        require_plausible(checkpoint, feed.labels(_first_sight(env)))
    return feed


def _first_sight(env: Environment) -> Sight:
    worlds = Worlds(env, [key_for("first sight", number) for number in range(COUNT)])
    past = Past(worlds.observations[:0], np.zeros(0, int), np.zeros(0))
    return Sight(range(COUNT), [0] * COUNT, worlds.observations, [past] * COUNT, worlds.frames)
