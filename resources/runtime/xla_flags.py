"""The environment variables that JAX may read. No fingerprint covers them, so none may change what is computed."""

import os
import re

# These say where JAX runs, where it keeps compiled code, and what it logs.
_HARMLESS = re.compile(r"PLATFORM|DEVICE|CUDA|PJRT|COORDINATOR|CACHE|LOG|TRACEBACK|DUMP|COLOR")
_FAST_MATH = re.compile(r"--xla_(cpu|gpu)_enable_fast_\w+(=\S*)?")


def settle_jax_variables() -> None:
    """Remove the variables that could change a result, for this process and those that it starts."""
    for name in list(os.environ):
        if name.startswith("JAX_") and not _HARMLESS.search(name):
            del os.environ[name]
    if "XLA_FLAGS" in os.environ:
        os.environ["XLA_FLAGS"] = _FAST_MATH.sub("", os.environ["XLA_FLAGS"])
    # JAX would take three quarters of a GPU that it shares with torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
