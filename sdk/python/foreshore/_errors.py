"""One exception for each kind of error, grouped by what the caller should do about it."""

from typing import ClassVar

from ._native import set_errors


class Error(Exception):
    """Any failure of Foreshore's. `kind` is its name in JSON and on the wire."""

    kind: ClassVar[str]


class InvalidError(Error):
    """The request is malformed or past a limit. Correct it."""

    kind = "invalid"


class NotFoundError(Error):
    """The namespace, index, plugin or function does not exist."""

    kind = "not_found"


class ConditionFailedError(Error):
    """A condition did not hold, or the name is taken. Nothing was written."""

    kind = "condition_failed"


class DeniedError(Error):
    """The caller is unknown, or the request is outside its grant."""

    kind = "denied"


class ExpiredError(Error):
    """The token has expired, or its key was withdrawn. Nothing was written; get a fresh one."""

    kind = "expired"


class UnavailableError(Error):
    """The node could not serve the request in time. Nothing was written; try again."""

    kind = "unavailable"


class OutcomeUnknownError(Error):
    """The write may have taken effect. Repeat it with the same `request_id`, or read."""

    kind = "outcome_unknown"


class HistoryLostError(Error):
    """The position has left the log, or the core's history. Start from the current state."""

    kind = "history_lost"


class PluginError(Error):
    """A plugin returned an error, trapped or passed a limit. Nothing was written."""

    kind = "plugin"


class InternalError(Error):
    """A disk or an invariant failed."""

    kind = "internal"


_BY_KIND = {error.kind: error for error in Error.__subclasses__()}
set_errors(_BY_KIND)

for _error in (Error, *_BY_KIND.values()):
    # The name that tracebacks show.
    _error.__module__ = "foreshore"


def of_kind(kind: str, message: str) -> Error:
    return _BY_KIND.get(kind, InternalError)(message)
