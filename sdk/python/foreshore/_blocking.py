"""The API whose methods wait. They release the GIL meanwhile, and Ctrl-C interrupts them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from . import _arguments as arguments
from . import _native
from . import _shared as shared
from ._arguments import Duration, Folder, Key
from ._native import Item, Task
from ._operations import Delete, Op, Put
from ._results import CallResult, Event, Receipt

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def connect(folder: Folder, *, timeout: Duration = 10) -> Db:
    """Connects as the member in `folder`: a profile from `login`, or a running node's folder."""
    return Db(_native.connect(Path(folder).absolute(), arguments.duration(timeout)).wait())


def login(ticket: str, folder: Folder, *, address: str | None = None) -> Db:
    """Redeems a ticket into the profile `folder`, and connects: to `address`, if not the core."""
    return Db(_native.login(ticket, Path(folder).absolute(), address).wait())


def open(folder: Folder, **options: Unpack[shared.EdgeOptions]) -> Db:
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
        self, scope: str, *, limit: int | None = None, **options: Unpack[shared.ScanOptions]
    ) -> Iterator[Item]:
        """The items of `NS` or `NS/ID-PREFIX` in order. Later pages may see later commits."""
        pages = shared.Pages(self._handle, shared.scan(scope, **options), limit)
        while pages.has_more:
            yield from pages.take(pages.request().wait())

    def search(
        self, scope: str, vector: ArrayLike, **options: Unpack[shared.SearchOptions]
    ) -> list[Item]:
        """The items nearest to a vector, nearest first, each with its `distance`."""
        return self._search(shared.search(scope, vector, 1, **options))[0]

    def search_many(
        self, scope: str, vectors: ArrayLike, **options: Unpack[shared.SearchOptions]
    ) -> list[list[Item]]:
        """As `search`, for each row of a matrix, all at one position."""
        return self._search(shared.search(scope, vectors, 2, **options))

    def _search(self, search: _native.VectorSearch) -> list[list[Item]]:
        return self._handle.search_now(search) or self._handle.search(search).wait()

    def watch(self, scope: str, **options: Unpack[shared.WatchOptions]) -> Watch:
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
        **options: Unpack[shared.PutOptions],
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
        **options: Unpack[shared.DeleteOptions],
    ) -> Receipt:
        """Deletes one item. For a range or a whole record, `write` a `DeleteRange`."""
        return self.write([Delete(ns, id, **options)], request_id=request_id, wait=wait)

    def write(self, ops: Iterable[Op], **options: Unpack[shared.WriteOptions]) -> Receipt:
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
        return CallResult._parse(self._call(plugin, function, argument, request_id, queue).wait())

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
        return list(json.loads(self._handle.namespaces().wait()))

    def create_namespace(
        self,
        name: str,
        *,
        mode: Literal["serial", "timestamp"] = "serial",
        format: Literal["json", "bytes"] = "json",
        ttl: Duration | None = None,
    ) -> None:
        """It takes an administrator, at a core."""
        self._handle.create_namespace(name, mode, format, arguments.optional_duration(ttl)).wait()

    def create_index(self, ns: str, name: str, *, dim: int, metric: str) -> None:
        """`metric` is cosine, dot, l2 or plugin:NAME. It takes an administrator, at a core."""
        self._handle.create_index(ns, name, dim, metric).wait()

    def wait_for_indexes(self, ns: str) -> None:
        """Until this node has built them. Searches are correct before that, but slower."""
        self._handle.wait_for_indexes(ns).wait()

    def invite(
        self,
        name: str,
        role: Literal["client", "edge", "core", "admin"],
        **grant: Unpack[shared.Grant],
    ) -> str:
        """A ticket for one use within a day. It takes an administrator, at a core."""
        return self._invite(name, role, **grant).wait()

    def close(self) -> None:
        """Ends the connection, or stops the edge. Its views and watches end with it."""
        self._handle.close().wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
