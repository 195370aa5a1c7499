"""The forms that arguments may take, and the one that the native half reads."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from collections.abc import Set as AbstractSet
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _json, _native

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
# Scopes, each with a filter.
Pairs: TypeAlias = Mapping[str, str] | Iterable[tuple[str, str]]


def key(given: Key) -> bytes:
    if isinstance(given, str):
        return given.encode()
    if isinstance(given, bytes):
        return given
    raise TypeError(f"a key is str or bytes, not {type(given).__name__}")


def value(given: Any) -> bytes:
    """Bytes are stored as they are, and anything else as JSON."""
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    return _json.encode(given)


def time(given: Time) -> str:
    return given.isoformat() if isinstance(given, datetime) else str(given)


def duration(given: Duration) -> str:
    if isinstance(given, str):
        return given
    return f"{given.total_seconds() if isinstance(given, timedelta) else given:.6f}s"


def vectors(given: ArrayLike) -> NDArray[np.float32]:
    """An array of float32 is passed on as it is."""
    # Only now, since it takes longer to import than all the rest.
    import numpy as np

    return np.asarray(given, np.float32)


def names(given: Iterable[str]) -> list[str]:
    """One name alone is not a list of its letters."""
    return [given] if isinstance(given, str) else list(given)


def _text(given: str) -> bytes:
    if not isinstance(given, str):
        raise TypeError(f"expected str, not {type(given).__name__}")
    return given.encode()


def _switch(given: bool) -> bytes:
    if given not in (True, False):
        raise TypeError(f"expected True or False, not {given!r}")
    return b"true" if given else b"false"


def _object(given: Mapping[str, object]) -> bytes:
    """A filter's parameters. A set serves as a list, since the order does not matter to `in`."""
    if not isinstance(given, Mapping):
        raise TypeError(f"expected a mapping, not {type(given).__name__}")
    return _json.encode(
        {name: list(it) if isinstance(it, AbstractSet) else it for name, it in given.items()}
    )


def pairs(given: Pairs) -> list[tuple[str, str]]:
    return list(given.items() if isinstance(given, Mapping) else given)


def _pairs(given: Pairs) -> bytes:
    return _json.encode(pairs(given))


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "switch": _switch,
    "integer": lambda given: b"%d" % operator.index(given),
    "size": lambda given: str(given).encode(),
    "text": _text,
    "texts": _text,
    "fields": lambda given: b",".join(map(_text, names(given))),
    "key": key,
    "object": _object,
    "pairs": _pairs,
    "time": lambda given: time(given).encode(),
    "duration": lambda given: duration(given).encode(),
}
_KINDS = _native.option_kinds()


def keywords(method: str, given: Mapping[str, Any]) -> list[tuple[str, bytes]]:
    """Encodes a method's keyword arguments, which the native half declares. None means absent."""
    kinds = _KINDS[method]
    if unknown := given.keys() - kinds.keys():
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")
    return [
        (name, _ENCODERS[kinds[name]](one))
        for name, it in given.items()
        if it is not None
        for one in (names(it) if kinds[name] == "texts" else [it])
    ]
