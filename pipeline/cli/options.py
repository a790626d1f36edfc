"""Options that several commands take."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from assets.settings import Experiment
from ops.settings import safe_name
from pipeline.cli.output import Output
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.files import user_path, write_atomically
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore

PATH = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1)
experiment = click.argument("source", metavar="EXPERIMENT")
sources = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
page = click.option("--output", "-o", "page", type=PATH, help="The page to write. Default: in the home's pages/.")
workers = click.option("--workers", type=COUNT, metavar="N", help="Short for --set execution.workers=N.")

_HOME = click.Option(
    ["--home"], type=PATH, help="Folder of the store and history. Default: CRAFTLINE_HOME, else ./.craftline."
)
_SET = click.Option(["--set", "overrides"], multiple=True, metavar="KEY=VALUE", help="Override a setting. Repeatable.")
# `main` reads this flag itself, since even a usage error must come out as JSON.
_JSON = click.Option(["--json"], is_flag=True, expose_value=False, help="Print one JSON document on stdout.")


@dataclass(frozen=True)
class Call:
    """What every command is given first: where to print, and the options that commands share."""

    output: Output
    named_home: Path | None
    overrides: tuple[str, ...]

    @property
    def home(self) -> Home:
        return Home.at(self.named_home)

    def home_around(self, artifact: Artifact) -> Home:
        """The home that was named, else the one that the artifact lies in, else the default."""
        store = ArtifactStore.holding(artifact)
        return Home.at(self.named_home or (store.root if store else None))

    def experiment(self, source: str, *more: str) -> Experiment:
        return load_experiment(source, [*self.overrides, *more])

    def write_page(self, html: str, chosen: Path | None, kind: str, *subjects: str) -> Path:
        name = "-".join([kind, *(Path(subject).stem for subject in subjects)])[:60]
        path = user_path(chosen, field="output") if chosen else self.home.root / "pages" / f"{name}.html"
        if path.suffix.lower() not in (".html", ".htm"):  # so that a slip can't overwrite data
            raise BadInput(f"--output {path} is not a page. End its name with .html.", file=path, field="output")
        write_atomically(path, html.encode())
        return path


def command(
    name: str | None = None, *, takes_home: bool = True, takes_set: bool = True
) -> Callable[..., click.Command]:
    def decorate(function: Callable[..., int | None]) -> click.Command:
        @functools.wraps(function)
        def run(home: Path | None = None, overrides: tuple[str, ...] = (), **own: Any) -> int | None:
            if count := own.pop("workers", None):
                overrides += (f"execution.workers={count}",)
            return function(Call(click.get_current_context().obj, home, overrides), **own)

        made = click.command(name)(run)
        made.params += [*[_HOME] * takes_home, *[_SET] * takes_set, _JSON]
        return made

    return decorate


def require_safe_name(name: str) -> None:
    try:
        safe_name(name)
    except ValueError as error:
        raise BadInput(f"--name {error}.", field="name") from None
