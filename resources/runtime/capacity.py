"""The machine's cores, memory and GPUs are measured here, and shared out among worker processes."""

import os
from typing import NamedTuple, Self

import loky
import psutil

from resources.runtime.hardware import visible_gpus
from resources.runtime.memory_limits import memory_limit

WorkerVariables = dict[str, str]
"""`WorkerVariables` holds the environment variables that are set for one worker process."""

# On a larger machine each worker gets several cores, so that a few long steps still fill it.
_MAX_WORKERS_WITHOUT_GPUS = 8
# JAX with no GPU in sight would still start its CUDA plug-in, and fail.
_HIDING_GPUS = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class Machine(NamedTuple):
    """A `Machine` is what one computer can give to worker processes."""

    cores: int
    memory_bytes: int
    free_bytes: int  # of memory
    gpus: tuple[str, ...] = ()  # as `CUDA_VISIBLE_DEVICES` names them

    @classmethod
    def here(cls) -> Self:
        """Measure this machine, as far as an allocation or a container lets this process use it."""
        memory = psutil.virtual_memory()
        memory_bytes = min(memory.total, memory_limit() or memory.total)
        return cls(
            cores=loky.cpu_count(),
            memory_bytes=memory_bytes,
            free_bytes=min(memory_bytes, memory.available),
            gpus=visible_gpus(),
        )

    def room_for_workers(self, bytes_each: int, gpus_each: int) -> int:
        """Return how many workers fit, if each needs a core, this much memory and this many GPUs. One always does."""
        limit_by_gpus = _MAX_WORKERS_WITHOUT_GPUS
        if self.gpus and gpus_each:
            limit_by_gpus = len(self.gpus) // gpus_each
        limit_by_memory = self.memory_bytes // bytes_each
        return max(1, min(self.cores, limit_by_memory, limit_by_gpus))

    def worker_variables(self, workers: int, gpus_each: int) -> list[WorkerVariables]:
        """Return, for each worker, the variables that keep it to its share of the cores and GPUs."""
        threads = self._thread_variables(workers)
        return [threads | gpus for gpus in self.gpu_variables(workers, gpus_each)]

    def gpu_variables(self, workers: int, gpus_each: int) -> list[WorkerVariables]:
        """Return, for each worker, the variables that keep it to its GPUs. With 0 for each, it sees none."""
        if self.gpus and gpus_each == 0:
            return [dict(_HIDING_GPUS) for _ in range(workers)]
        if not self.gpus or workers == 1:
            return [{} for _ in range(workers)]

        # GPUs are dealt out in turn, so they are shared only if there are too few.
        shares = []
        for worker in range(workers):
            first = worker * gpus_each
            gpus = [self.gpus[number % len(self.gpus)] for number in range(first, first + gpus_each)]
            shares.append({"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpus))})
        return shares

    def _thread_variables(self, workers: int) -> WorkerVariables:
        users_threads = os.environ.get("OMP_NUM_THREADS")
        return {
            "OMP_NUM_THREADS": users_threads or str(max(1, self.cores // workers)),
            # A wide network's first weights depend on OpenBLAS's threads, so it keeps those of a serial run.
            "OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS") or users_threads or str(os.cpu_count()),
        }
