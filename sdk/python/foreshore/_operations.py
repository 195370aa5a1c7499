"""The parts of a write."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _arguments as arguments
from ._arguments import Duration, Key, Time, keywords
from ._native import Operation

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@dataclass(frozen=True, slots=True)
class Put:
    """Sets one item. A value that is not bytes is stored as JSON."""

    ns: str
    id: str
    value: Any
    _: KW_ONLY
    key: Key = b""
    vector: ArrayLike | None = None
    timestamp: Time | None = None
    ttl: Duration | None = None
    if_version: str | None = None
    if_absent: bool = False

    def _encode(self) -> Operation:
        options = {
            "key": arguments.key(self.key),
            "timestamp": self.timestamp,
            "ttl": self.ttl,
            "if_version": self.if_version,
            "if_absent": self.if_absent,
        }
        value = arguments.value(self.value)
        vector = None if self.vector is None else arguments.vectors(self.vector)
        return Operation.put(self.ns, self.id, value, vector, keywords("put", options))


@dataclass(frozen=True, slots=True)
class Patch:
    """Merges JSON into an item, where None removes a field, and then adds to its numbers."""

    ns: str
    id: str
    merge: Any = None
    _: KW_ONLY
    key: Key = b""
    add: Mapping[str, float | Decimal] | None = None
    if_version: str | None = None
    if_exists: bool = False
    queue: bool = False

    def _encode(self) -> Operation:
        options = {
            "key": arguments.key(self.key),
            "add": [f"{field}={by!s}" for field, by in (self.add or {}).items()],
            "if_version": self.if_version,
            "if_exists": self.if_exists,
            "queue": self.queue,
        }
        merge = None if self.merge is None else arguments.value(self.merge)
        return Operation.patch(self.ns, self.id, merge, keywords("patch", options))


@dataclass(frozen=True, slots=True)
class Delete:
    """Deletes one item."""

    ns: str
    id: str
    _: KW_ONLY
    key: Key = b""
    timestamp: Time | None = None
    if_version: str | None = None

    def _encode(self) -> Operation:
        options = {
            "key": arguments.key(self.key),
            "timestamp": self.timestamp,
            "if_version": self.if_version,
        }
        return Operation.delete(self.ns, self.id, keywords("delete", options))


@dataclass(frozen=True, slots=True)
class DeleteRange:
    """Deletes a record's keys from `start` up to but without `stop`: by default, all of them."""

    ns: str
    id: str
    _: KW_ONLY
    start: Key = b""
    stop: Key | None = None
    timestamp: Time | None = None

    def _encode(self) -> Operation:
        options = {
            "start": arguments.key(self.start),
            "stop": self.stop,
            "timestamp": self.timestamp,
        }
        return Operation.delete(self.ns, self.id, keywords("delete", options))


@dataclass(frozen=True, slots=True)
class Append:
    """Adds an event to a series. Its time and id name it, so a repeat changes nothing."""

    ns: str
    series: str
    value: Any
    _: KW_ONLY
    time: Time
    id: str

    def _encode(self) -> Operation:
        time, value = arguments.time(self.time), arguments.value(self.value)
        return Operation.append(self.ns, self.series, time, self.id, value)


Op: TypeAlias = Put | Patch | Delete | DeleteRange | Append
