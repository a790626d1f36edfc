"""A user's learner is tried on made-up data before it trains, for ten gradient steps on a narrow network.

That network has the inputs and the actions that the real one will have, so a learner may count on those.

The trial shows whether it runs, and whether it resumes exactly. Its numbers are also kept in each checkpoint, as a
*canary*: if the same code later gives others, then something that it reads has changed, and the arms would no longer
be trained alike.

The learner is the class that the setting `awr.learner` names, to train in place of AWR. An *arm* is one of the agents
that a study compares. Its *second input* is a vector that it reads beside the observation, and its *recipe* is the
settings that shape its policy. A job's *peers* are other policies of the same experiment. `preflight` is called before
a run, and `prepare_training` before each policy is trained.
"""

import logging
from typing import NamedTuple, Self

import numpy as np
import torch

from ops.algorithms.loop import PROGRESS
from ops.algorithms.offline.learner import Transitions
from ops.algorithms.offline.learner_adapter import FIELD, LearnerAdapter, load_learner_class
from ops.algorithms.offline.settings import AwrRecipe
from ops.envs.loading import load_environment
from ops.job import Job, Trial
from ops.policies.arms import ARMS, SecondInput
from ops.policies.card import PolicyCard
from ops.policies.encoders import load_encoder
from ops.policies.torch_network import OfflineNetwork
from resources import plugins
from resources.errors import BadInput
from resources.runtime.devices import torch_device
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors, write_tensors

log = logging.getLogger(__name__)

CANARY = "learner_canary.safetensors"
SIZES = "sizes"  # the canary's entry that holds its `TrialSizes`
SMALL_SIZE = 4  # the width of each layer, and the fewest rows in a batch
MOST_GRADIENTS = 65_536  # that a canary keeps of one layer
FIRST_STEPS = range(1, 6)  # after which the state is saved
LAST_STEPS = range(6, 11)
CANNOT_RESUME = (
    f"{FIELD} has state that can't be restored, so its training starts again if it is interrupted. "
    "To resume, keep that state in attributes that __init__ makes."
)


class TrialSizes(NamedTuple):
    """`TrialSizes` are what the game and the arm decide about a network."""

    observation_size: int  # or the number of an encoder's features
    action_count: int
    label_width: int  # of the second input; 0 if there is none

    @classmethod
    def foreseen(cls, recipe: AwrRecipe, locations: plugins.Locations, device: str) -> Self:
        """Load a recipe's game and encoder, and return the sizes that its network will have."""
        spec = load_environment(recipe.env, locations, device).spec
        observation_size = spec.observation_size
        encoder = load_encoder(recipe.awr.encoder, recipe.env, observation_size, locations, "awr.encoder")
        if encoder:
            observation_size = encoder.feature_count(observation_size)

        label_width = recipe.label_width or 0
        if ARMS[recipe.arm].second_input is SecondInput.TEACHER:
            label_width = spec.action_count
        return cls(observation_size, spec.action_count, label_width)


def preflight(trial: Trial[AwrRecipe]) -> None:
    """Try the learner before a run, once for each width of second input, and warn if it can't resume."""
    device = torch_device(trial.execution.device)
    recipe_by_arm = {recipe.arm: recipe for recipe in trial.recipes}
    recipe_by_sizes = {
        TrialSizes.foreseen(recipe, trial.locations, trial.execution.device): recipe
        for recipe in recipe_by_arm.values()
    }
    # A list, so that every recipe is tried, and raises its error, even after one that doesn't resume.
    resumes = [
        _LearnerTrial(recipe, sizes, trial.locations, device).resumes_exactly()
        for sizes, recipe in recipe_by_sizes.items()
    ]
    if not all(resumes):
        log.warning(CANNOT_RESUME)


def prepare_training(job: Job[AwrRecipe], sizes: TrialSizes, device: torch.device) -> None:
    """Check the learner against the other policies, record its canary, and drop progress that it can't carry on."""
    for peer in job.peers:
        require_same_learner(peer, job.locations, device)

    trial = _LearnerTrial(job.recipe, sizes, job.locations, device)
    canary = trial.run()
    if _agree(trial.run(), canary):  # one that is unseeded never matches itself
        # Each kind of device draws other numbers.
        write_tensors(job.output / CANARY, {device.type: canary, SIZES: np.array(sizes)})

    if job.checkpoints.load(PROGRESS) and not trial.resumes_exactly():
        log.warning(CANNOT_RESUME)
        job.checkpoints.clear()


def require_same_learner(policy: Artifact, locations: plugins.Locations, device: torch.device) -> None:
    """Refuse a learner whose code is what trained `policy`, but which now does something else."""
    if CANARY not in policy:
        return
    recorded = read_tensors(policy, CANARY)
    recorded_canary = recorded.get(device.type)
    if recorded_canary is None:
        return

    recipe = AwrRecipe.model_validate(policy.manifest.settings)
    sizes = TrialSizes(SMALL_SIZE, SMALL_SIZE, recipe.label_width or 0)  # of a stored canary that states none
    if SIZES in recorded:
        sizes = TrialSizes(*recorded[SIZES].tolist())
    trial = _LearnerTrial(recipe, sizes, locations, device)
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
    """A `_LearnerTrial` runs a recipe's learner on a narrow network and one made-up batch."""

    def __init__(
        self, recipe: AwrRecipe, sizes: TrialSizes, locations: plugins.Locations, device: torch.device
    ) -> None:
        assert recipe.awr.learner
        self._recipe = recipe
        self._sizes = sizes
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
        """Return a narrow network with the recipe's depth, and a learner that trains it."""
        recipe = self._recipe
        card = PolicyCard(
            player=recipe.arm,
            env=None,
            observation_size=self._sizes.observation_size,
            action_count=self._sizes.action_count,
            width=SMALL_SIZE,
            depth=recipe.awr.depth,
            label_width=self._sizes.label_width or None,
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
        flattened = [tensor.detach().cpu().numpy().ravel()[:MOST_GRADIENTS] for tensor in tensors]
        return np.concatenate([metrics, *flattened])

    def _batch(self) -> Transitions:
        """Return a made-up batch with every action. Each tensor is new, since a learner may change any in place."""
        observation_size, action_count, label_width = self._sizes
        rows = torch.arange(max(action_count, SMALL_SIZE), device=self._device)
        observations = torch.eye(len(rows), observation_size, device=self._device)
        labels = None
        next_labels = None
        if label_width:
            columns = torch.arange(label_width, device=self._device)
            labels = torch.cos((rows[:, None] + 1) * columns)
            next_labels = labels.roll(1, dims=0)

        return Transitions(
            observations=observations,
            labels=labels,
            actions=rows % action_count,
            rewards=(rows == 0).float(),
            next_observations=observations.roll(1, dims=0),
            next_labels=next_labels,
            terminated=rows == 0,
            truncated=rows == 1,
            returns=(rows == 0).float(),
            gamma=0.99,
        )
