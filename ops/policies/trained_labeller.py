"""A `TrainedLabeller` makes labels as a checkpoint's were made in training, for observations of a user's choosing.

A *label* is the hidden state of a model, the *labeller*, after it reads a prompt about one observation. A policy that
was trained on labels needs one with each observation, and this class lets a user make them outside a run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.execution.settings import ExecutionSettings
from ops.llm.labels.identity import require_same_canaries
from ops.llm.labels.labelling import Labelling, load_labelling
from ops.llm.text.frames import as_pixels
from ops.llm.text.prompting import Past, prompt_texts
from ops.policies.card import PolicyCard
from resources.errors import BadInput
from resources.models.labeller import Prompt
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore


@dataclass(frozen=True)
class TrainedLabeller:
    """A `TrainedLabeller` has the game, the prompt template and the model that a checkpoint was trained with."""

    _env: Environment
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
        env = load_environment(card.env, locations, execution.device)
        store = ArtifactStore.holding(checkpoint)
        labelling = load_labelling(card.labeller, locations, execution, replies=store.replies if store else None)
        require_same_canaries(checkpoint, labelling, env)
        return cls(env, labelling)

    def prompt(self, observation: ArrayLike, past: Past | None = None, *, instruction: str = "") -> str:
        """Return the prompt that a policy in play gets for one observation, when it is asked for `instruction`.

        `past` is the episode's earlier observations, actions and rewards. Without it, this is an episode's start.
        """
        row = self._as_row(observation)
        spec = self._labelling.spec
        if not past:
            past = Past(observations=row[:0], actions=np.zeros(0, int), rewards=np.zeros(0))

        recent = Past(*(_last_entries(column, spec.history) for column in past))
        recent = recent._replace(observations=recent.observations.reshape(-1, row.shape[1]))
        return prompt_texts(self._env, self._labelling.template, spec, row, [recent], instructions=[instruction])[0]

    def written(self, prompt: str) -> str | None:
        """Return what the writer makes of a prompt, which the labeller then reads. Return None without a writer."""
        if self._labelling.writer is None:
            return None
        return self._labelling.texts_to_read([prompt])[0]

    def label(
        self,
        observation: ArrayLike,
        past: Past | None = None,
        frame: np.ndarray | None = None,
        *,
        instruction: str = "",
    ) -> np.ndarray:
        """Return one observation's raw (width,) label, as a policy takes it. `past` and `instruction` are as above.

        A model that reads images needs the game's `frame`, as bytes, unless the observation is itself a frame.
        """
        row = self._as_row(observation)
        spec = self._labelling.spec
        image = None
        if spec.reads_images:
            image = self._frame_in(row) if frame is None else frame

        sent_observation = row[0] if spec.sends_observations else None
        [text] = self._labelling.texts_to_read([self.prompt(observation, past, instruction=instruction)])
        return self._labelling.vectors([Prompt(text, image, observation=sent_observation)])[0]

    def label_texts(self, prompts: Sequence[str]) -> np.ndarray:
        """Return the raw (prompts, width) labels of any texts, which the labeller reads as they are."""
        if isinstance(prompts, str) or self._labelling.spec.reads_images:
            raise BadInput("Give a list of prompts, to a labeller that reads text alone.", field="prompts")
        return self._labelling.vectors([Prompt(text) for text in prompts])

    def _as_row(self, observation: ArrayLike) -> np.ndarray:
        """Return one observation as (1, size) float32. A frame that comes as bytes is scaled to run from 0 to 1."""
        values = np.asarray(observation)
        size = self._env.spec.observation_size
        if values.size != size:
            raise BadInput(
                f"The observation has shape {values.shape}, but this game's has {size} values. Give one at a time.",
                field="observation",
            )

        row = values.reshape(1, size).astype(np.float32)
        if values.dtype == np.uint8 and self._env.spec.codec.frame_shape:
            return row / 255
        return row

    def _frame_in(self, row: np.ndarray) -> np.ndarray:
        """Return an observation as the bytes of a frame, and refuse one from a game whose observations aren't."""
        frame_shape = self._env.spec.codec.frame_shape
        if not frame_shape:
            problem = f"{self._labelling.spec.name} reads frames. Give a state of a stored episode, or its frame."
            raise BadInput(problem, field="frame")
        return as_pixels(row.reshape(frame_shape))


def _last_entries(values: np.ndarray, count: int) -> np.ndarray:
    """Return the last `count` entries, or all if there are fewer. A count of 0 gives none."""
    return np.asarray(values)[max(len(values) - count, 0) :]
