"""Trying a user's learner on made-up data: whether it runs, resumes exactly, and is what trained the other policies."""

import logging

import numpy as np
import torch

from ops.algorithms.offline.learner import Transitions
from ops.algorithms.offline.learner_adapter import FIELD, LearnerAdapter, load_learner_class
from ops.algorithms.offline.settings import AwrRecipe
from ops.algorithms.offline.training import PROGRESS
from ops.job import Job, Trial
from ops.policies.card import PolicyCard
from ops.policies.torch_network import OfflineNetwork
from resources import plugins
from resources.errors import BadInput
from resources.runtime.devices import torch_device
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors, write_tensors

log = logging.getLogger(__name__)

CANARY = "learner_canary.safetensors"
SIZE = 4  # of a batch, an observation, the actions and each layer
STEPS = 10
SAVED_STEP = 5
CANNOT_RESUME = (
    f"{FIELD} has state that can't be restored, so its training starts again if it is interrupted. "
    "To resume, keep that state in attributes that __init__ makes."
)


class LearnerTrial:
    def __init__(self, recipe: AwrRecipe, locations: plugins.Locations, device: torch.device) -> None:
        assert recipe.awr.learner
        self._recipe = recipe
        self._device = device
        self._kind = load_learner_class(recipe.awr.learner, locations)

    def run(self) -> np.ndarray:
        """Train for a few steps, and return numbers that show what the learner did."""
        network, learner = self._start()
        self._update(learner, range(1, SAVED_STEP + 1))
        return self._finish(network, learner)

    def resumes_exactly(self) -> bool:
        """Say whether a new learner that is given another's saved state carries on as that one does."""
        network, learner = self._start()
        self._update(learner, range(1, SAVED_STEP + 1))
        state = learner.state_dict()
        uninterrupted = self._finish(network, learner)
        network, learner = self._start()
        try:
            learner.load_state_dict(state)
            return _agree(self._finish(network, learner), uninterrupted)
        except BadInput:
            log.debug("The resumed learner failed.", exc_info=True)
            return False

    def _start(self) -> tuple[OfflineNetwork, LearnerAdapter]:
        recipe = self._recipe
        card = PolicyCard(
            player=recipe.arm,
            env=None,
            observation_size=SIZE,
            action_count=SIZE,
            width=SIZE,
            depth=recipe.awr.depth,
            label_width=recipe.label_width,
            fusion=recipe.awr.fusion,
        )
        network = OfflineNetwork(card)
        return network, LearnerAdapter(self._kind, network, recipe.awr, 0, self._device)

    def _update(self, learner: LearnerAdapter, steps: range) -> list[float]:
        return [value for step in steps for value in learner.update(self._batch(), step).values()]

    def _finish(self, network: OfflineNetwork, learner: LearnerAdapter) -> np.ndarray:
        """Return the remaining steps' metrics, the last gradients and the logits, as one vector."""
        metrics = self._update(learner, range(SAVED_STEP + 1, STEPS + 1))
        tensors = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
        batch = self._batch()
        tensors.append(network.logits(batch.observations, batch.labels))
        return np.concatenate([metrics, *(tensor.detach().cpu().numpy().ravel() for tensor in tensors)])

    def _batch(self) -> Transitions:
        """Make every tensor anew, since a learner may change any in place."""
        rows = torch.arange(SIZE, device=self._device)
        labels = next_labels = None
        if self._recipe.label_width:
            columns = torch.arange(self._recipe.label_width, device=self._device)
            labels = torch.cos((rows[:, None] + 1) * columns)
            next_labels = labels.roll(1, dims=0)
        return Transitions(
            observations=torch.eye(SIZE, device=self._device),
            labels=labels,
            actions=rows.clone(),
            rewards=(rows == 0).float(),
            next_observations=torch.eye(SIZE, device=self._device).roll(1, dims=0),
            next_labels=next_labels,
            terminated=rows == 0,
            truncated=rows == 1,
            returns=(rows == 0).float(),
            gamma=0.99,
        )


def preflight(trial: Trial[AwrRecipe]) -> None:
    """Try the learner with each kind of second input."""
    device = torch_device(trial.execution.device)
    recipes = {recipe.label_width: recipe for recipe in trial.recipes}.values()
    can_resume = [LearnerTrial(recipe, trial.locations, device).resumes_exactly() for recipe in recipes]
    if not all(can_resume):
        log.warning(CANNOT_RESUME)


def prepare_training(job: Job[AwrRecipe], device: torch.device) -> None:
    """Check the learner against the other policies, record its canary, and drop progress that it can't carry on."""
    for peer in job.peers:
        require_same_learner(peer, job.locations, device)
    trial = LearnerTrial(job.recipe, job.locations, device)
    outcome = trial.run()
    if _agree(trial.run(), outcome):  # one that is unseeded never matches itself
        write_tensors(job.output / CANARY, {device.type: outcome})  # each kind of device draws other numbers
    if job.checkpoints.load(PROGRESS) and not trial.resumes_exactly():
        log.warning(CANNOT_RESUME)
        job.checkpoints.clear()


def require_same_learner(policy: Artifact, locations: plugins.Locations, device: torch.device) -> None:
    """Refuse a learner whose code is what trained `policy`, but which now does something else."""
    if CANARY not in policy:
        return
    recorded = read_tensors(policy, CANARY).get(device.type)
    if recorded is None:
        return
    trial = LearnerTrial(AwrRecipe.model_validate(policy.manifest.settings), locations, device)
    if not _agree(trial.run(), recorded):
        raise BadInput(
            f"{FIELD} no longer learns as it did for {policy.manifest.name}. A file, variable or library that it "
            "reads has changed. Restore it, or train every policy again, with `craftline run --rebuild awr_policy`.",
            file=policy.path,
            field=FIELD,
        )


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Allow for another processor's rounding."""
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)
