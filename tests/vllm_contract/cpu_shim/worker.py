"""vLLM's CPU worker, with the stand-in kernels installed in its process."""

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from cpu_shim import attention, batching


class ShimWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # NUMA binding
        for kernel in (*attention.KERNELS, *batching.KERNELS):
            getattr(_cpu_ops, kernel.__name__)  # fails if vLLM has renamed it
            setattr(_cpu_ops, kernel.__name__, kernel)
        super().__init__(*args, **kwargs)
