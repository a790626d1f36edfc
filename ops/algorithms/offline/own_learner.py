"""Running a user's `Learner`: dense batches in, and its metrics and its whole state out."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ops.algorithms.offline.batches import Batch, EpisodeBuffer, Inputs
from ops.algorithms.offline.learner import Learner, Transitions
from ops.algorithms.offline.settings import AwrRecipe, TrainingSettings
from ops.algorithms.offline.sparse_rows import SparseRows
from ops.job import Trial
from ops.policies.card import PolicyCard
from ops.policies.torch_network import OfflineNetwork
from ops.randomness import key_for
from resources import plugins
from resources.errors import BadInput, one_line
from resources.runtime.devices import torch_device

FIELD = "awr.learner"
TRIAL_SIZE = 4


def load_learner_class(pinned: str, locations: plugins.Locations) -> type[Learner]:
    kind = plugins.load(pinned, locations, FIELD)
    if not (isinstance(kind, type) and issubclass(kind, Learner)):
        raise BadInput(f"{FIELD}: {locations[pinned]} must be a subclass of {Learner.__module__}.Learner.", field=FIELD)
    return kind


class OwnLearner:
    """A `Training` that has no early stopping, since only the learner knows what its loss means."""

    def __init__(
        self, kind: type[Learner], network: OfflineNetwork, settings: TrainingSettings, seed: int, device: torch.device
    ) -> None:
        self._network, self._seed, self._device = network.to(device), seed, device
        with self._running(0):
            self._learner = kind(network, settings).to(device)
        self.is_greedy = bool(self._learner.is_greedy)
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def learn(self, batch: Batch, step: int, is_checked: bool) -> None:
        buffer, steps = batch.source
        rewards, next_inputs, terminated, truncated = buffer.outcomes(steps)
        now, after = self._dense(batch.inputs), self._dense(next_inputs)
        columns = (*now, batch.actions, rewards, *after, terminated, truncated, batch.return_to_go)
        self.update(Transitions(*map(self._tensor, columns), buffer.gamma), step)  # type: ignore[call-arg]

    def update(self, transitions: Transitions, step: int) -> None:
        with self._running(step):
            if not isinstance(metrics := self._learner.update(transitions), Mapping) or "step" in metrics:
                raise TypeError("update must return a dict of numbers, such as {'loss': loss}, with none called step")
            for name, value in metrics.items():
                self._totals[name][0] += value.item() if isinstance(value, Tensor) else float(value)
                self._totals[name][1] += 1

    @torch.no_grad()
    def check(self, step: int, validation: EpisodeBuffer) -> dict[str, float | None]:
        agreed = 0
        for batch in validation.in_order():
            logits = self._network.logits(*map(self._tensor, self._dense(batch.inputs)))
            agreed += (logits.argmax(dim=1).cpu().numpy() == batch.actions).sum()
        means = {name: total / count for name, (total, count) in self._totals.items()}
        self._totals.clear()
        return {**means, "validation_action_agreement": float(agreed / len(validation))}

    def should_stop(self, step: int) -> bool:
        return False

    def kept(self, step: int) -> tuple[int, dict[str, np.ndarray]]:
        return step, {name: tensor.cpu().numpy() for name, tensor in self._network.state_dict().items()}

    def state_dict(self) -> dict[str, np.ndarray]:
        state = {name: own.state_dict() if hasattr(own, "state_dict") else own for name, own in self._parts().items()}
        arrays: dict[str, np.ndarray] = {}
        outline = json.dumps(_without_tensors([self._learner.state_dict(), state, self._totals], arrays))
        return arrays | {"outline": np.frombuffer(outline.encode(), np.uint8)}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        modules, state, totals = _with_tensors(json.loads(arrays["outline"].tobytes()), arrays)
        self._learner.load_state_dict(modules)
        self._totals.update(totals)
        for name, saved in state.items():
            own: Any = getattr(self._learner, name, None)
            if hasattr(own, "load_state_dict"):
                own.load_state_dict(saved)
            elif isinstance(own, Tensor):
                own.data = saved.to(own.device)  # in place, since an optimiser may hold it
            else:
                setattr(self._learner, name, saved.to(self._device) if isinstance(saved, Tensor) else saved)

    def _parts(self) -> dict[str, Any]:
        """What a module's own `state_dict` leaves out."""
        attributes = vars(self._learner).items()
        return {
            name: own for name, own in attributes if hasattr(own, "state_dict") or isinstance(own, Tensor | int | float)
        }

    @contextmanager
    def _running(self, step: int) -> Iterator[None]:
        """With torch's randomness fixed by the step, so that a resumed run draws the same."""
        with torch.random.fork_rng(devices=[self._device] * (self._device.type == "cuda")):
            torch.manual_seed(int(key_for("own learner", self._seed, step)[0]))
            try:
                yield
            except Exception as error:
                raise BadInput(f"{FIELD} fails at step {step} ({one_line(error)}). Fix it.", field=FIELD) from error

    def _dense(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray | None]:
        seen = inputs.observations
        return seen.dense(self._network.observation_size) if isinstance(seen, SparseRows) else seen, inputs.labels

    def _tensor(self, array: np.ndarray | None) -> Any:
        return None if array is None else torch.as_tensor(array, device=self._device)


def preflight(trial: Trial[AwrRecipe]) -> None:
    """Two updates on made-up data, with a save between them, for each kind of second input."""
    device = torch_device(trial.execution.device)
    for recipe in {recipe.label_width: recipe for recipe in trial.recipes}.values():
        assert recipe.awr.learner
        sizes = dict.fromkeys(("observation_size", "action_count", "width"), TRIAL_SIZE)
        about = {"player": recipe.arm, "env": None, "depth": recipe.awr.depth, "label_width": recipe.label_width}
        network = OfflineNetwork(PolicyCard.model_validate(sizes | about | {"fusion": recipe.awr.fusion}))
        learner = OwnLearner(load_learner_class(recipe.awr.learner, trial.locations), network, recipe.awr, 0, device)
        seen, actions = torch.eye(TRIAL_SIZE, device=device), torch.arange(TRIAL_SIZE, device=device)
        labels = seen.new_ones(TRIAL_SIZE, recipe.label_width) if recipe.label_width else None
        batch = Transitions(seen, labels, actions, seen[0], seen, labels, actions == 0, actions == 1, seen[0], 0.99)
        learner.update(batch, 1)
        try:
            learner.load_state_dict(learner.state_dict())
        except (TypeError, ValueError) as error:
            problem = f"{FIELD} has a state that can't be saved ({one_line(error)}). Keep tensors and numbers in it."
            raise BadInput(problem, field=FIELD) from error
        learner.update(batch, 2)


def _without_tensors(state: Any, arrays: dict[str, np.ndarray]) -> Any:
    """As JSON, whose keys would otherwise all be text. The tensors go to `arrays`."""
    if isinstance(state, Tensor):
        arrays[name := str(len(arrays))] = state.detach().cpu().numpy()
        return {"tensor": name}
    if isinstance(state, Mapping):
        return {"items": [[key, _without_tensors(value, arrays)] for key, value in state.items()]}
    return [_without_tensors(value, arrays) for value in state] if isinstance(state, list | tuple) else state


def _with_tensors(outline: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match outline:
        case {"tensor": name}:
            return torch.tensor(arrays[name])
        case {"items": items}:
            return {key: _with_tensors(value, arrays) for key, value in items}
    return [_with_tensors(value, arrays) for value in outline] if isinstance(outline, list) else outline
