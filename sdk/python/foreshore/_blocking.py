# Generated from aio.py by sdk/python/generate_blocking.py. Do not edit.
"""The blocking API. Its methods release the GIL while they wait, and Ctrl-C interrupts them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from . import _arguments as arguments
from . import _native, _tokens
from . import _options as takes
from . import _shared as shared
from ._arguments import Duration, Folder, Key, Time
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
from ._wait import callers_loop, opened, run, run_search

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Db", "Live", "Watch", "connect", "login", "open", "sign_in", "wipe"]


def connect(folder: Folder, *, timeout: Duration = 10) -> Db:
    """Connects as the member in `folder`: a profile from `login`, or a running node's folder."""
    return opened(_native.connect(Path(folder).absolute(), arguments.duration(timeout)), Db)


def login(ticket: str, folder: Folder, *, address: str | None = None) -> Db:
    """Redeems a ticket into the profile `folder`, and connects: to `address`, if not the core."""
    return opened(_native.login(ticket, Path(folder).absolute(), address), Db)


def sign_in(url: str, token: _tokens.Token, *, timeout: Duration = 10) -> Db:
    """Connects as a user. `token` is a JWT, or a function that is called for each fresh one."""
    user = _tokens.sign_in(url, token, None, callers_loop())
    return opened(_native.sign_in(user, arguments.duration(timeout)), Db)


def open(folder: Folder, **options: Unpack[takes.EdgeOptions]) -> Db:
    """Runs an edge in this process, or attaches to the process that runs it in `folder`.

    A user's edge takes `url` and `token`, as `sign_in` does. With `user=(issuer, subject)` it opens
    without waiting for a token.
    """
    return opened(shared.share(folder, callers_loop(), **options), Db)


def wipe(folder: Folder, *, force: bool = False) -> None:
    """Wipes a user's edge that is not running. It refuses as `Db.sign_out` does."""
    run(_native.wipe(Path(folder).absolute(), force))


class _Stream:
    def __init__(self, events: _native.Events) -> None:
        self._events = events

    def __iter__(self) -> Self:
        return self

    def _next(self) -> dict[str, Any]:
        if (fields := run(self._events.next())) is None:
            raise StopIteration
        return fields

    def close(self) -> None:
        """Ends it, and any loop over it in another thread or task."""
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Watch(_Stream):
    """The events of a scope, in order and with no gap, until it is closed."""

    def __next__(self) -> Event:
        return Event._parse(self._next())


class Live(_Stream):
    """A query's result, and the result again each time that it changes, until it is closed."""

    def __init__(self, events: _native.Events) -> None:
        super().__init__(events)
        self._items: list[Item] = []

    def __next__(self) -> LiveResult:
        return LiveResult._parse(self._next(), self._items)


