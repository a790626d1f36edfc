"""An experiment as commented YAML, for `craftline init`."""

import json
import textwrap
from pathlib import Path
from typing import Any

from ops.settings import Settings, shown
from pipeline.experiments import PRESETS, load_experiment
from resources.errors import BadInput


def write_starter(preset: str, path: Path) -> None:
    if preset not in PRESETS:
        raise BadInput(f"There is no preset {preset}. Choose one of {', '.join(PRESETS)}.", field="preset")
    header = f"# Every setting, with its value in the preset `{preset}`. Change some, and delete the rest if you like."
    lines = [header, f"extends: {preset}", *_commented(load_experiment(preset).with_auto_arms(), indent="")]
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")
    except OSError as error:
        raise BadInput(
            f"{path} can't be written ({error.strerror}). Choose another with --output.", file=path
        ) from error


def as_yaml_value(value: Any) -> str:
    if isinstance(value, dict) and value:
        return json.dumps(value, default=lambda own: own.model_dump(exclude_defaults=True))
    if isinstance(value, tuple):
        return f"[{', '.join(map(as_yaml_value, value))}]"
    return "null" if value is None else shown(value)


def _commented(settings: Settings, indent: str) -> list[str]:
    lines = []
    for key, value in settings:
        description = type(settings).model_fields[key].description or ""
        lines += [] if indent else [""]
        lines += textwrap.wrap(description, 100, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
        if isinstance(value, Settings):
            lines += [f"{indent}{key}:", *_commented(value, indent + "  ")]
        elif key == "name" and not indent:
            lines.append("# name: my-study")
        else:
            lines.append(f"{indent}{key}: {as_yaml_value(value)}")
    return lines
