"""The public interface, as lines. `python -m tests.reliability.interface` prints them, to be added to a release's."""

import dataclasses
import inspect
from unittest import mock

import pipeline
from assets.experiment.assignments import KEYS
from assets.registry import GRAPH
from ops.envs.environment import EnvSpec, Outcome
from ops.policies.policy import Acting, Policy
from pipeline.cli import craftline
from pipeline.commands.run import Result
from pipeline.experiments import PRESETS
from pipeline.web.label_server.server import LabelService
from resources.models.labeller import Generation, LabellerConfig, Labels, Prompt
from resources.store.trajectories import Episode, Trajectories

CLASSES = (Result, Policy, Acting, Trajectories, Episode, EnvSpec, Outcome, LabellerConfig, Prompt, Labels, Generation)


def parameters(name, function):
    """A required one is a line too: see `broken`."""
    yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        yield f"python {name}({parameter.name}{'' if parameter.kind is parameter.KEYWORD_ONLY else f' at {place}'})"
        if parameter.default is parameter.empty:
            yield f"requires {name}: {parameter.name}"


def interface():
    for name in pipeline.__all__:
        member = getattr(pipeline, name)
        yield from parameters(name, member) if inspect.isfunction(member) else [f"python {name}"]
    for kind in CLASSES:
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        for name in (name for name in dict.fromkeys([*fields, *vars(kind)]) if not name.startswith("_")):
            member, whole = vars(kind).get(name), f"{kind.__name__}.{name}"
            yield from parameters(whole, member) if inspect.isfunction(member) else [f"python {whole}"]
    for kind in (EnvSpec, Outcome, Labels, Generation):  # users make these
        yield from parameters(kind.__name__, kind)
    for name, command in craftline.commands.items():
        yield f"command {name}"
        for parameter in command.params:
            yield from (f"command {name} {flag}" for flag in parameter.opts if flag.startswith("-"))
            if parameter.required:
                yield f"requires {name}: {parameter.name}"
    with mock.patch.object(LabelService, "__init__", return_value=None):
        yield from (
            f"route {method} {route.path}" for route in LabelService().app().routes for method in sorted(route.methods)
        )
    yield from (f"key {key}" for key in KEYS if not key.startswith("execution.slurm.jobs."))
    yield from (f"preset {name}" for name in PRESETS)
    yield from (f"asset {name}" for name in GRAPH)


def broken(released, now):
    """What is gone, and what a released function or command now requires and did not."""
    owners = {line.split()[1] for line in released}
    required = {line for line in now - released if line.startswith("requires") and line.split()[1][:-1] in owners}
    gone = {line for line in released - now if not line.startswith("requires")}
    return gone | (required - set(requirements_of_new_functions(released)))


def requirements_of_new_functions(released):
    """A new function may have the name of a released command, as `bundle` does."""
    for name in pipeline.__all__:
        member = getattr(pipeline, name)
        if inspect.isfunction(member) and f"python {name}" not in released:
            yield from parameters(name, member)


if __name__ == "__main__":
    print(*interface(), sep="\n")
