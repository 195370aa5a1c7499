"""What the blocking and the asyncio handle have in common: all but the waiting."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from . import _arguments as arguments
from . import _fork, _json, _native, _tokens
from ._arguments import Duration, Folder, Pairs, keywords
from ._errors import InvalidError
from ._operations import Op

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def share(
    folder: Folder,
    loop: _tokens.Loop,
    *,
    ticket: str | None = None,
    url: str | None = None,
    token: _tokens.Token | None = None,
    user: tuple[str, str] | None = None,
    follow: Iterable[str] | None = None,
    follow_where: Pairs = (),
    upstreams: Iterable[str] = (),
    memory_budget: int | str | None = None,
    outbox_limit: int | str | None = None,
) -> _native.Task[_native.Handle]:
    # The program may change its directory long before it takes the edge over.
    path = Path(folder).absolute()
    _fork.register(path)
    filtered = [text for scope, where in arguments.pairs(follow_where) for text in (scope, where)]
    scopes = (None if follow is None else arguments.names(follow), filtered)
    budget, limit = (None if size is None else str(size) for size in (memory_budget, outbox_limit))
    sign_in = None
    if url is not None and token is not None:
        sign_in = _tokens.sign_in(url, token, user, loop)
    elif (url, token, user) != (None, None, None):
        raise InvalidError("a user's edge takes both url= and token=")
    return _native.share(path, (ticket, sign_in), scopes, arguments.names(upstreams), budget, limit)


def scan(scope: str, **options: Any) -> _native.Scan:
    return _native.Scan(scope, keywords("scan", options))


def search(
    scope: str, vectors: ArrayLike | None, dimensions: int, **options: Any
) -> _native.VectorSearch:
    if isinstance(vectors, str):
        raise TypeError("a vector is numbers; to search by keyword, pass text=")
    array = None if vectors is None else arguments.vectors(vectors)
    if array is not None and array.ndim != dimensions:
        raise InvalidError(
            f"the array has shape {array.shape}: search takes a vector, and search_many a matrix"
        )
    return _native.VectorSearch(scope, array, keywords("search", options))


def events(ns: str, series: str, **options: Any) -> _native.Scan:
    return _native.Scan.events(ns, series, keywords("events", options))


def write(ops: Iterable[Op], **options: Any) -> _native.Operations:
    return _native.Operations([op._encode() for op in ops], keywords("write", options))


def call(plugin: str, function: str, argument: Any, **options: Any) -> _native.FunctionCall:
    value = arguments.value(argument)
    return _native.FunctionCall(plugin, function, value, keywords("call", options))


def rules(given: Mapping[str, Any]) -> dict[str, Any]:
    """None removes a rule, where for any other keyword it means absent."""
    if "schema" in given:
        given = {**given, "schema": schema_text(given["schema"])}
    return {name: "none" if it is None else it for name, it in given.items()}


def schema_text(given: object) -> str | None:
    """A JSON Schema is given as itself, or as its text."""
    return given if given is None or isinstance(given, str) else _json.encode(given).decode()


class Pages:
    """The progress of a scan through its pages."""

    def __init__(
        self,
        handle: _native.Handle,
        query: _native.Scan,
        limit: int | None,
        token: str | None = None,
    ) -> None:
        self._handle, self._query, self._left = handle, query, limit
        self.token = token
        self.has_more = limit != 0

    def request(self) -> _native.Task[tuple[list[_native.Item], str | None]]:
        return self._handle.page(self._query, self._left, self.token)

    def take(self, page: tuple[list[_native.Item], str | None]) -> list[_native.Item]:
        items, self.token = page
        if self._left is not None:
            self._left -= len(items)
        self.has_more = self.token is not None and self._left != 0
        return items


class Base:
    __slots__ = ("__weakref__", "_handle", "_root")

    def __init__(self, handle: _native.Handle, root: _native.Handle | None = None) -> None:
        self._handle, self._root = handle, root or handle
        _in_use.add(self)

    def with_timeout(self, timeout: Duration) -> Self:
        """A view of this handle whose requests, retries included, get this long each."""
        return type(self)(self._handle.with_timeout(arguments.duration(timeout)), self._root)

    def reading(
        self,
        level: Literal["local", "latest"] | None = None,
        *,
        at_least: str | None = None,
        max_stale: Duration | None = None,
    ) -> Self:
        """A view of this handle whose reads are this fresh."""
        options = keywords(
            "reading", {"level": level, "at_least": at_least, "max_stale": max_stale}
        )
        return type(self)(self._handle.with_read_level(options), self._root)

    @property
    def position(self) -> str | None:
        """The newest that this handle has seen, for another's `reading(at_least=...)`."""
        return self._handle.position()

    @property
    def is_embedded(self) -> bool:
        """Whether the edge runs in this very process, just now."""
        return self._handle.is_embedded()

    def _write(self, ops: Iterable[Op], **options: Any) -> _native.Task[str]:
        if options.get("buffered") and self.is_embedded:
            _buffering.add(self._root)
        return self._handle.write(write(ops, **options))

    def _close(self) -> _native.Task[tuple[()]]:
        _buffering.discard(self._root)
        return self._handle.close()

    def _delay(
        self, work: _native.Operations | _native.FunctionCall, **when: Any
    ) -> _native.Task[tuple[str, int]]:
        return self._handle.delay(work, keywords("delay", when))

    def _watch(self, scope: str, **options: Any) -> _native.Task[_native.Events]:
        return self._handle.watch(scope, keywords("watch", options))


_in_use: weakref.WeakSet[Base] = weakref.WeakSet()
# Only closing flushes what an embedded edge has buffered, so these outlive their last reference.
_buffering: set[_native.Handle] = set()


@atexit.register
def _close_all() -> None:
    """Flushes buffered writes, and spares the next start a recovery."""
    for handle in [*_buffering, *(db._handle for db in _in_use)]:
        handle.close().wait()
