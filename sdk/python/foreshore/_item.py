"""The parts of `Item` that call other Python code, which its native half must not."""

import json
from collections.abc import Callable
from typing import Any

from ._native import Item


def _json(item: Item, *, parse_float: Callable[[str], Any] | None = None) -> Any:
    """The value, parsed. With `parse_float=Decimal`, numbers keep all their digits."""
    return json.loads(item.value, parse_float=parse_float)


def _vector(item: Item) -> Any:
    """A read-only array of float32 over the item's own memory."""
    if (packed := item._vector()) is None:
        return None
    import numpy  # Slow to load, and many programs have no vectors.

    return numpy.frombuffer(packed, "<f4")


for _name, _member in {"json": _json, "vector": property(_vector)}.items():
    setattr(Item, _name, _member)
