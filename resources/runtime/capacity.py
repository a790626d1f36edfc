"""The machine's cores, memory and GPUs are measured here, and shared out among worker processes."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import loky
import psutil

WorkerVariables = dict[str, str]
"""`WorkerVariables` holds the environment variables that are set for one worker process."""

# On a larger machine each worker gets several cores, so that a few long steps still fill it.
_MAX_WORKERS_WITHOUT_GPUS = 8
_CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Machine(NamedTuple):
    """A `Machine` is what one computer can give to worker processes."""

    cores: int
    memory_bytes: int
    free_bytes: int  # of memory
    gpus: tuple[str, ...] = ()  # as `CUDA_VISIBLE_DEVICES` names them

    @classmethod
    def here(cls, *, with_gpus: bool) -> Self:
        """Measure this machine, as far as an allocation or a container lets this process use it."""
        memory = psutil.virtual_memory()
        memory_bytes = memory.total
        with suppress(OSError, ValueError):  # there is no limit
            memory_bytes = min(memory_bytes, int(_CONTAINER_MEMORY_LIMIT.read_text()))
        return cls(
            cores=loky.cpu_count(),
            memory_bytes=memory_bytes,
            free_bytes=min(memory_bytes, memory.available),
            gpus=_visible_gpus() if with_gpus else (),
        )

    def room_for_workers(self, bytes_each: int, gpus_each: int) -> int:
        """Return how many workers fit, if each needs a core, this much memory and this many GPUs. One always does."""
        limit_by_gpus = len(self.gpus) // gpus_each if self.gpus else _MAX_WORKERS_WITHOUT_GPUS
        limit_by_memory = self.memory_bytes // bytes_each
        return max(1, min(self.cores, limit_by_memory, limit_by_gpus))

    def worker_variables(self, workers: int, gpus_each: int) -> list[WorkerVariables]:
        """Return, for each worker, the variables that keep it to its share of the cores and GPUs."""
        return [self._share(worker, workers, gpus_each) for worker in range(workers)]

    def _share(self, worker: int, workers: int, gpus_each: int) -> WorkerVariables:
        users_threads = os.environ.get("OMP_NUM_THREADS")
        environment = {
            "OMP_NUM_THREADS": users_threads or str(max(1, self.cores // workers)),
            # A wide network's first weights depend on OpenBLAS's threads, so it keeps those of a serial run.
            "OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS") or users_threads or str(os.cpu_count()),
        }
        if self.gpus and workers > 1:
            # GPUs are dealt out in turn, so they are shared only if there are too few.
            first = worker * gpus_each
            gpus = [self.gpus[number % len(self.gpus)] for number in range(first, first + gpus_each)]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(gpus))
        return environment


def _visible_gpus() -> tuple[str, ...]:
    """List the GPUs without asking torch or JAX, which would take seconds and some of a GPU's memory."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        names = visible_devices.replace(" ", "").split(",")
        return tuple(name for name in names if name not in ("", "-1"))

    if not shutil.which("nvidia-smi"):
        return ()
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return tuple(query.stdout.split()) if query.returncode == 0 else ()
