"""The flags of JAX's compiler, XLA, and JAX's environment variables are all set here.

Both are read once, as JAX starts. So this module must not import JAX, and `resources/__init__.py` uses it before
anything else can.
"""

import functools
import logging
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from resources.errors import one_line
from resources.files import cache_folder, read_record, sha256_of_json, write_record

log = logging.getLogger(__name__)

CPU_FLAGS = {
    # On a CPU, each of the game's random numbers is a tiny loop, and scheduling those took longer than the game itself.
    # This compiles each as one kernel. It changes no result.
    "xla_backend_extra_options": "xla_cpu_small_while_loop_byte_threshold=65536",
    # This spares copies of the game's map. It changes no result.
    "xla_cpu_copy_insertion_use_region_analysis": "true",
    # The default convolutions use one core. This leaves them to Eigen, which uses all.
    "xla_cpu_experimental_ynn_fusion_type": "-individual_convolution",
}

# Variables with these words say where JAX runs, where it keeps compiled code, and what it logs.
_HARMLESS_VARIABLE = re.compile(r"PLATFORM|DEVICE|CUDA|PJRT|COORDINATOR|CACHE|LOG|TRACEBACK|DUMP|COLOR")
_FAST_MATH_FLAG = re.compile(r"--xla_(cpu|gpu)_enable_fast_\w+(=\S*)?")

_TRIAL_PROGRAM = "import jax; jax.jit(lambda x: x + 1)(1).block_until_ready()"
_TRIAL_TIMEOUT_SECONDS = 300  # importing JAX from a busy network disk can take minutes


class _TrialFailed(Exception):
    """The trial process failed for a reason other than its flags, so it says nothing about them."""


def settle_jax_variables() -> None:
    """Remove the variables and flags that could change a result, for this process and those that it starts.

    Stored results are reused by a hash of their settings, which leaves out the environment. So nothing in that may
    change what is computed.
    """
    for name in list(os.environ):
        if name.startswith("JAX_") and not _HARMLESS_VARIABLE.search(name):
            del os.environ[name]
    if "XLA_FLAGS" in os.environ:
        os.environ["XLA_FLAGS"] = _FAST_MATH_FLAG.sub("", os.environ["XLA_FLAGS"])

    # JAX would take three quarters of a GPU that it shares with torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def add_cpu_flags(jaxlib_version: str) -> None:
    """Add to `XLA_FLAGS` each of `CPU_FLAGS` that the installed jaxlib accepts, unless it is set already."""
    existing_flags = os.environ.get("XLA_FLAGS", "")
    flags = {name: f"--{name}={value}" for name, value in CPU_FLAGS.items()}
    unset_flags = [flag for name, flag in flags.items() if name not in existing_flags]
    if not unset_flags:
        return

    accepted_flags = _accepted_flags(jaxlib_version, tuple(flags.values()))
    added_flags = [flag for flag in unset_flags if flag in accepted_flags]
    os.environ["XLA_FLAGS"] = " ".join([existing_flags, *added_flags]).strip()


@functools.cache
def _accepted_flags(jaxlib_version: str, flags: tuple[str, ...]) -> list[str]:
    """Return those of `flags` that jaxlib accepts, from the cache folder or else by trying them.

    XLA ends the process on a flag or a value that it doesn't know, and has no public list of them. So they are tried in
    a child process, which takes a second or two, once for each version of jaxlib.
    """
    answer_file = cache_folder() / "xla-flags" / f"{sha256_of_json([jaxlib_version, flags])[:32]}.json"
    with suppress(OSError, ValueError):  # it is missing or damaged
        return read_record(answer_file)["accepted"]

    try:
        accepted_flags = _try_flags(flags)
    except _TrialFailed as failure:
        log.warning("XLA's flags could not be tried (%s), so JAX runs without them, and more slowly.", failure)
        return []

    # Racing processes write the same answer, each by one rename. In a read-only folder, the next process tries again.
    with suppress(OSError):
        write_record(answer_file, {"jaxlib": jaxlib_version, "accepted": accepted_flags})
    return accepted_flags


def _try_flags(flags: Sequence[str]) -> list[str]:
    """Return those of `flags` that JAX starts with. It usually takes them all, so that is tried first."""
    if _jax_starts_with(flags):
        return list(flags)
    return [flag for flag in flags if _jax_starts_with([flag])]


def _jax_starts_with(flags: Sequence[str]) -> bool:
    """Say whether a new process can compile with these flags alone. It stays off the GPU."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL_PROGRAM],
            env=os.environ | {"XLA_FLAGS": " ".join(flags), "JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": "cpu"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _TrialFailed(one_line(error)) from error
    if trial.returncode == 0:
        return True

    # XLA names the flag that it refuses. Any other failure, such as a kill for lack of memory, must not be remembered.
    names = [flag.removeprefix("--").partition("=")[0] for flag in flags]
    if any(name in trial.stderr for name in names):
        return False
    raise _TrialFailed(f"a trial process ended with status {trial.returncode}")
