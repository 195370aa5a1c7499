"""Keeping a fork from holding its parent's edge folders.

A child inherits the parent's open files, and with them its locks. If the parent then died, nobody
could take the edge over for as long as the child lived. A server that forks from C runs no hooks,
so its children release them when they first open an edge themselves.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

_LOCKED_FILES = ("lock", "enrol.lock", "address", "address.tmp", "*.redb", "signed-in/*.redb")

# By the id of the process that opened them.
_folders: dict[int, set[Path]] = {}
_lock = threading.Lock()


def register(folder: Path) -> None:
    """To be called before this process opens the folder."""
    with _lock:
        _release_inherited()
        _folders.setdefault(os.getpid(), set()).add(folder)


def _identities(folders: set[Path]) -> set[tuple[int, int]]:
    found = set()
    for folder in folders:
        for file in (file for pattern in _LOCKED_FILES for file in folder.glob(pattern)):
            with suppress(OSError):
                status = file.stat()
                found.add((status.st_dev, status.st_ino))
    return found


def _release_inherited() -> None:
    ancestors = [process for process in _folders if process != os.getpid()]
    if not (locked := _identities({it for process in ancestors for it in _folders.pop(process)})):
        return
    # Each number stays taken, since an inherited object still takes it for its own.
    with open(os.devnull, "rb") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                status = os.fstat(descriptor)
                if (status.st_dev, status.st_ino) in locked:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
os.register_at_fork(after_in_child=_release_inherited)
