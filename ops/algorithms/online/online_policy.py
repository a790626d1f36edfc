"""The `online_policy` asset: train one arm with PPO, with its labels made as it plays."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from ops.algorithms.online.settings import FreshNetwork, OnlineRecipe, open_pinned_start
from ops.algorithms.ppo.ppo import HostCollector, PpoUpdate, Trainer
from ops.algorithms.training import snapshot_steps, train
from ops.envs.environment import Environment, State
from ops.envs.loading import load_environment
from ops.envs.worlds import Batch, JaxVectorEnv, StepOutput, advance, render_frames
from ops.evaluation.agents import Feed, LabelRequest, LiveFeed, ShuffledFeed, feed_for
from ops.job import Job
from ops.llm.labels.canaries import Canaries
from ops.llm.labels.identity import require_same_canaries
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import STATS, LabelsRecipe, suffix_in
from ops.llm.labels.stored_labels import StoredLabels
from ops.llm.text.prompting import Past
from ops.llm.text.schedule import is_labelled
from ops.policies.arms import ARMS, ONLINE
from ops.policies.card import SHUFFLE_BANK, PolicyCard
from ops.policies.flax_actor import network_of
from ops.policies.flax_network import Params
from ops.randomness import drawn_across, generator_for, key_for
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS, read_tensors, write_tensors

# Worlds whose observations end with a label, refreshed at the same steps as in a dataset and in evaluation.


class Labelled(NamedTuple):
    """All that carries over between steps, as arrays, so that a checkpoint holds it."""

    states: State
    episodes: np.ndarray  # (N,) a number that no other episode of the run has
    steps: np.ndarray  # (N,) into each
    recent: Past  # (N, history, ...), oldest first


@dataclass(frozen=True)
class LabelledWorlds:
    env: Environment
    feed: Feed | None  # None for an arm with no second input, or with zeros
    label_width: int
    reset_ratio: int | None

    def start(self, keys: Sequence[np.ndarray]) -> Batch:
        (seen, states), count = JaxVectorEnv(self.env, keys).batch, len(keys)
        shape = (count, self.feed.history if self.feed else 0)
        recent = Past(np.zeros((*shape, seen.shape[1]), "f4"), np.zeros(shape, "i4"), np.zeros(shape, "f4"))
        now = Labelled(states, np.arange(count, dtype="i4"), np.zeros(count, "i4"), recent)
        return self._with_labels(np.asarray(seen), now, np.zeros((count, self.label_width), "f4"))

    def advance(self, worlds: Batch, actions: jax.Array, key: jax.Array) -> StepOutput:
        before: Labelled = worlds.states
        seen, held = np.split(np.asarray(worlds.observations), [self.env.spec.observation_size], axis=1)
        advanced = advance(self.env, self.reset_ratio, before.states, actions, *jax.random.split(key))
        ended = np.asarray(advanced.terminated | advanced.truncated)
        latest = Past(seen, np.asarray(actions), np.asarray(advanced.rewards))
        now = Labelled(
            states=advanced.worlds.states,
            episodes=np.asarray(before.episodes) + ended * np.int32(len(ended)),
            steps=np.where(ended, 0, np.asarray(before.steps) + 1),
            recent=Past(*map(_pushed, before.recent, latest)),
        )
        # An episode's last observation is never labelled afresh.
        return advanced._replace(
            worlds=self._with_labels(np.asarray(advanced.worlds.observations), now, held),
            reached=jax.device_put(np.hstack([advanced.reached, held])),
        )

    def _with_labels(self, seen: np.ndarray, now: Labelled, held: np.ndarray) -> Batch:
        labels, feed = held.copy(), self.feed
        if feed and (due := [slot for slot, step in enumerate(now.steps) if is_labelled(step, feed.every)]):
            own = [slice(max(feed.history - now.steps[slot], 0), None) for slot in due]
            pasts = [Past(*(part[slot, steps] for part in now.recent)) for slot, steps in zip(due, own, strict=True)]
            moments = now.episodes[due].tolist(), now.steps[due].tolist()
            labels[due] = feed.labels(
                LabelRequest(*moments, seen[due], pasts, lambda: render_frames(self.env, now.states)[due])
            )
        return Batch(jax.device_put(np.hstack([seen, labels])), now)


def _pushed(recent: np.ndarray, latest: np.ndarray) -> np.ndarray:
    return np.concatenate([recent, latest[:, None]], axis=1)[:, 1:]


# Carrying an offline policy's weights from torch's layout to Flax's.


LAYERS_IN_A_FRAME_BLOCK, LAYERS_BEFORE_THE_BLOCKS = 3, 2


def flax_params(weights: Mapping[str, np.ndarray]) -> Params:
    """From `OfflineNetwork.state_dict()` to the parameters of an `ActorCritic` that computes the same."""
    return unflatten_dict(dict(_crossed(name, array) for name, array in weights.items()), sep=".")


def _crossed(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    name = re.sub(r"hidden\.(\d+)", lambda layer: f"hidden_{int(layer[1]) + 1}", name).replace(
        "observation", "hidden_0"
    )
    name = re.sub(r"frames\.(\d+)", lambda layer: f"frames.block_{_block(int(layer[1]))}", name)
    if not name.endswith(".weight"):
        return name, array
    if array.ndim == 1:
        return name.replace(".weight", ".scale"), array
    return name.replace(".weight", ".kernel"), array.transpose(*range(2, array.ndim), 1, 0)


def _block(layer: int) -> int:
    return (layer - LAYERS_BEFORE_THE_BLOCKS) // LAYERS_IN_A_FRAME_BLOCK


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
