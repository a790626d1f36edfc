"""Merging concurrent requests into batches for one model."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ops.llm.labels.labelling import Label
from resources.models.labeller import Prompt

LINGER_SECONDS = 0.003  # requests that were sent together arrive about this far apart


class QueueFull(Exception):
    pass


class _Request(NamedTuple):
    prompts: Sequence[Prompt]
    reply: Future[list[Label]]


class Batcher:
    """`submit` from any thread. One thread calls `run`, and only it touches the model."""

    def __init__(self, batch_size: int, capacity: int) -> None:
        self._batch_size, self.capacity = batch_size, capacity
        self._waiting: deque[_Request] = deque()
        self._arrival = threading.Condition()

    def submit(self, prompts: Sequence[Prompt]) -> Future[list[Label]]:
        request = _Request(prompts, Future())
        with self._arrival:
            if self._prompts_waiting() + len(prompts) > self.capacity:
                raise QueueFull
            self._waiting.append(request)
            self._arrival.notify()
        return request.reply

    def run(self, label: Callable[[Sequence[Prompt]], list[Label]], keep_going: Callable[[], bool]) -> None:
        while keep_going():
            if batch := self._take():
                self._answer(label, batch)

    def _prompts_waiting(self) -> int:
        return sum(len(request.prompts) for request in self._waiting)

    def _take(self) -> list[_Request]:
        with self._arrival:
            if not self._arrival.wait_for(lambda: self._waiting, timeout=0.2):
                return []
            deadline = time.monotonic() + self._batch_size * LINGER_SECONDS
            while self._prompts_waiting() < self._batch_size and time.monotonic() < deadline:
                if not self._arrival.wait(LINGER_SECONDS):
                    break
            batch, size = [], 0
            while self._waiting and size < self._batch_size:
                request = self._waiting.popleft()
                if request.reply.set_running_or_notify_cancel():
                    batch.append(request)
                    size += len(request.prompts)
            return batch

    def _answer(self, label: Callable[[Sequence[Prompt]], list[Label]], batch: list[_Request]) -> None:
        try:
            labels = iter(label([prompt for request in batch for prompt in request.prompts]))
        except Exception as error:  # noqa: BLE001 - it becomes the request's reply
            if len(batch) == 1:
                batch[0].reply.set_exception(error)
                return
            for request in batch:  # so that one client's bad prompt doesn't fail the others
                self._answer(label, [request])
        else:
            for request in batch:
                request.reply.set_result([next(labels) for _ in request.prompts])
