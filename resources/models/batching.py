"""Prompts go to a torch model in batches, which shrink when memory runs out."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import TypeVar

import torch

from resources.errors import CraftlineError

log = logging.getLogger(__name__)

BATCHES_TO_FIND_EQUAL_LENGTHS = 32
"""A model that can't pad batches only prompts of equal length, so it asks for this many batches' worth at a time.

Among fewer prompts, most would share their length with no other.
"""

Item = TypeVar("Item")
Result = TypeVar("Result")


class ShrinkingBatches:
    """`ShrinkingBatches` splits work into batches, and halves their size for good whenever memory runs out.

    `section` is the part of the experiment file that an error tells the user to change.
    """

    def __init__(self, size: int, section: str = "labeller") -> None:
        self.size = size
        self._section = section

    def map(self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
        """Call `work` on the items a batch at a time, and return a result for each item, in order."""
        results: list[Result] = []
        while len(results) < len(items):
            batch = items[len(results) : len(results) + self.size]
            try:
                results += work(batch)
                continue
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            self._shrink(len(batch))  # only out here has the traceback let go of the batch's tensors
        return results

    def _shrink(self, failed_size: int) -> None:
        torch.cuda.empty_cache()
        if failed_size == 1:
            raise CraftlineError(
                "The model ran out of memory on a single prompt. "
                f"Set {self._section}.dtype to bfloat16, or choose a shorter template or a smaller model.",
                field=f"{self._section}.model",
            )
        self.size = failed_size // 2
        log.warning("Out of memory; going on with %d prompts in a batch.", self.size)


def group_by_length(rows: Sequence[Sized]) -> Iterable[list[int]]:
    """Return the rows' indices in groups of one length, which need no padding."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[len(row)].append(index)
    return groups.values()


def _is_out_of_memory(error: Exception) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
