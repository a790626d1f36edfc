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
from pipeline.addresses import find_artifact
from resources.home.layout import Home
from resources.store.artifact import Artifact

if TYPE_CHECKING:
    from ops.policies.trained_labeller import TrainedLabeller


def load_policy(path: Path | str, *, home: Path | str | None = None, device: str = "auto") -> Policy:
    """Load a checkpoint, by its folder or as in `"demo@1:real/0"`: a `*_policy`, a `skill` or a skill's control."""
    checkpoint = _open_checkpoint(path, home)
    return loader_of(checkpoint, POLICY_LOADERS).policy(device)


def load_labeller(
    path: Path | str, *, home: Path | str | None = None, device: str = "auto", server_url: str | None = None
) -> "TrainedLabeller":
    """Load the labeller that the checkpoint at `path` was trained with. One behind a server needs its address."""
    from ops.policies.trained_labeller import TrainedLabeller  # it imports JAX, which a torch policy does without

    # The arguments go through the experiment's schema, so that they are checked as the same settings in a file are.
    assignments = read_overrides({"execution": {"device": device, "server_url": server_url}})
    execution = assemble(assignments).execution
    return TrainedLabeller.of(_open_checkpoint(path, home), execution)


def _open_checkpoint(path: Path | str, home: Path | str | None) -> Artifact:
    return Artifact.open(find_artifact(path, Home.at(home)), *POLICY_LOADERS)
