"""A vLLM platform plugin that lets the official CUDA wheel run a tiny model on a CPU. For tests only.

The wheel has the Python side of vLLM's CPU platform, but not its compiled kernels. This supplies those in plain
torch. The scheduler, prefix cache, models, image processing, poolers and HTTP server are vLLM's own.
"""


def platform():
    return "cpu_shim.platform_layer.ShimPlatform"
