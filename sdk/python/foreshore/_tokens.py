"""Calling the application's token callback, whenever the native half asks for a token."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from . import _native
from ._loop import run

Token: TypeAlias = str | Callable[[], str | Awaitable[str]]
Loop: TypeAlias = asyncio.AbstractEventLoop | None


def sign_in(url: str, token: Token, user: tuple[str, str] | None, loop: Loop) -> _native.SignIn:
    """An async callback runs on `loop`, or else on a loop of its own."""
    if not isinstance(token, str) and not callable(token):
        raise TypeError("a token is a str, or a function that returns one")
    prepared, requests = _native.prepare_sign_in(url, user)

    async def serve() -> None:
        while request := await run(requests.next()):
            # A call that never returns is given up, and must not hold up the next.
            _start(_answer, request, token, loop)

    _start(lambda: asyncio.run(serve()))
    return prepared


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="foreshore-token", daemon=True).start()


async def _awaited(token: Awaitable[str]) -> str:
    return await token


def _call(token: Token, loop: Loop) -> object:
    given = token if isinstance(token, str) else token()
    if not inspect.isawaitable(given):
        return given
    if loop is None or loop.is_closed():
        return asyncio.run(_awaited(given))
    return asyncio.run_coroutine_threadsafe(_awaited(given), loop).result()


def _answer(request: _native.TokenRequest, token: Token, loop: Loop) -> None:
    try:
        given = _call(token, loop)
    except Exception as error:  # noqa: BLE001 - the request that needs the token reports it
        request.fail(f"{type(error).__name__}: {error}")
        return
    if isinstance(given, str):
        request.give(given)
    else:
        request.fail(f"the callback returned {type(given).__name__}, and not str")
