"""These benchmarks measure PPO's steps a second on Gymnasium's games, against Stable-Baselines3.

Both sides have the same network, the same inputs to it, and the same batches. A round is a few rollouts and updates.
"""

import functools
from typing import TYPE_CHECKING, Any

from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.algorithms.settings import UpdateSettings
from pipeline import load_experiment

if TYPE_CHECKING:
    from assets.settings import Experiment
    from ops.algorithms.host_envs import HostEnvs

_CONTROL_GAME = "CartPole-v1"
_BABYAI_GAME = "BabyAI-GoToObj-v0"
_FRAME_SIDE = 84
_UPDATES_PER_ROUND = 4


def _experiment_on(game: str, workload: Workload) -> "Experiment":
    """Return the demo with another game, as the manual has users try one."""
    preset = "smoke" if workload.is_quick else "demo"
    return load_experiment(preset, [f"env.name={game}", "ppo.encoder=none", *workload.settings])


def _baseline_rounds(policy: str, worlds: Any, ppo: UpdateSettings, **policy_options: Any) -> Rounds:
    from stable_baselines3 import PPO

    model = PPO(
        policy,
        worlds,
        ppo.learning_rate,
        n_steps=ppo.rollout_steps,
        batch_size=ppo.steps_per_update // ppo.minibatches,
        n_epochs=ppo.epochs,
        gamma=ppo.gamma,
        gae_lambda=ppo.gae_lambda,
        clip_range=ppo.clip,
        clip_range_vf=ppo.clip,
        ent_coef=ppo.entropy_weight,
        max_grad_norm=ppo.max_grad_norm,
        policy_kwargs=policy_options,
        seed=0,
    )
    steps = _UPDATES_PER_ROUND * ppo.steps_per_update
    while True:
        model.learn(steps, reset_num_timesteps=False)
        yield steps


def _craftline_rounds(trainer: Any) -> Rounds:
    while True:
        for _ in range(_UPDATES_PER_ROUND):
            trainer.train_once()
        yield _UPDATES_PER_ROUND * trainer.settings.steps_per_update


def _baseline(game: str, workload: Workload) -> Rounds:
    """Train Stable-Baselines3's PPO on its usual vector of the game, with observations that are already numbers."""
    import gymnasium
    import minigrid  # noqa: F401 (it registers its games)
    import numpy as np
    from stable_baselines3.common.vec_env import DummyVecEnv

    from ops.envs.spaces import Flattener

    def make() -> Any:
        env = gymnasium.make(game, disable_env_checker=True)
        if isinstance(env.observation_space, gymnasium.spaces.Box):
            return env
        flattener = Flattener(env.observation_space)  # Stable-Baselines3 can't read a mission's text
        rows = gymnasium.spaces.Box(0, 1, (flattener.codec.size,), np.float32)
        return gymnasium.wrappers.TransformObservation(env, flattener.flatten, rows)

    ppo = _experiment_on(game, workload).ppo
    layers = [ppo.width] * ppo.depth
    return _baseline_rounds("MlpPolicy", DummyVecEnv([make] * ppo.num_envs), ppo, net_arch={"pi": layers, "vf": layers})


def _craftline(game: str, workload: Workload) -> Rounds:
    """Train the main study's PPO on the game."""
    from ops.algorithms.ppo.ppo_policy import PpoTrainer
    from ops.envs.loading import load_environment

    experiment = _experiment_on(game, workload)
    return _craftline_rounds(PpoTrainer(load_environment(experiment.env, {}), experiment.ppo, seed=0))


control_baseline = functools.partial(_baseline, _CONTROL_GAME)
control_craftline = functools.partial(_craftline, _CONTROL_GAME)
babyai_baseline = functools.partial(_baseline, _BABYAI_GAME)
babyai_craftline = functools.partial(_craftline, _BABYAI_GAME)


def _frame_worlds(preset: str, workload: Workload) -> tuple["HostEnvs", UpdateSettings]:
    """Open the worlds of a preset of the CLIP study, and return them with its settings for PPO."""
    from ops.algorithms.host_envs import HostEnvs
    from ops.envs.make import make_vector_env

    experiment = load_experiment("clip-smoke" if workload.is_quick else preset)
    world_count = experiment.ppo.num_envs
    envs = make_vector_env(experiment.env, {}, range(world_count), frame_size=_FRAME_SIDE)
    return HostEnvs(envs, world_count), experiment.ppo


def _frames_baseline(preset: str, workload: Workload) -> Rounds:
    """Train Stable-Baselines3's PPO from frames, on the very worlds that Craftline's plays."""
    from benchmarks.stable_baselines import as_stable_baselines_env

    worlds, ppo = _frame_worlds(preset, workload)
    return _baseline_rounds("CnnPolicy", as_stable_baselines_env(worlds), ppo)


def _frames_craftline(preset: str, workload: Workload) -> Rounds:
    """Train the CLIP study's PPO from frames, with no alignment loss."""
    from ops.algorithms.ppo.host_trainer import FrameTrainer
    from ops.policies.frame_networks import FramePolicy
    from resources.jax_runtime import prepare_jax

    prepare_jax()
    worlds, ppo = _frame_worlds(preset, workload)
    network = FramePolicy(worlds.envs.actions.count, (_FRAME_SIDE, _FRAME_SIDE, 3))
    return _craftline_rounds(FrameTrainer(worlds, network, ppo, seed=0))


frames_baseline = functools.partial(_frames_baseline, "clip-minigrid")
frames_craftline = functools.partial(_frames_craftline, "clip-minigrid")
atari_baseline = functools.partial(_frames_baseline, "clip-atari")
atari_craftline = functools.partial(_frames_craftline, "clip-atari")
