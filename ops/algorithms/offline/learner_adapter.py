"""`LearnerAdapter` runs a user's `Learner`: dense batches go in, and its metrics and its whole state come out.

A `Learner` is the torch module that the setting `awr.learner` names, to train in place of AWR. The adapter gives it the
methods that the offline training loop calls. A *check* is that loop's occasional test on held-out episodes, and a
*label* is a vector that some networks read beside the observation.

Whatever goes wrong in the user's code is reported as a fault of `awr.learner`, with the user's own line.
"""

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

from ops.algorithms.loop import CurvePoint
from ops.algorithms.offline.batches import Batch, EpisodeBuffer, Inputs
from ops.algorithms.offline.learner import Learner, Transitions
from ops.algorithms.offline.learner_state import attributes_of, outline_of, restore
from ops.algorithms.offline.settings import TrainingSettings
from ops.algorithms.offline.sparse_rows import SparseRows
from ops.algorithms.offline.training import KeptWeights
from ops.policies.torch_network import OfflineNetwork
from ops.randomness import key_for
from resources import plugins
from resources.errors import BadInput, CraftlineError, one_line

FIELD = "awr.learner"


def load_learner_class(pinned: str, locations: plugins.Locations) -> type[Learner]:
    """Import the class that a recipe's `awr.learner` names, and refuse one that is not a `Learner`.

    `pinned` is the class's name with a hash of its source, and `locations` says where that is on this machine.
    """
    learner_class = plugins.load(pinned, locations, FIELD)
    if not (isinstance(learner_class, type) and issubclass(learner_class, Learner)):
        raise BadInput(f"{FIELD}: {locations[pinned]} must be a subclass of {Learner.__module__}.Learner.", field=FIELD)
    return learner_class


