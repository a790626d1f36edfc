"""The `vllm` back end gets labels and replies from vLLM engines that this process starts.

A *label* is a prompt's vector: the model's hidden states, averaged over a *span* of its tokens. A *generation* is what
the model wrote in reply to the prompt, and the span may cover that too.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from resources.errors import BadInput, CraftlineError, one_line
from resources.models import vllm_internals
from resources.models.chat_model import TOP_TOKENS, Question, Reply, choice_probabilities
from resources.models.download_cache import downloaded_folder
from resources.models.labeller import Generation, LabellerConfig, Labels, Prompt
from resources.models.local_replies import Draft, replies_with_answers
from resources.models.prompt_format import PromptFormat, pretrained_options
from resources.models.vllm_requests import VllmRequest, VllmRequests, image_of
from resources.runtime.addresses import short_temporary_folder
from resources.runtime.guardian import guarding_new_children
from resources.runtime.hardware import note_device

_Runner = Literal["generate", "pooling"]  # vLLM's word for what an engine does

_SECONDS_TO_STOP = 5  # for an engine whose parent has died, before it is killed
_DEFAULT_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",  # one machine; otherwise vLLM looks for its outward address and listens there
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork isn't safe once JAX has started threads or CUDA
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # stdout is for a command's result
}


class VllmLabeller:
    """A `VllmLabeller` is both a labeller and a chat model, which runs its model in vLLM.

    An engine either generates or pools, so there are up to two. Each starts when it is first needed. One has all of
    `gpu_memory_share`. If the other is needed too, both start again with half.
    """

    def __init__(self, config: LabellerConfig) -> None:
        self._config = config
        _set_vllm_variables()
        self._vllm = vllm_internals.import_vllm(config.section)
        self._requests = VllmRequests(config)
        self._engines: dict[_Runner, Any] = {}
        self._runners_used: set[_Runner] = set()

        if config.pooling == "last":
            self._pooling_task = "embed"
            self._pooling_type = "LAST"
        else:  # vLLM's own mean can't leave out the prompt, nor read a long one in chunks, so it returns every state
            self._pooling_task = "token_embed"
            self._pooling_type = "ALL"

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        """Return what the model writes in reply to each prompt."""
        requests = [self._requests.for_generating(prompt) for prompt in prompts]
        sampling = [self._vllm.SamplingParams(**self._requests.sampling_options(prompt)) for prompt in prompts]
        outputs = self._run_generation(requests, sampling, self._config.generate_tokens)

        generations = []
        for request, output in zip(requests, outputs, strict=True):
            request.require_fully_read(len(output.prompt_token_ids))
            completion = output.outputs[0]
            generations.append(self._requests.decode_generation(completion.token_ids, completion.finish_reason))
        return generations

    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        """Return the model's reply to each question."""
        return replies_with_answers(questions, self._requests.format, self._write, may_think=self._config.may_think)

    def _write(self, questions: Sequence[Question], prompt_format: PromptFormat) -> list[Draft]:
        requests = [self._requests.for_generating(question.prompt, prompt_format) for question in questions]
        sampling = [self._sampling_for(question) for question in questions]
        outputs = self._run_generation(requests, sampling, max(question.max_tokens for question in questions))

        drafts = []
        for question, request, output in zip(questions, requests, outputs, strict=True):
            completion = output.outputs[0]
            alternatives = completion.logprobs[0].values() if completion.logprobs else ()  # for the first token
            top_tokens = [(alternative.decoded_token, alternative.logprob) for alternative in alternatives]
            probabilities = choice_probabilities(question.choices, top_tokens)
            reply = Reply(completion.text, request.length + len(completion.token_ids), probabilities)
            drafts.append(Draft(reply, is_cut_off=completion.finish_reason == "length"))
        return drafts

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return the pooled states of each prompt, with its generation if that is pooled over."""
        requests = [self._requests.for_pooling(prompt) for prompt in prompts]
        # Every state of a long prompt is tens of megabytes, so few are held at once.
        batch_size = self._config.batch_size if self._pooling_type == "ALL" else max(len(requests), 1)

        vectors = np.empty((len(requests), self._config.width), np.float32)
        for start in range(0, len(requests), batch_size):
            vectors[start : start + batch_size] = self._pool(requests[start : start + batch_size])
        return Labels(vectors)

    def close(self) -> None:
        """Free the GPU now. Otherwise the engines stop when this object is collected or the process ends."""
        while self._engines:
            _, engine = self._engines.popitem()
            vllm_internals.shut_down(engine)

    def _sampling_for(self, question: Question) -> Any:
        options = self._requests.sampling_options(question.prompt)
        options["seed"] = question.seed
        options["max_tokens"] = question.max_tokens
        options["logprobs"] = TOP_TOKENS if question.wants_probabilities else None
        if question.choices:
            options["structured_outputs"] = vllm_internals.structured_outputs(choice=list(question.choices))
        elif question.schema:
            options["structured_outputs"] = vllm_internals.structured_outputs(json=question.schema)
        return self._vllm.SamplingParams(**options)

    def _run_generation(self, requests: Sequence[VllmRequest], sampling: list[Any], new_tokens: int) -> list[Any]:
        longest_prompt = max((request.length for request in requests), default=0)
        with self._using_engine("generate", longest_prompt + new_tokens) as engine:
            return engine.generate([_engine_input(request) for request in requests], sampling, use_tqdm=False)

    def _pool(self, requests: Sequence[VllmRequest]) -> list[np.ndarray]:
        """Return a (width,) label for each request."""
        # Tokens found in the prefix cache come back without states, so a request whose span was hit is run again.
        can_read_cache = all(request.span.start > 0 for request in requests)
        states = self._states(requests, read_cache=can_read_cache)

        incomplete = [row for row, request in enumerate(requests) if not _covers_span(states[row], request)]
        if incomplete:
            fresh_states = self._states([requests[row] for row in incomplete], read_cache=False)
            for row, row_states in zip(incomplete, fresh_states, strict=True):
                if not _covers_span(row_states, requests[row]):
                    raise CraftlineError(f"vLLM returned {len(row_states)} states for {requests[row].length} tokens.")
                states[row] = row_states
        return [self._requests.pool(request, states[row]) for row, request in enumerate(requests)]

    def _states(self, requests: Sequence[VllmRequest], *, read_cache: bool) -> list[np.ndarray]:
        """Return the (tokens, width) states of the end of each request."""
        params = self._vllm.PoolingParams(use_activation=False, skip_reading_prefix_cache=not read_cache)
        inputs = [_engine_input(request) for request in requests]
        with self._using_engine("pooling", max(request.length for request in requests)) as engine:
            outputs = engine.encode(inputs, params, pooling_task=self._pooling_task, use_tqdm=False)

        for request, output in zip(requests, outputs, strict=True):
            request.require_fully_read(len(output.prompt_token_ids))
        return [np.atleast_2d(output.outputs.data.float().cpu().numpy()) for output in outputs]

    @contextmanager
    def _using_engine(self, runner: _Runner, tokens: int) -> Iterator[Any]:
        """Yield a running engine with room for a request of so many tokens, and explain a failure in the block."""
        if runner not in self._runners_used:
            self._runners_used.add(runner)
            self.close()  # the other engine, if there is one, has all of the memory
        if runner not in self._engines:
            self._engines[runner] = self._start_engine(runner)
        engine = self._engines[runner]

        max_tokens = vllm_internals.max_tokens(engine)
        if tokens > max_tokens:
            raise BadInput(
                f"execution.gpu_memory_share: a prompt needs {tokens} tokens, but vLLM has memory for {max_tokens}. "
                "Raise the share or execution.tensor_parallel, or shorten the template.",
                field="execution.gpu_memory_share",
            )
        try:
            yield engine
        except Exception as error:  # vLLM raises its own kinds, and torch's
            self.close()  # an engine that failed is dead, or still holds part of the batch
            raise CraftlineError(f"vLLM failed ({one_line(error)}). Its log has the cause.") from error

    def _start_engine(self, runner: _Runner) -> Any:
        config = self._config
        model, source_options = _model_source(config)
        options = source_options | self._engine_options(runner)
        try:
            with guarding_new_children(_SECONDS_TO_STOP):
                engine = self._vllm.LLM(model, **options)
        except Exception as error:  # vLLM raises its own kinds, and torch's
            raise CraftlineError(
                f"vLLM could not start {config.model} ({one_line(error)}). Its log above has the cause. It needs the "
                f"model's weights, and a GPU with room. Without one, set {config.section}.backend to transformers.",
                field=f"{config.section}.backend",
            ) from error
        vllm_internals.check_engine(engine)
        note_device("vllm", vllm_internals.device_name)

        if self._needs_inner_layer(runner) and not vllm_internals.select_inner_layer(engine, config.layer):
            vllm_internals.shut_down(engine)
            raise BadInput(
                f"labeller.layer is {config.layer}, but vLLM exposes only the last layer of {config.model}. "
                "Set it to -1, or use transformers.",
                field="labeller.layer",
            )
        return engine

    def _engine_options(self, runner: _Runner) -> dict[str, Any]:
        """Return the keyword arguments of `vllm.LLM` that say how to run the model."""
        config = self._config
        options: dict[str, Any] = {
            "runner": runner,
            "dtype": config.dtype,
            "tensor_parallel_size": config.tensor_parallel,
            "gpu_memory_utilization": config.gpu_memory_share / len(self._runners_used),
            "max_model_len": -1,  # the model's context, or as much of it as fits in memory
            "enable_prefix_caching": True,
            "generation_config": "vllm",  # and not the model's own defaults
        }
        if self._needs_inner_layer(runner):
            options |= vllm_internals.inner_layer_options()
        if runner == "pooling":
            options["convert"] = "embed"
            options["pooler_config"] = vllm_internals.pooler_config(self._pooling_task, self._pooling_type)
        if self._requests.format.has_vision:
            options["limit_mm_per_prompt"] = {"image": 1 if config.reads_images else 0, "video": 0}
            options["mm_processor_kwargs"] = self._requests.format.image_options
        return options

    def _needs_inner_layer(self, runner: _Runner) -> bool:
        if runner != "pooling":
            return False
        last_layer = self._requests.format.model_config.get_text_config().num_hidden_layers
        return self._config.layer not in (-1, last_layer)


def _set_vllm_variables() -> None:
    """Set the environment variables that vLLM reads as it is imported. All but the first yield to the user's."""
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("VLLM_RPC_BASE_PATH", short_temporary_folder())  # for its engines' sockets


def _model_source(config: LabellerConfig) -> tuple[str, dict[str, Any]]:
    """Return the name or folder from which vLLM should load the model, and the keyword arguments that go with it."""
    options = pretrained_options(config)
    if options.pop("local_files_only", False):  # by name, vLLM asks the hub even for a model that it has
        revision = options.pop("revision")
        return str(downloaded_folder(config.model, revision)), options

    if "revision" in options:
        options["tokenizer_revision"] = options["revision"]
    return config.model, options


def _engine_input(request: VllmRequest) -> dict[str, Any]:
    engine_input: dict[str, Any] = {"prompt_token_ids": list(request.tokens)}
    if request.prompt.image is not None:
        engine_input["multi_modal_data"] = {"image": image_of(request.prompt)}
    return engine_input


def _covers_span(states: np.ndarray, request: VllmRequest) -> bool:
    """Say whether the states, which are of the end of a request, reach back to the start of its pooled span."""
    return len(states) >= request.length - request.span.start
