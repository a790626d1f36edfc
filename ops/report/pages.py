"""Self-contained pages. Whatever is put into one is escaped."""

from pathlib import Path
from typing import Any

import jinja2


def render_page(template: str, **values: Any) -> str:
    """`template` is a path under `ops`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(template).render(values)
