"""Keeping a fork from holding its parent's edge folders.

A child inherits the parent's open files, and with them its locks. If the parent then died, nobody
could take the edge over for as long as the child lived.
"""

import os
from contextlib import suppress
from pathlib import Path

_LOCKED_FILES = ("lock", "enrol.lock", "address", "address.tmp", "*.redb")

folders: set[Path] = set()


def _identities() -> set[tuple[int, int]]:
    found = set()
    for folder in folders:
        for file in (file for pattern in _LOCKED_FILES for file in folder.glob(pattern)):
            with suppress(OSError):
                status = file.stat()
                found.add((status.st_dev, status.st_ino))
    return found


def _let_go() -> None:
    if not (locked := _identities()):
        return
    # Each number stays taken, since an inherited object still takes it for its own.
    with open(os.devnull, "rb") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                status = os.fstat(descriptor)
                if (status.st_dev, status.st_ino) in locked:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_let_go)
