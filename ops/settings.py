"""All settings share a base class and types that are frozen, strict about keys, and lenient about numbers' form.

Users write settings in an experiment's YAML file. A *recipe* is the part of them that shapes one partition of an asset.
It is hashed into that partition's *fingerprint*, which names its output in the *store*, so changing a recipe builds the
output again.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from resources.runtime.addresses import without_passwords

AUTO = "auto"

_LONGEST_QUOTED_VALUE = 64  # characters, in a line that says what changed


@dataclass(frozen=True)
class AddedLater:
    """`AddedLater` marks a setting that is newer than some stores: `Annotated[int, AddedLater(old_behaviour=0)]`.

    The setting stays out of fingerprints while it has that value, so that an upgrade rebuilds nothing.
    """

    old_behaviour: Any


class EntryOf(str):
    """`EntryOf` is the key of a list in an experiment file, such as `awr.seeds`, of which a recipe has one entry."""


class CountedIn(str):
    """`CountedIn` is the key of a count in an experiment file, such as `dataset.shards`. A recipe has one's number."""


class Conflict(ValueError):
    """A validator that reads several keys raises `Conflict` to say which of them to change."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Secret(ValueError):
    """A validator raises `Secret` when the value that it refuses must not be repeated in the message."""


class Settings(BaseModel):
    """Every section of an experiment file, and every recipe, is a subclass of `Settings`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    @classmethod
    def part_of(cls, source: "Settings", **changes: Any) -> Self:
        """Make an instance from those keys of `source` that this class has, with `changes` on top."""
        shared = {key: value for key, value in source if key in cls.model_fields}
        return cls(**(shared | changes))

    def without(self, *keys: str) -> Self:
        """Return a copy with these keys at their defaults, for keys that have no effect and must not be hashed."""
        defaults = {key: type(self).model_fields[key].default for key in keys}
        return self.model_copy(update=defaults)

    def keys_at_defaults(self, keys: Iterable[str]) -> set[str]:
        """Return those of the keys that have their default values."""
        return {key for key in keys if getattr(self, key) == type(self).model_fields[key].default}

    def unused_keys(self) -> list[str]:
        """Return the keys that have no effect, given the others, so that no report lists them. They may be dotted."""
        return []

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys or sections that have other names here.

        A report lists a recipe's `seed`, and each key that is in a section or is given one by this.
        """
        return {}

    def identity(self) -> dict[str, Any]:
        """Return the values that a fingerprint covers, as plain JSON."""
        identity: dict[str, Any] = {}
        for key, field in type(self).model_fields.items():
            value = getattr(self, key)
            if AddedLater(old_behaviour=value) in field.metadata:
                continue
            if isinstance(value, Settings):
                identity[key] = value.identity()
            elif isinstance(value, tuple):
                identity[key] = [entry.identity() if isinstance(entry, Settings) else entry for entry in value]
            else:
                identity[key] = value
        return identity


def flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn sections into dotted keys, so that `{"awr": {"beta": 5}}` becomes `{"awr.beta": 5}`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def set_dotted_key(nested: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key such as `awr.beta` in nested dictionaries, and make the sections that are missing."""
    *section_names, name = key.split(".")
    section = nested
    for section_name in section_names:
        section = section.setdefault(section_name, {})
    section[name] = value


def changed_settings(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    """Map each dotted key whose value differs to words such as `awr.beta changed from 10 to 5`."""
    old = flatten(before)
    new = flatten(after)

    changes = {}
    for key in dict.fromkeys([*new, *old]):
        if old.get(key) == new.get(key):
            continue
        old_text = without_passwords(format_value(old.get(key)))
        new_text = without_passwords(format_value(new.get(key)))
        if _fits_in_a_line(old_text) and _fits_in_a_line(new_text):
            changes[key] = f"{key} changed from {old_text} to {new_text}"
        else:
            changes[key] = f"{key} changed"
    return changes


def _fits_in_a_line(text: str) -> bool:
    return len(text) <= _LONGEST_QUOTED_VALUE and "\n" not in text


def format_value(value: Any) -> str:
    """Format a setting's value for a message, as a user would type it. None is `unset`."""
    if value is None:
        return "unset"
    if isinstance(value, str):
        return value
    return json.dumps(value).removesuffix(".0")


def closest_match(word: str, choices: Iterable[str]) -> str:
    """Return the choice whose spelling is closest to `word`, ignoring case."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0)
    return by_lower_case[matches[0]]


def safe_name(name: str) -> str:
    """Return `name` if it can name a file, a Dagster asset and an MLflow model, and else raise `ValueError`."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", name):
        raise ValueError(
            "must be at most 80 ASCII letters, digits, dots, dashes or underscores, "
            "starting with a letter or digit, as in my-study"
        )
    return name


def _parse_number(value: Any) -> Decimal:
    """Read a number or its text exactly, so that `1e6` can count as a whole number."""
    if isinstance(value, str) and "," in value:
        raise ValueError("write numbers without commas, as in 1000, 1_000, 1e3 or 0.5")
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        raise ValueError("must be a number, such as 1000, 1e6 or 0.5") from None
    if not number.is_finite() or number.adjusted() > 17:
        raise ValueError("must be a finite number below 1e18")
    return number


def _parse_int(value: Any) -> int:
    number = _parse_number(value)
    if number != number.to_integral_value():
        raise ValueError("must be a whole number")
    return int(number)


def _parse_float(value: Any) -> float:
    return float(_parse_number(value)) + 0.0  # adding zero turns -0.0 into 0.0, so that both hash alike


def _parse_positive_or_auto(value: Any) -> float | str:
    problem = f"must be {AUTO}, or a finite number greater than 0"
    if isinstance(value, str):
        if value.lower() == AUTO:
            return AUTO
        if value.isalpha():
            raise ValueError(problem)

    number = _parse_float(value)
    if number <= 0:
        raise ValueError(problem)
    return number


def _require_distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise ValueError("must have at least one entry")
    if len(set(values)) < len(values):
        raise ValueError("must not repeat an entry")
    return values


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,)
    return value


Whole = Annotated[int, BeforeValidator(_parse_int)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(ge=0)]
Real = Annotated[float, BeforeValidator(_parse_float)]
Positive = Annotated[Real, Field(gt=0)]
PositiveOrAuto = Annotated[float | Literal["auto"], BeforeValidator(_parse_positive_or_auto)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]

Distinct = AfterValidator(_require_distinct)
"""It marks a list that must have at least one entry, and none twice."""
AnyCase = BeforeValidator(_lower_case)
"""It marks a choice among fixed words, where letter case can't matter."""
Listed = BeforeValidator(_as_list)
"""It marks a list that often has one entry, and so may be written as that string alone, or left empty."""
