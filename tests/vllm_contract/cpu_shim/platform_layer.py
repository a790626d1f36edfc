"""vLLM's CPU platform, without Triton, compilation or thread binding."""

from vllm.platforms.cpu import CpuPlatform

KV_CACHE_BYTES = 32 * 2**20


class ShimPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """There are none. The worker installs stand-ins."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        vllm_config.parallel_config.worker_cls = "cpu_shim.worker.ShimWorker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.cache_config.kv_cache_memory_bytes = KV_CACHE_BYTES
        # The default of 128 is longer than the tests' shared prefix, which would leave the prefix cache unused.
        vllm_config.cache_config.block_size = 32
        vllm_config.cache_config.user_specified_block_size = True
        compilation = vllm_config.compilation_config
        compilation.mode, compilation.cudagraph_capture_sizes = CompilationMode.NONE, []
        compilation.custom_ops = ["none"]  # each layer's own plain-torch form
