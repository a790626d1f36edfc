"""Pages are rendered from Jinja templates, with their images inside them, so that each is one file."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from ops.display.text import answer_in_words, format_confidence


def render_page(template: str, **values: Any) -> str:
    """Render a template, whose path is relative to `ops`, as HTML. Whatever `values` put into it is escaped."""
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["in_words"] = answer_in_words
    environment.filters["as_confidence"] = format_confidence
    return environment.get_template(template).render(values)


def data_uri(image: bytes, kind: str) -> str:
    """Return an image file as a data URI. `kind` is its format, such as "png"."""
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def picture_uri(frame: np.ndarray) -> str:
    """Return a (H, W, 3) uint8 frame as the data URI of a lossless image."""
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "webp", lossless=True)
    return data_uri(file.getvalue(), "webp")
