"""What all settings share: frozen, strict about keys, and lenient about how numbers are typed."""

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


@dataclass(frozen=True)
class AddedLater:
    """Marks a setting that is newer than some stores: `Annotated[int, AddedLater(old_behaviour=0)]`.

    It stays out of fingerprints while it has that value, so that an upgrade rebuilds nothing.
    """

    old_behaviour: Any


class Conflict(ValueError):
    """Raised by a validator that reads several keys, to say which one to change."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Secret(ValueError):
    """Raised by a validator when the value must not be repeated in the message."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    @classmethod
    def part_of(cls, whole: "Settings", **changes: Any) -> Self:
        """The keys of `whole` that this class has."""
        return cls(**{key: value for key, value in whole if key in cls.model_fields} | changes)

    def without(self, *keys: str) -> Self:
        """With these keys at their defaults. For keys that have no effect, and so must not change a fingerprint."""
        return self.model_copy(update={key: type(self).model_fields[key].default for key in keys})

    def identity(self) -> dict[str, Any]:
        """The values that a fingerprint covers, as plain JSON."""
        identity = {}
        for key, field in type(self).model_fields.items():
            value = getattr(self, key)
            if AddedLater(value) not in field.metadata:
                plain = list(value) if isinstance(value, tuple) else value
                identity[key] = value.identity() if isinstance(value, Settings) else plain
        return identity


def flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"awr": {"beta": 5}}` becomes `{"awr.beta": 5}`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def put_at(nested: dict[str, Any], key: str, value: Any) -> None:
    """Sets a key such as `awr.beta`, and makes the sections that it lacks."""
    *sections, word = key.split(".")
    for section in sections:
        nested = nested.setdefault(section, {})
    nested[word] = value


def changed_settings(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    """For each key that differs, words such as `awr.beta changed from 10 to 5`."""
    old, new = flatten(before), flatten(after)
    changes = {}
    for key in dict.fromkeys([*new, *old]):
        if old.get(key) != new.get(key):
            was = without_passwords(shown(old.get(key)))
            now = without_passwords(shown(new.get(key)))
            fits_a_line = max(len(was), len(now)) <= 64 and "\n" not in was + now
            changes[key] = f"{key} changed" + (f" from {was} to {now}" if fits_a_line else "")
    return changes


def shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value).removesuffix(".0")


def nearest(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    return by_lower_case[get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0)[0]]


def _number(value: Any) -> Decimal:
    if isinstance(value, str) and "," in value:
        raise ValueError("write numbers without commas, as in 1000, 1_000, 1e3 or 0.5")
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        raise ValueError("must be a number, such as 1000, 1e6 or 0.5") from None
    if not number.is_finite() or number.adjusted() > 17:
        raise ValueError("must be a finite number below 1e18")
    return number


def _whole(value: Any) -> int:
    if (number := _number(value)) != number.to_integral_value():
        raise ValueError("must be a whole number")
    return int(number)


def _real(value: Any) -> float:
    return float(_number(value)) + 0.0  # adding zero turns -0.0 into 0.0, so that both hash alike


def _positive_or_auto(value: Any) -> float | str:
    if isinstance(value, str) and value.lower() == AUTO:
        return AUTO
    if (isinstance(value, str) and value.isalpha()) or (number := _real(value)) <= 0:
        raise ValueError(f"must be {AUTO}, or a finite number greater than 0")
    return number


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise ValueError("must have at least one entry")
    if len(set(values)) < len(values):
        raise ValueError("must not repeat an entry")
    return values


def safe_name(name: str) -> str:
    """One that can name a file, a Dagster asset and an MLflow model."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", name):
        raise ValueError(
            "must be at most 80 ASCII letters, digits, dots, dashes or underscores, "
            "starting with a letter or digit, as in my-study"
        )
    return name


Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(ge=0)]
Real = Annotated[float, BeforeValidator(_real)]
Positive = Annotated[Real, Field(gt=0)]
PositiveOrAuto = Annotated[float | Literal["auto"], BeforeValidator(_positive_or_auto)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Distinct = AfterValidator(_distinct)
# For a choice among fixed words, where letter case can't matter.
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
# For a list that is often of one.
Listed = BeforeValidator(lambda value: () if value is None else (value,) if isinstance(value, str) else value)
