"""The `ppo_policy` asset: train PPO, and keep snapshots from along the way."""

from ops.algorithms.ppo.devices import Devices
from ops.algorithms.ppo.settings import PpoRecipe
from ops.algorithms.ppo.trainer import PpoTrainer
from ops.algorithms.training import snapshot_steps, train
from ops.envs.loading import load_environment
from ops.job import Job
from ops.policies.card import PolicyCard
from resources.store.manifest import Summary


def build(job: Job[PpoRecipe]) -> Summary:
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
