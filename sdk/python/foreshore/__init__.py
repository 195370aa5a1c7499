"""One API over a remote Foreshore node, or an edge inside this process.

    with foreshore.open("till-data", ticket=ticket) as db:
        db.ready()
        db.put("sales", "shop-7/0001", {"sku": "tea"})  # also with the network down
        price = db.get("prices", "tea")

`foreshore.aio` has the same for asyncio.
"""

from . import _item as _item
from . import aio
from ._blocking import Db, Live, Watch, connect, login, open, sign_in, wipe
from ._errors import (
    ConditionFailedError,
    DeniedError,
    Error,
    ExpiredError,
    HistoryLostError,
    InternalError,
    InvalidError,
    NotFoundError,
    OutcomeUnknownError,
    PluginError,
    UnavailableError,
)
from ._native import VERSION as __version__
from ._native import Item
from ._operations import Append, Delete, DeleteRange, Patch, Put
from ._results import (
    Aggregated,
    CallResult,
    Change,
    Event,
    Group,
    LiveChange,
    LiveResult,
    Page,
    Receipt,
    Scheduled,
    SeriesEvent,
)

__all__ = [
    "Aggregated",
    "Append",
    "CallResult",
    "Change",
    "ConditionFailedError",
    "Db",
    "Delete",
    "DeleteRange",
    "DeniedError",
    "Error",
    "Event",
    "ExpiredError",
    "Group",
    "HistoryLostError",
    "InternalError",
    "InvalidError",
    "Item",
    "Live",
    "LiveChange",
    "LiveResult",
    "NotFoundError",
    "OutcomeUnknownError",
    "Page",
    "Patch",
    "PluginError",
    "Put",
    "Receipt",
    "Scheduled",
    "SeriesEvent",
    "UnavailableError",
    "Watch",
    "__version__",
    "aio",
    "connect",
    "login",
    "open",
    "sign_in",
    "wipe",
]
