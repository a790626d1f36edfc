"""Where and how fast the work runs. None of this is part of a fingerprint."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator

from ops.execution.cluster import QueueSettings, SlurmSettings
from ops.settings import AnyCase, Count, NonNegative, Positive, Secret, Settings, Whole

Place = Literal["here", "slurm", "queue"]


class ExecutionSettings(Settings):
    executor: Annotated[Literal["local", "slurm"], AnyCase] = Field(
        "local", description="`local` builds each step here, and `slurm` as a job."
    )
    workers: Count | None = Field(
        None, description="Steps that this machine builds at once. Empty suits its cores, memory and GPUs."
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = Field(
        "auto", description="`auto` takes a GPU where there is one; or `cpu`, `cuda`."
    )
    ppo_devices: Count | None = Field(
        None, description="Devices that share PPO's worlds and minibatches. Empty takes as many as divide them."
    )
    label_batch_size: Count = Field(16, description="Prompts in one forward pass of the model.")
    checkpoint_seconds: NonNegative = Field(30, description="How often a long step saves its progress.")
    label_cache_gb: NonNegative = Field(10, description="Size limit of the home's label cache. 0 turns it off.")
    trust_remote_code: bool = Field(False, description="Let a model run the Python code that comes with it.")
    tensor_parallel: Count = Field(1, description="GPUs that the `vllm` back end splits the model over.")
    gpu_memory_share: Positive = Field(0.8, le=1, description="Share of each GPU's memory that `vllm` takes.")
    server_url: str | None = Field(None, description="The server of the `http` or `vllm_server` back end.")
    generation_url: str | None = Field(None, description="For `vllm_server`, a second server that generates.")
    player_url: str | None = Field(None, description="The endpoint of the player's `openai` back end.")
    writer_url: str | None = Field(None, description="The endpoint of the skill writer's `openai` back end.")
    teacher_url: str | None = Field(None, description="The endpoint of the preference teacher's `openai` back end.")
    thinking_tokens: Count = Field(
        8192, description="Extra room in each reply, for a model behind an endpoint that reasons before it answers."
    )
    request_concurrency: Count = Field(8, description="Requests in flight to a server.")
    request_timeout: Positive = Field(600, description="Seconds to wait for one reply.")
    request_retries: Whole = Field(8, ge=0, description="Retries of a request, with waits that double up to a minute.")
    server_queue: Count = Field(256, description="Prompts that `craftline serve` lets wait before it answers 503.")
    slurm: SlurmSettings = Field(SlurmSettings(), description="Jobs, when `executor` is `slurm`.")
    queue: QueueSettings = Field(QueueSettings(), description="Labelling by workers, with either executor.")

    @field_validator("server_url", "generation_url", "player_url", "writer_url", "teacher_url")
    @classmethod
    def _plain_address(cls, url: str | None, info: ValidationInfo) -> str | None:
        if url is None:
            return None
        if "@" in url or "?" in url:
            role = str(info.field_name).removesuffix("_url")
            variable = "CRAFTLINE_TOKEN" if role in ("server", "generation") else f"CRAFTLINE_{role.upper()}_KEY"
            raise Secret(f"must not hold a user, password or query. Put the token in {variable}")
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
            raise ValueError("must be an address such as http://127.0.0.1:5000")
        return url

    @property
    def label_cache_bytes(self) -> int:
        return int(self.label_cache_gb * 1e9)
