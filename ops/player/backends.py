"""Starting the back end that a player names."""

import pkgutil

from ops.execution import ExecutionSettings
from ops.labels.backends import hardware_of, the_loaded_model
from ops.player.settings import PlayerSpec
from ops.player.wording import worded_for_player
from resources.models.labeller import LabellerConfig
from resources.models.replier import Replier
from resources.plugins import Locations

BACKENDS = {
    "transformers": "resources.models.transformers_replier:TransformersReplier",
    "vllm": "resources.models.vllm_labeller:VllmLabeller",
    "openai": "resources.models.openai_replier:OpenAiReplier",
}


def start_replier(spec: PlayerSpec, fixed_prefix: str, locations: Locations, execution: ExecutionSettings) -> Replier:
    config = LabellerConfig(
        model=locations.get(spec.model, spec.model),
        revision=spec.revision,
        layer=-1,
        pooling="last",
        chat=True,
        dtype=spec.dtype,
        width=0,  # no state is read
        fixed_prefix=fixed_prefix,
        generate_tokens=max(spec.reasoning_tokens, 1),
        temperature=spec.temperature,
        **hardware_of(execution, execution.player_url),
    )
    with worded_for_player():
        return the_loaded_model(pkgutil.resolve_name(BACKENDS[spec.backend]), config)
