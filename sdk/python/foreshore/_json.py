"""Writes Python's values as JSON, in forms that filters compare and sort correctly."""

from __future__ import annotations

import json
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from types import ModuleType
from typing import Any

from ._errors import InvalidError

# The standard encoder cannot write a number from its digits. It writes this string instead, which
# is then replaced. Half a surrogate pair is not valid in any text that can be stored.
_NUMBER = "\ud800"


def encode(given: object) -> bytes:
    numbers: list[str] = []

    def convert(value: object) -> object:
        if not isinstance(value, Decimal):
            return _simpler(value)
        if not value.is_finite():
            raise ValueError(f"{value!r} is not a finite number")
        numbers.append(str(value))
        return _NUMBER

    try:
        text = json.dumps(
            given, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=convert
        )
        # If the value has such a string of its own, the marks stay, and `encode` refuses them.
        if numbers and len(parts := text.split(f'"{_NUMBER}"')) == len(numbers) + 1:
            text = "".join(a + b for a, b in zip(parts, [*numbers, ""], strict=True))
        return text.encode()
    except ValueError as cause:
        raise InvalidError(f"the value cannot be written as JSON: {cause}") from None


def _simpler(value: object) -> object:
    if isinstance(value, datetime):
        # In one zone, text sorts as time does. So does a fraction of any length, since `+` sorts
        # before `.` and the digits. `Z` would sort after them.
        return (value if value.utcoffset() is None else value.astimezone(UTC)).isoformat()
    if isinstance(value, date):
        return value.isoformat()
    # A program that has one of numpy's values has imported it.
    numpy = sys.modules.get("numpy")
    if numpy is not None and (plain := _from_numpy(numpy, value)) is not None:
        return plain
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


def _from_numpy(numpy: ModuleType, value: Any) -> object:
    """None if it has no form in JSON."""
    if isinstance(value, numpy.ndarray):
        return list(value) if value.ndim else value[()]
    if isinstance(value, numpy.datetime64):
        if isinstance(plain := value.item(), date):
            return plain
        # It is finer than a `datetime`, or else is no time at all.
        rounded = value.astype("datetime64[us]")
        if isinstance(plain := rounded.item(), datetime):
            return plain if rounded == value else str(value)
        raise ValueError(f"{value!r} is not a time in the years 1 to 9999")
    if isinstance(value, numpy.longdouble):
        return Decimal(str(value))
    # A duration is one of numpy's integers, but would lose its unit.
    if isinstance(value, numpy.timedelta64):
        return None
    is_plain = isinstance(value, (numpy.bool_, numpy.integer, numpy.floating))
    return value.item() if is_plain else None
