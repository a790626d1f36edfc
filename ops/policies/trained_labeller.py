"""The labeller that a checkpoint was trained with, for observations of one's own choosing."""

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


@dataclass(frozen=True)
class TrainedLabeller:
    _env: Environment
    _labelling: Labelling

    @classmethod
    def of(cls, checkpoint: Artifact, execution: ExecutionSettings) -> Self:
        """It is refused unless it still gives the checkpoint's canaries their prompts and vectors."""
        card, locations = PolicyCard.read(checkpoint), checkpoint.manifest.locations
        if not (card.labeller and card.env):
            problem = f"{checkpoint.manifest.name} records no labeller. Give a checkpoint of an arm such as real."
            raise BadInput(problem, file=checkpoint.path)
        env = load_environment(card.env, locations, execution.device)
        require_same_canaries(checkpoint, labelling := load_labelling(card.labeller, locations, execution), env)
        return cls(env, labelling)

    def prompt(self, observation: ArrayLike, past: Past | None = None) -> str:
        """`past` is the episode's earlier observations, actions and rewards. Without it, this is an episode's start."""
        rows, spec = self._as_row(observation), self._labelling.spec
        earlier = past or Past(rows[:0], np.zeros(0, int), np.zeros(0))
        recent = Past(*(np.asarray(part)[max(len(part) - spec.history, 0) :] for part in earlier))
        recent = recent._replace(observations=recent.observations.reshape(-1, rows.shape[1]))
        return prompt_texts(self._env, self._labelling.template, spec, rows, [recent])[0]

    def label(self, observation: ArrayLike, past: Past | None = None, frame: np.ndarray | None = None) -> np.ndarray:
        """(width,), raw, as a policy takes it. A model that reads images needs the game's `frame`, as bytes."""
        rows, spec = self._as_row(observation), self._labelling.spec
        if spec.reads_images and frame is None:
            if not (shape := self._env.spec.codec.frame_shape):
                raise BadInput(
                    f"{spec.name} reads frames. Give a state of a stored episode, or its frame.", field="frame"
                )
            frame = as_pixels(rows.reshape(shape))
        seen = rows[0] if spec.sends_observations else None
        prompt = Prompt(self.prompt(observation, past), frame if spec.reads_images else None, observation=seen)
        return self._labelling.vectors([prompt])[0]

    def label_texts(self, prompts: Sequence[str]) -> np.ndarray:
        """(prompts, width), for prompts of one's own."""
        if isinstance(prompts, str) or self._labelling.spec.reads_images:
            raise BadInput("Give a list of prompts, to a labeller that reads text alone.", field="prompts")
        return self._labelling.vectors(list(map(Prompt, prompts)))

    def _as_row(self, observation: ArrayLike) -> np.ndarray:
        row, size = np.asarray(observation), self._env.spec.observation_size
        if row.size != size:
            problem = f"The observation has shape {row.shape}, but this game's has {size} values. Give one at a time."
            raise BadInput(problem, field="observation")
        is_bytes = row.dtype == np.uint8 and self._env.spec.codec.frame_shape
        return row.reshape(1, size).astype(np.float32) / (255 if is_bytes else 1)
