"""The API whose methods wait. They release the GIL meanwhile, and Ctrl-C interrupts them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from . import _arguments as arguments
from . import _native
from . import _options as takes
from . import _shared as shared
from ._arguments import Duration, Folder, Key, Time
from ._native import Item, Task
from ._operations import Append, Delete, Op, Put
from ._results import Aggregated, CallResult, Event, Receipt, Scheduled, SeriesEvent

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def connect(folder: Folder, *, timeout: Duration = 10) -> Db:
    """Connects as the member in `folder`: a profile from `login`, or a running node's folder."""
    return Db(_native.connect(Path(folder).absolute(), arguments.duration(timeout)).wait())


def login(ticket: str, folder: Folder, *, address: str | None = None) -> Db:
    """Redeems a ticket into the profile `folder`, and connects: to `address`, if not the core."""
    return Db(_native.login(ticket, Path(folder).absolute(), address).wait())


def open(folder: Folder, **options: Unpack[takes.EdgeOptions]) -> Db:
    """Runs an edge in this process, or attaches to the process that runs it in `folder`."""
    return Db(shared.share(folder, **options).wait())


class Watch:
    """The events of a scope, in order and with no gap, until it is closed."""

    def __init__(self, events: _native.Events) -> None:
        self._events = events

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if (fields := self._events.next().wait()) is None:
            raise StopIteration
        return Event._parse(fields)

    def close(self) -> None:
        """Also ends a loop over it on another thread."""
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Db(shared.Base):
    """A handle on a node, which any number of threads may share.

    It reads its own writes, and never an older state than it has seen. Requests are retried until
    their timeout, and a retried write takes effect at most once.
    """

    __slots__ = ()

    def get(self, ns: str, id: str, key: Key = b"") -> Item | None:
        """Reads one item. Most records have only the item with the empty key."""
        found = self._handle.get(ns, id, key if type(key) is bytes else arguments.key(key))
        return found.wait() if isinstance(found, Task) else found

    def scan(
        self, scope: str, *, limit: int | None = None, **options: Unpack[takes.ScanOptions]
    ) -> Iterator[Item]:
        """The items of `NS` or `NS/ID-PREFIX` in order. Later pages may see later commits."""
        pages = shared.Pages(self._handle, shared.scan(scope, **options), limit)
        while pages.has_more:
            yield from pages.take(pages.request().wait())

    def search(
        self, scope: str, vector: ArrayLike, **options: Unpack[takes.SearchOptions]
    ) -> list[Item]:
        """The items nearest to a vector, nearest first, each with its `distance`."""
        return self._search(shared.search(scope, vector, 1, **options))[0]

    def search_many(
        self, scope: str, vectors: ArrayLike, **options: Unpack[takes.SearchOptions]
    ) -> list[list[Item]]:
        """As `search`, for each row of a matrix, all at one position."""
        return self._search(shared.search(scope, vectors, 2, **options))

    def _search(self, search: _native.VectorSearch) -> list[list[Item]]:
        return self._handle.search_now(search) or self._handle.search(search).wait()

    def watch(self, scope: str, **options: Unpack[takes.WatchOptions]) -> Watch:
        """Follows a scope. The watch is in place when this returns, so it misses no later write."""
        return Watch(self._watch(scope, **options).wait())

    def put(
        self,
        ns: str,
        id: str,
        value: Any,
        *,
        request_id: str | None = None,
        wait: bool = False,
        **options: Unpack[takes.PutOptions],
    ) -> Receipt:
        """Sets one item. A value that is not bytes is stored as JSON."""
        return self.write([Put(ns, id, value, **options)], request_id=request_id, wait=wait)

    def delete(
        self,
        ns: str,
        id: str,
        *,
        request_id: str | None = None,
        wait: bool = False,
        **options: Unpack[takes.DeleteOptions],
    ) -> Receipt:
        """Deletes one item. For a range or a whole record, `write` a `DeleteRange`."""
        return self.write([Delete(ns, id, **options)], request_id=request_id, wait=wait)

    def write(self, ops: Iterable[Op], **options: Unpack[takes.WriteOptions]) -> Receipt:
        """Applies operations in order and, unless they are `independent`, all or none."""
        return Receipt._parse(self._write(ops, **options).wait())

    def call(
        self,
        plugin: str,
        function: str,
        argument: Any = None,
        *,
        request_id: str | None = None,
        queue: bool = False,
    ) -> CallResult:
        """Runs a plugin's function as one transaction; with `queue`, also on an offline edge."""
        call = shared.call(plugin, function, argument, request_id, queue)
        return CallResult._parse(self._handle.call(call).wait())

    def aggregate(
        self,
        scope: str,
        statistic: takes.Statistic,
        field: str | None = None,
        **options: Unpack[takes.AggregateOptions],
    ) -> Aggregated:
        """One figure over all that matches, of a field or else of the values themselves."""
        asked = self._handle.aggregate(shared.aggregated(scope, **options), statistic, field)
        return Aggregated(**json.loads(asked.wait()))

    def explain(self, scope: str, **options: Unpack[takes.ScanOptions]) -> str | None:
        """The index that this scan would use, if any."""
        return self._handle.explain(shared.scan(scope, **options)).wait()

    def append(
        self,
        ns: str,
        series: str,
        value: Any,
        *,
        time: Time,
        id: str,
        **options: Unpack[takes.WriteOptions],
    ) -> Receipt:
        """Adds an event. With `buffered`, it is answered before it is durable."""
        return self.write([Append(ns, series, value, time=time, id=id)], **options)

    def events(
        self,
        ns: str,
        series: str,
        *,
        limit: int | None = None,
        **options: Unpack[takes.EventOptions],
    ) -> Iterator[SeriesEvent]:
        """A series' events from `since` up to but without `until`, newest first."""
        pages = shared.Pages(self._handle, shared.events(ns, series, **options), limit)
        while pages.has_more:
            yield from SeriesEvent._among(pages.take(pages.request().wait()))

    def delay(
        self,
        ops: Iterable[Op],
        *,
        request_id: str | None = None,
        independent: bool = False,
        background: bool = False,
        **when: Unpack[takes.When],
    ) -> Scheduled:
        """Has the core make a write later. `jitter` spreads the records of an independent one."""
        write = shared.write(
            ops, request_id=request_id, independent=independent, background=background
        )
        return Scheduled(*self._delay(write, **when).wait())

    def delay_call(
        self,
        plugin: str,
        function: str,
        argument: Any = None,
        *,
        request_id: str | None = None,
        **when: Unpack[takes.When],
    ) -> Scheduled:
        """Has the core run a function later."""
        call = shared.call(plugin, function, argument, request_id)
        return Scheduled(*self._delay(call, **when).wait())

    def delayed(self, *, failed: bool = False, limit: int | None = None) -> list[dict[str, Any]]:
        """What waits to run or has failed, as `foreshore delayed list --json`."""
        return [json.loads(task) for task in _native.delayed(self._handle, failed, limit).wait()]

    def cancel_delayed(self, id: str) -> int:
        """Calls off what has yet to run of a task. Returns how many parts that was."""
        return _native.cancel_delayed(self._handle, id).wait()

    def ready(self) -> None:
        """Waits for an edge's first copy. One that has had it is ready at once, online or not."""
        self._handle.ready().wait()

    def sync(self) -> str:
        """Waits until an edge's queued writes are decided, and it has caught up with the core."""
        return self._handle.sync().wait()

    def status(self) -> dict[str, Any]:
        """As `foreshore status --json`."""
        return dict(json.loads(self._handle.status().wait()))

    def outbox(self) -> list[dict[str, Any]]:
        """The writes and calls that wait for the core, oldest first."""
        return [json.loads(entry) for entry in self._handle.outbox(False).wait()]

    def rejected(self) -> list[dict[str, Any]]:
        """The entries that the core refused, each with its `cause`."""
        return [json.loads(entry) for entry in self._handle.outbox(True).wait()]

    def retry_rejected(self, entry: int | None = None) -> int:
        """Queues one rejected entry again, or all of them. Returns how many."""
        return self._handle.dismiss(entry, True).wait()

    def discard_rejected(self, entry: int | None = None) -> int:
        """Forgets one rejected entry, or all of them. Returns how many."""
        return self._handle.dismiss(entry, False).wait()

    def namespaces(self) -> list[dict[str, Any]]:
        """Those that the grant touches, as `foreshore ns list --json`."""
        return list(json.loads(self._catalog.namespaces().wait()))

    def create_namespace(
        self,
        name: str,
        *,
        mode: Literal["serial", "timestamp"] = "serial",
        format: Literal["json", "bytes"] = "json",
        **rules: Unpack[takes.Rules],
    ) -> None:
        """This, and all that changes the catalog, takes an administrator at a core."""
        self._catalog.create_namespace(name, mode, format, shared.rules(rules)).wait()

    def alter_namespace(self, name: str, **rules: Unpack[takes.Rules]) -> None:
        """Sets the rules that are given. None lifts one."""
        self._catalog.alter_namespace(name, shared.rules(rules)).wait()

    def create_index(
        self,
        ns: str,
        name: str,
        *,
        field: str | None = None,
        dim: int | None = None,
        metric: str | None = None,
    ) -> None:
        """Of a `field`, or of vectors by a `metric`: cosine, dot, l2 or plugin:NAME."""
        self._catalog.create_index(ns, name, field, dim, metric).wait()

    def drop_index(self, ns: str, name: str) -> None:
        """The items stay as they are."""
        self._catalog.drop_index(ns, name).wait()

    def wait_for_indexes(self, ns: str) -> None:
        """Until this node has built them. Answers are correct before that, but slower."""
        self._catalog.wait_for_indexes(ns).wait()

    def create_sink(
        self, name: str, scope: str, url: str, **options: Unpack[takes.SinkOptions]
    ) -> str:
        """Posts every later change of a scope. Returns the secret that signs its messages."""
        return self._create_sink(name, scope, url, **options).wait()

    def sinks(self) -> list[dict[str, Any]]:
        """As `foreshore sink list --json`."""
        return list(json.loads(self._catalog.sinks().wait()))

    def dead_letters(self, sink: str) -> list[dict[str, Any]]:
        """The messages that a sink has given up on, oldest first."""
        return [json.loads(letter) for letter in self._catalog.dead_letters(sink).wait()]

    def replay_sink(self, sink: str) -> None:
        """Has it send its dead letters again, in the background."""
        self._catalog.replay_sink(sink).wait()

    def discard_dead_letters(self, sink: str) -> None:
        """Forgets them."""
        self._catalog.discard_dead_letters(sink).wait()

    def drop_sink(self, sink: str) -> None:
        """Its dead letters go with it."""
        self._catalog.drop_sink(sink).wait()

    def invite(
        self,
        name: str,
        role: Literal["client", "edge", "core", "admin"],
        **grant: Unpack[takes.Grant],
    ) -> str:
        """A ticket for one use within a day. It takes an administrator, at a core."""
        return self._invite(name, role, **grant).wait()

    def close(self) -> None:
        """Ends the connection, or stops the edge. Its views and watches end with it."""
        self._close().wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
