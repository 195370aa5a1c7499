"""The API for asyncio. Each method is that of `foreshore.Db`, to be awaited.

async with foreshore.aio.open("edge-data", ticket=ticket) as db:
    await db.ready()
    async for item in db.scan("prices"):
        print(item.id, item.json())
"""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from . import _arguments as arguments
from . import _native
from . import _shared as shared
from ._arguments import Duration, Folder, Key
from ._loop import Opening, run
from ._native import Item, Task
from ._operations import Delete, Op, Put
from ._results import CallResult, Event, Receipt

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Db", "Watch", "connect", "login", "open"]


def connect(folder: Folder, *, timeout: Duration = 10) -> Opening[Db]:
    """As `foreshore.connect`, for `await` or `async with`."""
    return Opening(_native.connect(Path(folder).absolute(), arguments.duration(timeout)), Db)


def login(ticket: str, folder: Folder, *, address: str | None = None) -> Opening[Db]:
    """As `foreshore.login`, for `await` or `async with`."""
    return Opening(_native.login(ticket, Path(folder).absolute(), address), Db)


def open(folder: Folder, **options: Unpack[shared.EdgeOptions]) -> Opening[Db]:
    """As `foreshore.open`, for `await` or `async with`."""
    return Opening(shared.share(folder, **options), Db)


class Watch:
    """As `foreshore.Watch`. A wait for the next event can be cancelled, and loses none."""

    def __init__(self, events: _native.Events) -> None:
        self._events = events

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if (fields := await run(self._events.next())) is None:
            raise StopAsyncIteration
        return Event._parse(fields)

    async def close(self) -> None:
        self._events.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Db(shared.Base):
    """As `foreshore.Db`. A write that is cancelled may still take effect."""

    __slots__ = ()

    async def get(self, ns: str, id: str, key: Key = b"") -> Item | None:
        found = self._handle.get(ns, id, key if type(key) is bytes else arguments.key(key))
        return await run(found) if isinstance(found, Task) else found

    async def scan(
        self, scope: str, *, limit: int | None = None, **options: Unpack[shared.ScanOptions]
    ) -> AsyncIterator[Item]:
        pages = shared.Pages(self._handle, shared.scan(scope, **options), limit)
        while pages.has_more:
            for item in pages.take(await run(pages.request())):
                yield item

    async def search(
        self, scope: str, vector: ArrayLike, **options: Unpack[shared.SearchOptions]
    ) -> list[Item]:
        return (await run(self._handle.search(shared.search(scope, vector, 1, **options))))[0]

    async def search_many(
        self, scope: str, vectors: ArrayLike, **options: Unpack[shared.SearchOptions]
    ) -> list[list[Item]]:
        return await run(self._handle.search(shared.search(scope, vectors, 2, **options)))

    def watch(self, scope: str, **options: Unpack[shared.WatchOptions]) -> Opening[Watch]:
        return Opening(self._watch(scope, **options), Watch)

    async def put(
        self,
        ns: str,
        id: str,
        value: Any,
        *,
        request_id: str | None = None,
        wait: bool = False,
        **options: Unpack[shared.PutOptions],
    ) -> Receipt:
        return await self.write([Put(ns, id, value, **options)], request_id=request_id, wait=wait)

    async def delete(
        self,
        ns: str,
        id: str,
        *,
        request_id: str | None = None,
        wait: bool = False,
        **options: Unpack[shared.DeleteOptions],
    ) -> Receipt:
        return await self.write([Delete(ns, id, **options)], request_id=request_id, wait=wait)

    async def write(self, ops: Iterable[Op], **options: Unpack[shared.WriteOptions]) -> Receipt:
        return Receipt._parse(await run(self._write(ops, **options)))

    async def call(
        self,
        plugin: str,
        function: str,
        argument: Any = None,
        *,
        request_id: str | None = None,
        queue: bool = False,
    ) -> CallResult:
        return CallResult._parse(
            await run(self._call(plugin, function, argument, request_id, queue))
        )

    async def ready(self) -> None:
        await run(self._handle.ready())

    async def sync(self) -> str:
        return await run(self._handle.sync())

    async def status(self) -> dict[str, Any]:
        return dict(json.loads(await run(self._handle.status())))

    async def outbox(self) -> list[dict[str, Any]]:
        return [json.loads(entry) for entry in await run(self._handle.outbox(False))]

    async def rejected(self) -> list[dict[str, Any]]:
        return [json.loads(entry) for entry in await run(self._handle.outbox(True))]

    async def retry_rejected(self, entry: int | None = None) -> int:
        return await run(self._handle.dismiss(entry, True))

    async def discard_rejected(self, entry: int | None = None) -> int:
        return await run(self._handle.dismiss(entry, False))

    async def namespaces(self) -> list[dict[str, Any]]:
        return list(json.loads(await run(self._handle.namespaces())))

    async def create_namespace(
        self,
        name: str,
        *,
        mode: Literal["serial", "timestamp"] = "serial",
        format: Literal["json", "bytes"] = "json",
        ttl: Duration | None = None,
    ) -> None:
        await run(
            self._handle.create_namespace(name, mode, format, arguments.optional_duration(ttl))
        )

    async def create_index(self, ns: str, name: str, *, dim: int, metric: str) -> None:
        await run(self._handle.create_index(ns, name, dim, metric))

    async def wait_for_indexes(self, ns: str) -> None:
        await run(self._handle.wait_for_indexes(ns))

    async def invite(
        self,
        name: str,
        role: Literal["client", "edge", "core", "admin"],
        **grant: Unpack[shared.Grant],
    ) -> str:
        return await run(self._invite(name, role, **grant))

    async def close(self) -> None:
        await run(self._handle.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
