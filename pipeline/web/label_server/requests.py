"""From a request's JSON to prompts. Whatever is wrong with it is `BadInput`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from ops.envs.environment import Environment
from ops.llm.labels.settings import LabellerSpec
from ops.llm.text.prompting import prompt_texts
from ops.llm.text.template import Template
from resources.errors import BadInput
from resources.models.labeller import Prompt
from resources.models.wire import MAX_IMAGE_SIDE, WirePrompt


@dataclass(frozen=True)
class RequestReader:
    env: Environment
    spec: LabellerSpec
    template: Template

    def from_observation(self, body: dict[str, Any]) -> Prompt:
        """`obs` is the frame if the labeller reads images, and otherwise the symbolic observation."""
        if self.spec.history:
            raise BadInput("This labeller reads earlier steps too. Send whole prompts to /get_hidden_states.")
        frame = _frame(_numbers(body, "obs")) if self.spec.reads_images else None
        observation = np.zeros(0)  # unread, if the labeller is shown only the frame
        if self.spec.inputs != "image":
            key = "symbolic_obs" if self.spec.reads_images else "obs"
            size = self.env.spec.observation_size
            if (observation := _numbers(body, key)).shape != (size,):
                raise BadInput(f"{key} has shape {observation.shape}, but must be a flat list of {size} numbers.")
        return Prompt(prompt_texts(self.env, self.template, self.spec, observation[None])[0], frame)

    def from_prompt(self, entry: Any) -> Prompt:
        try:
            prompt = WirePrompt.model_validate(entry).prompt()
        except ValidationError as error:
            [first, *_] = error.errors()
            raise BadInput(f"{'.'.join(map(str, ('prompts', *first['loc'])))}: {first['msg']}.") from None
        if (prompt.image is not None) != self.spec.reads_images:
            raise BadInput(f"Each prompt must {'' if self.spec.reads_images else 'not '}have an image.")
        if prompt.generation and not 0 < len(prompt.generation.tokens) <= self.spec.generate_tokens:
            raise BadInput(f"This labeller takes generations of at most {self.spec.generate_tokens} tokens.")
        return prompt


def _numbers(body: dict[str, Any], key: str) -> np.ndarray:
    if key not in body:
        raise BadInput(f'The request has no "{key}".')
    try:
        array = np.array(body[key])
    except ValueError:
        raise BadInput(f"{key} has rows of different lengths.") from None
    if array.dtype.kind not in "fiu" or not (np.abs(array) < 1e30).all():
        raise BadInput(f"{key} must hold only finite numbers.")
    return array.astype(np.float32)


def _frame(array: np.ndarray) -> np.ndarray:
    if array.ndim != 3 or array.shape[2] != 3 or not all(8 <= side <= MAX_IMAGE_SIDE for side in array.shape[:2]):
        raise BadInput(f"obs has shape {array.shape}, but must be H × W × 3, with sides of 8 to {MAX_IMAGE_SIDE}.")
    if array.min() < 0 or array.max() > 255.5:
        raise BadInput("obs must hold values from 0 to 1, or from 0 to 255.")
    return np.round(array * 255 if array.max() <= 1.001 else array).clip(0, 255).astype(np.uint8)
