"""With this folder's parent on PYTHONPATH, JAX finds a device that another user has taken, as it finds CUDA's."""

from jax.extend.backend import register_backend_factory


def _start():
    raise RuntimeError("CUDA_ERROR_DEVICE_UNAVAILABLE")


def initialize():
    register_backend_factory("busy", _start, priority=500, fail_quietly=False)
