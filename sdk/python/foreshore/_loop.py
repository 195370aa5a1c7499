"""Driving native tasks from an event loop, which they wake through a socket."""

import asyncio
import itertools
import os
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, Protocol, TypeVar

from ._native import Handle, Item, Task, VectorSearch, WakeQueue

T = TypeVar("T")


class _Waiting:
    """The tasks that wait on one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.queue, self.process = WakeQueue(), os.getpid()
        self.by_token: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.queue.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.queue.collect():
            if (woken := self.by_token.get(token)) and not woken.done():
                woken.set_result(None)


_loops: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiting] = weakref.WeakKeyDictionary()
_tokens = itertools.count()


async def run(task: Task[T]) -> T:
    loop, token = asyncio.get_running_loop(), next(_tokens)
    # A fork must not share its parent's socket.
    if (waiting := _loops.get(loop)) is None or waiting.process != os.getpid():
        waiting = _loops[loop] = _Waiting(loop)
    try:
        while (done := task.poll(waiting.queue, token)) is None:
            woken = waiting.by_token[token] = loop.create_future()
            await woken
        return done[0]
    finally:
        waiting.by_token.pop(token, None)
        task.cancel()


async def run_search(handle: Handle, search: VectorSearch) -> list[list[Item]]:
    """Always searches on another thread, so that the event loop is not held up."""
    return await run(handle.search(search))


def callers_loop() -> asyncio.AbstractEventLoop | None:
    """Where the application's async callbacks are to run."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Closing(Protocol):
    async def close(self) -> None: ...


Opened = TypeVar("Opened", bound=Closing)


class Opening(Generic[Opened]):
    """Gives what it opens to `await`, or to `async with`, which also closes it."""

    def __init__(self, task: Task[T], wrap: Callable[[T], Opened]) -> None:
        self._task: Task[Any] = task
        self._wrap: Callable[[Any], Opened] = wrap

    def __await__(self) -> Generator[Any, None, Opened]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Opened:
        self._opened = self._wrap(await run(self._task))
        return self._opened

    async def __aexit__(self, *_: object) -> None:
        await self._opened.close()
