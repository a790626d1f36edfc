"""The full-size presets' JAX functions, traced from shapes alone and by the paths that a GPU takes.

Each is lowered for CUDA. Those that train are also compiled for the CPU, whose analysis of memory checks the estimate.
"""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pytest

from assets.planner import network_memory
from assets.planner.plan import make_plan
from ops.algorithms import rainbow
from ops.algorithms.ppo import ppo_policy
from ops.algorithms.ppo.ppg import AuxiliaryPhase, _PhaseRows
from ops.algorithms.ppo.ppo import PpoUpdate, Rollout
from ops.algorithms.replay import Transition
from ops.algorithms.sac import SacUpdate
from ops.algorithms.train_state import gradient_step
from ops.envs.loading import load_environment
from ops.envs.settings import CRAFTAX_GAMES, FULL
from ops.envs.worlds import WorldBatch
from ops.policies.encoders import load_encoder
from ops.policies.flax_network import ActorCritic, forward
from ops.policies.frame_networks import FramePolicy, PhasicPolicy, RainbowNetwork
from ops.policies.vector_networks import SacNetwork, StepScorer, VectorPolicy
from ops.studies.clip.alignment import AlignmentLoss, AlignmentTargets
from ops.studies.preferences.reward_model import Comparisons, RewardNetwork
from ops.studies.skills.experts import Experts
from pipeline import load_experiment
from resources.home.layout import Home
from resources.models.revisions import ModelResolver

pytestmark = [pytest.mark.slow, pytest.mark.long]

