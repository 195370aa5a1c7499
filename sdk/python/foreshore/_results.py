"""What requests give back. Times are microseconds since 1970."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

from ._errors import Error, of_kind
from ._native import Item

Outcome: TypeAlias = Literal["applied", "superseded", "queued", "buffered", "rejected"]


@dataclass(frozen=True, slots=True)
class Receipt:
    """The answer to a write."""

    outcome: Outcome
    """That of the first operation to take effect, if any did."""
    outcomes: list[Outcome]
    position: str
    """A read at or beyond this shows the write. For a queued one, where the edge stood."""
    rejected: dict[int, Error]
    """The operations of an independent write that were refused, by their index."""
    timestamp: int | None = None
    """The write's own, or the winner's if it was superseded."""
    version: str | None = None
    entry: int | None = None
    """The outbox entry that holds a queued write."""

    @classmethod
    def _parse(cls, text: str) -> Self:
        fields = json.loads(text)
        causes = fields.pop("rejected", [])
        rejected = {it["index"]: of_kind(it["kind"], it["message"]) for it in causes}
        return cls(rejected=rejected, **fields)


@dataclass(frozen=True, slots=True)
class CallResult:
    """The answer to a call."""

    outcome: Literal["applied", "queued"]
    position: str
    result: Any = None
    """For a queued call it is tentative, and None if the edge lacks the data to run it."""
    entry: int | None = None

    @classmethod
    def _parse(cls, text: bytes) -> Self:
        return cls(**json.loads(text))


@dataclass(frozen=True, slots=True)
class Page:
    """Some of a scan's items."""

    items: list[Item]
    next: str | None
    """The `resume` of the page after it, or None if there is none. It is safe in a URL."""


@dataclass(frozen=True, slots=True)
class Change:
    """What happened to one item, or to the keys from `key` up to `stop`."""

    op: Literal["put", "delete", "delete_range"]
    ns: str
    id: str
    key: bytes
    stop: bytes | None
    timestamp: int
    item: Item | None
    previous: Item | None


@dataclass(frozen=True, slots=True)
class Event:
    """One step of a watch. `pending` and `undone` are an edge's queued and refused writes."""

    kind: Literal["state", "commit", "progress", "pending", "undone"]
    changes: list[Change]
    position: str | None
    """Where to resume `after`, once the event has been dealt with."""
    time: int | None
    author: str | None
    background: bool
    entry: int | None
    cause: str | None

    @classmethod
    def _parse(cls, fields: dict[str, Any]) -> Self:
        changes = [Change(**change) for change in fields.pop("changes")]
        return cls(changes=changes, **fields)


@dataclass(frozen=True, slots=True)
class LiveChange:
    """One step in changing a list. Its indexes are in the list as the steps before have left it."""

    op: Literal["insert", "update", "move", "remove"]
    index: int
    item: Item
    """As it has become. For `remove`, as it was."""
    from_index: int | None
    """For `move`, where the item is taken from before it is inserted at `index`."""


@dataclass(frozen=True, slots=True)
class LiveResult:
    """A live query's result at one moment, and how it differs from the one before."""

    items: list[Item]
    changes: list[LiveChange]
    """Applied in order, they turn the previous items into these. At first they insert them all."""
    position: str

    @classmethod
    def _parse(cls, fields: dict[str, Any], items: list[Item]) -> Self:
        """Also applies the changes to `items`."""
        changes = []
        for change in fields["changes"]:
            op, index, item, source = (change[it] for it in ("op", "index", "item", "from_index"))
            if op == "remove":
                item = items.pop(index)
            elif op == "update":
                items[index] = item
            else:
                if op == "move":
                    del items[source]
                items.insert(index, item)
            changes.append(LiveChange(op, index, item, source))
        return cls(list(items), changes, fields["position"])


@dataclass(frozen=True, slots=True)
class SeriesEvent:
    """An event of a series. `item.value` and `item.json()` are its value."""

    time: int
    id: str
    item: Item

    @classmethod
    def _among(cls, items: list[Item]) -> list[Self]:
        return [cls(*name, item) for item in items if (name := item._event())]


@dataclass(frozen=True, slots=True)
class Group:
    """The statistics of the items that share a value for each term of `group_by`."""

    group: tuple[Any, ...]
    value: Any


@dataclass(frozen=True, slots=True)
class Aggregated:
    """The answer to an aggregate."""

    value: Any
    """For a list of statistics, a list. None if there is a `group_by`."""
    matched: int
    skipped: int
    """Always 0: a value of the wrong type is an error."""
    index: str | None
    position: str
    groups: list[Group] = field(default_factory=list)
    """In ascending order."""

    @classmethod
    def _parse(cls, fields: dict[str, Any], is_list_of_one: bool) -> Self:
        """The node gives a list only for several statistics."""

        def value(given: Any) -> Any:
            return [given] if is_list_of_one else given

        if "groups" in fields:
            groups = fields["groups"]
            fields["groups"] = [Group(tuple(it["group"]), value(it["value"])) for it in groups]
        else:
            fields["value"] = value(fields["value"])
        return cls(**fields)


@dataclass(frozen=True, slots=True)
class Scheduled:
    """Says that the core has a delayed task, durably."""

    id: str
    due: int
    """No part of it runs before this."""
