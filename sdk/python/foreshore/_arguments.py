"""The forms that arguments may take, and the one that the native half reads."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeAlias

from ._errors import InvalidError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

Folder: TypeAlias = str | os.PathLike[str]
# Text stands for its UTF-8.
Key: TypeAlias = str | bytes
# With a zone; or microseconds since 1970; or RFC 3339.
Time: TypeAlias = datetime | int | str
# Seconds, or text such as "30d".
Duration: TypeAlias = timedelta | float | str


def key(given: Key) -> bytes:
    if isinstance(given, str):
        return given.encode()
    if isinstance(given, bytes):
        return given
    raise TypeError(f"a key is str or bytes, not {type(given).__name__}")


def optional_key(given: Key | None) -> bytes | None:
    return None if given is None else key(given)


def value(given: Any) -> bytes:
    """Bytes are stored as they are, and anything else as JSON."""
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    try:
        text = json.dumps(given, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        return text.encode()
    except ValueError as cause:
        raise InvalidError(f"the value cannot be written as JSON: {cause}") from None


def time(given: Time) -> str:
    return given.isoformat() if isinstance(given, datetime) else str(given)


def optional_time(given: Time | None) -> str | None:
    return None if given is None else time(given)


def duration(given: Duration) -> str:
    if isinstance(given, str):
        return given
    return f"{given.total_seconds() if isinstance(given, timedelta) else given:.6f}s"


def optional_duration(given: Duration | None) -> str | None:
    return None if given is None else duration(given)


def vectors(given: ArrayLike) -> NDArray[np.float32]:
    """An array of float32 is passed on as it is."""
    # Only now, since it takes longer to import than all the rest.
    import numpy as np

    return np.asarray(given, np.float32)


def names(given: Iterable[str]) -> list[str]:
    """One name alone is not a list of its letters."""
    return [given] if isinstance(given, str) else list(given)
