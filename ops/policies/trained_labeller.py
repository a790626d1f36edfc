"""A `TrainedLabeller` makes labels as a checkpoint's were made in training, for observations of a user's choosing.

A *label* is the hidden state of a model, the *labeller*, after it reads a prompt about one observation. A policy that
was trained on labels needs one with each observation, and this class lets a user make them outside a run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ops.envs.from_gymnasium import shrink_frame
from ops.envs.loading import LoadedEnvironment, load_environment
from ops.execution.settings import ExecutionSettings
from ops.llm.labels.identity import require_same_canaries
from ops.llm.labels.labelling import Labelling, load_labelling
from ops.llm.text.frames import as_pixels
from ops.llm.text.prompting import Past, prompt_texts
from ops.policies.card import PolicyCard
from ops.policies.observations import ObservationReader
from resources.errors import BadInput
from resources.models.labeller import Prompt
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore

_NO_PAST = Past(np.zeros(0), np.zeros(0, int), np.zeros(0))


@dataclass(frozen=True)
class TrainedLabeller:
    """A `TrainedLabeller` has the game, the prompt template and the model that a checkpoint was trained with."""

    _env: LoadedEnvironment
    _labelling: Labelling

    @classmethod
    def of(cls, checkpoint: Artifact, execution: ExecutionSettings) -> Self:
        """Load a checkpoint's labeller, and refuse it if it has changed since training.

        The checkpoint keeps a few examples, its canaries, which must still get the same prompts and vectors.
        """
        card = PolicyCard.read(checkpoint)
        if not (card.labeller and card.env):
            problem = f"{checkpoint.manifest.name} records no labeller. Give a checkpoint of an arm such as real."
            raise BadInput(problem, file=checkpoint.path)

        locations = checkpoint.manifest.locations
        env = load_environment(card.env, locations)  # the device is the model's, and the user's JAX is left alone
        store = ArtifactStore.holding(checkpoint)
        labelling = load_labelling(card.labeller, locations, execution, replies=store.replies if store else None)
        require_same_canaries(checkpoint, labelling, env)
        return cls(env, labelling)

    def prompt(self, observation: Any, past: Past | Sequence[Past] | None = None, *, instruction: str = "") -> Any:
        """Return the prompt that a policy in play gets for an observation, when it is asked for `instruction`.

        `past` is the episode's earlier observations, actions and rewards. Without it, this is an episode's start.
        Observations are as a policy takes them. A batch gets a list of prompts, and takes a list of pasts.
        """
        rows, leading_shape = self._reader.read(observation, "observations")
        prompts = self._prompts(rows, past, instruction)
        return np.array(prompts, object).reshape(leading_shape).tolist()

    def written(self, prompt: str) -> str | None:
        """Return what the writer makes of a prompt, which the labeller then reads. Return None without a writer."""
        if self._labelling.writer is None:
            return None
        return self._labelling.texts_to_read([prompt])[0]

    def label(
        self,
        observation: Any,
        past: Past | Sequence[Past] | None = None,
        frame: ArrayLike | None = None,
        *,
        instruction: str = "",
    ) -> np.ndarray:
        """Return an observation's raw (width,) label, or a batch's (..., width), as a policy takes them.

        `past` and `instruction` are as for `prompt`. A model that reads images needs the game's `frame` for each, as
        bytes, unless the observation is itself a frame.
        """
        rows, leading_shape = self._reader.read(observation, "observations")
        spec = self._labelling.spec
        absent = [None] * len(rows)
        images = self._images(rows, frame) if spec.reads_images else absent
        sent_observations = rows if spec.sends_observations else absent

        texts = self._labelling.texts_to_read(self._prompts(rows, past, instruction))
        prompts = [
            Prompt(text, image, observation=sent)
            for text, image, sent in zip(texts, images, sent_observations, strict=True)
        ]
        return self._labelling.vectors(prompts).reshape(*leading_shape, -1)

    def label_texts(self, prompts: Sequence[str]) -> np.ndarray:
        """Return the raw (prompts, width) labels of any texts, which the labeller reads as they are."""
        if isinstance(prompts, str) or self._labelling.spec.reads_images:
            raise BadInput("Give a list of prompts, to a labeller that reads text alone.", field="prompts")
        return self._labelling.vectors([Prompt(text) for text in prompts])

    @cached_property
    def _reader(self) -> ObservationReader:
        spec = self._env.spec
        flattener = self._env.flattener
        flatten_batch = flattener.flatten_batch if flattener else None
        return ObservationReader(spec.observation_size, spec.frame_shape, lambda: flatten_batch)

    def _prompts(self, rows: np.ndarray, past: Past | Sequence[Past] | None, instruction: str) -> list[str]:
        if not len(rows):
            raise BadInput("The batch is empty. Give at least one observation.", field="observations")
        pasts: Sequence[Past] = [_NO_PAST] * len(rows)
        if past:
            pasts = [past] if isinstance(past, Past) else past
        if len(pasts) != len(rows) or not all(isinstance(entry, Past) for entry in pasts):
            raise BadInput(f"Give one Past for each observation, of which there are {len(rows)}.", field="past")

        recent_pasts = [self._recent_part_of(entry) for entry in pasts]
        labelling = self._labelling
        instructions = [instruction] * len(rows)
        return prompt_texts(
            self._env, labelling.template, labelling.spec, rows, recent_pasts, instructions=instructions
        )

    def _recent_part_of(self, past: Past) -> Past:
        """Return as many of the last steps as a prompt shows, with their observations as rows."""
        count = self._labelling.spec.history
        actions = np.asarray(_last_entries(past.actions, count))
        rewards = np.asarray(_last_entries(past.rewards, count))
        rows = np.zeros((0, self._env.spec.observation_size), np.float32)
        if len(actions):
            rows, _ = self._reader.read(_last_entries(past.observations, count), "past observations")
        if not len(rows) == len(actions) == len(rewards):
            raise BadInput("A Past needs an observation, an action and a reward for each earlier step.", field="past")
        return Past(rows, actions, rewards)

    def _images(self, rows: np.ndarray, frames: ArrayLike | None) -> list[np.ndarray]:
        """Return each row's (H, W, 3) uint8 image: the frame that was given, or else the observation if it is one."""
        if frames is None:
            frame_shape = self._env.spec.frame_shape
            if not frame_shape:
                problem = f"{self._labelling.spec.name} reads frames. Give the game's, as in frame=env.render()."
                raise BadInput(problem, field="frame")
            return list(as_pixels(rows.reshape(-1, *frame_shape)))

        array = np.asarray(frames)
        is_bytes = array.dtype == np.uint8 and array.ndim >= 3 and array.shape[-1] == 3
        if not is_bytes or math.prod(array.shape[:-3]) != len(rows):
            problem = f"frame is {array.dtype} of shape {array.shape}. Give (H, W, 3) uint8 for each observation."
            raise BadInput(problem, field="frame")
        images = list(array.reshape(-1, *array.shape[-3:]))
        if self._env.gymnasium_game:  # whose drawings were shrunk in training
            return [shrink_frame(image) for image in images]
        return images


def _last_entries(values: Any, count: int) -> Any:
    """Return the last `count` entries, or all if there are fewer. A count of 0 gives none."""
    if not isinstance(values, np.ndarray):
        values = list(values)  # a deque can't be sliced, and a tuple could pass for one observation
    return values[max(len(values) - count, 0) :]
