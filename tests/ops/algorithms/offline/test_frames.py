import numpy as np
import pytest
import torch

from ops.algorithms.offline.awr import AwrLearner
from ops.algorithms.offline.batches import Batch, Inputs
from ops.algorithms.offline.settings import TrainingSettings
from ops.policies.card import PolicyCard
from ops.policies.torch_network import OfflineNetwork

SHAPE = (27, 27, 3)


def batch_of(generator, size, shows_the_action):
    """A patch, somewhere in noise, whose colour is the action."""
    frames = 0.2 * generator.random((size, *SHAPE), np.float32)
    actions, colours = generator.integers(3, size=(2, size))
    for frame, colour in zip(frames, actions if shows_the_action else colours, strict=True):
        row, col = generator.integers(22, size=2)
        frame[row : row + 5, col : col + 5, colour] = 1
    inputs, zeros = Inputs(frames.reshape(size, -1), None), np.zeros(size, np.float32)
    return Batch(inputs, actions, zeros, zeros, Inputs(inputs.observations[:0], None), np.zeros(0, int))


@pytest.mark.slow
@pytest.mark.parametrize(("shows_the_action", "low", "high"), [(True, 0.9, 1), (False, 0, 0.5)])
def test_a_policy_learns_from_frames_what_they_show_and_no_more(shows_the_action, low, high):
    sizes = {"observation_size": np.prod(SHAPE), "frame_shape": SHAPE, "action_count": 3, "width": 16, "depth": 1}
    network, generator = OfflineNetwork(PolicyCard(player="baseline", env=None, **sizes)), np.random.default_rng(0)
    learner = AwrLearner(network, TrainingSettings(learning_rate=2e-3), weighted=True, device=torch.device("cpu"))
    for _ in range(60):
        learner.learn(batch_of(generator, 16, shows_the_action))
    unseen = batch_of(generator, 200, shows_the_action)
    chosen = network.logits(torch.tensor(unseen.inputs.observations), None).argmax(dim=1).numpy()
    assert low <= (chosen == unseen.actions).mean() <= high
