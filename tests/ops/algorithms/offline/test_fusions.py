from typing import get_args

import numpy as np
import pytest
import torch

from ops.algorithms.offline.awr import AwrLearner
from ops.algorithms.offline.batches import Batch, Inputs
from ops.algorithms.offline.settings import TrainingSettings
from ops.policies.card import PolicyCard
from ops.policies.settings import Fusion
from ops.policies.torch_network import OfflineNetwork
from tests.helpers import build


def network_with(fusion):
    sizes = {"observation_size": 4, "action_count": 2, "width": 8, "depth": 1, "label_width": 5}
    return OfflineNetwork(PolicyCard(player="real", env=None, fusion=fusion, **sizes))


@pytest.mark.parametrize("fusion", get_args(Fusion))
def test_a_fusion_computes_its_formula(fusion):
    network, generator = network_with(fusion), np.random.default_rng(0)
    w = {name: tensor.numpy() for name, tensor in network.actor.state_dict().items()}
    seen, h = generator.normal(size=4).astype("f"), generator.normal(size=5).astype("f")

    x = np.tanh(w["observation.weight"] @ seen + w["observation.bias"])
    if fusion == "concat_raw":
        fused = np.append(x, h)
    elif fusion == "dual_concat":
        fused = np.append(x, np.tanh(w["label.weight"] @ h + w["label.bias"]))
    else:
        gated = np.tanh(w["label.weight"] @ ((h - h.mean()) / h.std()) + w["label.bias"]) / (1 + np.exp(4))
        fused = np.append(x, gated) if fusion == "gated_proj" else x + gated
    logits = network.logits(torch.tensor(seen[None]), torch.tensor(h[None])).detach()
    np.testing.assert_allclose(logits[0], w["output.weight"] @ fused + w["output.bias"], atol=1e-6)


@pytest.mark.parametrize(("tells", "low", "high"), [(True, 0.9, 1), (False, 0.35, 0.65)])
@pytest.mark.parametrize("fusion", get_args(Fusion))
def test_each_fusion_learns_from_a_label_only_if_it_tells_the_action(fusion, tells, low, high):
    network, generator = network_with(fusion), np.random.default_rng(0)
    learner = AwrLearner(network, TrainingSettings(learning_rate=3e-2), weighted=False, device=torch.device("cpu"))
    for _ in range(100):
        seen, labels = generator.normal(size=(256, 4)).astype("f"), generator.normal(size=(256, 5)).astype("f")
        actions = (labels[:, 0] > labels[:, 1]).astype(int) if tells else generator.integers(2, size=256)
        zeros = np.zeros(256, "f")
        assessment = learner.learn(Batch(Inputs(seen, labels), actions, zeros, zeros, None, np.zeros(0, int)))
    assert low <= (assessment.log_probs.exp() > 0.5).float().mean() <= high


def test_changing_the_fusion_leaves_the_baseline_alone(toy_home):
    rebuilt = build(toy_home, "awr.fusion=gated_proj", until="awr_policy").rebuilt
    assert rebuilt == {f"awr_policy[{arm}/{seed}]" for arm in ("real", "zero", "shuffled") for seed in (0, 1)}
