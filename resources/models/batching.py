"""Batches that shrink when memory runs out."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import TypeVar

import torch

from resources.errors import CraftlineError

log = logging.getLogger(__name__)

TO_FIND_EQUAL_LENGTHS = 32
"""Batches of prompts at once. Among fewer, most would have a length to themselves."""

Item = TypeVar("Item")
Result = TypeVar("Result")


class ShrinkingBatches:
    def __init__(self, size: int, section: str = "labeller") -> None:
        self.size, self._section = size, section

    def map(self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
        """`work` on all the items, a batch at a time. A size that ran out of memory is not tried again."""
        results: list[Result] = []
        while batch := items[len(results) : len(results) + self.size]:
            try:
                results += work(batch)
                continue
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            # Only out here has the traceback let go of the batch's tensors.
            torch.cuda.empty_cache()
            if len(batch) == 1:
                raise CraftlineError(
                    "The model ran out of memory on a single prompt. "
                    f"Set {self._section}.dtype to bfloat16, or choose a shorter template or a smaller model.",
                    field=f"{self._section}.model",
                )
            self.size = len(batch) // 2
            log.warning("Out of memory; going on with %d prompts in a batch.", self.size)
        return results


def of_equal_lengths(rows: Sequence[Sized]) -> Iterable[list[int]]:
    """Their numbers, in groups that need no padding."""
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        groups[len(row)].append(number)
    return groups.values()


def _is_out_of_memory(error: Exception) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
