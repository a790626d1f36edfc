"""These functions estimate the GPU memory of the game's worlds, and of the networks that train on them.

Each counts float32 arrays: weights with their optimiser's state, a rollout, and a minibatch's activations. The factors
are checked against XLA's own analysis of the presets' compiled functions. A *world* is one copy of the game.
"""

import math
from typing import NamedTuple

from assets.settings import Experiment
from ops.algorithms.settings import UpdateSettings
from ops.envs.settings import CLASSIC, CRAFTAX_GAMES, FULL, INSTRUCTION_GAMES, PIXEL_GAMES
from ops.policies.settings import CRAFTAX_ENCODER
from ops.studies.clip.settings import ClipSettings
from ops.studies.preferences.settings import PreferenceSettings
from ops.studies.skills.library import read_library
from ops.studies.skills.settings import SkillsSettings

_FLOAT = 4  # bytes

_BYTES_PER_WORLD = {FULL: 280_000, CLASSIC: 22_000}
_ENCODER_FEATURES = {FULL: 1128, CLASSIC: 433}
_COPIES_OF_A_WORLD = 6  # before and after a rollout, and within a step and a reset
_COPIES_OF_A_WEIGHT = 8  # itself and Adam's two moments, before and after an update; its gradient, and its change
_COPIES_OF_AN_ACTIVATION = 3  # its value, what its gradient needs, and that gradient

_CRAFTAX_CHANNELS = 32  # of the first convolution over a Craftax frame, which keeps the frame's size
_CLIP_WEIGHTS = 2_000_000  # in the three convolutions and the latent layer
_CLIP_ACTIVATIONS_PER_PIXEL = 3
_BONUS_WIDTH = 256
_OTHER_INPUTS = 128  # an allowance for the observation of a game that envpool steps


class Towers(NamedTuple):
    """`Towers` describes an actor and a critic, each of which reads a whole observation."""

    inputs: int  # values in an observation, with any label
    width: int
    depth: int
    memory: int = 0  # units of a GRU
    frame_encoders: int = 0  # stacks of convolutions, where the observation is a frame

    @property
    def weight_bytes(self) -> int:
        """The weights count with all that training keeps of each. A frame's are overcounted."""
        weights = 2 * self.width * (self.inputs + self.depth * self.width)
        weights += 3 * self.memory * (self.width + self.memory)
        return _COPIES_OF_A_WEIGHT * _FLOAT * weights

    @property
    def bytes_per_row(self) -> int:
        """Each row of a minibatch has a copy of its observation, and its activations."""
        activations = 2 * self.depth * self.width + 4 * self.memory
        activations += self.frame_encoders * _CRAFTAX_CHANNELS * self.inputs // 3
        return _FLOAT * (self.inputs + _COPIES_OF_AN_ACTIVATION * activations)


def world_bytes(experiment: Experiment, worlds: int) -> int:
    """Estimate the memory of playing so many worlds at once. A user's own game counts as the full Craftax."""
    game = CRAFTAX_GAMES[_similar_game(experiment)]
    return worlds * _COPIES_OF_A_WORLD * (_BYTES_PER_WORLD[game.symbolic] + _FLOAT * math.prod(game.shape))


def ppo_bytes(experiment: Experiment) -> int:
    """Estimate the memory of training the agent that `ppo` describes."""
    ppo = experiment.ppo
    towers = _towers(experiment, ppo.width, ppo.depth, shares_frames=True)._replace(memory=ppo.memory)
    game = _similar_game(experiment)
    if ppo.encoder in ("auto", CRAFTAX_ENCODER) and game in _ENCODER_FEATURES:  # a rollout then holds features
        towers = towers._replace(inputs=_ENCODER_FEATURES[game])
    return _ppo_bytes(experiment, towers)


def _ppo_bytes(experiment: Experiment, towers: Towers) -> int:
    ppo = experiment.ppo
    rollouts = 1
    bonus_bytes = 0
    if ppo.memory or towers.frame_encoders:
        rollouts += 1  # its rows are then a copy
    if ppo.bonus != "none":
        rollouts += 2  # its rows, and each one's next observation
        # A bonus scores the whole rollout at once, with two networks and no gradients.
        bonus_towers = Towers(towers.inputs, _BONUS_WIDTH, depth=2, frame_encoders=2 * towers.frame_encoders)
        bonus_bytes = bonus_towers.weight_bytes + ppo.steps_per_update * _forward_bytes_per_row(bonus_towers)
    return world_bytes(experiment, ppo.num_envs) + _update_bytes(towers, ppo, rollouts) + bonus_bytes


def skill_bytes(experiment: Experiment) -> int:
    """Estimate the memory of training a skill, whose tasks each have an expert with its own optimiser."""
    ppo = experiment.ppo
    expert = _towers(experiment, ppo.width, ppo.depth)
    skills = experiment.section(SkillsSettings)
    experts = len(read_library(skills.modules)) + skills.proposals
    # Python steps these worlds, so the rollout is held step by step and stacked, and is then copied without positions.
    stepped_bytes = 2 * ppo.steps_per_update * _FLOAT * expert.inputs
    saved_starts_bytes = world_bytes(experiment, ppo.num_envs)
    return _ppo_bytes(experiment, expert) + experts * expert.weight_bytes + stepped_bytes + saved_starts_bytes


