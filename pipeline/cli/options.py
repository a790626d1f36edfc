"""Options that several commands take."""

from pathlib import Path

import click

from ops.settings import safe_name
from resources.errors import BadInput

experiment = click.argument("source", metavar="EXPERIMENT")
home = click.option(
    "--home",
    type=click.Path(path_type=Path, readable=False),
    help="Folder of the store and history. Default: CRAFTLINE_HOME, else ./.craftline.",
)
overrides = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a setting. Repeatable."
)
# `main` reads this flag itself, since even a usage error must come out as JSON.
as_json = click.option("--json", is_flag=True, expose_value=False, help="Print one JSON document on stdout.")


def require_safe_name(name: str) -> None:
    try:
        safe_name(name)
    except ValueError as error:
        raise BadInput(f"--name {error}.", field="name") from None
