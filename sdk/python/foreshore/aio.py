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
from . import _options as takes
from . import _shared as shared
from ._arguments import Duration, Folder, Key, Time
from ._loop import Opening, run
from ._native import Item, Task
from ._operations import Append, Delete, Op, Put
from ._results import Aggregated, CallResult, Event, Receipt, Scheduled, SeriesEvent

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Db", "Watch", "connect", "login", "open"]


def connect(folder: Folder, *, timeout: Duration = 10) -> Opening[Db]:
    """As `foreshore.connect`, for `await` or `async with`."""
    return Opening(_native.connect(Path(folder).absolute(), arguments.duration(timeout)), Db)


def login(ticket: str, folder: Folder, *, address: str | None = None) -> Opening[Db]:
    """As `foreshore.login`, for `await` or `async with`."""
    return Opening(_native.login(ticket, Path(folder).absolute(), address), Db)


def open(folder: Folder, **options: Unpack[takes.EdgeOptions]) -> Opening[Db]:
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
        self, scope: str, *, limit: int | None = None, **options: Unpack[takes.ScanOptions]
    ) -> AsyncIterator[Item]:
        pages = shared.Pages(self._handle, shared.scan(scope, **options), limit)
        while pages.has_more:
            for item in pages.take(await run(pages.request())):
                yield item

    async def search(
        self, scope: str, vector: ArrayLike, **options: Unpack[takes.SearchOptions]
    ) -> list[Item]:
        return (await run(self._handle.search(shared.search(scope, vector, 1, **options))))[0]

    async def search_many(
        self, scope: str, vectors: ArrayLike, **options: Unpack[takes.SearchOptions]
    ) -> list[list[Item]]:
        return await run(self._handle.search(shared.search(scope, vectors, 2, **options)))

    def watch(self, scope: str, **options: Unpack[takes.WatchOptions]) -> Opening[Watch]:
        return Opening(self._watch(scope, **options), Watch)

    async def put(
        self,
        ns: str,
        id: str,
        value: Any,
        *,
        request_id: str | None = None,
        wait: bool = False,
        **options: Unpack[takes.PutOptions],
    ) -> Receipt:
        return await self.write([Put(ns, id, value, **options)], request_id=request_id, wait=wait)

    async def delete(
        self,
        ns: str,
        id: str,
        *,
        request_id: str | None = None,
        wait: bool = False,
        **options: Unpack[takes.DeleteOptions],
    ) -> Receipt:
        return await self.write([Delete(ns, id, **options)], request_id=request_id, wait=wait)

    async def write(self, ops: Iterable[Op], **options: Unpack[takes.WriteOptions]) -> Receipt:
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
        call = shared.call(plugin, function, argument, request_id, queue)
        return CallResult._parse(await run(self._handle.call(call)))

    async def aggregate(
        self,
        scope: str,
        statistic: takes.Statistic,
        field: str | None = None,
        **options: Unpack[takes.AggregateOptions],
    ) -> Aggregated:
        asked = self._handle.aggregate(shared.aggregated(scope, **options), statistic, field)
        return Aggregated(**json.loads(await run(asked)))

    async def explain(self, scope: str, **options: Unpack[takes.ScanOptions]) -> str | None:
        return await run(self._handle.explain(shared.scan(scope, **options)))

    async def append(
        self,
        ns: str,
        series: str,
        value: Any,
        *,
        time: Time,
        id: str,
        **options: Unpack[takes.WriteOptions],
    ) -> Receipt:
        return await self.write([Append(ns, series, value, time=time, id=id)], **options)

    async def events(
        self,
        ns: str,
        series: str,
        *,
        limit: int | None = None,
        **options: Unpack[takes.EventOptions],
    ) -> AsyncIterator[SeriesEvent]:
        pages = shared.Pages(self._handle, shared.events(ns, series, **options), limit)
        while pages.has_more:
            for event in SeriesEvent._among(pages.take(await run(pages.request()))):
                yield event

    async def delay(
        self,
        ops: Iterable[Op],
        *,
        request_id: str | None = None,
        independent: bool = False,
        background: bool = False,
        **when: Unpack[takes.When],
    ) -> Scheduled:
        write = shared.write(
            ops, request_id=request_id, independent=independent, background=background
        )
        return Scheduled(*await run(self._delay(write, **when)))

    async def delay_call(
        self,
        plugin: str,
        function: str,
        argument: Any = None,
        *,
        request_id: str | None = None,
        **when: Unpack[takes.When],
    ) -> Scheduled:
        call = shared.call(plugin, function, argument, request_id)
        return Scheduled(*await run(self._delay(call, **when)))

    async def delayed(
        self, *, failed: bool = False, limit: int | None = None
    ) -> list[dict[str, Any]]:
        return [
            json.loads(task) for task in await run(_native.delayed(self._handle, failed, limit))
        ]

    async def cancel_delayed(self, id: str) -> int:
        return await run(_native.cancel_delayed(self._handle, id))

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
        return list(json.loads(await run(self._catalog.namespaces())))

    async def create_namespace(
        self,
        name: str,
        *,
        mode: Literal["serial", "timestamp"] = "serial",
        format: Literal["json", "bytes"] = "json",
        **rules: Unpack[takes.Rules],
    ) -> None:
        await run(self._catalog.create_namespace(name, mode, format, shared.rules(rules)))

    async def alter_namespace(self, name: str, **rules: Unpack[takes.Rules]) -> None:
        await run(self._catalog.alter_namespace(name, shared.rules(rules)))

    async def create_index(
        self,
        ns: str,
        name: str,
        *,
        field: str | None = None,
        dim: int | None = None,
        metric: str | None = None,
    ) -> None:
        await run(self._catalog.create_index(ns, name, field, dim, metric))

    async def drop_index(self, ns: str, name: str) -> None:
        await run(self._catalog.drop_index(ns, name))

    async def wait_for_indexes(self, ns: str) -> None:
        await run(self._catalog.wait_for_indexes(ns))

    async def create_sink(
        self, name: str, scope: str, url: str, **options: Unpack[takes.SinkOptions]
    ) -> str:
        return await run(self._create_sink(name, scope, url, **options))

    async def sinks(self) -> list[dict[str, Any]]:
        return list(json.loads(await run(self._catalog.sinks())))

    async def dead_letters(self, sink: str) -> list[dict[str, Any]]:
        return [json.loads(letter) for letter in await run(self._catalog.dead_letters(sink))]

    async def replay_sink(self, sink: str) -> None:
        await run(self._catalog.replay_sink(sink))

    async def discard_dead_letters(self, sink: str) -> None:
        await run(self._catalog.discard_dead_letters(sink))

    async def drop_sink(self, sink: str) -> None:
        await run(self._catalog.drop_sink(sink))

    async def invite(
        self,
        name: str,
        role: Literal["client", "edge", "core", "admin"],
        **grant: Unpack[takes.Grant],
    ) -> str:
        return await run(self._invite(name, role, **grant))

    async def close(self) -> None:
        await run(self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
