from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar, final

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")
_Place: TypeAlias = tuple[str, str, bytes]
_Rules: TypeAlias = Sequence[tuple[str, str | None]]
_Done: TypeAlias = Task[tuple[()]]

VERSION: str

@final
class Item:
    """A value as a read returns it, with its place in a namespace."""

    __hash__: ClassVar[None]  # type: ignore[assignment]
    @property
    def id(self) -> str: ...
    @property
    def key(self) -> bytes: ...
    @property
    def value(self) -> bytes:
        """As it is stored. It is empty if `omitted`."""
    def json(self) -> Any:
        """The value, parsed."""
    @property
    def vector(self) -> NDArray[np.float32] | None:
        """A read-only array over the item's own memory."""
    @property
    def timestamp(self) -> int:
        """In microseconds since 1970."""
    @property
    def expires_at(self) -> int | None: ...
    @property
    def version(self) -> str:
        """For `if_version`."""
    @property
    def pending(self) -> bool:
        """Written on this edge, and not yet decided by the core."""
    @property
    def omitted(self) -> bool:
        """The read left out the value and the vector."""
    @property
    def distance(self) -> float | None:
        """From the query, if a search found it."""
    def _vector(self) -> memoryview | None: ...
    def _event(self) -> tuple[int, str] | None: ...

@final
class Mailbox:
    def __new__(cls) -> Self: ...
    def fileno(self) -> int: ...
    def collect(self) -> list[int]: ...

@final
class Task(Generic[_T]):
    def wait(self) -> _T: ...
    def poll(self, mailbox: Mailbox, ticket: int) -> tuple[_T] | None: ...
    def cancel(self) -> None: ...

@final
class Operation:
    @staticmethod
    def put(
        place: _Place,
        value: bytes,
        vector: NDArray[np.float32] | None,
        timestamp: str | None,
        ttl: str | None,
        if_version: str | None,
        if_absent: bool,
    ) -> Operation: ...
    @staticmethod
    def append(ns: str, series: str, at: str, id: str, value: bytes) -> Operation: ...
    @staticmethod
    def delete(place: _Place, timestamp: str | None, if_version: str | None) -> Operation: ...
    @staticmethod
    def delete_range(place: _Place, to: bytes | None, timestamp: str | None) -> Operation: ...

@final
class Operations:
    def __new__(
        cls,
        ops: Sequence[Operation],
        request_id: str | None,
        wait: bool,
        independent: bool,
        background: bool,
        buffered: bool,
    ) -> Self: ...

@final
class FunctionCall:
    def __new__(
        cls, plugin: str, function: str, argument: bytes, request_id: str | None, queue: bool
    ) -> Self: ...

@final
class Scan:
    @staticmethod
    def events(
        ns: str,
        series: str,
        since: str | None,
        until: str | None,
        filter: str | None,
        oldest_first: bool,
    ) -> Scan: ...
    def during(self, since: str | None, until: str | None) -> Scan: ...
    def __new__(
        cls,
        scope: str,
        record: str | None,
        bounds: tuple[bytes, bytes | None],
        filter: str | None,
        reverse: bool,
        keys_only: bool,
    ) -> Self: ...

@final
class VectorSearch:
    def __new__(
        cls,
        scope: str,
        queries: NDArray[np.float32],
        reach: tuple[int, int | None, bool],
        index: str | None,
        filter: str | None,
        keys_only: bool,
    ) -> Self: ...

@final
class Events:
    def next(self) -> Task[dict[str, Any] | None]: ...
    def close(self) -> None: ...

@final
class Handle:
    def with_timeout(self, timeout: str) -> Handle: ...
    def with_read_level(self, level: str, bound: str) -> Handle: ...
    def position(self) -> str | None: ...
    def is_embedded(self) -> bool: ...
    def close(self) -> _Done: ...
    def get(self, ns: str, id: str, key: bytes) -> Item | None | Task[Item | None]: ...
    def page(
        self, scan: Scan, limit: int | None, resume: str | None
    ) -> Task[tuple[list[Item], str | None]]: ...
    def search(self, search: VectorSearch) -> Task[list[list[Item]]]: ...
    def search_now(self, search: VectorSearch) -> list[list[Item]] | None: ...
    def write(self, operations: Operations) -> Task[str]: ...
    def call(self, call: FunctionCall) -> Task[bytes]: ...
    def watch(
        self, scope: str, after: str | None, with_state: bool, previous: bool, keys_only: bool
    ) -> Task[Events]: ...
    def ready(self) -> _Done: ...
    def sync(self) -> Task[str]: ...
    def status(self) -> Task[str]: ...
    def outbox(self, rejected: bool) -> Task[list[bytes]]: ...
    def dismiss(self, entry: int | None, retry: bool) -> Task[int]: ...
    def aggregate(self, scan: Scan, statistic: str, field: str | None) -> Task[bytes]: ...
    def explain(self, scan: Scan) -> Task[str | None]: ...
    def administration(self) -> Administration: ...

@final
class Administration:
    def namespaces(self) -> Task[str]: ...
    def create_namespace(self, name: str, mode: str, format: str, named: _Rules) -> _Done: ...
    def alter_namespace(self, name: str, named: _Rules) -> _Done: ...
    def create_index(
        self, ns: str, name: str, field: str | None, dim: int | None, metric: str | None
    ) -> _Done: ...
    def drop_index(self, ns: str, name: str) -> _Done: ...
    def wait_for_indexes(self, ns: str) -> _Done: ...
    def invite(self, name: str, role: str, grant: Sequence[Sequence[str]]) -> Task[str]: ...
    def create_sink(
        self,
        name: str,
        scope: str,
        url: str,
        attempts: int | None,
        dead_limit: str | None,
        allow_http: bool,
    ) -> Task[str]: ...
    def sinks(self) -> Task[str]: ...
    def dead_letters(self, sink: str) -> Task[list[bytes]]: ...
    def replay_sink(self, sink: str) -> _Done: ...
    def discard_dead_letters(self, sink: str) -> _Done: ...
    def drop_sink(self, sink: str) -> _Done: ...

def delay(
    handle: Handle,
    work: Operations | FunctionCall,
    after: str | None,
    at: str | None,
    jitter: str | None,
) -> Task[tuple[str, int]]: ...
def delayed(handle: Handle, failed: bool, limit: int | None) -> Task[list[bytes]]: ...
def cancel_delayed(handle: Handle, id: str) -> Task[int]: ...
def connect(dir: Path, timeout: str) -> Task[Handle]: ...
def login(ticket: str, dir: Path, address: str | None) -> Task[Handle]: ...
def share(
    dir: Path,
    ticket: str | None,
    follow: Sequence[str] | None,
    upstreams: Sequence[str],
    memory_budget: str | None,
    outbox_limit: str | None,
) -> Task[Handle]: ...
def set_errors(by_kind: dict[str, Any]) -> None: ...
