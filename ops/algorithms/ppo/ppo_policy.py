"""The `ppo_policy` asset: train PPO, and keep snapshots from along the way, or else take an imported agent."""

import shutil
from pathlib import Path

from ops.algorithms.ppo.bonuses import Bonus
from ops.algorithms.ppo.ppo import Devices, PpoUpdate, ScanCollector, Trainer
from ops.algorithms.ppo.settings import GivenPolicyRecipe, PpoRecipe, PpoSettings
from ops.algorithms.training import snapshot_steps, train
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.worlds import JaxVectorEnv
from ops.job import Job
from ops.policies.card import PolicyCard
from ops.policies.flax_network import ActorCritic
from ops.randomness import key_for
from resources.errors import BadInput
from resources.store.artifact import Artifact
from resources.store.lineage import start_name
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS


def build(job: Job[PpoRecipe | GivenPolicyRecipe]) -> Summary:
    if isinstance(job.recipe, GivenPolicyRecipe):
        given = Artifact.open(Path(job.locations[job.recipe.checkpoint]))
        if start_name(given.manifest) != job.recipe.checkpoint:
            raise BadInput(f"ppo.checkpoint: {given.path} has changed since the run began. Run again.")
        PolicyCard.read(given).model_copy(update={"env": job.recipe.env}).write(job.output)
        shutil.copyfile(given.verified_path(WEIGHTS), job.output / WEIGHTS)
        return given.manifest.summary
    settings = job.recipe.ppo
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    devices = Devices.choose(settings, job.execution.device, job.execution.ppo_devices)
    trainer = PpoTrainer(env, settings, job.recipe.seed, devices)
    card = PolicyCard(
        player="ppo",
        env=job.recipe.env,
        observation_size=env.spec.observation_size,
        frame_shape=env.spec.frame_shape,
        action_count=env.spec.action_count,
        width=settings.width,
        depth=settings.depth,
        memory=settings.memory,
        has_bonus_values=settings.bonus == "rnd",
        snapshot_steps=snapshot_steps(settings),
    )
    return train(job, trainer, card)


class PpoTrainer(Trainer):
    """The agent that the `ppo` settings describe."""

    def __init__(self, env: Environment, settings: PpoSettings, seed: int, devices: Devices | None = None) -> None:
        network = ActorCritic(
            env.spec.action_count,
            settings.width,
            settings.depth,
            frame_shape=env.spec.frame_shape,
            shares_frames=True,
            memory=settings.memory,
            has_bonus_values=settings.bonus == "rnd",
        )
        collector = ScanCollector(env, network, settings.rollout_steps, settings.optimistic_ratio)
        worlds = JaxVectorEnv(env, [key_for("ppo world", seed, slot) for slot in range(settings.num_envs)]).batch
        update = PpoUpdate(network, settings, devices or Devices())
        bonus = Bonus.of(env.spec, settings)
        super().__init__(
            collector, update, worlds, settings, seed, floors=env.spec.floors, bonus=bonus, devices=devices
        )
