"""What this machine can give to worker processes: its cores, memory and GPUs."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import loky
import psutil

Environment = dict[str, str]

MOST_ON_CPUS = 8  # on a larger machine each gets several cores, so that a few long steps still fill it
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Machine(NamedTuple):
    cores: int
    memory_bytes: int
    free_bytes: int
    gpus: tuple[str, ...] = ()  # as `CUDA_VISIBLE_DEVICES` names them

    @classmethod
    def here(cls, *, with_gpus: bool) -> Self:
        """As far as an allocation or a container lets this process use it."""
        memory = psutil.virtual_memory()
        limit = memory.total
        with suppress(OSError, ValueError):  # there is none
            limit = min(limit, int(_CONTAINER_LIMIT.read_text()))
        return cls(loky.cpu_count(), limit, min(limit, memory.available), _gpus() if with_gpus else ())

    def room_for_workers(self, bytes_each: int, gpus_each: int) -> int:
        by_gpus = len(self.gpus) // gpus_each if self.gpus else MOST_ON_CPUS
        return max(1, min(self.cores, self.memory_bytes // bytes_each, by_gpus))

    def shares(self, workers: int, gpus_each: int) -> list[Environment]:
        """The variables that keep each worker to its own. GPUs are shared only if there are too few."""
        # A wide network's first weights depend on OpenBLAS's threads, so it keeps those of a serial run.
        blas = next(filter(None, map(os.environ.get, ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"))), os.cpu_count())
        shares = []
        for number in range(workers):
            share = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, self.cores // workers))}
            share["OPENBLAS_NUM_THREADS"] = str(blas)
            if self.gpus and workers > 1:
                own = (self.gpus[(number * gpus_each + offset) % len(self.gpus)] for offset in range(gpus_each))
                share["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(own))
            shares.append(share)
        return shares


def _gpus() -> tuple[str, ...]:
    """Asking torch or JAX would take seconds, and some of a GPU's memory."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(name for name in named.replace(" ", "").split(",") if name not in ("", "-1"))
    if not shutil.which("nvidia-smi"):
        return ()
    listed = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return () if listed.returncode else tuple(listed.stdout.split())
