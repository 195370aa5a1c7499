"""The API for asyncio.

    async with foreshore.aio.open("edge-data", ticket=ticket) as db:
        await db.ready()
        async for item in db.scan("prices"):
            print(item.id, item.json())

`connect`, `login`, `sign_in`, `open`, `watch` and `live` take `await` or `async with`. A cancelled
wait for the next event or result loses nothing. A cancelled write may still take effect.

The blocking API is generated from this file: after a change, run sdk/python/generate_blocking.py.
"""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from . import _arguments as arguments
from . import _native, _tokens
from . import _options as takes
from . import _shared as shared
from ._arguments import Duration, Folder, Key, Time
from ._loop import Opening, callers_loop, run, run_search
from ._native import Item, Task
from ._operations import Append, Delete, Op, Patch, Put
from ._results import (
    Aggregated,
    CallResult,
    Event,
    LiveResult,
    Page,
    Receipt,
    Scheduled,
    SeriesEvent,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Db", "Live", "Watch", "connect", "login", "open", "sign_in", "wipe"]


def connect(folder: Folder, *, timeout: Duration = 10) -> Opening[Db]:
    """Connects as the member in `folder`: a profile from `login`, or a running node's folder."""
    return Opening(_native.connect(Path(folder).absolute(), arguments.duration(timeout)), Db)


def login(ticket: str, folder: Folder, *, address: str | None = None) -> Opening[Db]:
    """Redeems a ticket into the profile `folder`, and connects: to `address`, if not the core."""
    return Opening(_native.login(ticket, Path(folder).absolute(), address), Db)


def sign_in(url: str, token: _tokens.Token, *, timeout: Duration = 10) -> Opening[Db]:
    """Connects as a user. `token` is a JWT, or a function that is called for each fresh one."""
    user = _tokens.sign_in(url, token, None, callers_loop())
    return Opening(_native.sign_in(user, arguments.duration(timeout)), Db)


def open(folder: Folder, **options: Unpack[takes.EdgeOptions]) -> Opening[Db]:
    """Runs an edge in this process, or attaches to the process that runs it in `folder`.

    A user's edge takes `url` and `token`, as `sign_in` does. With `user=(issuer, subject)` it opens
    without waiting for a token.
    """
    return Opening(shared.share(folder, callers_loop(), **options), Db)


async def wipe(folder: Folder, *, force: bool = False) -> None:
    """Wipes a user's edge that is not running. It refuses as `Db.sign_out` does."""
    await run(_native.wipe(Path(folder).absolute(), force))


class _Stream:
    def __init__(self, events: _native.Events) -> None:
        self._events = events

    def __aiter__(self) -> Self:
        return self

    async def _next(self) -> dict[str, Any]:
        if (fields := await run(self._events.next())) is None:
            raise StopAsyncIteration
        return fields

    async def close(self) -> None:
        """Ends it, and any loop over it in another thread or task."""
        self._events.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Watch(_Stream):
    """The events of a scope, in order and with no gap, until it is closed."""

    async def __anext__(self) -> Event:
        return Event._parse(await self._next())


class Live(_Stream):
    """A query's result, and the result again each time that it changes, until it is closed."""

    def __init__(self, events: _native.Events) -> None:
        super().__init__(events)
        self._items: list[Item] = []

    async def __anext__(self) -> LiveResult:
        return LiveResult._parse(await self._next(), self._items)


class Db(shared.Base):
    """A handle on a node, which any number of threads or tasks may share.

    It reads its own writes, and never an older state than it has seen. Requests are retried until
    their timeout, and a retried write takes effect at most once.
    """

    __slots__ = ()

    async def get(self, ns: str, id: str, key: Key = b"") -> Item | None:
        """Reads one item. Most records have only the item with the empty key."""
        found = self._handle.get(ns, id, key if type(key) is bytes else arguments.key(key))
        return await run(found) if isinstance(found, Task) else found

    async def scan(
        self, scope: str, *, limit: int | None = None, **options: Unpack[takes.ScanOptions]
    ) -> AsyncIterator[Item]:
        """The items of `NS` or `NS/ID-PREFIX` in order. Later pages may see later commits."""
        pages = shared.Pages(self._handle, shared.scan(scope, **options), limit)
        while pages.has_more:
            for item in pages.take(await run(pages.request())):
                yield item

    async def page(
        self,
        scope: str,
        *,
        limit: int = 100,
        resume: str | None = None,
        **options: Unpack[takes.ScanOptions],
    ) -> Page:
        """The next `limit` items of a scan. To go on, pass the page's `next` as `resume`."""
        pages = shared.Pages(self._handle, shared.scan(scope, **options), limit, resume or None)
        items: list[Item] = []
        while pages.has_more:
            items += pages.take(await run(pages.request()))
        return Page(items, pages.token)

    async def search(
        self, scope: str, vector: ArrayLike | None = None, **options: Unpack[takes.SearchOptions]
    ) -> list[Item]:
        """The items nearest to a vector, each with its `distance`, or that best match a `text`,
        each with its `score`. With both, those that rank best in the two together. Best first.
        """
        return (await run_search(self._handle, shared.search(scope, vector, 1, **options)))[0]

    async def search_many(
        self, scope: str, vectors: ArrayLike, **options: Unpack[takes.SearchOptions]
    ) -> list[list[Item]]:
        """As `search`, for each row of a matrix, all at one position."""
        return await run_search(self._handle, shared.search(scope, vectors, 2, **options))

    def live(
        self, scope: str, *, limit: int | None = None, **options: Unpack[takes.ScanOptions]
    ) -> Opening[Live]:
        """Follows the result of a scan. Each step has the whole list, and the changes to it."""
        return Opening(self._handle.live(shared.scan(scope, **options), limit), Live)

    def watch(self, scope: str, **options: Unpack[takes.WatchOptions]) -> Opening[Watch]:
        """Follows a scope. The watch is in place when this returns, so it misses no later write."""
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
        """Sets one item. A value that is not bytes is stored as JSON."""
        return await self.write([Put(ns, id, value, **options)], request_id=request_id, wait=wait)

    async def patch(
        self,
        ns: str,
        id: str,
        merge: Any = None,
        *,
        request_id: str | None = None,
        wait: bool = False,
        **options: Unpack[takes.PatchOptions],
    ) -> Receipt:
        """Merges JSON into an item and adds to its numbers; with `queue`, also offline."""
        patch = Patch(ns, id, merge, **options)
        return await self.write([patch], request_id=request_id, wait=wait)

    async def delete(
        self,
        ns: str,
        id: str,
        *,
        request_id: str | None = None,
        wait: bool = False,
        **options: Unpack[takes.DeleteOptions],
    ) -> Receipt:
        """Deletes one item. For a range or a whole record, `write` a `DeleteRange`."""
        return await self.write([Delete(ns, id, **options)], request_id=request_id, wait=wait)

    async def write(self, ops: Iterable[Op], **options: Unpack[takes.WriteOptions]) -> Receipt:
        """Applies operations in order and, unless they are `independent`, all or none."""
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
        """Runs a plugin's function as one transaction; with `queue`, also on an offline edge."""
        call = shared.call(plugin, function, argument, request_id=request_id, queue=queue)
        return CallResult._parse(await run(self._handle.call(call)))

    async def aggregate(
        self,
        scope: str,
        statistic: str | Iterable[str],
        field: str | None = None,
        *,
        parse_float: Callable[[str], Any] | None = None,
        **options: Unpack[takes.AggregateOptions],
    ) -> Aggregated:
        """Computes count, distinct, sum, avg, min or max of a field, or else of whole values.

        A list such as `["count", "sum(total)"]` gives a list of values. With `group_by`, the
        values are in `groups`. With `parse_float=Decimal`, numbers keep all their digits.
        """
        names = arguments.names(statistic)
        given = (scope, ",".join(names), field)
        done = await self._request("aggregate", *given, options=options, parse_float=parse_float)
        return Aggregated._parse(done, len(names) == 1 and not isinstance(statistic, str))

    async def explain(self, scope: str, **options: Unpack[takes.ScanOptions]) -> str | None:
        """The index that this scan would use, if any."""
        index: str | None = (await self.plan(scope, **options))["index"]
        return index

    async def plan(self, scope: str, **options: Unpack[takes.ScanOptions]) -> dict[str, Any]:
        """As `foreshore scan --explain --json`: the `index` and, for an order, the `sort`."""
        return dict(await self._request("plan", scope, options=options))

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
        """Adds an event. With `buffered`, it is answered before it is durable."""
        return await self.write([Append(ns, series, value, time=time, id=id)], **options)

    async def events(
        self,
        ns: str,
        series: str,
        *,
        limit: int | None = None,
        **options: Unpack[takes.EventOptions],
    ) -> AsyncIterator[SeriesEvent]:
        """A series' events from `since` up to but without `until`, newest first."""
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
        """Has the core make a write later. `jitter` spreads the records of an independent one."""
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
        """Has the core run a function later."""
        call = shared.call(plugin, function, argument, request_id=request_id)
        return Scheduled(*await run(self._delay(call, **when)))

    async def delayed(
        self, *, failed: bool = False, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """The tasks that wait to run or have failed, as `foreshore delayed list --json`."""
        return list(await self._request("delayed", failed, limit))

    async def cancel_delayed(self, id: str) -> int:
        """Cancels the parts of a task that have not run. Returns how many there were."""
        return int(await self._request("cancel_delayed", id))

    async def ready(self) -> None:
        """Waits for an edge's first copy. One that has had it is ready at once, online or not."""
        await self._request("ready")

    async def sync(self) -> str:
        """Waits until an edge's queued writes are decided, and it has caught up with the core."""
        return str(await self._request("sync"))

    async def status(self) -> dict[str, Any]:
        """As `foreshore status --json`."""
        return dict(await self._request("status"))

    async def outbox(self) -> list[dict[str, Any]]:
        """The writes and calls that wait for the core, oldest first."""
        return list(await self._request("outbox"))

    async def rejected(self) -> list[dict[str, Any]]:
        """The entries that the core refused, each with its `cause`."""
        return list(await self._request("rejected"))

    async def retry_rejected(self, entry: int | None = None) -> int:
        """Queues one rejected entry again, or all of them. Returns how many."""
        return int(await self._request("retry_rejected", entry))

    async def discard_rejected(self, entry: int | None = None) -> int:
        """Forgets one rejected entry, or all of them. Returns how many."""
        return int(await self._request("discard_rejected", entry))

    async def namespaces(self) -> list[dict[str, Any]]:
        """The namespaces that the grant covers, as `foreshore ns list --json`."""
        return list(await self._request("namespaces"))

    async def namespace(self, name: str) -> dict[str, Any]:
        """As `foreshore ns show --json`."""
        return dict(await self._request("namespace", name))

    async def create_namespace(
        self,
        name: str,
        *,
        mode: Literal["serial", "timestamp"] = "serial",
        format: Literal["json", "bytes"] = "json",
        **rules: Unpack[takes.Rules],
    ) -> None:
        """Creates a namespace. Like every catalog change, it needs an administrator at a core."""
        options = {"mode": mode, "format": format, **shared.rules(rules)}
        await self._request("create_namespace", name, options=options)

    async def alter_namespace(self, name: str, **rules: Unpack[takes.Rules]) -> None:
        """Sets the rules that are given. None removes a rule."""
        await self._request("alter_namespace", name, options=shared.rules(rules))

    async def check_schema(
        self, ns: str, schema: takes.Schema | None = None, *, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """The items that break `schema`, or else the namespace's own, each with the cause."""
        return list(await self._request("check_schema", ns, shared.schema_text(schema), limit))

    async def drop_namespace(self, name: str) -> None:
        """Deletes a namespace and all its items."""
        await self._request("drop_namespace", name)

    async def indexes(self) -> list[dict[str, Any]]:
        """The state of each index on this node, as `foreshore index list --json`."""
        return list(await self._request("indexes"))

    async def create_index(self, ns: str, name: str, **options: Unpack[takes.IndexOptions]) -> None:
        """Indexes a `field`, `text`, or vectors by a `metric`: cosine, dot, l2 or plugin:NAME."""
        await self._request("create_index", ns, name, options=options)

    async def drop_index(self, ns: str, name: str) -> None:
        """Removes an index. The items stay as they are."""
        await self._request("drop_index", ns, name)

    async def wait_for_indexes(self, ns: str) -> None:
        """Waits until this node has built its indexes. Until then, reads are right but slower."""
        await self._request("wait_for_indexes", ns)

    async def create_sink(
        self, name: str, scope: str, url: str, **options: Unpack[takes.SinkOptions]
    ) -> str:
        """Posts every later change of a scope. Returns the secret that signs its messages."""
        return str(await self._request("create_sink", name, scope, url, options=options))

    async def sinks(self) -> list[dict[str, Any]]:
        """As `foreshore sink list --json`."""
        return list(await self._request("sinks"))

    async def dead_letters(self, sink: str) -> list[dict[str, Any]]:
        """The messages that a sink has given up on, oldest first."""
        return list(await self._request("dead_letters", sink))

    async def replay_sink(self, sink: str) -> None:
        """Makes a sink send its dead letters again, in the background."""
        await self._request("replay_sink", sink)

    async def discard_dead_letters(self, sink: str) -> None:
        """Deletes a sink's dead letters."""
        await self._request("discard_dead_letters", sink)

    async def drop_sink(self, sink: str) -> None:
        """Removes a sink and its dead letters."""
        await self._request("drop_sink", sink)

    async def invite(
        self,
        name: str,
        role: Literal["client", "edge", "core", "admin"],
        **options: Unpack[takes.InviteOptions],
    ) -> str:
        """A ticket, by default for one use within a day. It takes an administrator, at a core."""
        return str(await self._request("invite", name, role, options=options))

    async def create_token(
        self,
        name: str,
        role: Literal["client", "admin"] = "client",
        **options: Unpack[takes.TokenOptions],
    ) -> str:
        """Adds a member for HTTP, and returns its bearer token, which cannot be shown again.

        The token lasts for 90 days, unless `expires` is another duration or "never".
        With `manage`, an admin's can change members, issuers and namespaces, and fails at edges.
        """
        return str(await self._request("create_token", name, role, options=options))

    async def replace_token(self, name: str, **options: Unpack[takes.ReplaceTokenOptions]) -> str:
        """A member's next token. Its earlier ones work through the `overlap`, by default a day."""
        return str(await self._request("replace_token", name, options=options))

    async def members(self, **options: Unpack[takes.MemberListOptions]) -> list[dict[str, Any]]:
        """The members that meet every condition, as `foreshore member list --json`."""
        return list(await self._request("members", options=options))

    async def set_grant(self, member: str, **options: Unpack[takes.MemberGrantOptions]) -> None:
        """Replaces a member's whole grant. Without `grant`, it gives up any shared one."""
        await self._request("set_grant", member, options=options)

    async def revoke(self, member: str) -> None:
        """Ends a member's access, on open connections too, and voids the tickets for its name."""
        await self._request("revoke", member)

    async def set_shared_grant(self, name: str, **options: Unpack[takes.GrantOptions]) -> None:
        """Creates or replaces a grant that members share. `{name}` stands for each one's name."""
        await self._request("set_shared_grant", name, options=options)

    async def shared_grants(self) -> list[dict[str, Any]]:
        """As `foreshore grant list --json`."""
        return list(await self._request("shared_grants"))

    async def shared_grant(self, name: str) -> dict[str, Any]:
        """As `foreshore grant show --json`."""
        return dict(await self._request("shared_grant", name))

    async def remove_shared_grant(self, name: str) -> None:
        """Removes a shared grant that no member or ticket has."""
        await self._request("remove_shared_grant", name)

    async def add_issuer(
        self, name: str, issuer: str, audience: str, **options: Unpack[takes.IssuerOptions]
    ) -> None:
        """Trusts an identity provider, or replaces its settings.

        Its keys are found by discovery, unless `jwks` or `jwks_url` is given. In scopes and
        filters, `{CLAIM}` stands for that claim of each user.
        """
        await self._request("add_issuer", name, issuer, audience, options=options)

    async def issuers(self) -> list[dict[str, Any]]:
        """As `foreshore auth list --json`."""
        return list(await self._request("issuers"))

    async def remove_issuer(self, name: str) -> None:
        """Ends the access of all of an issuer's users."""
        await self._request("remove_issuer", name)

    async def revoke_user(self, issuer: str, subject: str) -> None:
        """Shuts one user out, whatever token it has. `issuer` is the name given to `add_issuer`."""
        await self._request("revoke_user", issuer, subject)

    async def reinstate_user(self, issuer: str, subject: str) -> None:
        """Undoes `revoke_user`."""
        await self._request("reinstate_user", issuer, subject)

    async def _request(
        self,
        name: str,
        *given: object,
        options: Mapping[str, Any] | None = None,
        parse_float: Callable[[str], Any] | None = None,
    ) -> Any:
        """Makes a request of the tables in sdk/bindings/src/requests.rs."""
        if options is not None:
            given = (*given, arguments.keywords(name, options))
        return json.loads(await run(self._handle.request(name, given)), parse_float=parse_float)

    async def cluster_url(self) -> str:
        """The URL with which users sign in. It takes an administrator, at a core."""
        return str(await self._request("cluster_url"))

    async def renew_token(self) -> None:
        """Calls the token callback now, and has the node go by the new token's claims."""
        await self._request("renew_token")

    async def sign_out(self, *, wipe: bool = True, force: bool = False) -> None:
        """Closes the handle, and wipes an edge. Unless forced, pending writes make it fail."""
        await run(self._handle.sign_out(wipe, force))

    async def close(self) -> None:
        """Ends the connection, or stops the edge. Its views and watches end with it."""
        await run(self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
