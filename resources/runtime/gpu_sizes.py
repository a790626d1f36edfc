"""The memory of this machine's GPUs is asked of the driver here, without starting torch or JAX."""

import shutil
import subprocess

from resources.errors import CraftlineError
from resources.runtime.hardware import visible_gpus

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
_MEBIBYTE = 2**20


def smallest_gpu_bytes() -> int | None:
    """Return the memory of the smallest GPU that this process may use, or None if the driver sizes none of them."""
    visible = visible_gpus()
    if not visible or not shutil.which("nvidia-smi"):
        return None
    query = subprocess.run(_QUERY, capture_output=True, text=True)
    if query.returncode:
        cause = " ".join((query.stderr or query.stdout).split())
        raise CraftlineError(f"nvidia-smi failed ({cause}). Check the NVIDIA driver.")

    sizes = []
    for line in query.stdout.splitlines():
        index, uuid, mebibytes = (cell.strip() for cell in line.split(","))
        is_visible = any(name == index or uuid.startswith(name) for name in visible)
        if is_visible and mebibytes.isdigit():  # a GPU that shares the host's memory says "[N/A]"
            sizes.append(int(mebibytes) * _MEBIBYTE)
    return min(sizes, default=None)
