"""The machine's devices are named here. Whoever chooses one for a framework notes it, and manifests record it.

A *manifest* is the file that says how a stored result was made. A *framework* is JAX, torch or vLLM.
"""

import functools
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from resources.errors import BadInput

_HOW_TO_GET_A_GPU = {
    "JAX": "Install Craftline's `cuda` extra, or for a driver before 580 its `cuda12`.",
    "torch": "Install a CUDA build of torch that suits the driver. Before 580, that goes with the `cuda12` extra.",
}

_name_getters: dict[str, Callable[[], str]] = {}  # by framework


def note_device(framework: str, get_name: Callable[[], str]) -> None:
    """Note that a framework has chosen its device. `get_name` is called later, since asking starts the device."""
    _name_getters[framework] = get_name


def devices_in_use() -> dict[str, str]:
    """Return the name of the device of each framework that this process has set up."""
    return {framework: get_name() for framework, get_name in sorted(_name_getters.items())}


@functools.cache
def processor_name() -> str:
    """Return the processor's model with the machine's number of cores, as in "AMD EPYC 7B13, 16 logical cores"."""
    model = platform.processor() or platform.machine()
    with suppress(OSError):  # only Linux has the file
        match = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        if match:
            model = match[1]
    return f"{' '.join(model.split())}, {os.cpu_count()} logical cores"


def no_gpu_error(framework: str, cause: str) -> BadInput:
    """Make the error for a GPU that was asked for, and that `framework` can't find."""
    return BadInput(
        f"execution.device is cuda, or this job asked for a GPU, but {framework} finds none ({cause}). "
        f"{_HOW_TO_GET_A_GPU[framework]} Or set execution.device to cpu.",
        field="execution.device",
    )


def unused_gpu_error(framework: str, work: str) -> BadInput:
    """Make the error for long `work` that would fall to the CPU, since `framework` can't use the machine's GPU."""
    return BadInput(
        f"This machine has a GPU that {framework} can't use, so {work} would run on the CPU. "
        f"{_HOW_TO_GET_A_GPU[framework]} Or, if the CPU is what you want, set execution.device to cpu.",
        field="execution.device",
    )


def visible_gpus() -> tuple[str, ...]:
    """List the GPUs without asking torch or JAX, which would take seconds and some of a GPU's memory."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        names = visible_devices.replace(" ", "").split(",")
        return tuple(name for name in names if name not in ("", "-1", "NoDevFiles"))  # the last is an old SLURM's

    if not shutil.which("nvidia-smi"):
        return ()
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return tuple(query.stdout.split()) if query.returncode == 0 else ()
