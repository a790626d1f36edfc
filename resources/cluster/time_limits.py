"""A time limit is read here, whether it is written as sbatch takes it (`1-12:00`) or with a unit (`4h`)."""

import re

_SECONDS_PER_UNIT = {"m": 60, "h": 3600, "d": 86_400}
# For each form that sbatch takes, with `n` for a number, the seconds that each of its numbers counts.
_SECONDS_PER_NUMBER = {
    "n": (60,),
    "n:n": (60, 1),
    "n:n:n": (3600, 60, 1),
    "n-n": (86_400, 3600),
    "n-n:n": (86_400, 3600, 60),
    "n-n:n:n": (86_400, 3600, 60, 1),
}


def seconds_in(limit: str) -> int | None:
    """Return a time limit in seconds, or None if the text is not a time."""
    form = re.sub(r"[0-9]{1,6}", "n", limit)
    numbers = re.findall(r"[0-9]+", limit)

    scales: tuple[int, ...] | None
    if re.fullmatch(r"n[mhdMHD]", form):
        scales = (_SECONDS_PER_UNIT[form[1].lower()],)
    else:
        scales = _SECONDS_PER_NUMBER.get(form)

    if scales is None or len(scales) != len(numbers):
        return None
    return sum(int(number) * scale for number, scale in zip(numbers, scales, strict=True))
