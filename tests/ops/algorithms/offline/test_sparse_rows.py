import numpy as np
import pytest
import torch

from ops.algorithms.offline.awr import AwrLearner
from ops.algorithms.offline.batches import Batch, Inputs
from ops.algorithms.offline.settings import TrainingSettings
from ops.algorithms.offline.sparse_rows import SparseRows
from ops.envs.settings import EnvSettings
from ops.policies.card import PolicyCard
from ops.policies.torch_network import OfflineNetwork
from resources.store.observations import ObservationCodec

CODEC = ObservationCodec(310, 301)
CARD = PolicyCard(
    player="real", env=EnvSettings(), observation_size=CODEC.size, action_count=3, width=16, depth=2, label_width=2
)


def observations_for(step, count):
    """Each step sets some new columns and drops some old ones. Those from 290 to 300 are never set."""
    generator, observations = np.random.default_rng([step, count]), np.zeros((count, CODEC.size), np.float32)
    observations[:, 10 * step : 10 * step + 90] = generator.random((count, 90)) < generator.random(90)
    values = generator.normal(size=(count, 9))
    observations[:, CODEC.binary_size :] = np.where(generator.random((count, 9)) < 0.5, values, 0)
    return observations


def batch_for(step, sparse):
    generator = np.random.default_rng(step)

    def inputs(count):
        rows, labels = observations_for(step, count), generator.normal(size=(count, 2)).astype(np.float32)
        return Inputs(SparseRows.of(CODEC.pack(rows), CODEC) if sparse else rows, labels)

    returns = generator.normal(size=32).astype(np.float32)
    discounts = np.where(np.arange(32) < step % 3, 0.5, 0).astype(np.float32)
    return Batch(inputs(32), generator.integers(3, size=32), returns, discounts, inputs(step % 3), np.arange(step % 3))


def trained(sparse, steps, start=None):
    learner = AwrLearner(OfflineNetwork(CARD), TrainingSettings(), True, torch.device("cpu"), sparse=sparse)
    if start:
        learner.load_state_dict(start)
    for step in steps:
        learner.learn(batch_for(step, sparse))
    return learner.state_dict()


@pytest.mark.parametrize("count", [0, 1, 2, 40])
def test_differences_and_the_reference_add_up_to_the_observations(count):
    observations = observations_for(3, count)
    sparse, matrix = SparseRows.of(CODEC.pack(observations), CODEC), np.zeros((count + 1, CODEC.size), np.float32)
    np.add.at(matrix, (sparse.rows, sparse.columns), sparse.values)
    np.testing.assert_array_equal(matrix[:-1] + matrix[-1], observations)
    np.testing.assert_array_equal(sparse.dense_on(torch.device("cpu"), CODEC.size), observations)


def test_the_sparse_learner_learns_what_the_dense_one_does_and_leaves_unseen_columns_as_they_began():
    sparse, dense = trained(True, range(20)), trained(False, range(20))
    assert sparse.keys() == dense.keys()
    for name in dense:
        np.testing.assert_allclose(sparse[name], dense[name], atol=1e-5, err_msg=name)
    moved = np.abs(sparse["actor.observation.weight"] - trained(False, [])["actor.observation.weight"]).max(axis=0)
    assert np.median(moved) > 1e-4
    assert not moved[290:301].any()


def test_off_the_cpu_sparse_rows_are_made_dense_and_no_step_waits_for_the_device():
    """Tensors on the device `meta` have no values, so reading one back, as a mask does, is an error."""
    learner = AwrLearner(OfflineNetwork(CARD), TrainingSettings(), True, torch.device("meta"), sparse=True)
    assessment = learner.assess(batch_for(2, sparse=True))
    assert assessment.weights.shape == (32,)
    assert learner.network.actor.observation.weight.shape[1] == CODEC.size


def test_a_restored_sparse_learner_carries_on_bit_for_bit():
    resumed, undisturbed = trained(True, range(10, 20), start=trained(True, range(10))), trained(True, range(20))
    for name in undisturbed:
        np.testing.assert_array_equal(resumed[name], undisturbed[name], err_msg=name)
