"""Calling a user's own back end: it gets prompts that it may change, and its answers are checked for their types."""

import operator
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from resources.errors import CraftlineError, one_line
from resources.models.labeller import Generation, Labels, Prompt

FIELD = "labeller.backend"


class UsersBackend:
    def __init__(self, backend: Any, location: str) -> None:
        self._backend = backend
        self._location = location
        if not callable(getattr(backend, "label", None)):
            raise self._refusal(f"made {reprlib.repr(backend)}, which has no method label(prompts)")

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        labels = self._call("label", prompts)
        if not isinstance(labels, Labels):
            raise self._refusal(
                f"returned {type(labels).__name__} from label. Return {Labels.__module__}.Labels(vectors)"
            )
        return Labels(
            self._numbers(labels.vectors),
            {layer: self._numbers(vectors) for layer, vectors in labels.extra_layers.items()},
            None if labels.generations is None else self._generations(labels.generations),
        )

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        return self._generations(self._call("generate", prompts))

    def _call(self, method: str, prompts: Sequence[Prompt]) -> Any:
        copies = [
            replace(prompt, image=_copy(prompt.image), observation=_copy(prompt.observation)) for prompt in prompts
        ]
        try:
            return getattr(self._backend, method)(copies)
        except SystemExit as error:
            raise self._refusal(f"tried to end the process ({one_line(error)}). Raise an error instead") from error

    def _numbers(self, vectors: Any) -> np.ndarray:
        """Convert to float32 only what keeps its meaning. NumPy would drop a mask, or an imaginary part."""
        advice = "Give a NumPy array of real numbers, with a row for each prompt"
        if np.ma.is_masked(vectors):
            raise self._refusal(f"gave vectors with masked values. {advice}")
        try:
            array = np.asarray(vectors)
            if array.dtype.kind == "c":
                raise self._refusal(f"gave complex vectors. {advice}")
            with np.errstate(over="ignore"):  # the infinity is refused later
                return array.astype(np.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refusal(f"gave vectors that can't be read ({one_line(error)}). {advice}") from error

    def _generations(self, generations: Any) -> list[Generation]:
        """Give tokens as plain integers, which a tokenizer's often aren't."""
        advice = f"Give a list of {Generation.__module__}.Generation(text, tokens), with a string and whole numbers"
        try:
            plain = [Generation(given.text, tuple(map(operator.index, given.tokens))) for given in generations]
        except (AttributeError, TypeError) as error:
            raise self._refusal(f"generated {reprlib.repr(generations)}. {advice}") from error
        if not all(isinstance(generation.text, str) for generation in plain):
            raise self._refusal(f"generated a text that is no string. {advice}")
        return plain

    def _refusal(self, problem: str) -> CraftlineError:
        return CraftlineError(f"{FIELD} ({self._location}) {problem}.", field=FIELD)


def _copy(array: np.ndarray | None) -> np.ndarray | None:
    return None if array is None else array.copy()
