"""Self-contained pages. Whatever is put into one is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image


def render_page(template: str, **values: Any) -> str:
    """`template` is a path under `ops`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(template).render(values)


def data_uri(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def picture_uri(frame: np.ndarray) -> str:
    """From (H, W, 3) uint8."""
    image = io.BytesIO()
    Image.fromarray(frame).save(image, "webp", lossless=True)
    return data_uri(image.getvalue(), "webp")
