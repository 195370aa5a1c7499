"""Driving native tasks by blocking on them: the counterpart of `_loop`."""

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


def opened(task: Task[T], wrap: Callable[[T], Opened]) -> Opened:
    return wrap(task.wait())
