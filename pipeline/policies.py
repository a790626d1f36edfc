"""Any study's checkpoint can be loaded as a policy, and so can the labeller that it was trained with.

Both functions are part of the Python API. A *checkpoint* is the folder in the store that holds a trained policy. The
*labeller* is the model whose hidden states some policies read beside the observation.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from assets.experiment.loading import assemble, read_overrides
from assets.registry import POLICY_LOADERS
from ops.policies.loading import loader_of
from ops.policies.policy import Policy
from resources.store.artifact import Artifact

if TYPE_CHECKING:
    from ops.policies.trained_labeller import TrainedLabeller


def load_policy(path: Path | str, *, device: str = "auto") -> Policy:
    """Load the checkpoint at `path`: a `skill`, a `skill_control`, a `random_skill`, or any `*_policy`."""
    checkpoint = Artifact.open(path, *POLICY_LOADERS)
    return loader_of(checkpoint, POLICY_LOADERS).policy(device)


def load_labeller(path: Path | str, *, device: str = "auto", server_url: str | None = None) -> "TrainedLabeller":
    """Load the labeller that the checkpoint at `path` was trained with. One behind a server needs its address."""
    from ops.policies.trained_labeller import TrainedLabeller  # it imports JAX, which a torch policy does without

    # The arguments go through the experiment's schema, so that they are checked as the same settings in a file are.
    assignments = read_overrides({"execution": {"device": device, "server_url": server_url}})
    execution = assemble(assignments).execution
    return TrainedLabeller.of(Artifact.open(path, *POLICY_LOADERS), execution)
