"""The device that each framework computes on, for manifests. Whoever chooses one notes it here."""

from collections.abc import Callable

from resources.errors import BadInput

_chosen: dict[str, Callable[[], str]] = {}


def note_device(framework: str, name: Callable[[], str]) -> None:
    """`name` is asked later, since asking starts the device."""
    _chosen[framework] = name


def devices_in_use() -> dict[str, str]:
    return {framework: name() for framework, name in sorted(_chosen.items())}


def no_gpu(framework: str, cause: str) -> BadInput:
    return BadInput(
        f"execution.device is cuda, or this job asked for a GPU, but {framework} finds none ({cause}). Install "
        "Craftline's `cuda` extra, or for a driver before 580 its `cuda12`. Or set execution.device to cpu.",
        field="execution.device",
    )