def online_bytes(experiment: Experiment, label_width: int) -> int:
    """Estimate the memory of PPO on observations that end with a label, without the model that makes the labels."""
    online = experiment.online
    towers = _towers(experiment, experiment.awr.width, experiment.awr.depth, label_width=label_width)
    return world_bytes(experiment, online.num_envs) + _update_bytes(towers, online, rollouts=2)  # by step, and stacked


def awr_bytes(experiment: Experiment, label_width: int) -> int:
    """Estimate the memory of offline training. The dataset stays on the host."""
    awr = experiment.awr
    towers = _towers(experiment, awr.width, awr.depth, label_width=label_width)
    rows = max(awr.batch_size, 1024)  # a batch of held-out steps
    critics = 3 if awr.critic == "iql" else 1
    return critics * towers.weight_bytes + rows * towers.bytes_per_row


def clip_bytes(experiment: Experiment) -> int:
    """Estimate the memory of the CLIP study's largest arm, without its frozen encoder. Replay stays on the host."""
    ppo = experiment.ppo
    clip = experiment.section(ClipSettings)
    pixels = clip.frame_size**2
    frame_values = 3 * pixels * clip.frame_stack
    rows = ppo.steps_per_update // ppo.minibatches
    encoders = 2 if "ppg" in clip.arms else 1

    rollout_bytes = 2 * ppo.steps_per_update * frame_values  # a byte for each value, by step and stacked
    activations = encoders * _COPIES_OF_AN_ACTIVATION * _CLIP_ACTIVATIONS_PER_PIXEL * pixels
    contrastive_scores = 4 * rows
    minibatch_bytes = rows * _FLOAT * (2 * frame_values + activations + contrastive_scores)
    return rollout_bytes + minibatch_bytes + encoders * _COPIES_OF_A_WEIGHT * _FLOAT * _CLIP_WEIGHTS


def preference_bytes(experiment: Experiment) -> int:
    """Estimate the memory of learning from preferences, without a model as the teacher. Replay stays on the host."""
    ppo = experiment.ppo
    preferences = experiment.section(PreferenceSettings)
    is_craftax = experiment.env.name in CRAFTAX_GAMES
    inputs = _observation_size(experiment) if is_craftax else _OTHER_INPUTS
    towers = Towers(inputs, ppo.width, ppo.depth)

    # SAC has a second critic and two targets, and gets all of a rollout's batches at once.
    sac = preferences.sac
    sac_batch_bytes = sac.batch_size * 2 * _FLOAT * inputs
    sac_bytes = 2 * towers.weight_bytes + 2 * sac.batch_size * towers.bytes_per_row
    sac_bytes += math.ceil(ppo.steps_per_update / sac.replay_period) * sac_batch_bytes
    ppo_update_bytes = _update_bytes(towers, ppo, rollouts=2)
    uses_sac = any("ppo" not in method for method in preferences.methods)
    learner_bytes = max(sac_bytes, ppo_update_bytes) if uses_sac else ppo_update_bytes

    reward_model = preferences.reward_model
    scorer = Towers(inputs, reward_model.width, reward_model.depth)
    compared_steps = 2 * preferences.budget * preferences.segment_steps
    fitted_steps = 2 * reward_model.batch_size * preferences.segment_steps
    reward_bytes = reward_model.members * scorer.weight_bytes + fitted_steps * scorer.bytes_per_row
    reward_bytes += compared_steps * _FLOAT * inputs
    worlds_bytes = world_bytes(experiment, ppo.num_envs) if is_craftax else 0
    return worlds_bytes + learner_bytes + reward_bytes


def _update_bytes(towers: Towers, settings: UpdateSettings, rollouts: int) -> int:
    """Estimate the memory of PPO's update, with so many copies of the rollout's observations."""
    rollout_bytes = settings.steps_per_update * _FLOAT * towers.inputs
    minibatch_rows = settings.steps_per_update // settings.minibatches
    return towers.weight_bytes + rollouts * rollout_bytes + minibatch_rows * towers.bytes_per_row


def _forward_bytes_per_row(towers: Towers) -> int:
    return towers.bytes_per_row // _COPIES_OF_AN_ACTIVATION


def _towers(
    experiment: Experiment, width: int, depth: int, *, label_width: int = 0, shares_frames: bool = False
) -> Towers:
    """Describe the towers for the experiment's game."""
    frame_encoders = 0
    if experiment.env.name in PIXEL_GAMES:
        frame_encoders = 1 if shares_frames else 2
    return Towers(_observation_size(experiment) + label_width, width, depth, frame_encoders=frame_encoders)


def _observation_size(experiment: Experiment) -> int:
    return math.prod(CRAFTAX_GAMES[_similar_game(experiment)].shape)


def _similar_game(experiment: Experiment) -> str:
    name = INSTRUCTION_GAMES.get(experiment.env.name, experiment.env.name)
    return name if name in CRAFTAX_GAMES else FULL
