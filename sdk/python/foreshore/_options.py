"""The types of keyword arguments, for type checkers and editors.

The options are declared and parsed in the Rust crate `foreshore-json`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ._arguments import Duration, Key, Pairs, Time
from ._tokens import Token

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class EdgeOptions(TypedDict, total=False):
    ticket: str | None
    url: str | None
    token: Token | None
    user: tuple[str, str] | None
    follow: Iterable[str]
    follow_where: Pairs
    upstreams: Iterable[str]
    memory_budget: int | str
    outbox_limit: int | str


class DeleteOptions(TypedDict, total=False):
    key: Key
    timestamp: Time | None
    if_version: str | None


class PutOptions(DeleteOptions, total=False):
    vector: ArrayLike | None
    ttl: Duration | None
    if_absent: bool


class PatchOptions(TypedDict, total=False):
    key: Key
    add: Mapping[str, float | Decimal] | None
    if_version: str | None
    if_exists: bool
    queue: bool


class WriteOptions(TypedDict, total=False):
    request_id: str | None
    wait: bool
    independent: bool
    background: bool
    buffered: bool


class SelectOptions(TypedDict, total=False):
    record: str | None
    from_id: str | None
    to_id: str | None
    key: Key | None
    start: Key
    stop: Key | None
    where: str | None
    params: Mapping[str, object] | None
    reverse: bool
    keys_only: bool


class ScanOptions(SelectOptions, total=False):
    order_by: str | Iterable[str] | None
    select: str | Iterable[str] | None


class AggregateOptions(SelectOptions, total=False):
    group_by: str | Iterable[str] | None
    time_zone: str | None
    since: Time | None
    until: Time | None


class SearchOptions(TypedDict, total=False):
    text: str | None
    k: int
    index: str | None
    where: str | None
    params: Mapping[str, object] | None
    exact: bool
    effort: int | None
    keys_only: bool


class WatchOptions(TypedDict, total=False):
    after: str | None
    with_state: bool
    previous: bool
    keys_only: bool


class GrantOptions(TypedDict, total=False):
    read: Iterable[str]
    write: Iterable[str]
    call: Iterable[str]
    read_where: Pairs
    write_where: Pairs


class IssuerOptions(GrantOptions, total=False):
    jwks: Mapping[str, object] | None
    jwks_url: str | None


class MemberGrantOptions(GrantOptions, total=False):
    grant: str | None


class TokenOptions(MemberGrantOptions, total=False):
    expires: Duration
    manage: bool


class ReplaceTokenOptions(TypedDict, total=False):
    expires: Duration
    overlap: Duration


class MemberListOptions(TypedDict, total=False):
    search: str | None
    role: Literal["client", "edge", "core", "admin"] | None
    grant: str | None
    connected: bool | None
    state: Literal["level", "behind", "silent", "unknown"] | None
    problem: bool
    rejected: bool
    order: Literal["name", "lag"]
    limit: int | None


class InviteOptions(MemberGrantOptions, total=False):
    expires: Duration
    uses: int
    ephemeral: bool
    lapse_after: Duration


class EventOptions(TypedDict, total=False):
    since: Time | None
    until: Time | None
    where: str | None
    params: Mapping[str, object] | None
    oldest_first: bool


class When(TypedDict, total=False):
    after: Duration | None
    at: Time | None
    jitter: Duration | None


Schema = Mapping[str, Any] | bool | str


class Rules(TypedDict, total=False):
    ttl: Duration | None
    retention: Duration | None
    accept_window: Duration | None
    purge_after: Duration | None
    max_future: Duration
    require_timestamp: bool
    policy: str | None
    schema: Schema | None
    validator: str | None


class IndexOptions(TypedDict, total=False):
    field: str | Iterable[str] | None
    text: str | Iterable[str] | None
    language: str | None
    dim: int | None
    metric: str | None
    unquantised: bool


class SinkOptions(TypedDict, total=False):
    attempts: int
    dead_limit: int | str
    allow_http: bool
