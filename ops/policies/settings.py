"""These are the choices of architecture that recipes and checkpoints name, and that both torch and Flax follow.

A *recipe* holds the settings that shape an asset. A *label* is a network's second input, beside the observation, and is
usually a language model's hidden state.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ops.settings import AUTO, AddedLater
from resources import plugins

NO_ENCODER = "none"
CRAFTAX_ENCODER = "craftax"


def _parse_encoder(name: Any) -> str:
    if name is None:
        return NO_ENCODER
    if isinstance(name, str):
        if name.lower() in (NO_ENCODER, CRAFTAX_ENCODER, AUTO):
            return name.lower()
        if plugins.is_reference(name) or plugins.is_pinned(name):
            return name
    raise ValueError(f"must be {NO_ENCODER}, {CRAFTAX_ENCODER}, {AUTO}, or a function, as in my_game:encode")


EncoderName = Annotated[str, BeforeValidator(_parse_encoder), AddedLater(old_behaviour=NO_ENCODER)]
"""It names the function that turns observations into a network's inputs. In a recipe it is pinned, and never `auto`."""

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
