"""Labels and replies from vLLM engines that this process starts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from resources.errors import BadInput, CraftlineError, one_line
from resources.models.chat_model import TOP_TOKENS, Question, Reply, probabilities_of
from resources.models.labeller import Generation, LabellerConfig, Labels, Prompt
from resources.models.prompt_format import source_of
from resources.models.revisions import downloaded_folder
from resources.models.vllm_internals import LayerChoice
from resources.models.vllm_requests import Request, VllmRequests, image_of, require_whole
from resources.runtime.addresses import short_temporary_folder
from resources.runtime.guardian import guarding_new_children
from resources.runtime.hardware import note_device

SECONDS_TO_STOP = 5
_DEFAULT_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",  # one machine; otherwise vLLM looks for its outward address and listens there
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork isn't safe once JAX has started threads or CUDA
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # stdout is for a command's result
}


class VllmLabeller:
    """An engine either generates or pools, so there are up to two. Each starts when it is first needed.

    One has all of `gpu_memory_share`. If the other is needed too, both start again with half.
    """

    def __init__(self, config: LabellerConfig) -> None:
        self._config, self._vllm = config, _import_vllm(config.section)
        self._requests = VllmRequests(config)
        self._engines: dict[str, Any] = {}
        self._runners_used: set[str] = set()
        # vLLM's own mean can't leave out the prompt, nor read a long one in chunks, so it returns every state.
        self._task, self._pooling_type = ("embed", "LAST") if config.pooling == "last" else ("token_embed", "ALL")

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        requests = [self._requests.for_generating(prompt) for prompt in prompts]
        sampling = [self._vllm.SamplingParams(**self._requests.sampling(prompt)) for prompt in prompts]
        longest = max((request.length for request in requests), default=0) + self._config.generate_tokens
        with self._engine("generate", longest) as engine:
            outputs = engine.generate([_input(request) for request in requests], sampling, use_tqdm=False)
        generations = []
        for request, output in zip(requests, outputs, strict=True):
            require_whole(request, len(output.prompt_token_ids))
            generations.append(self._requests.generation(output.outputs[0].token_ids, output.outputs[0].finish_reason))
        return generations

    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        requests = [self._requests.for_generating(question.prompt) for question in questions]
        sampling = []
        for request, question in zip(requests, questions, strict=True):
            own: dict[str, Any] = {"seed": question.seed, "max_tokens": question.max_tokens}
            if question.choices or question.schema:
                form = {"choice": list(question.choices)} if question.choices else {"json": question.schema}
                own["structured_outputs"] = self._vllm.sampling_params.StructuredOutputsParams(**form)
            own["logprobs"] = TOP_TOKENS if question.wants_probabilities else None
            sampling.append(self._vllm.SamplingParams(**self._requests.sampling(request.prompt) | own))
        longest = max(request.length for request in requests) + max(question.max_tokens for question in questions)
        with self._engine("generate", longest) as engine:
            outputs = engine.generate([_input(request) for request in requests], sampling, use_tqdm=False)
        replies = []
        for question, request, output in zip(questions, requests, outputs, strict=True):
            written = output.outputs[0]
            likeliest = written.logprobs[0].values() if written.logprobs else ()
            probabilities = probabilities_of(question.choices, ((own.decoded_token, own.logprob) for own in likeliest))
            replies.append(Reply(written.text, request.length + len(written.token_ids), probabilities))
        return replies

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        requests = [self._requests.for_pooling(prompt) for prompt in prompts]
        # Every state of a long prompt is tens of megabytes, so few are held at once.
        step = self._config.batch_size if self._pooling_type == "ALL" else max(len(requests), 1)
        vectors = np.empty((len(requests), self._config.width), np.float32)
        for start in range(0, len(requests), step):
            vectors[start : start + step] = self._pool(requests[start : start + step])
        return Labels(vectors)

    def close(self) -> None:
        """Frees the GPU now. Otherwise the engines stop when this object is collected or the process ends."""
        while self._engines:
            self._engines.popitem()[1].llm_engine.engine_core.shutdown()

    def _pool(self, requests: Sequence[Request]) -> list[np.ndarray]:
        # Tokens found in the prefix cache come back without states, so a request whose span was hit is run again.
        states = self._states(requests, read_cache=all(request.span.start > 0 for request in requests))
        if short := [index for index, request in enumerate(requests) if not _covers(states[index], request)]:
            for index, again in zip(short, self._states([requests[i] for i in short], read_cache=False), strict=True):
                if not _covers(again, requests[index]):
                    raise CraftlineError(f"vLLM returned {len(again)} states for {requests[index].length} tokens.")
                states[index] = again
        return [self._requests.pool(request, rows) for request, rows in zip(requests, states, strict=True)]

    def _states(self, requests: Sequence[Request], *, read_cache: bool) -> list[np.ndarray]:
        params = self._vllm.PoolingParams(use_activation=False, skip_reading_prefix_cache=not read_cache)
        inputs = [_input(request) for request in requests]
        with self._engine("pooling", max(request.length for request in requests)) as engine:
            outputs = engine.encode(inputs, params, pooling_task=self._task, use_tqdm=False)
        for request, output in zip(requests, outputs, strict=True):
            require_whole(request, len(output.prompt_token_ids))
        return [np.atleast_2d(output.outputs.data.float().cpu().numpy()) for output in outputs]

    @contextmanager
    def _engine(self, runner: str, tokens: int) -> Iterator[Any]:
        if runner not in self._runners_used:
            self._runners_used.add(runner)
            self.close()
        if runner not in self._engines:
            self._engines[runner] = self._start(runner)
        engine = self._engines[runner]
        if tokens > (room := engine.model_config.max_model_len):
            raise BadInput(
                f"execution.gpu_memory_share: a prompt needs {tokens} tokens, but vLLM has memory for {room}. "
                "Raise the share or execution.tensor_parallel, or shorten the template.",
                field="execution.gpu_memory_share",
            )
        try:
            yield engine
        except Exception as error:  # vLLM raises its own kinds, and torch's
            self.close()  # an engine that failed is dead, or still holds part of the batch
            raise CraftlineError(f"vLLM failed ({one_line(error)}). Its log has the cause.") from error

    def _start(self, runner: str) -> Any:
        config, prompt_format = self._config, self._requests.format
        options: dict[str, Any] = source_of(config)
        model = config.model
        if options.pop("local_files_only", False):  # by name, vLLM asks the hub even for a model that it has
            model = str(downloaded_folder(model, options.pop("revision")))
        is_inner = runner == "pooling" and config.layer not in (
            -1,
            prompt_format.model_config.get_text_config().num_hidden_layers,
        )
        if is_inner:  # eager, since a compiled model would not see the change
            options |= {
                "worker_extension_cls": f"{LayerChoice.__module__}.{LayerChoice.__name__}",
                "enforce_eager": True,
            }
        if "revision" in options:
            options["tokenizer_revision"] = options["revision"]
        if runner == "pooling":
            options["convert"] = "embed"
            options["pooler_config"] = self._vllm.config.PoolerConfig(task=self._task, pooling_type=self._pooling_type)
        if prompt_format.has_vision:
            options["limit_mm_per_prompt"] = {"image": int(config.reads_images), "video": 0}
            options["mm_processor_kwargs"] = prompt_format.image_options
        try:
            with guarding_new_children(SECONDS_TO_STOP):
                engine = self._vllm.LLM(
                    model,
                    runner=runner,
                    dtype=config.dtype,
                    tensor_parallel_size=config.tensor_parallel,
                    gpu_memory_utilization=config.gpu_memory_share / len(self._runners_used),
                    max_model_len=-1,  # the model's context, or as much of it as fits in memory
                    enable_prefix_caching=True,
                    generation_config="vllm",
                    **options,
                )
        except Exception as error:  # as above
            raise CraftlineError(
                f"vLLM could not start {config.model} ({one_line(error)}). Its log above has the cause. It needs the "
                f"model's weights, and a GPU with room. Without one, set {config.section}.backend to transformers.",
                field=f"{config.section}.backend",
            ) from error
        note_device("vllm", self._vllm.platforms.current_platform.get_device_name)
        if is_inner and not all(engine.collective_rpc("give_layer", args=(config.layer,))):
            engine.llm_engine.engine_core.shutdown()
            problem = f"vLLM exposes only the last layer of {config.model}. Set it to -1, or use transformers"
            raise BadInput(f"labeller.layer is {config.layer}, but {problem}.", field="labeller.layer")
        return engine


def _import_vllm(section: str) -> Any:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("VLLM_RPC_BASE_PATH", short_temporary_folder())  # for its engines' sockets
    try:
        import vllm
        import vllm.config
        import vllm.platforms
        import vllm.sampling_params
    except ImportError as error:
        raise BadInput(
            f"{section}.backend is vllm, but vLLM can't be imported ({one_line(error)}). "
            "Run `make setup-vllm`, or install Craftline's `vllm` extra.",
            field=f"{section}.backend",
        ) from error
    return vllm


def _input(request: Request) -> dict[str, Any]:
    image = {} if request.prompt.image is None else {"multi_modal_data": {"image": image_of(request.prompt)}}
    return {"prompt_token_ids": list(request.tokens), **image}


def _covers(states: np.ndarray, request: Request) -> bool:
    return len(states) >= request.length - request.span.start
