"""A prompt as the messages of OpenAI's chat routes, which vLLM's also take."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image


def user_messages(text: str, image: np.ndarray | None) -> list[dict[str, Any]]:
    if image is None:
        return [{"role": "user", "content": text}]
    png = io.BytesIO()
    Image.fromarray(image).save(png, "png")
    picture = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
    return [{"role": "user", "content": [{"type": "text", "text": text}, {"type": "image_url", "image_url": picture}]}]
