"""The `online_policy` asset trains one arm with PPO, and makes its labels as it plays.

PPO knows nothing of labels: `LabelledWorlds` appends one to each observation, and the network splits it off again.

An *arm* is one of the agents that a study compares. A *label* is a vector for one step of the game, such as a language
model's hidden state after it reads a prompt about that step. A *feed* supplies labels during play: from the *labeller*,
which is that model, or at random from a *bank* of stored ones. A *world* is one of N copies of the game, and its index
is its *slot*.

`build` is the entry point. The *job* holds the inputs, the output folder and the *recipe*, which is the settings that
shape the output. A *card* is the file in a checkpoint that describes its network and what that network reads.
*Canaries* are prompts kept with their labels, to check that the labeller has not changed.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from ops.algorithms.online.labelled_worlds import LabelledWorlds
from ops.algorithms.online.settings import FreshNetwork, OnlineRecipe, open_pinned_start
from ops.algorithms.ppo.ppo import HostCollector, PpoUpdate, Trainer
from ops.algorithms.training import snapshot_steps, train
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.evaluation.agents import Feed, LiveFeed, ShuffledFeed, feed_for
from ops.job import Job
from ops.llm.labels.canaries import Canaries
from ops.llm.labels.identity import require_same_canaries
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import STATS, LabelsRecipe, stored_layer_suffix
from ops.llm.labels.stored_labels import StoredLabels
from ops.policies.arms import ARMS, ONLINE
from ops.policies.card import SHUFFLE_BANK, PolicyCard
from ops.policies.encoder_trial import observations_of_random_play
from ops.policies.flax_actor import network_of
from ops.policies.flax_network import Params
from ops.randomness import draw_rows_across_shards, generator_for, key_for
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS, read_tensors, write_tensors

# torch's frame encoder is one numbered sequence: two layers that reshape, then blocks of convolution, ReLU and pooling.
LAYERS_BEFORE_THE_BLOCKS = 2
LAYERS_IN_A_FRAME_BLOCK = 3


class _StartingPolicy(NamedTuple):
    """A `_StartingPolicy` is what an online arm has before its first update."""

    card: PolicyCard
    params: Params  # those that don't start at random
    origin: Artifact | None  # the offline policy, or the labels' statistics. Either holds the labeller's canaries


def build(job: Job[OnlineRecipe]) -> Summary:
    """Train the recipe's arm with PPO, and write its checkpoint."""
    recipe = job.recipe
    settings = recipe.online
    seed = recipe.training_seed
    env = load_environment(recipe.env, job.locations, job.execution.device)

    start = _fresh_policy(job, env, recipe.network) if recipe.network else _offline_policy(job)
    changes = {"player": ONLINE + recipe.arm, "env": recipe.env, "snapshot_steps": snapshot_steps(settings)}
    card = start.card.model_copy(update=changes).without("is_greedy")

    feed = _label_feed(job, env, card, start.origin) if start.origin else None
    source = LabelledWorlds(env, feed, card.label_width or 0, settings.optimistic_ratio)
    worlds = source.start([key_for("online world", seed, slot) for slot in range(settings.num_envs)])

    network = network_of(card, card.load_encoder(job.locations))
    collector = HostCollector(source, network, settings.rollout_steps)
    trainer = Trainer(collector, PpoUpdate(network, settings), worlds, settings, seed, floors=env.spec.floors)
    params = trainer.train_state.params | jax.device_put(start.params)
    trainer.train_state = trainer.train_state._replace(params=params)
    return train(job, trainer, card)


def _fresh_policy(job: Job[OnlineRecipe], env: Environment, network: FreshNetwork) -> _StartingPolicy:
    """Start from scratch. The only parameters that don't start at random are the labels' statistics."""
    label_source = ARMS[job.recipe.arm].labels
    stats = None
    labeller = None
    params = {}
    if label_source:
        stats = job.one(label_source.stats)
        labeller = LabelsRecipe.model_validate(stats.manifest.settings).labeller
        moments = read_tensors(stats, STATS)
        params = {"label_mean": moments["mean"].astype(np.float32), "label_std": moments["std"].astype(np.float32)}

    card = PolicyCard(
        player=job.recipe.arm,
        env=job.recipe.env,
        observation_size=env.spec.observation_size,
        frame_shape=env.spec.frame_shape,
        action_count=env.spec.action_count,
        labeller=labeller,
        **network.model_dump(exclude={"shuffle_bank"}),
    )
    card = card.with_encoder_canary(lambda: observations_of_random_play(env), job.locations)
    return _StartingPolicy(card, params, stats)


