"""The `lexical` back end gives a prompt a code that keeps what it says, and knows nothing of what it means.

A *labeller* turns each prompt into a vector, its *label*. This one uses no model, so it is a *control*: it shows how
much a policy gains from the prompt's content alone, without a language model's knowledge.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Sequence

import numpy as np

from resources.models.labeller import LabellerConfig, Labels, Prompt

_WORD = re.compile(r"\w+|[^\w\s]| {2,}")  # signs and gaps count, since they may be all that differs on a map
_COLUMNS_PER_PIXEL = 4  # each channel of each pixel adds to so many of the label's columns


class LexicalLabeller:
    """A `LexicalLabeller` sums a fixed random vector for each word and pair of words, and a projection of the frame.

    One column for each word would make words collide in a narrow label, and so weaken the control.
    """

    def __init__(self, config: LabellerConfig) -> None:
        self._width = config.width

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return the code of each prompt's text and image."""
        vectors = np.stack([self._encode_text(prompt.text) for prompt in prompts])
        for vector, prompt in zip(vectors, prompts, strict=True):
            if prompt.image is not None:
                vector += self._encode_frame(prompt.image)
        return Labels(vectors / 256)

    def _encode_text(self, text: str) -> np.ndarray:
        """Return the (width,) sum of the vectors of a text's words and pairs of words.

        N words make 2N - 1 terms, whose entries are all odd. So no sum is zero, which would mark a failed label.
        """
        words = _WORD.findall(text)
        single_words = [word.casefold() for word in words]
        word_pairs = [" ".join(pair) for pair in itertools.pairwise(words)]

        total = np.zeros(self._width, np.int32)
        for term in single_words + word_pairs:
            total += _term_vector(term, self._width)
        return total.astype(float)

    def _encode_frame(self, frame: np.ndarray) -> np.ndarray:
        """Project an (H, W, 3) uint8 frame onto (width,) numbers."""
        columns, weights = _sparse_projection(frame.size, self._width)
        contributions = weights / 255 * frame.repeat(_COLUMNS_PER_PIXEL)
        return np.bincount(columns, contributions, minlength=self._width)


@functools.lru_cache(maxsize=16_384)
def _term_vector(term: str, width: int) -> np.ndarray:
    return _random_odd_numbers(term.encode(), width)


@functools.cache
def _sparse_projection(frame_size: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the column and the weight of each contribution. A dense matrix would be larger than a small model."""
    count = frame_size * _COLUMNS_PER_PIXEL
    columns = np.frombuffer(hashlib.shake_128(b"columns").digest(4 * count), "<u4") % width
    return columns, _random_odd_numbers(b"weights", count)


def _random_odd_numbers(seed: bytes, count: int) -> np.ndarray:
    """Draw odd numbers from -255 to 255 from a hash. Unlike a generator's, they can't change with NumPy's version."""
    random_bytes = np.frombuffer(hashlib.shake_128(seed).digest(count), np.uint8)
    return 2 * random_bytes.astype(np.int16) - 255
