"""The sections `execution` and `schedule` say where, how fast and when the work runs. No fingerprint covers them.

A *fingerprint* is the hash that decides whether a stored result is reused, so changing these settings rebuilds nothing.
A *step* builds one partition of an asset, and a *job* is SLURM's or the queue's. To *label* a *shard*, one piece of the
dataset, is to compute a language model's hidden states for it.
"""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from ops.settings import AnyCase, Conflict, Count, NonNegative, Positive, Secret, Settings, Whole, closest_match
from resources.cluster.time_limits import seconds_in

# A SLURM job either builds an asset, or is one of these: a queue worker, or the label server.
WORKER = "worker"
SERVE = "serve"

Place = Literal["here", "slurm", "queue"]
"""A step is built on this machine, in a SLURM job, or by a queue worker."""

_MANAGED_SBATCH_OPTIONS = re.compile(
    r"--(job-name|output|error|chdir|signal|requeue|array|dependency|ntasks|open-mode|wrap|wait|clusters|export)(=|$)"
)


def _written_as(pattern: str, rule: str) -> BeforeValidator:
    """Return a validator that turns a value into text, and refuses it with `rule` unless it matches `pattern`."""

    def validate(value: Any) -> str:
        if not re.fullmatch(pattern, str(value)):
            raise ValueError(rule)
        return str(value)

    return BeforeValidator(validate)


def _validate_time_limit(value: Any) -> str:
    seconds = seconds_in(str(value))
    if seconds is None or seconds < 60:
        raise ValueError("must be a minute or more, written as 90m, 4h, 2d, or as in sbatch: 4:00:00 or 2-00:00:00")
    return str(value)


def _refuse_managed_option(option: str) -> str:
    if _MANAGED_SBATCH_OPTIONS.match(option):
        raise ValueError("must be left out, because Craftline finds, follows and warns its jobs in its own way")
    return option


Word = Annotated[str, _written_as(r"[^\s\0-][^\s\0]*", "must be one word that doesn't start with a dash")]
Gpus = Annotated[str, _written_as(r"([\w.-]+:)?[0-9]+", "must be a count or a type and a count, such as 1 or a100:2")]
Memory = Annotated[str, _written_as(r"(?i)[0-9]+[MGT]B?", "must be a whole number with a unit, such as 500M or 64G")]
TimeLimit = Annotated[str, BeforeValidator(_validate_time_limit)]
Option = Annotated[
    str,
    _written_as(r"--[a-z-]+(=[^\0\n]+)?", "must be a long option of sbatch, such as --constraint=a100"),
    AfterValidator(_refuse_managed_option),
]


class JobSettings(Settings):
    """`JobSettings` says what a job asks SLURM for. A key that is empty is left to the cluster."""

    partition: Word | None = Field(None, description="The SLURM partition.")
    account: Word | None = Field(None, description="The account to charge.")
    qos: Word | None = Field(None, description="The quality of service.")
    gpus: Gpus | None = Field(None, description="A count, or a type and a count, as in `a100:2`.")
    cpus: Count | None = Field(None, description="Cores.")
    memory: Memory | None = Field(None, description="Memory, as in `64G`.")
    time_limit: TimeLimit | None = Field(None, description="As in `90m`, `4h`, `2d` or `4:00:00`.")
    options: tuple[Option, ...] | None = Field(None, description="More for sbatch, as in `[--constraint=a100]`.")
    partitions_per_job: Count | None = Field(
        None, description="How many partitions of an asset share a job. More do where the site limits jobs."
    )


class SlurmSettings(JobSettings):
    """The section `execution.slurm` says how to reach SLURM, and what jobs ask for unless `jobs` says otherwise."""

    jobs: dict[str, JobSettings] = Field(
        {}, description="The keys above for one asset, `worker` or `serve`, as in `{hidden_states: {gpus: 1}}`."
    )
    local_assets: tuple[str, ...] = Field(
        ("imported", "returns", "skill_policy", "report", "skills_report", "clip_report", "preferences_report"),
        description="Light assets, which the command builds itself, unless it is detached.",
    )
    max_jobs: Count = Field(16, description="The most jobs of one asset, or workers, that run at once.")
    resubmissions: Whole = Field(5, ge=0, description="How often a step starts again after it is cut short.")
    warning_seconds: Count = Field(
        120, le=65_535, description="How long before its time limit a job is told to save. At most half the limit."
    )
    poll_seconds: Positive = Field(10, description="Time between looks at the jobs.")
    outage_seconds: NonNegative = Field(900, description="How long SLURM may fail to answer before a run gives up.")
    python: str | None = Field(None, description="The jobs' Python, with Craftline installed. Empty is this one.")
    setup: str | None = Field(None, description="A bash file that each job sources first, as for `module load`.")
    host: Word | None = Field(None, description="The login node, or its alias in SSH. Empty runs sbatch here.")
    user: Word | None = Field(None, description="The user there. Empty follows SSH's own settings.")
    port: Annotated[Count, Field(le=65_535)] | None = Field(None, description="Its port. Empty follows SSH too.")
    key_file: str | None = Field(None, description="A private key. Empty follows SSH and its agent.")
    known_hosts: str | None = Field(None, description="A known-hosts file. Empty follows SSH.")

    def for_job(self, kind: str, like: str | None) -> JobSettings:
        """Return what one kind of job asks for: its entry in `jobs`, with this section's keys for what that leaves out.

        A kind that has no entry takes the entry of the kind that it is `like`.
        """
        entry = self.jobs.get(kind)
        if entry is None and like:
            entry = self.jobs.get(like)
        if entry is None:
            return JobSettings.part_of(self)

        overrides = {key: value for key, value in entry if value is not None}
        return JobSettings.part_of(self, **overrides)


