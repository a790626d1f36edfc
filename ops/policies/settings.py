"""Choices of architecture, which recipes and checkpoints both name."""

from typing import Literal

Fusion = Literal["dual_concat", "concat_raw", "gated_proj", "residual_gated"]


CLOSED_GATE = -4.0  # a gate's logit at the start, which lets 2% through

Layout = Literal[
    "symbolic", "dual_concat", "concat_raw", "gated_proj", "residual_gated", "pixels", "pixels_hidden", "recurrent"
]


LAYER_NORM_EPSILON = 1e-5
