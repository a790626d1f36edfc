"""Every command is made by the `command` decorator here, and gets the options that they all share as a `Call`.

The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's records. An *artifact* is
the folder of one built partition of an asset. A *preset* is an experiment file that comes with Craftline.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click

from assets.settings import Experiment
from ops.settings import safe_name
from pipeline.addresses import find_artifact
from pipeline.cli.output import Output
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.files import sha256_of_json, user_path, write_atomically
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore

PATH = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1)

# Each of these decorators adds an argument or an option that several commands take.
experiment_argument = click.argument("source", metavar="EXPERIMENT")
artifact_argument = click.argument("path")  # a folder, or an address such as NAME:real/0
sources_argument = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
page_option = click.option(
    "--output", "-o", "page", type=PATH, help="The page to write. Default: in the home's pages/."
)
workers_option = click.option("--workers", type=COUNT, metavar="N", help="Short for --set execution.workers=N.")

_HOME_OPTION = click.Option(
    ["--home"], type=PATH, help="Folder of the store and history. Default: CRAFTLINE_HOME, else ./.craftline."
)
_SET_OPTION = click.Option(
    ["--set", "overrides"], multiple=True, metavar="KEY=VALUE", help="Override a setting. Repeatable."
)
# `main` reads this flag itself, since even a usage error must come out as JSON.
_JSON_OPTION = click.Option(["--json"], is_flag=True, expose_value=False, help="Print one JSON document on stdout.")

_MAX_PAGE_NAME_LENGTH = 60


@dataclass(frozen=True)
class Call:
    """A call is every command's first argument. It says where to print, and holds `--home` and `--set`."""

    output: Output
    named_home: Path | None
    overrides: tuple[str, ...]

    @property
    def home(self) -> Home:
        """The home is the one that `--home` names, or else the default."""
        return Home.at(self.named_home)

    def home_around(self, artifact: Artifact) -> Home:
        """Return the home that `--home` names, or else the one that the artifact lies in, or else the default."""
        if self.named_home:
            return self.home
        store = ArtifactStore.holding(artifact)
        return Home.at(store.root) if store else self.home

    def load_experiment(self, source: str, *more_overrides: str) -> Experiment:
        """Load a file, a preset or a run, with the `--set` overrides and then any others."""
        return load_experiment(source, [*self.overrides, *more_overrides], home=self.named_home)

    def find_artifact(self, source: str) -> Path:
        """Return the folder of the artifact that an argument names, by its path or as in `NAME:real/0`."""
        return find_artifact(source, self.home)

    def write_page(self, html: str, chosen_path: Path | None, kind: str, *subjects: str) -> Path:
        """Write a page where `--output` says, or else in the home under its kind and subjects. Return its path."""
        if chosen_path:
            path = user_path(chosen_path, field="output")
        else:
            name = "-".join([kind, *(Path(subject).stem for subject in subjects)])
            digest = sha256_of_json(html)[:8]  # so that a page with other content doesn't replace this one
            path = self.home.root / "pages" / f"{name[:_MAX_PAGE_NAME_LENGTH]}-{digest}.html"

        if path.suffix.lower() not in (".html", ".htm"):  # so that a slip can't overwrite data
            raise BadInput(f"--output {path} is not a page. End its name with .html.", file=path, field="output")
        write_atomically(path, html.encode())
        return path


class _Command(click.Command):
    """A `_Command` gathers the options that commands share into a `Call`, which its function gets as `call`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        remaining_args = super().parse_args(ctx, args)
        overrides = ctx.params.pop("overrides", ())
        workers = ctx.params.pop("workers", None)
        if workers:
            overrides += (f"execution.workers={workers}",)
        ctx.params["call"] = Call(ctx.obj, ctx.params.pop("home", None), overrides)
        return remaining_args


def command(
    name: str | None = None, *, takes_home: bool = True, takes_set: bool = True
) -> Callable[..., click.Command]:
    """Return a decorator that makes a function a click command, with `--json` and usually `--home` and `--set`.

    The function is given a `Call` and then its own options, and may return an exit status. Its docstring is its
    `--help`. If it has the option `--workers`, that reaches it as one of the call's overrides.
    """

    def decorate(function: Callable[..., int | None]) -> click.Command:
        click_command = click.command(name, cls=_Command)(function)
        if takes_home:
            click_command.params.append(_HOME_OPTION)
        if takes_set:
            click_command.params.append(_SET_OPTION)
        click_command.params.append(_JSON_OPTION)
        return click_command

    return decorate


def require_safe_name(name: str) -> None:
    """Refuse a `--name` that can't name a file, a Dagster asset and an MLflow model."""
    try:
        safe_name(name)
    except ValueError as error:
        raise BadInput(f"--name {error}.", field="name") from None
