"""Writes foreshore/_blocking.py from foreshore/aio.py, with its types and docstrings.

The two APIs differ only in how they wait for a native task. That difference lives in `_loop` and
`_wait`, so the rest is a change of words. Run this with a Python that has ruff installed.
"""

import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent / "foreshore"
TARGET = PACKAGE / "_blocking.py"
HEADER = '''# Generated from aio.py by sdk/python/generate_blocking.py. Do not edit.
"""The blocking API. Its methods release the GIL while they wait, and Ctrl-C interrupts them."""'''
REPLACEMENTS = [
    (r'(?s)\A""".*?"""', HEADER),
    (r"from \._loop import Opening,", "from ._wait import opened,"),
    (r"\bOpening\[(\w+)\]", r"\1"),
    (r"\bOpening\(", "opened("),
    (r"\basync (def|for|with) ", r"\1 "),
    (r"\bawait ", ""),
    (r"\b__a(enter|exit|iter|next)__", r"__\1__"),
    (r"\b(Stop)?Async(Iterator|Iteration)\b", r"\1\2"),
]


def ruff(source: str, *command: str) -> str:
    arguments = [sys.executable, "-m", "ruff", *command, "--no-cache", "--stdin-filename", TARGET]
    return subprocess.check_output([*map(str, arguments)], input=source, encoding="utf-8")


def generate() -> str:
    source = (PACKAGE / "aio.py").read_text("utf-8")
    for pattern, replacement in REPLACEMENTS:
        source = re.sub(pattern, replacement, source)
    # These rules sort the imports, drop spare brackets, and turn loops into `yield from`.
    fix = ["check", "--quiet", "--fix-only", "--unsafe-fixes", "--select", "I,UP028,UP034"]
    return ruff(ruff(source, *fix), "format")


if __name__ == "__main__":
    TARGET.write_text(generate(), "utf-8")