def _offline_policy(job: Job[OnlineRecipe]) -> _StartingPolicy:
    """Start from an `awr_policy`: this experiment's, or the one in the folder that `online.start` names."""
    settings = job.recipe.online
    if settings.starts_from_folder:
        checkpoint = open_pinned_start(settings.start, job.locations)
    else:
        checkpoint = job.one("awr_policy")
    return _StartingPolicy(PolicyCard.read(checkpoint), flax_params(read_tensors(checkpoint, WEIGHTS)), checkpoint)


def flax_params(weights: Mapping[str, np.ndarray]) -> Params:
    """Turn an `OfflineNetwork.state_dict()` into the parameters of an `ActorCritic` that computes the same."""
    params = {}
    for torch_name, array in weights.items():
        name = _with_flax_layer_names(torch_name)
        if not name.endswith(".weight"):
            params[name] = array
        elif array.ndim == 1:  # a layer norm's
            params[name.replace(".weight", ".scale")] = array
        else:
            # torch has (outputs, inputs, ...), and Flax has (..., inputs, outputs).
            params[name.replace(".weight", ".kernel")] = array.transpose(*range(2, array.ndim), 1, 0)
    return unflatten_dict(params, sep=".")


def _with_flax_layer_names(name: str) -> str:
    """Rename the layers in a weight's name: `observation` is `hidden_0` in Flax, and `hidden.0` is `hidden_1`."""

    def hidden_layer(match: re.Match[str]) -> str:
        return f"hidden_{int(match[1]) + 1}"

    def frame_block(match: re.Match[str]) -> str:
        block = (int(match[1]) - LAYERS_BEFORE_THE_BLOCKS) // LAYERS_IN_A_FRAME_BLOCK
        return f"frames.block_{block}"

    name = re.sub(r"hidden\.(\d+)", hidden_layer, name)
    name = name.replace("observation", "hidden_0")
    return re.sub(r"frames\.(\d+)", frame_block, name)


def _label_feed(job: Job[OnlineRecipe], env: Environment, card: PolicyCard, origin: Artifact) -> Feed | None:
    """Return what gives the arm its labels in play, and write what evaluation needs of that to the checkpoint."""

    def live() -> Feed:
        spec = job.recipe.labeller
        assert spec
        labelling = load_labelling(spec, job.locations, job.execution, job.label_cache, job.store.replies)
        require_same_canaries(origin, labelling, env)
        return LiveFeed(env, labelling, spec.every, spec.history)

    def shuffled() -> Feed:
        assert card.labeller
        if SHUFFLE_BANK in origin:
            bank = read_tensors(origin, SHUFFLE_BANK)["vectors"]
        else:
            bank = _draw_shuffle_bank(job, card.labeller.layer)
        write_tensors(job.output / SHUFFLE_BANK, {"vectors": bank})
        return ShuffledFeed(bank, job.recipe.training_seed, card.labeller.every, purpose="shuffled online")

    if card.reads_labels:
        Canaries.read(origin).write(job.output)
    return feed_for(card, live=live, shuffled=shuffled)


def _draw_shuffle_bank(job: Job[OnlineRecipe], layer: int) -> np.ndarray:
    """Draw (bank, label_width) labels from the dataset, whose episodes are all others than those played here."""
    label_source = ARMS[job.recipe.arm].labels
    assert label_source
    assert job.recipe.network
    shards = [StoredLabels(shard, stored_layer_suffix(shard, layer)).vectors for shard in job.all(label_source.states)]

    generator = generator_for("online shuffle bank", job.recipe.training_seed)
    rows_by_shard = draw_rows_across_shards(
        [len(shard) for shard in shards], job.recipe.network.shuffle_bank or 0, generator
    )
    return np.concatenate([shard[rows] for shard, rows in zip(shards, rows_by_shard, strict=True)])
