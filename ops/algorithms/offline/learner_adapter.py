"""Running a user's `Learner`: dense batches in, and its metrics and its whole state out."""

import json
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ops.algorithms.offline.batches import Batch, EpisodeBuffer, Inputs
from ops.algorithms.offline.learner import Learner, Transitions
from ops.algorithms.offline.learner_state import attributes_of, outline_of, restored
from ops.algorithms.offline.settings import TrainingSettings
from ops.algorithms.offline.sparse_rows import SparseRows
from ops.policies.torch_network import OfflineNetwork
from ops.randomness import key_for
from resources import plugins
from resources.errors import BadInput, CraftlineError, one_line

FIELD = "awr.learner"


def load_learner_class(pinned: str, locations: plugins.Locations) -> type[Learner]:
    kind = plugins.load(pinned, locations, FIELD)
    if not (isinstance(kind, type) and issubclass(kind, Learner)):
        raise BadInput(f"{FIELD}: {locations[pinned]} must be a subclass of {Learner.__module__}.Learner.", field=FIELD)
    return kind


class LearnerAdapter:
    """A `Training` that has no early stopping, since only the learner knows what its loss means."""

    def __init__(
        self, kind: type[Learner], network: OfflineNetwork, settings: TrainingSettings, seed: int, device: torch.device
    ) -> None:
        self._network, self._seed, self._device = network.to(device), seed, device
        self._layout = _layout_of(network)
        self._untrained_actor = [parameter.detach().clone() for parameter in network.actor.parameters()]
        with _quoting("fails to start"), self._seeded(0):
            self._learner = kind(network, settings).to(device)
        self._require_same_layout()
        self.is_greedy = bool(self._learner.is_greedy)
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def learn(self, batch: Batch, step: int, is_checked: bool) -> None:
        buffer, steps = batch.source
        rewards, next_inputs, terminated, truncated = buffer.outcomes(steps)
        now, after = self._dense(batch.inputs), self._dense(next_inputs)
        columns = (*now, batch.actions, rewards, *after, terminated, truncated, batch.return_to_go)
        metrics = self.update(Transitions(*map(self._tensor, columns), buffer.gamma), step)  # type: ignore[call-arg]
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise _not_finite(f"its {name}", step)
            self._totals[name][0] += value
            self._totals[name][1] += 1

    def update(self, transitions: Transitions, step: int) -> dict[str, float]:
        """Take one step, and return the learner's metrics."""
        with _quoting(f"fails at step {step}"), self._seeded(step):
            metrics = self._learner.update(transitions)
        if not isinstance(metrics, Mapping) or "step" in metrics:
            problem = "update must return a dict of numbers, such as {'loss': loss}, with none called step"
            raise BadInput(f"{FIELD}: {problem}.", field=FIELD)
        numbers = {}
        for name, value in metrics.items():
            with _quoting(f"returned a {name!r} that is not one number"):
                numbers[str(name)] = float(value.item() if isinstance(value, Tensor) else value)
        return numbers

    @torch.no_grad()
    def check(self, step: int, validation: EpisodeBuffer) -> dict[str, float | None]:
        agreed = 0
        for batch in validation.in_order():
            logits = self._network.logits(*map(self._tensor, self._dense(batch.inputs)))
            if not logits.isfinite().all():
                raise _not_finite("the network's output", step)
            agreed += (logits.argmax(dim=1).cpu().numpy() == batch.actions).sum()
        means = {name: total / count for name, (total, count) in self._totals.items()}
        self._totals.clear()
        return {**means, "validation_action_agreement": float(agreed / len(validation))}

    def should_stop(self, step: int) -> bool:
        return False

    def kept(self, step: int) -> tuple[int, dict[str, np.ndarray]]:
        self._require_same_layout()
        return step, {name: tensor.cpu().numpy() for name, tensor in self._network.state_dict().items()}

    def require_trained(self) -> None:
        """Refuse to publish the weights that the network started with, as if they had been learned."""
        if all(map(torch.equal, self._network.actor.parameters(), self._untrained_actor)):
            raise BadInput(
                f"{FIELD} never changed the logits of the network that it was given, which are the policy. "
                "Train that network, and not a copy of it.",
                field=FIELD,
            )

    def state_dict(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        with _quoting("has a state that can't be saved"):
            modules = outline_of(self._learner.state_dict(), arrays)
            # A helper may point back at the learner, which is being saved already.
            attributes = outline_of(attributes_of(self._learner), arrays, (id(self._learner),))
        outline = json.dumps([modules, attributes, outline_of(self._totals, arrays)])
        return arrays | {"outline": np.frombuffer(outline.encode(), np.uint8)}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        modules, attributes, totals = json.loads(arrays["outline"].tobytes())
        self._totals.update(restored(totals, None, arrays, None))
        with _quoting("can't resume"):
            restored(modules, self._learner, arrays, self._device)
        for name, outline in attributes["items"]:
            with _quoting(f"can't resume, unless __init__ makes all of its {name}"):
                setattr(
                    self._learner, name, restored(outline, getattr(self._learner, name, None), arrays, self._device)
                )

    def _require_same_layout(self) -> None:
        if _layout_of(self._network) != self._layout:
            raise BadInput(
                f"{FIELD} changed the layers of the network that it was given, so its checkpoint would not load as "
                "it was trained. Keep other layers in the learner, or set awr.width and awr.depth.",
                field=FIELD,
            )

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """Fix the global randomness of torch, NumPy and Python by the step, so that a resumed run draws the same."""
        seed = int(key_for("own learner", self._seed, step)[0])
        numpy_state, python_state = np.random.get_state(), random.getstate()
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus):
            torch.manual_seed(seed)
            # Other numbers for these, since all three are Mersenne Twisters.
            numpy_seed, python_seed = key_for("own learner's other generators", self._seed, step).tolist()
            np.random.seed(numpy_seed)
            random.seed(python_seed)
            try:
                yield
            finally:
                np.random.set_state(numpy_state)
                random.setstate(python_state)

    def _dense(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray | None]:
        seen = inputs.observations
        return seen.dense(self._network.observation_size) if isinstance(seen, SparseRows) else seen, inputs.labels

    def _tensor(self, array: np.ndarray | None) -> Any:
        return None if array is None else torch.as_tensor(array, device=self._device)


@contextmanager
def _quoting(problem: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise BadInput(f"{FIELD} {problem} ({one_line(error)}). Fix it.", field=FIELD) from error


def _layout_of(network: OfflineNetwork) -> dict[str, Any]:
    """Return the shape of each weight, and the kind of each layer, which is all that a checkpoint can hold."""
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    return shapes | {name: type(layer) for name, layer in network.named_modules()}


def _not_finite(what: str, step: int) -> CraftlineError:
    return CraftlineError(
        f"{FIELD}: {what} is not finite at step {step}. Check its update, or lower awr.learning_rate.", field=FIELD
    )
