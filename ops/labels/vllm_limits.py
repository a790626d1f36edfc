"""Which labels the vLLM back ends can't compute exactly."""


def vllm_limit(backend: str, inputs: str, pooling: str, pool_over: str, generate_tokens: int) -> tuple[str, str] | None:
    """The labeller key to change and what continues "labeller.KEY is VALUE, but ...", or None if all is exact.

    Either `pooling` is exact wherever the other is, because vLLM can return every token's state.
    """
    if backend == "vllm_server" and inputs != "text" and generate_tokens > 0 and pool_over != "prompt":
        return (
            "pool_over",
            "must be prompt when the vllm_server back end reads images, because `vllm serve` pools an image only "
            "with text, and generated text does not always split back into the tokens that were generated. "
            "The vllm back end can pool over them",
        )
    return None