KEY = jax.ShapeDtypeStruct((2,), jnp.uint32)
QWEN_WIDTH = 2560
CLIP_WIDTH = 512
QUADRUPED_INPUTS, QUADRUPED_ACTIONS = 78, 12


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def bytes_in(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Program(NamedTuple):
    function: Any
    arguments: tuple
    held: Any = None  # other arrays that are on the device while it runs

    def lower_for_cuda(self):
        exported = jax.export.export(jax.jit(self._flat), platforms=["cuda"])(*jax.tree.leaves(self.arguments))
        assert exported.platforms == ("cuda",)
        return exported.mlir_module()

    def peak_bytes(self):
        analysis = jax.jit(self.function).lower(*self.arguments).compile().memory_analysis()
        in_use = analysis.argument_size_in_bytes + analysis.output_size_in_bytes + analysis.temp_size_in_bytes
        return in_use + bytes_in(self.held)

    def _flat(self, *leaves):
        return jax.tree.leaves(self.function(*jax.tree.unflatten(jax.tree.structure(self.arguments), leaves)))


@pytest.fixture(autouse=True, scope="module")
def on_a_gpu():
    """Have the code that chooses by the device find a GPU, with none of the CPU's traces to reuse."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        for module in ("sparsity", "frame_networks"):
            patch.setattr(f"ops.policies.{module}.jax_device", lambda: SimpleNamespace(platform="gpu"))
        patch.setattr(ppo_policy, "JaxVectorEnv", traced_worlds)
        yield
    jax.clear_caches()


def traced_worlds(env, keys):
    return SimpleNamespace(batch=WorldBatch(*jax.vmap(env.reset)(jnp.stack(keys))))


def check(preset, programs, estimate):
    """The estimate must cover what XLA finds, and be within a few times of it."""
    for program in programs:
        assert "stablehlo" in program.lower_for_cuda()
    found = max(program.peak_bytes() for program in programs)
    print(f"\n{preset}: XLA {found / 1e9:.2f} GB, estimate {estimate / 1e9:.2f} GB")
    assert found <= estimate <= 3 * found + 3e8


def one_step(objective, state, rows, batch_size, held):
    def step(state, rows, numbers):
        return gradient_step(objective, state, jax.tree.map(lambda leaf: leaf[numbers], rows))

    return Program(step, (state, rows, array(batch_size, dtype=int)), held)


def update_program(update, state, rollout, held=None):
    """Frames are learned from in steps that are compiled singly, and anything else in one loop."""
    if not update.network.frame_shape:
        return Program(update.update, (state, rollout, KEY), held)
    settings = update.settings
    rows = jax.eval_shape(update.as_minibatch, rollout)
    return one_step(update, state, rows, settings.steps_per_update // settings.minibatches, (rollout, held))


def host_rollout(settings, observation, action=()):
    steps = partial(array, settings.rollout_steps, settings.num_envs)
    return Rollout(
        observations=steps(*observation.shape, dtype=observation.dtype),
        actions=steps(*action, dtype=float if action else int),
        log_probs=steps(),
        values=steps(),
        rewards=steps(),
        next_values=steps(),
        terminated=steps(dtype=bool),
        truncated=steps(dtype=bool),
    )


def host_update(network, settings, observation, action=(), auxiliary=None, targets=None):
    update = PpoUpdate(network, settings, auxiliary=auxiliary)
    state = jax.eval_shape(update.start, KEY, array(1, *observation.shape, dtype=observation.dtype))
    rollout = host_rollout(settings, observation, action)._replace(targets=targets)
    return update_program(update, state, rollout)


def ppo_programs(preset, home):
    """Return the preset's own trainer as the program that plays, and those that learn."""
    models = ModelResolver(Home.at(home).models, online=False)
    [step] = make_plan(load_experiment(preset), models, until="ppo_policy").steps.values()
    settings = step.recipe.ppo
    env = load_environment(step.recipe.env, step.locations)
    encoder = load_encoder(settings.encoder, step.recipe.env, env.spec.observation_size, {}, "ppo.encoder")
    trainers = []

    def start():
        trainers.append(ppo_policy.PpoTrainer(env, settings, 0, encoder=encoder))
        return trainers[0].train_state, trainers[0]._rollout_state, trainers[0]._bonus_state

    state, worlds, bonus_state = jax.eval_shape(start)
    [trainer] = trainers
    play = Program(trainer._collector.collect, (state.params, worlds, KEY), state.optimiser_state)
    rollout = jax.eval_shape(play.function, *play.arguments).rollout

    learning = []
    if trainer._bonus:
        learning.append(Program(trainer._bonus._score, (bonus_state, rollout, KEY), (state, worlds, worlds)))
        learning.append(Program(trainer._bonus.reward, (bonus_state, rollout, KEY), (state, worlds, worlds)))
        _, rollout, _ = jax.eval_shape(trainer._bonus.reward, bonus_state, rollout, KEY)
    learning.append(update_program(trainer._update, state, rollout, held=(worlds, worlds)))
    return play, learning


# `qwen3-4b`, `qwen3-vl-4b`, `online` and `finetune` have the PPO of `ppo`.
@pytest.mark.parametrize("preset", ["ppo", "icm", "e3b", "rnd", "rnn", "pixels", "instructions-full", "imagination"])
def test_ppo_lowers_and_fits_its_estimate(preset, tmp_path):
    play, learning = ppo_programs(preset, tmp_path)
    assert "stablehlo.while" in play.lower_for_cuda()
    check(preset, learning, network_memory.ppo_bytes(load_experiment(preset)))


def test_playing_the_full_game_fits_the_estimate_of_ppo(tmp_path):
    play, _ = ppo_programs("ppo", tmp_path)
    check("ppo, playing", [play], network_memory.ppo_bytes(load_experiment("ppo")))


def test_an_online_arm_lowers_and_fits_its_estimate():
    experiment = load_experiment("online")
    game, awr = CRAFTAX_GAMES[FULL], experiment.awr
    network = ActorCritic(game.actions, awr.width, awr.depth, label_width=QWEN_WIDTH, fusion=awr.fusion)
    update = host_update(network, experiment.online, array(math.prod(game.shape) + QWEN_WIDTH))
    _, rollout, _ = update.arguments
    check("online", [update._replace(held=rollout)], network_memory.online_bytes(experiment, QWEN_WIDTH))


def test_a_skills_experts_lower_and_fit_their_estimate():
    experiment = load_experiment("skills-qwen3-4b")
    game, ppo = CRAFTAX_GAMES[FULL], experiment.ppo
    [size] = game.shape
    expert = ActorCritic(game.actions, ppo.width, ppo.depth)
    update = PpoUpdate(expert, ppo)
    state = jax.eval_shape(update.start, KEY, array(1, size))
    names = tuple(f"task {number}" for number in range(experiment.skills.proposals))
    states = dict.fromkeys(names, state)

    weights = dict.fromkeys(names, state.params)
    act = Program(partial(forward, Experts(expert, names)), (weights, array(ppo.num_envs, size + 1)))
    rollout = host_rollout(ppo, array(size))
    rows = jax.eval_shape(update.as_minibatch, rollout)
    learn = one_step(update, state, rows, ppo.steps_per_update // ppo.minibatches, held=(rollout, states, states))
    check("skills-qwen3-4b", [act, learn], network_memory.skill_bytes(experiment))


@pytest.mark.parametrize(("preset", "actions"), [("clip-minigrid", 7), ("clip-procgen", 15), ("clip-atari", 4)])
def test_the_clip_arms_lower_and_fit_their_estimate(preset, actions):
    experiment = load_experiment(preset)
    clip, ppo = experiment.clip, experiment.ppo
    shape = (clip.frame_size, clip.frame_size, 3 * clip.frame_stack)
    frame = array(*shape, dtype=jnp.uint8)
    steps = partial(array, ppo.rollout_steps, ppo.num_envs)
    targets = AlignmentTargets(steps(CLIP_WIDTH), steps(dtype=int), steps(dtype=bool))
    aligned = FramePolicy(actions, shape, target_width=CLIP_WIDTH)
    programs = [host_update(aligned, ppo, frame, auxiliary=AlignmentLoss(0.1, clip.loss), targets=targets)]

    if "ppg" in clip.arms:
        network = PhasicPolicy(actions, shape)
        programs.append(host_update(network, ppo, frame))
        phase = AuxiliaryPhase(network, ppo, clip.ppg.clone_weight)
        state = programs[-1].arguments[0]
        state = state._replace(optimiser_state=jax.eval_shape(phase.optimiser.init, state.params))
        rows = partial(array, ppo.steps_per_update // ppo.minibatches)
        batch = _PhaseRows(rows(*shape, dtype=jnp.uint8), rows(), rows(actions))
        programs.append(Program(partial(gradient_step, phase), (state, batch)))

    if "rainbow" in clip.arms:
        settings = clip.rainbow
        network = RainbowNetwork(actions, shape, settings.atoms, settings.value_range, settings.noise)
        update = rainbow.RainbowUpdate(network, settings.learning_rate)
        rows = partial(array, settings.batch_size)
        frames = rows(*shape, dtype=jnp.uint8)
        state = jax.eval_shape(update.start, KEY, frames)
        batch = Transition(frames, rows(dtype=int), rows(), rows(), frames)
        inputs = rainbow._LossInputs(state.params, batch, rows(), KEY)
        programs.append(Program(partial(gradient_step, update), (state, inputs)))
    check(preset, programs, network_memory.clip_bytes(experiment))


@pytest.mark.parametrize("preset", ["quadruped-pref-ppo", "quadruped-pebble"])
def test_a_learner_and_its_reward_model_lower_and_fit_their_estimate(preset):
    experiment = load_experiment(preset)
    preferences, ppo = experiment.preferences, experiment.ppo
    observations, actions = array(1, QUADRUPED_INPUTS), array(1, QUADRUPED_ACTIONS)
    if "ppo" in preferences.methods:
        network = VectorPolicy(QUADRUPED_ACTIONS, ppo.width, ppo.depth, True)
        learn = host_update(network, ppo, array(QUADRUPED_INPUTS), action=(QUADRUPED_ACTIONS,))
    else:
        update = SacUpdate(SacNetwork(QUADRUPED_ACTIONS, ppo.width, ppo.depth), preferences.sac)
        rows = partial(array, ppo.steps_per_update // preferences.sac.replay_period, preferences.sac.batch_size)
        batches = Transition(rows(QUADRUPED_INPUTS), rows(QUADRUPED_ACTIONS), rows(), rows(), rows(QUADRUPED_INPUTS))
        learn = Program(update.take_steps, (jax.eval_shape(update.start, KEY, observations), batches, KEY))

    settings = preferences.reward_model
    member = RewardNetwork(StepScorer(0, settings.width, settings.depth), settings.learning_rate)
    pairs = partial(array, preferences.budget, 2, preferences.segment_steps)
    comparisons = Comparisons(pairs(QUADRUPED_INPUTS), pairs(QUADRUPED_ACTIONS), array(preferences.budget))
    state = jax.eval_shape(member.start, KEY, observations, actions)
    fit = one_step(member, state, comparisons, settings.batch_size, held=None)
    check(preset, [learn, fit], network_memory.preference_bytes(experiment))
