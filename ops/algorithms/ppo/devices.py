"""Spreading PPO over devices: each plays a share of the worlds and takes a share of every minibatch."""

from dataclasses import dataclass
from typing import Self, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ops.algorithms.ppo.settings import PpoSettings
from resources.errors import BadInput

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Devices:
    """The program is the same for any number of them, so results differ only by rounding."""

    mesh: Mesh | None = None  # None for a single device

    @classmethod
    def choose(cls, settings: PpoSettings, kind: str, wanted: int | None) -> Self:
        """`wanted` devices, or else as many as can share the work evenly."""
        present = jax.local_devices(backend=None if kind == "auto" else kind)
        batch = (settings.num_envs if settings.memory else settings.steps_per_update) // settings.minibatches
        possible = [n for n in range(1, len(present) + 1) if settings.num_envs % n == 0 and batch % n == 0]
        if wanted and wanted not in possible:
            raise BadInput(
                f"execution.ppo_devices is {wanted}, but JAX finds {len(present)}, and the number must divide "
                f"ppo.num_envs ({settings.num_envs}) and a minibatch ({batch}). Set it to {possible[-1]}.",
                field="execution.ppo_devices",
            )
        count = wanted or possible[-1]
        return cls(Mesh(present[:count], ("rows",)) if count > 1 else None)

    def split(self, tree: Tree) -> Tree:
        """Along each leaf's first axis."""
        return self._placed(tree, PartitionSpec("rows"))

    def copy(self, tree: Tree) -> Tree:
        """Whole, on every device."""
        return self._placed(tree, PartitionSpec())

    def _placed(self, tree: Tree, spec: PartitionSpec) -> Tree:
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, spec)) if self.mesh else tree
