"""Loading any study's checkpoint."""

from pathlib import Path

from assets.registry import POLICY_LOADERS
from ops.policies.loading import loader_of
from ops.policies.policy import Policy
from resources.store.artifact import Artifact


def load_policy(path: Path | str, *, device: str = "auto") -> Policy:
    """Load the checkpoint at `path`: a `skill`, a `skill_control`, or an artifact whose name ends in `_policy`."""
    return loader_of(Artifact.open(path, *POLICY_LOADERS), POLICY_LOADERS).policy(device)
