"""A user's learner is tried on made-up data before it trains, for ten gradient steps on a tiny network.

The trial shows whether it runs, and whether it resumes exactly. Its numbers are also kept in each checkpoint, as a
*canary*: if the same code later gives others, then something that it reads has changed, and the arms would no longer
be trained alike.

The learner is the class that the setting `awr.learner` names, to train in place of AWR. An *arm* is one of the agents
that a study compares. Its *second input* is a vector that it reads beside the observation, and its *recipe* is the
settings that shape its policy. A job's *peers* are other policies of the same experiment. `preflight` is called before
a run, and `prepare_training` before each policy is trained.
"""

import logging

import numpy as np
import torch

from ops.algorithms.loop import PROGRESS
from ops.algorithms.offline.learner import Transitions
from ops.algorithms.offline.learner_adapter import FIELD, LearnerAdapter, load_learner_class
from ops.algorithms.offline.settings import AwrRecipe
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
FIRST_STEPS = range(1, 6)  # after which the state is saved
LAST_STEPS = range(6, 11)
CANNOT_RESUME = (
    f"{FIELD} has state that can't be restored, so its training starts again if it is interrupted. "
    "To resume, keep that state in attributes that __init__ makes."
)


def preflight(trial: Trial[AwrRecipe]) -> None:
    """Try the learner before a run, once for each width of second input, and warn if it can't resume."""
    device = torch_device(trial.execution.device)
    recipe_by_width = {recipe.label_width: recipe for recipe in trial.recipes}
    # A list, so that every recipe is tried, and raises its error, even after one that doesn't resume.
    resumes = [_LearnerTrial(recipe, trial.locations, device).resumes_exactly() for recipe in recipe_by_width.values()]
    if not all(resumes):
        log.warning(CANNOT_RESUME)


def prepare_training(job: Job[AwrRecipe], device: torch.device) -> None:
    """Check the learner against the other policies, record its canary, and drop progress that it can't carry on."""
    for peer in job.peers:
        require_same_learner(peer, job.locations, device)

    trial = _LearnerTrial(job.recipe, job.locations, device)
    canary = trial.run()
    if _agree(trial.run(), canary):  # one that is unseeded never matches itself
        write_tensors(job.output / CANARY, {device.type: canary})  # each kind of device draws other numbers

    if job.checkpoints.load(PROGRESS) and not trial.resumes_exactly():
        log.warning(CANNOT_RESUME)
        job.checkpoints.clear()


def require_same_learner(policy: Artifact, locations: plugins.Locations, device: torch.device) -> None:
    """Refuse a learner whose code is what trained `policy`, but which now does something else."""
    if CANARY not in policy:
        return
    recorded_canary = read_tensors(policy, CANARY).get(device.type)
    if recorded_canary is None:
        return

    trial = _LearnerTrial(AwrRecipe.model_validate(policy.manifest.settings), locations, device)
    if not _agree(trial.run(), recorded_canary):
        raise BadInput(
            f"{FIELD} no longer learns as it did for {policy.manifest.name}. A file, variable or library that it "
            "reads has changed. Restore it, or train every policy again, with `craftline run --rebuild awr_policy`.",
            file=policy.path,
            field=FIELD,
        )


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Say whether two trials gave the same numbers, allowing for another processor's rounding."""
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)


class _LearnerTrial:
    """A `_LearnerTrial` runs a recipe's learner on a tiny network and one made-up batch."""

    def __init__(self, recipe: AwrRecipe, locations: plugins.Locations, device: torch.device) -> None:
        assert recipe.awr.learner
        self._recipe = recipe
        self._device = device
        self._learner_class = load_learner_class(recipe.awr.learner, locations)

    def run(self) -> np.ndarray:
        """Train for a few steps, and return numbers that show what the learner did."""
        network, learner = self._new_learner()
        self._take_steps(learner, FIRST_STEPS)
        return self._finish(network, learner)

    def resumes_exactly(self) -> bool:
        """Say whether a new learner that is given another's saved state carries on as that one does."""
        network, learner = self._new_learner()
        self._take_steps(learner, FIRST_STEPS)
        saved_state = learner.state_dict()
        uninterrupted = self._finish(network, learner)

        network, learner = self._new_learner()
        try:
            learner.load_state_dict(saved_state)
            return _agree(self._finish(network, learner), uninterrupted)
        except BadInput:
            log.debug("The resumed learner failed.", exc_info=True)
            return False

    def _new_learner(self) -> tuple[OfflineNetwork, LearnerAdapter]:
        """Return a tiny network with the recipe's depth and second input, and a learner that trains it."""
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
        return network, LearnerAdapter(self._learner_class, network, recipe.awr, seed=0, device=self._device)

    def _take_steps(self, learner: LearnerAdapter, steps: range) -> list[float]:
        """Take these gradient steps, and return all their metrics in one list."""
        metrics: list[float] = []
        for step in steps:
            metrics.extend(learner.update(self._batch(), step).values())
        return metrics

    def _finish(self, network: OfflineNetwork, learner: LearnerAdapter) -> np.ndarray:
        """Take the last steps, and return their metrics, the last gradients and the logits, as one vector."""
        metrics = self._take_steps(learner, LAST_STEPS)
        tensors = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
        batch = self._batch()
        tensors.append(network.logits(batch.observations, batch.labels))
        flattened = [tensor.detach().cpu().numpy().ravel() for tensor in tensors]
        return np.concatenate([metrics, *flattened])

    def _batch(self) -> Transitions:
        """Return the made-up batch. Every tensor is made anew, since a learner may change any in place."""
        rows = torch.arange(SIZE, device=self._device)
        labels = None
        next_labels = None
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
