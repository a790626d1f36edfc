"""These are the choices of architecture that recipes and checkpoints name, and that both torch and Flax follow.

A *recipe* holds the settings that shape an asset. A *label* is a network's second input, beside the observation, and is
usually a language model's hidden state.
"""

from typing import Literal

Fusion = Literal["dual_concat", "concat_raw", "gated_proj", "residual_gated"]
"""A fusion says how a label h joins the first layer's features x. W is a linear layer, and g a learned gate.

dual_concat       [x, tanh(W h)]
concat_raw        [x, h]
gated_proj        [x, sigmoid(g) * tanh(W layer_norm(h))]
residual_gated    x + sigmoid(g) * tanh(W layer_norm(h))
"""

CLOSED_GATE = -4.0  # a gate's logit at the start, which lets 2% through
LAYER_NORM_EPSILON = 1e-5  # torch's default. Flax has another

ImportedLayout = Literal[
    "symbolic", "dual_concat", "concat_raw", "gated_proj", "residual_gated", "pixels", "pixels_hidden", "recurrent"
]
"""A layout names the architecture of an imported network. `imported_networks.py` describes each."""
