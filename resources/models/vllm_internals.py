"""Runs inside vLLM's workers, and makes a pooling model give an inner layer's states in place of its last.

They are the states that vLLM's `extract_hidden_states` reads. That would write every token's to a file, after running
every layer.
"""

import copy
from typing import Any


class LayerChoice:
    def give_layer(self: Any, layer: int) -> bool:
        """False if the model does not expose its layers."""
        from vllm.model_executor.models.interfaces import supports_eagle3

        if not supports_eagle3(model := self.get_model()):
            return False
        model.set_aux_hidden_state_layers((layer,))
        model.register_forward_hook(lambda _, __, last_and_inner: last_and_inner[1][0])
        for stack in model.modules():
            if getattr(stack, "aux_hidden_state_layers", None) and hasattr(stack, "end_layer"):
                stack.end_layer = max(layer, 1)  # the final norm needs a layer before it
                if not layer:  # which may overwrite its input
                    stack.layers[0].register_forward_pre_hook(lambda _, given: copy.deepcopy(given))
        return True
