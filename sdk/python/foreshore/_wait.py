"""Driving native tasks by blocking on them: the counterpart of `_loop`."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from ._native import Handle, Item, Task, VectorSearch

T = TypeVar("T")
Opened = TypeVar("Opened")


def run(task: Task[T]) -> T:
    return task.wait()


def run_search(handle: Handle, search: VectorSearch) -> list[list[Item]]:
    """A short search of an embedded edge runs on the calling thread."""
    return handle.search_now(search) or handle.search(search).wait()


def callers_loop() -> asyncio.AbstractEventLoop | None:
    """A loop that the caller has is held up while it waits, and so can run no callback."""
    return None


def opened(task: Task[T], wrap: Callable[[T], Opened]) -> Opened:
    return wrap(task.wait())
