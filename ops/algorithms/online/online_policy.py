"""The `online_policy` asset: train one arm with PPO, with its labels made as it plays."""

import jax
import numpy as np

from ops.algorithms.online.labelled_worlds import LabelledWorlds
from ops.algorithms.online.settings import FreshNetwork, OnlineRecipe
from ops.algorithms.online.starting import open_pinned_start
from ops.algorithms.online.torch_to_flax import flax_params
from ops.algorithms.ppo.collector import HostCollector
from ops.algorithms.ppo.ppo import PpoUpdate, Trainer
from ops.algorithms.training import snapshot_steps, train
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.evaluation.feeds import Feed, LiveFeed, ShuffledFeed, feed_for
from ops.job import Job
from ops.llm.labels.canaries import Canaries
from ops.llm.labels.files import STATS, suffix_in
from ops.llm.labels.identity import require_same_canaries
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import LabelsRecipe
from ops.llm.labels.stored_labels import StoredLabels
from ops.policies.arms import ARMS, ONLINE
from ops.policies.card import SHUFFLE_BANK, PolicyCard
from ops.policies.flax_actor import network_of
from ops.policies.flax_network import Params
from ops.randomness import drawn_across, generator_for, key_for
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS, read_tensors, write_tensors


def build(job: Job[OnlineRecipe]) -> Summary:
    recipe, settings, seed = job.recipe, job.recipe.online, job.recipe.training_seed
    env = load_environment(recipe.env, job.locations, job.execution.device)
    arm = ARMS[recipe.arm]
    if recipe.network:
        origin = job.one(arm.labels.stats) if arm.labels else None
        card, params = _fresh(job, env, recipe.network, origin)
    else:
        is_outside = settings.starts_from_folder
        origin = open_pinned_start(settings.start, job.locations) if is_outside else job.one("awr_policy")
        card = PolicyCard.read(origin)
        params = flax_params(read_tensors(origin, WEIGHTS))
    own = {"player": ONLINE + recipe.arm, "env": recipe.env, "snapshot_steps": snapshot_steps(settings)}
    card = card.model_copy(update=own).without("is_greedy")

    feed = _feed(job, env, card, origin) if origin else None
    source = LabelledWorlds(env, feed, card.label_width or 0, settings.optimistic_ratio)
    worlds = source.start([key_for("online world", seed, slot) for slot in range(settings.num_envs)])
    collector = HostCollector(source, network := network_of(card), settings.rollout_steps)
    trainer = Trainer(collector, PpoUpdate(network, settings), worlds, settings, seed, floors=env.spec.floors)
    trainer.train_state = trainer.train_state._replace(params=trainer.train_state.params | jax.device_put(params))
    return train(job, trainer, card)


def _fresh(
    job: Job[OnlineRecipe], env: Environment, network: FreshNetwork, stats: Artifact | None
) -> tuple[PolicyCard, Params]:
    """With the only parameters that don't start at random: the labels' statistics."""
    labeller, params = None, {}
    if stats:
        labeller = LabelsRecipe.model_validate(stats.manifest.settings).labeller
        params = {f"label_{name}": read_tensors(stats, STATS)[name].astype(np.float32) for name in ("mean", "std")}
    card = PolicyCard(
        player=job.recipe.arm,
        env=job.recipe.env,
        observation_size=env.spec.observation_size,
        frame_shape=env.spec.frame_shape,
        action_count=env.spec.action_count,
        labeller=labeller,
        **network.model_dump(exclude={"shuffle_bank"}),
    )
    return card, params


def _feed(job: Job[OnlineRecipe], env: Environment, card: PolicyCard, origin: Artifact) -> Feed | None:
    """`origin` holds the canaries. What evaluation needs of it is written to the checkpoint."""

    def live() -> Feed:
        spec = job.recipe.labeller
        assert spec
        labelling = load_labelling(spec, job.locations, job.execution, job.label_cache)
        require_same_canaries(origin, labelling, env)
        return LiveFeed(env, labelling, spec.every, spec.history)

    def shuffled() -> Feed:
        assert card.labeller
        is_kept = SHUFFLE_BANK in origin
        bank = read_tensors(origin, SHUFFLE_BANK)["vectors"] if is_kept else _draw_bank(job, card.labeller.layer)
        write_tensors(job.output / SHUFFLE_BANK, {"vectors": bank})
        return ShuffledFeed(bank, job.recipe.training_seed, card.labeller.every, purpose="shuffled online")

    if card.reads_labels:
        Canaries.read(origin).write(job.output)
    return feed_for(card, live=live, shuffled=shuffled)


def _draw_bank(job: Job[OnlineRecipe], layer: int) -> np.ndarray:
    """The dataset's labels, which are all from other episodes than those played here."""
    labels = ARMS[job.recipe.arm].labels
    assert labels
    assert job.recipe.network
    shards = [StoredLabels(shard, suffix_in(shard, layer)).vectors for shard in job.all(labels.states)]
    generator = generator_for("online shuffle bank", job.recipe.training_seed)
    drawn = drawn_across(list(map(len, shards)), job.recipe.network.shuffle_bank or 0, generator)
    return np.concatenate([shard[rows] for shard, rows in zip(shards, drawn, strict=True)])