class LearnerAdapter:
    """A `LearnerAdapter` is the `OfflineTrainer` of a user's learner."""

    def __init__(
        self,
        learner_class: type[Learner],
        network: OfflineNetwork,
        settings: TrainingSettings,
        seed: int,
        device: torch.device,
    ) -> None:
        self._network = network.to(device)
        self._seed = seed
        self._device = device
        self._original_layers = _layers_of(network)
        self._untrained_actor = [parameter.detach().clone() for parameter in network.actor.parameters()]

        with _blaming_the_learner("fails to start"), self._seeded(0):
            self._learner = learner_class(network, settings).to(device)
        self._require_same_layers()
        self.is_greedy = bool(self._learner.is_greedy)
        # Each metric has its sum and its count since the last check.
        self._metric_totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def learn(self, batch: Batch, step: int, is_checked: bool) -> None:
        """Have the learner take one gradient step, and add its metrics to the totals."""
        for name, value in self.update(self._transitions(batch), step).items():
            if not math.isfinite(value):
                raise _not_finite(f"its {name}", step)
            total, count = self._metric_totals[name]
            self._metric_totals[name] = [total + value, count + 1]

    def update(self, transitions: Transitions, step: int) -> dict[str, float]:
        """Call the learner's `update`, and return its metrics as plain numbers."""
        with _blaming_the_learner(f"fails at step {step}"), self._seeded(step):
            metrics = self._learner.update(transitions)
        if not isinstance(metrics, Mapping) or "step" in metrics:
            problem = "update must return a dict of numbers, such as {'loss': loss}, with none called step"
            raise BadInput(f"{FIELD}: {problem}.", field=FIELD)

        numbers = {}
        for name, value in metrics.items():
            with _blaming_the_learner(f"returned a {name!r} that is not one number"):
                numbers[str(name)] = float(value.item() if isinstance(value, Tensor) else value)
        return numbers

    @torch.no_grad()
    def check(self, step: int, validation: EpisodeBuffer) -> CurvePoint:
        """Return the learner's mean metrics, and the share of held-out steps whose action it finds likeliest."""
        agreeing_steps = 0
        for batch in validation.in_order():
            logits = self._network.logits(*self._dense_tensors(batch.inputs))
            if not logits.isfinite().all():
                raise _not_finite("the network's output", step)
            likeliest_actions = logits.argmax(dim=1).cpu().numpy()
            agreeing_steps += int(np.count_nonzero(likeliest_actions == batch.actions))

        means = {name: total / count for name, (total, count) in self._metric_totals.items()}
        self._metric_totals.clear()
        return {**means, "validation_action_agreement": agreeing_steps / len(validation)}

    def should_stop(self, step: int) -> bool:
        """Never stop early, since only the learner knows what its loss means."""
        return False

    def weights_to_keep(self, step: int) -> KeptWeights:
        """Return the network's latest weights."""
        self._require_same_layers()
        return KeptWeights(step, {name: tensor.cpu().numpy() for name, tensor in self._network.state_dict().items()})

    def require_trained(self) -> None:
        """Refuse to publish the weights that the network started with, as if they had been learned."""
        if all(map(torch.equal, self._network.actor.parameters(), self._untrained_actor)):
            raise BadInput(
                f"{FIELD} never changed the logits of the network that it was given, which are the policy. "
                "Train that network, and not a copy of it.",
                field=FIELD,
            )

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the learner's whole state: numbered arrays, and under `outline` the JSON that refers to them."""
        arrays: dict[str, np.ndarray] = {}
        with _blaming_the_learner("has a state that can't be saved"):
            modules = outline_of(self._learner.state_dict(), arrays)
            # A helper may point back at the learner, which is being saved already.
            attributes = outline_of(attributes_of(self._learner), arrays, enclosing=(id(self._learner),))
        totals = outline_of(self._metric_totals, arrays)

        outline = json.dumps([modules, attributes, totals])
        return arrays | {"outline": np.frombuffer(outline.encode(), np.uint8)}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Put what `state_dict` gave into the learner, which has just been made."""
        modules, attributes, totals = json.loads(arrays["outline"].tobytes())
        self._metric_totals.update(restore(totals, None, arrays, None))
        with _blaming_the_learner("can't resume"):
            restore(modules, self._learner, arrays, self._device)

        for name, outline in attributes["items"]:
            with _blaming_the_learner(f"can't resume, unless __init__ makes all of its {name}"):
                current = getattr(self._learner, name, None)
                setattr(self._learner, name, restore(outline, current, arrays, self._device))

    def _require_same_layers(self) -> None:
        if _layers_of(self._network) != self._original_layers:
            raise BadInput(
                f"{FIELD} changed the layers of the network that it was given, so its checkpoint would not load as "
                "it was trained. Keep other layers in the learner, or set awr.width and awr.depth.",
                field=FIELD,
            )

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """Fix the global randomness of torch, NumPy and Python by the step, so that a resumed run draws the same."""
        torch_seed = int(key_for("own learner", self._seed, step)[0])
        # These get other numbers, since all three generators are Mersenne Twisters.
        numpy_seed, python_seed = key_for("own learner's other generators", self._seed, step).tolist()

        numpy_state = np.random.get_state()
        python_state = random.getstate()
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus):
            torch.manual_seed(torch_seed)
            np.random.seed(numpy_seed)
            random.seed(python_seed)
            try:
                yield
            finally:
                np.random.set_state(numpy_state)
                random.setstate(python_state)

    def _transitions(self, batch: Batch) -> Transitions:
        """Return a batch as a learner takes it: dense, on the device, and with what each step led to."""
        buffer, steps = batch.source
        outcomes = buffer.outcomes(steps)
        observations, labels = self._dense_tensors(batch.inputs)
        next_observations, next_labels = self._dense_tensors(outcomes.next_inputs)
        return Transitions(
            observations=observations,
            labels=labels,
            actions=self._tensor(batch.actions),
            rewards=self._tensor(outcomes.rewards),
            next_observations=next_observations,
            next_labels=next_labels,
            terminated=self._tensor(outcomes.terminated),
            truncated=self._tensor(outcomes.truncated),
            returns=self._tensor(batch.return_to_go),
            gamma=buffer.gamma,
        )

    def _dense_tensors(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """Return the (N, size) observations on the device, and the (N, width) labels if there are any."""
        observations = inputs.observations
        if isinstance(observations, SparseRows):
            observations = observations.dense(self._network.observation_size)
        labels = None if inputs.labels is None else self._tensor(inputs.labels)
        return self._tensor(observations), labels

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._device)


@contextmanager
def _blaming_the_learner(problem: str) -> Iterator[None]:
    """Turn any error in the block into one that names `awr.learner`, says the `problem`, and quotes the cause."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise BadInput(f"{FIELD} {problem} ({one_line(error)}). Fix it.", field=FIELD) from error


def _layers_of(network: OfflineNetwork) -> dict[str, Any]:
    """Return the shape of each weight, and the class of each layer, which is all that a checkpoint can hold."""
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    classes = {name: type(layer) for name, layer in network.named_modules()}
    return shapes | classes


def _not_finite(what: str, step: int) -> CraftlineError:
    return CraftlineError(
        f"{FIELD}: {what} is not finite at step {step}. Check its update, or lower awr.learning_rate.", field=FIELD
    )