class QueueSettings(Settings):
    """The section `execution.queue` sets up the Redis queue through which workers are given shards to label."""

    enabled: bool = Field(
        False, description="Hand the assets that run a model on the dataset to workers, through Redis."
    )
    workers: Whole = Field(1, ge=0, description="Workers that a run keeps going. With 0, start them yourself.")
    url: str | None = Field(None, description="Your Redis, as in `redis://host:6379/0`. Empty starts a private one.")
    listen_on: Word | None = Field(
        None, description="The private Redis's address. Empty is loopback, or with SLURM this machine's name."
    )
    lease_seconds: Positive = Field(60, description="A job goes to another worker once its own is silent this long.")
    deliveries: Count = Field(3, description="Tries before a job becomes a dead letter.")
    idle_seconds: Positive = Field(120, description="A worker exits after this long without a job.")
    outage_seconds: NonNegative = Field(900, description="How long Redis may be away before a run or worker gives up.")

    @field_validator("url")
    @classmethod
    def _validate_redis_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        # A password may be written as `user:password@`, as `//:password`, or in the query.
        if re.search(r"(^|//)[^/]*:[^/].*@|//:|password", url, re.IGNORECASE):
            raise Secret("must not hold a password. Put that in CRAFTLINE_REDIS_PASSWORD")

        address = urlsplit(url)
        is_tcp = address.scheme in ("redis", "rediss") and address.hostname and address.port != 0
        path_is_database_number = re.fullmatch(r"/?[0-9]*", address.path)
        is_unix_socket = url.startswith("unix:///")
        if not ((is_tcp and path_is_database_number) or is_unix_socket):
            raise ValueError("must be an address such as redis://host:6379/0")
        return url


class ScheduleSettings(Settings):
    """The section `schedule` says when Dagster labels the dataset again, and how far it goes on from there."""

    cron: str | None = Field(None, description="When to re-label, as in `'0 2 * * *'`. Empty means never.")
    timezone: str = Field("UTC", description="The time zone of `cron`, as in `Europe/London`.")
    sensor: bool = Field(False, description="Also label each new shard as it arrives.")
    until: Annotated[Literal["hidden_states", "hidden_stats", "awr_policy", "evaluation", "report"], AnyCase] = Field(
        "hidden_states", description="How far to go on: `awr_policy` retrains, and `report` also evaluates."
    )

    @model_validator(mode="after")
    def _validate_timezone_and_cron(self) -> Self:
        if self.timezone != "UTC":  # the default needs no list of zones, which is slow to make
            zones = available_timezones()
            if self.timezone not in zones:
                raise Conflict(
                    "timezone", f"must be an IANA time zone. Did you mean {closest_match(self.timezone, zones)}?"
                )
        if self.cron is not None and not _is_cron(self.cron):
            raise Conflict("cron", "must be a minute, hour, day, month and weekday that can occur, as in '0 2 * * *'")
        return self


def _is_cron(cron: str) -> bool:
    """Say whether a cron expression has five valid fields, and names a time that ever comes."""
    if len(cron.split()) != 5:
        return False
    try:
        first_tick = next(CronSim(cron, datetime(2000, 1, 1)), None)
    except (CronSimError, ValueError):
        return False
    return first_tick is not None


class ExecutionSettings(Settings):
    """The section `execution` says where steps are built, and with what devices, batch sizes and servers."""

    executor: Annotated[Literal["local", "slurm"], AnyCase] = Field(
        "local", description="`local` builds each step here, and `slurm` as a job."
    )
    workers: Count | None = Field(
        None, description="Steps that this machine builds at once. Empty suits its cores, memory and GPUs."
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = Field(
        "auto",
        description="`auto` takes a GPU where there is one, and refuses long work if it can't; or `cpu`, `cuda`.",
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
    embeddings_url: str | None = Field(None, description="The endpoint of the labeller's `openai` back end.")
    player_url: str | None = Field(None, description="The endpoint of the player's `openai` back end.")
    writer_url: str | None = Field(
        None, description="The endpoint of `labeller.writer` or `skills.writer`, with the `openai` back end."
    )
    teacher_url: str | None = Field(None, description="The endpoint of the preference teacher's `openai` back end.")
    thinking_tokens: Count = Field(
        8192, description="Extra room in each reply, for a model behind an endpoint that reasons before it answers."
    )
    token_cap: Count | None = Field(
        None, description="A run stops once its `openai` back ends have used so many tokens. Running it again goes on."
    )
    request_concurrency: Count = Field(8, description="Requests in flight to a server, from each step.")
    request_timeout: Positive = Field(600, description="Seconds to wait for one reply.")
    request_retries: Whole = Field(20, ge=0, description="Retries of a request, with waits that double up to 8 s.")
    server_queue: Count = Field(256, description="Prompts that `craftline serve` lets wait before it answers 503.")
    slurm: SlurmSettings = Field(SlurmSettings(), description="Jobs, when `executor` is `slurm`.")
    queue: QueueSettings = Field(QueueSettings(), description="Labelling by workers, with either executor.")

    @field_validator("server_url", "generation_url", "embeddings_url", "player_url", "writer_url", "teacher_url")
    @classmethod
    def _validate_http_url(cls, url: str | None, info: ValidationInfo) -> str | None:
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
    def gpus_for_a_model(self) -> int:
        """A process that runs a model needs this many of the machine's GPUs, if it has any."""
        return 0 if self.device == "cpu" else self.tensor_parallel

    @property
    def gpus_for_any_step(self) -> int:
        """A process that also trains PPO needs this many."""
        return 0 if self.device == "cpu" else max(self.tensor_parallel, self.ppo_devices or 1)

    @property
    def label_cache_bytes(self) -> int:
        """The label cache may grow to this many bytes."""
        return int(self.label_cache_gb * 1e9)
