"""`craftline init` writes a preset as a YAML file, with each setting's description as a comment.

A *preset* is an experiment file that comes with Craftline, such as `demo`.
"""

import json
import textwrap
from pathlib import Path
from typing import Any

from ops.evaluation.settings import EvaluationSection
from ops.settings import Settings, format_value
from pipeline.experiments import PRESETS, load_experiment
from resources.errors import BadInput

_COMMENT_WIDTH = 100


def write_starter(preset: str, path: Path) -> None:
    """Write a new experiment file that extends a preset and lists all its settings. It never overwrites a file."""
    if preset not in PRESETS:
        raise BadInput(f"There is no preset {preset}. Choose one of {', '.join(PRESETS)}.", field="preset")

    lines = [
        f"# Every setting, with its value in the preset `{preset}`. Change some, and delete the rest if you like.",
        f"extends: {preset}",
        *_commented_lines(load_experiment(preset).with_auto_arms(), indent=""),
    ]
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")
    except OSError as error:
        raise BadInput(
            f"{path} can't be written ({error.strerror}). Choose another with --output.", file=path
        ) from error


def as_yaml_value(value: Any) -> str:
    """Return a setting's value as one line of YAML."""
    if value is None:
        return "null"
    if isinstance(value, dict) and value:
        return json.dumps(value, default=lambda settings: settings.model_dump(exclude_defaults=True))
    if isinstance(value, tuple):
        return f"[{', '.join(map(as_yaml_value, value))}]"
    if isinstance(value, str) and (value.endswith(":") or ": " in value or " #" in value):
        return json.dumps(value)  # unquoted, it would be read as a key or cut at a comment
    return format_value(value)


def _commented_lines(settings: Settings, indent: str) -> list[str]:
    is_top_level = not indent
    comment_prefix = f"{indent}# "

    lines = []
    for key, value in settings:
        if is_top_level:
            lines.append("")
        description = type(settings).model_fields[key].description or ""
        lines += textwrap.wrap(
            description, _COMMENT_WIDTH, initial_indent=comment_prefix, subsequent_indent=comment_prefix
        )

        if isinstance(value, Settings):
            lines.append(f"{indent}{key}:")
            lines += _commented_lines(value, indent + "  ")
        elif is_top_level and key == "name":
            lines.append("# name: my-study")  # left unset, the name comes from the file's
        elif key == "margin" and isinstance(settings, EvaluationSection) and value is not None:
            lines.append(f"{indent}# margin: {as_yaml_value(value)}")  # so that it holds only in the preset's game
        else:
            lines.append(f"{indent}{key}: {as_yaml_value(value)}")
    return lines
