"""Manifests record the device that each framework computes on. Whoever chooses a device notes it here.

A *manifest* is the file that says how a stored result was made. A *framework* is JAX, torch or vLLM.
"""

import functools
import os
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from resources.errors import BadInput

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
        f"execution.device is cuda, or this job asked for a GPU, but {framework} finds none ({cause}). Install "
        "Craftline's `cuda` extra, or for a driver before 580 its `cuda12`. Or set execution.device to cpu.",
        field="execution.device",
    )
