"""The `lexical` back end: a code for a prompt that keeps what it says, and knows nothing of what it means."""

import functools
import hashlib
import itertools
import re
from collections.abc import Sequence

import numpy as np

from resources.models.labeller import LabellerConfig, Labels, Prompt

_WORD = re.compile(r"\w+|[^\w\s]| {2,}")  # signs and gaps count, since they may be all that differs on a map
COLUMNS_PER_PIXEL = 4


class LexicalLabeller:
    """The sum of a fixed random vector for each word and each pair of words, and a random projection of the frame.

    One column for each word would make words collide in a narrow label, and so weaken the control.
    """

    def __init__(self, config: LabellerConfig) -> None:
        self._width = config.width

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        vectors = np.stack([self._of_text(prompt.text) for prompt in prompts])
        for vector, prompt in zip(vectors, prompts, strict=True):
            if prompt.image is not None:
                vector += self._of_frame(prompt.image)
        return Labels(vectors / 256)

    def _of_text(self, text: str) -> np.ndarray:
        """An odd number of odd numbers, so never the zero that marks a failure."""
        words = _WORD.findall(text)
        total = np.zeros(self._width, np.int32)
        for term in (*map(str.casefold, words), *map(" ".join, itertools.pairwise(words))):
            total += _code(term, self._width)
        return total.astype(float)

    def _of_frame(self, frame: np.ndarray) -> np.ndarray:
        columns, weights = _projection(frame.size, self._width)
        return np.bincount(columns, weights / 255 * frame.repeat(COLUMNS_PER_PIXEL), self._width)


@functools.lru_cache(maxsize=16_384)
def _code(term: str, width: int) -> np.ndarray:
    return _odd_numbers(hashlib.shake_128(term.encode()).digest(width))


@functools.cache
def _projection(size: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Sparse, since a dense one would be larger than a small model."""
    count = size * COLUMNS_PER_PIXEL
    columns = np.frombuffer(hashlib.shake_128(b"columns").digest(4 * count), "<u4") % width
    return columns, _odd_numbers(hashlib.shake_128(b"weights").digest(count))


def _odd_numbers(code: bytes) -> np.ndarray:
    """From -255 to 255. Unlike a generator's, a hash's numbers can't change with NumPy's version."""
    return 2 * np.frombuffer(code, np.uint8).astype(np.int16) - 255