class Db(shared.Base):
    """A handle on a node, which any number of threads or tasks may share.

    It reads its own writes, and never an older state than it has seen. Requests are retried until
    their timeout, and a retried write takes effect at most once.
    """

    __slots__ = ()

    def get(self, ns: str, id: str, key: Key = b"") -> Item | None:
        """Reads one item. Most records have only the item with the empty key."""
        found = self._handle.get(ns, id, key if type(key) is bytes else arguments.key(key))
        return run(found) if isinstance(found, Task) else found

    def scan(
        self, scope: str, *, limit: int | None = None, **options: Unpack[takes.ScanOptions]
    ) -> Iterator[Item]:
        """The items of `NS` or `NS/ID-PREFIX` in order. Later pages may see later commits."""
        pages = shared.Pages(self._handle, shared.scan(scope, **options), limit)
        while pages.has_more:
            yield from pages.take(run(pages.request()))

    def page(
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
            items += pages.take(run(pages.request()))
        return Page(items, pages.token)

    def search(
        self, scope: str, vector: ArrayLike | None = None, **options: Unpack[takes.SearchOptions]
    ) -> list[Item]:
        """The items nearest to a vector, each with its `distance`, or that best match a `text`,
        each with its `score`. With both, those that rank best in the two together. Best first.
        """
        return (run_search(self._handle, shared.search(scope, vector, 1, **options)))[0]

    def search_many(
        self, scope: str, vectors: ArrayLike, **options: Unpack[takes.SearchOptions]
    ) -> list[list[Item]]:
        """As `search`, for each row of a matrix, all at one position."""
        return run_search(self._handle, shared.search(scope, vectors, 2, **options))

    def live(
        self, scope: str, *, limit: int | None = None, **options: Unpack[takes.ScanOptions]
    ) -> Live:
        """Follows the result of a scan. Each step has the whole list, and the changes to it."""
        return opened(self._handle.live(shared.scan(scope, **options), limit), Live)

    def watch(self, scope: str, **options: Unpack[takes.WatchOptions]) -> Watch:
        """Follows a scope. The watch is in place when this returns, so it misses no later write."""
        return opened(self._watch(scope, **options), Watch)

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

    def patch(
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
        return self.write([patch], request_id=request_id, wait=wait)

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
        return Receipt._parse(run(self._write(ops, **options)))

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
        call = shared.call(plugin, function, argument, request_id=request_id, queue=queue)
        return CallResult._parse(run(self._handle.call(call)))

    def aggregate(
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
        done = self._request("aggregate", *given, options=options, parse_float=parse_float)
        return Aggregated._parse(done, len(names) == 1 and not isinstance(statistic, str))

    def explain(self, scope: str, **options: Unpack[takes.ScanOptions]) -> str | None:
        """The index that this scan would use, if any."""
        index: str | None = (self.plan(scope, **options))["index"]
        return index

    def plan(self, scope: str, **options: Unpack[takes.ScanOptions]) -> dict[str, Any]:
        """As `foreshore scan --explain --json`: the `index` and, for an order, the `sort`."""
        return dict(self._request("plan", scope, options=options))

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
            yield from SeriesEvent._among(pages.take(run(pages.request())))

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
        return Scheduled(*run(self._delay(write, **when)))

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
        call = shared.call(plugin, function, argument, request_id=request_id)
        return Scheduled(*run(self._delay(call, **when)))

    def delayed(self, *, failed: bool = False, limit: int | None = None) -> list[dict[str, Any]]:
        """The tasks that wait to run or have failed, as `foreshore delayed list --json`."""
        return list(self._request("delayed", failed, limit))

    def cancel_delayed(self, id: str) -> int:
        """Cancels the parts of a task that have not run. Returns how many there were."""
        return int(self._request("cancel_delayed", id))

    def ready(self) -> None:
        """Waits for an edge's first copy. One that has had it is ready at once, online or not."""
        self._request("ready")

    def sync(self) -> str:
        """Waits until an edge's queued writes are decided, and it has caught up with the core."""
        return str(self._request("sync"))

    def status(self) -> dict[str, Any]:
        """As `foreshore status --json`."""
        return dict(self._request("status"))

    def outbox(self) -> list[dict[str, Any]]:
        """The writes and calls that wait for the core, oldest first."""
        return list(self._request("outbox"))

    def rejected(self) -> list[dict[str, Any]]:
        """The entries that the core refused, each with its `cause`."""
        return list(self._request("rejected"))

    def retry_rejected(self, entry: int | None = None) -> int:
        """Queues one rejected entry again, or all of them. Returns how many."""
        return int(self._request("retry_rejected", entry))

    def discard_rejected(self, entry: int | None = None) -> int:
        """Forgets one rejected entry, or all of them. Returns how many."""
        return int(self._request("discard_rejected", entry))

    def namespaces(self) -> list[dict[str, Any]]:
        """The namespaces that the grant covers, as `foreshore ns list --json`."""
        return list(self._request("namespaces"))

    def namespace(self, name: str) -> dict[str, Any]:
        """As `foreshore ns show --json`."""
        return dict(self._request("namespace", name))

    def create_namespace(
        self,
        name: str,
        *,
        mode: Literal["serial", "timestamp"] = "serial",
        format: Literal["json", "bytes"] = "json",
        **rules: Unpack[takes.Rules],
    ) -> None:
        """Creates a namespace. Like every catalog change, it needs an administrator at a core."""
        options = {"mode": mode, "format": format, **shared.rules(rules)}
        self._request("create_namespace", name, options=options)

    def alter_namespace(self, name: str, **rules: Unpack[takes.Rules]) -> None:
        """Sets the rules that are given. None removes a rule."""
        self._request("alter_namespace", name, options=shared.rules(rules))

    def check_schema(
        self, ns: str, schema: takes.Schema | None = None, *, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """The items that break `schema`, or else the namespace's own, each with the cause."""
        return list(self._request("check_schema", ns, shared.schema_text(schema), limit))

    def drop_namespace(self, name: str) -> None:
        """Deletes a namespace and all its items."""
        self._request("drop_namespace", name)

    def indexes(self) -> list[dict[str, Any]]:
        """The state of each index on this node, as `foreshore index list --json`."""
        return list(self._request("indexes"))

    def create_index(self, ns: str, name: str, **options: Unpack[takes.IndexOptions]) -> None:
        """Indexes a `field`, `text`, or vectors by a `metric`: cosine, dot, l2 or plugin:NAME."""
        self._request("create_index", ns, name, options=options)

    def drop_index(self, ns: str, name: str) -> None:
        """Removes an index. The items stay as they are."""
        self._request("drop_index", ns, name)

    def wait_for_indexes(self, ns: str) -> None:
        """Waits until this node has built its indexes. Until then, reads are right but slower."""
        self._request("wait_for_indexes", ns)

    def create_sink(
        self, name: str, scope: str, url: str, **options: Unpack[takes.SinkOptions]
    ) -> str:
        """Posts every later change of a scope. Returns the secret that signs its messages."""
        return str(self._request("create_sink", name, scope, url, options=options))

    def sinks(self) -> list[dict[str, Any]]:
        """As `foreshore sink list --json`."""
        return list(self._request("sinks"))

    def dead_letters(self, sink: str) -> list[dict[str, Any]]:
        """The messages that a sink has given up on, oldest first."""
        return list(self._request("dead_letters", sink))

    def replay_sink(self, sink: str) -> None:
        """Makes a sink send its dead letters again, in the background."""
        self._request("replay_sink", sink)

    def discard_dead_letters(self, sink: str) -> None:
        """Deletes a sink's dead letters."""
        self._request("discard_dead_letters", sink)

    def drop_sink(self, sink: str) -> None:
        """Removes a sink and its dead letters."""
        self._request("drop_sink", sink)

    def invite(
        self,
        name: str,
        role: Literal["client", "edge", "core", "admin"],
        **options: Unpack[takes.InviteOptions],
    ) -> str:
        """A ticket, by default for one use within a day. It takes an administrator, at a core."""
        return str(self._request("invite", name, role, options=options))

    def create_token(
        self,
        name: str,
        role: Literal["client", "admin"] = "client",
        **options: Unpack[takes.TokenOptions],
    ) -> str:
        """Adds a member for HTTP, and returns its bearer token, which cannot be shown again.

        The token lasts for 90 days, unless `expires` is another duration or "never".
        With `manage`, an admin's can change members, issuers and namespaces, and fails at edges.
        """
        return str(self._request("create_token", name, role, options=options))

    def replace_token(self, name: str, **options: Unpack[takes.ReplaceTokenOptions]) -> str:
        """A member's next token. Its earlier ones work through the `overlap`, by default a day."""
        return str(self._request("replace_token", name, options=options))

    def members(self, **options: Unpack[takes.MemberListOptions]) -> list[dict[str, Any]]:
        """The members that meet every condition, as `foreshore member list --json`."""
        return list(self._request("members", options=options))

    def set_grant(self, member: str, **options: Unpack[takes.MemberGrantOptions]) -> None:
        """Replaces a member's whole grant. Without `grant`, it gives up any shared one."""
        self._request("set_grant", member, options=options)

    def revoke(self, member: str) -> None:
        """Ends a member's access, on open connections too, and voids the tickets for its name."""
        self._request("revoke", member)

    def set_shared_grant(self, name: str, **options: Unpack[takes.GrantOptions]) -> None:
        """Creates or replaces a grant that members share. `{name}` stands for each one's name."""
        self._request("set_shared_grant", name, options=options)

    def shared_grants(self) -> list[dict[str, Any]]:
        """As `foreshore grant list --json`."""
        return list(self._request("shared_grants"))

    def shared_grant(self, name: str) -> dict[str, Any]:
        """As `foreshore grant show --json`."""
        return dict(self._request("shared_grant", name))

    def remove_shared_grant(self, name: str) -> None:
        """Removes a shared grant that no member or ticket has."""
        self._request("remove_shared_grant", name)

    def add_issuer(
        self, name: str, issuer: str, audience: str, **options: Unpack[takes.IssuerOptions]
    ) -> None:
        """Trusts an identity provider, or replaces its settings.

        Its keys are found by discovery, unless `jwks` or `jwks_url` is given. In scopes and
        filters, `{CLAIM}` stands for that claim of each user.
        """
        self._request("add_issuer", name, issuer, audience, options=options)

    def issuers(self) -> list[dict[str, Any]]:
        """As `foreshore auth list --json`."""
        return list(self._request("issuers"))

    def remove_issuer(self, name: str) -> None:
        """Ends the access of all of an issuer's users."""
        self._request("remove_issuer", name)

    def revoke_user(self, issuer: str, subject: str) -> None:
        """Shuts one user out, whatever token it has. `issuer` is the name given to `add_issuer`."""
        self._request("revoke_user", issuer, subject)

    def reinstate_user(self, issuer: str, subject: str) -> None:
        """Undoes `revoke_user`."""
        self._request("reinstate_user", issuer, subject)

    def _request(
        self,
        name: str,
        *given: object,
        options: Mapping[str, Any] | None = None,
        parse_float: Callable[[str], Any] | None = None,
    ) -> Any:
        """Makes a request of the tables in sdk/bindings/src/requests.rs."""
        if options is not None:
            given = (*given, arguments.keywords(name, options))
        return json.loads(run(self._handle.request(name, given)), parse_float=parse_float)

    def cluster_url(self) -> str:
        """The URL with which users sign in. It takes an administrator, at a core."""
        return str(self._request("cluster_url"))

    def renew_token(self) -> None:
        """Calls the token callback now, and has the node go by the new token's claims."""
        self._request("renew_token")

    def sign_out(self, *, wipe: bool = True, force: bool = False) -> None:
        """Closes the handle, and wipes an edge. Unless forced, pending writes make it fail."""
        run(self._handle.sign_out(wipe, force))

    def close(self) -> None:
        """Ends the connection, or stops the edge. Its views and watches end with it."""
        run(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
